"""Callbacks for sockets that are ready, on any event loop. Windows' default one, the proactor, has none of its own."""

import asyncio
import contextlib
import socket
import weakref
from collections.abc import Callable
from typing import Protocol

from covey.utils.concurrency.loops import Ready, select_sockets
from covey.utils.concurrency.runtime import in_worker


class Readiness(Protocol):
    """These methods of an event loop."""

    def add_reader(self, descriptor: int, callback: Callable[[], object], /) -> None: ...
    def add_writer(self, descriptor: int, callback: Callable[[], object], /) -> None: ...
    def remove_reader(self, descriptor: int, /) -> object: ...
    def remove_writer(self, descriptor: int, /) -> object: ...


def readiness() -> Readiness:
    """Of the running loop."""
    loop = asyncio.get_running_loop()
    if type(loop).add_reader is not asyncio.AbstractEventLoop.add_reader:  # That one only raises.
        return loop
    return _helpers.setdefault(loop, _WatchedByWorker())


class _WatchedByWorker:
    """A worker waits for the sockets and the loop calls back, in turns. Only the loop's thread touches this object."""

    def __init__(self) -> None:
        self._readers: dict[int, Callable[[], object]] = {}
        self._writers: dict[int, Callable[[], object]] = {}
        self._alarm: tuple[socket.socket, socket.socket] | None = None  # It exists while there are turns.
        self._may_be_asleep = False

    def add_reader(self, descriptor: int, callback: Callable[[], object], /) -> None:
        self._readers[descriptor] = callback
        self._changed()

    def add_writer(self, descriptor: int, callback: Callable[[], object], /) -> None:
        self._writers[descriptor] = callback
        self._changed()

    def remove_reader(self, descriptor: int, /) -> None:
        if self._readers.pop(descriptor, None):
            self._changed()

    def remove_writer(self, descriptor: int, /) -> None:
        if self._writers.pop(descriptor, None):
            self._changed()

    def _changed(self) -> None:
        if self._alarm is None:
            self._alarm = socket.socketpair()
            self._alarm[1].setblocking(False)
            asyncio.get_running_loop().call_soon(self._wait, self._alarm)
        elif self._may_be_asleep:
            self._may_be_asleep = False
            self._alarm[0].send(b"!")

    def _wait(self, alarm: tuple[socket.socket, socket.socket]) -> None:
        if not (self._readers or self._writers):
            self._alarm = None
            for end in alarm:
                end.close()
            return
        self._may_be_asleep = True
        waiting = in_worker(
            select_sockets, [alarm[1].fileno(), *self._readers], [*self._writers], None, only_waits=True
        )
        waiting.add_done_callback(lambda done: self._dispatch(alarm, done.result()))

    def _dispatch(self, alarm: tuple[socket.socket, socket.socket], ready: Ready) -> None:
        self._may_be_asleep = False
        with contextlib.suppress(BlockingIOError):
            alarm[1].recv(64)
        loop = asyncio.get_running_loop()
        for callbacks, descriptors in zip((self._readers, self._writers), ready, strict=True):
            for descriptor in filter(descriptors.__contains__, callbacks):  # Oldest first, as a link's control is.
                loop.call_soon(_call_if_watched, callbacks, descriptor)
        loop.call_soon(self._wait, alarm)


def _call_if_watched(callbacks: dict[int, Callable[[], object]], descriptor: int) -> None:
    if callback := callbacks.get(descriptor):
        callback()


_helpers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _WatchedByWorker] = weakref.WeakKeyDictionary()
