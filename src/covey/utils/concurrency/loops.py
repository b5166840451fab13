"""covey's own event loops. They watch sockets with a selector on every system, which on Windows takes some help."""

import asyncio
import ctypes
import math
import select
import selectors
import sys
import time
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

from covey.utils.signals import interruptible

T = TypeVar("T")
Ready = tuple[set[int], set[int]]  # The sockets that can be read, and those that can be written.


def new_loop() -> asyncio.AbstractEventLoop:
    return _WindowsLoop() if sys.platform == "win32" else asyncio.SelectorEventLoop()


def run(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, on such a loop."""
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(work)


def select_sockets(readers: Collection[int], writers: Collection[int], timeout: float | None) -> Ready:
    """Wait until any is ready. One that has been closed counts as ready, so that only its owner gets an error."""
    try:
        return _select(readers, writers, timeout)
    except OSError:
        return set(filter(_is_closed, readers)), set(filter(_is_closed, writers))


def _is_closed(descriptor: int) -> bool:
    try:
        _select([descriptor], [], 0)
    except OSError:
        return True
    return False


class _Selector(selectors.SelectSelector):
    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        keys = {key.fd: key for key in self.get_map().values()}
        readable, writable = select_sockets(
            [fd for fd, key in keys.items() if key.events & selectors.EVENT_READ],
            [fd for fd, key in keys.items() if key.events & selectors.EVENT_WRITE],
            next(interruptible(None if timeout is None else max(timeout, 0))),  # A loop may be woken early.
        )
        return [
            (key, events)
            for fd, key in keys.items()
            if (events := selectors.EVENT_READ * (fd in readable) | selectors.EVENT_WRITE * (fd in writable))
        ]


class _WindowsLoop(asyncio.SelectorEventLoop):
    """Before Python 3.13, asyncio's clock there moves in steps of 16 ms, which is longer than many a round."""

    def __init__(self) -> None:
        super().__init__(_Selector())
        self._clock_resolution = time.get_clock_info("perf_counter").resolution  # Timers fire that much too early.

    def time(self) -> float:
        return time.perf_counter()


if sys.platform == "win32":
    _winsock = ctypes.WinDLL("ws2_32", use_last_error=True)

    def _select(readers: Collection[int], writers: Collection[int], timeout: float | None) -> Ready:
        """Python's `select` refuses more than 512 sockets. Winsock's takes a count, and then any number of them."""
        # A connection that could not be made shows only in the third set.
        sets = [(ctypes.c_size_t * (1 + len(group)))(len(group), *group) for group in (readers, writers, writers)]
        limit = None if timeout is None else (ctypes.c_long * 2)(*divmod(math.ceil(timeout * 1e6), 1_000_000))
        if _winsock.select(0, *sets, limit) < 0:
            raise ctypes.WinError(ctypes.get_last_error())
        readable, writable, failed = (set(ready[1 : 1 + ready[0]]) for ready in sets)
        return readable, writable | failed

else:

    def _select(readers: Collection[int], writers: Collection[int], timeout: float | None) -> Ready:
        readable, writable, _ = select.select(readers, writers, [], timeout)
        return set(readable), set(writable)
