"""Lets worker threads move large frames, so that a fast link is not limited to the one core of the event loop.

The cipher and the socket calls release the GIL. A worker has one direction of a channel to itself, for one frame.
"""

import asyncio
import contextlib
import math
import selectors
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from covey.utils.concurrency.runtime import in_worker, io_threads

T = TypeVar("T")

LEAST_FRAME_BYTES = 256 << 10
FAST_BYTES_PER_SECOND = 400e6  # In and out together. Below that the loop keeps up, and a hand-over only costs time.

_MEMORY_SECONDS = 0.05
_TURN_SECONDS = 0.02  # Then the loop takes over again, so that a slow connection neither holds a thread nor looks dead.

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # Neither needs a descriptor of its own.


class BulkWorkers:
    """Those of one host."""

    def __init__(self) -> None:
        self._idle = io_threads()
        self._recent_bytes, self._noted_at = 0.0, time.monotonic()

    def note_frame(self, nbytes: int) -> None:
        if nbytes >= LEAST_FRAME_BYTES:
            now = time.monotonic()
            self._recent_bytes = self._recent_bytes * math.exp((self._noted_at - now) / _MEMORY_SECONDS) + nbytes
            self._noted_at = now

    def would_help(self, nbytes: int) -> bool:
        is_fast = self._recent_bytes >= FAST_BYTES_PER_SECOND * _MEMORY_SECONDS
        return self._idle > 0 and nbytes >= LEAST_FRAME_BYTES and is_fast

    def run(self, job: Callable[[], T], then: Callable[[asyncio.Future[T]], None]) -> None:
        def finish(done: asyncio.Future[T]) -> None:
            self._idle += 1
            then(done)

        self._idle -= 1
        in_worker(job).add_done_callback(finish)


def send_for_a_turn(sock: socket.socket, data: memoryview) -> int:
    return _transfer(sock, selectors.EVENT_WRITE, sock.send, data)


def receive_for_a_turn(sock: socket.socket, buffer: memoryview) -> int:
    """The end of the stream stops it early, and is still there for the loop to find."""
    return _transfer(sock, selectors.EVENT_READ, sock.recv_into, buffer)


def _transfer(sock: socket.socket, event: int, call: Callable[[memoryview], int], buffer: memoryview) -> int:
    """So does an error, since the loop's next call fails too."""
    moved, deadline = 0, time.monotonic() + _TURN_SECONDS
    with contextlib.suppress(OSError), _Selector() as selector:
        selector.register(sock, event)
        while moved < len(buffer) and selector.select(seconds := deadline - time.monotonic()) and seconds > 0:
            if not (count := call(buffer[moved:])):
                break
            moved += count
    return moved
