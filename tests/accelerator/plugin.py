"""Chooses the tests of a run by its accelerator. `--standin` runs only those that use one, on the stand-in."""

import os

import pytest
import torch

from tests.accelerator import standin


def pytest_addoption(parser):
    parser.addoption("--standin", action="store_true", help="run the device tests on the stand-in accelerator")


def pytest_configure(config):
    config.addinivalue_line("markers", "accelerator: it runs on a real accelerator, or on the stand-in")
    config.addinivalue_line("markers", "standin: it needs the stand-in accelerator")
    if config.option.standin:
        if obstacle := standin.obstacle():
            pytest.exit(f"Skipped: {obstacle}", returncode=1 if os.environ.get("CI") else 0)
        standin.install()


def pytest_ignore_collect(collection_path, config):
    """The other files would take longer to import than these take to run."""
    if config.option.standin and collection_path.match("test_*.py"):
        text = collection_path.read_text(encoding="utf-8")
        return ("tests.accelerator" not in text and "on_accelerators" not in text) or None
    return None


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("standin"):
            return config.option.standin
        return torch.accelerator.is_available() if item.get_closest_marker("accelerator") else not config.option.standin

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Many oracles work in float64. The stand-in covers what Apple's GPUs therefore cannot."""
    try:
        return (yield)
    except TypeError as error:
        if "MPS" in str(error) and "float64" in str(error):
            pytest.skip("needs float64, which MPS lacks")
        raise


@pytest.fixture(autouse=True)
def _plain_standin():
    yield
    if standin.is_installed():
        standin.reset()
