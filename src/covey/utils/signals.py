"""How a process is asked to end, and how its main thread gets to hear of that, on each system."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator

if sys.platform == "win32":
    TERMINATION = (signal.SIGTERM, signal.SIGBREAK)  # No other process can send the first; the second is Ctrl-Break.
else:
    TERMINATION = (signal.SIGTERM,)

STOPPING = (signal.SIGINT, *TERMINATION)

_SIGNALS_END_WAITS = sys.platform != "win32"
_SLICE_SECONDS = 0.1


def interruptible(timeout: float | None = None) -> Iterator[float | None]:
    """Cut a timeout into those of successive waits.

    On Windows, a signal's handler runs only once the main thread's wait for a lock or a socket has ended.
    """
    if _SIGNALS_END_WAITS or threading.current_thread() is not threading.main_thread():
        yield timeout
        return
    deadline = time.perf_counter() + (math.inf if timeout is None else timeout)
    while (remaining := deadline - time.perf_counter()) > _SLICE_SECONDS:
        yield _SLICE_SECONDS
    yield max(remaining, 0)


def wait_for(event: threading.Event, timeout: float | None = None) -> bool:
    """`event.wait`, during which Ctrl-C works."""
    return any(map(event.wait, interruptible(timeout)))
