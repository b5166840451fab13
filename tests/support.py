"""What tests in several packages share."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.process import ROOT, Child

__all__ = ["ROOT", "Child", "eventually", "pretrained", "together"]


def eventually(condition, timeout=30.0):
    """Return once `condition()` is true. For state that offers no event to wait on."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.005)
    return result


def pretrained(name, patterns=("*.json", "*.txt", "*.safetensors")):
    """The folder of a model from the Hugging Face Hub."""
    import huggingface_hub

    try:
        return huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"])
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"cannot reach the Hugging Face Hub: {error}")


def together(function, items):
    """Call `function` on every item at once, each on its own thread, and return the results in order."""
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))
