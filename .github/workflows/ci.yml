name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # As root, since the tests make network namespaces. The index has torch without CUDA, which is gigabytes smaller.
      - run: sudo env "PATH=$PATH" PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu .ci/run
