# For GPUs: docker build --build-arg TORCH_INDEX=https://pypi.org/simple .
FROM python:3.11-slim

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0

COPY pyproject.toml README.md LICENSE /covey/
COPY src /covey/src
RUN pip install --no-cache-dir /covey
COPY examples /covey/examples

RUN useradd --create-home peer
USER peer
WORKDIR /home/peer
CMD ["covey", "demo"]
