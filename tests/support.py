"""What tests in several packages share."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.process import ROOT, Child

__all__ = ["ROOT", "Child", "eventually", "together"]


def eventually(condition, timeout=30.0):
    """Return once `condition()` is true. For state that offers no event to wait on."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.005)
    return result


def together(function, items):
    """Call `function` on every item at once, each on its own thread, and return the results in order."""
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))
