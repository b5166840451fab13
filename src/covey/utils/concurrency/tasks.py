"""Helpers for code that runs on an event loop."""

import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Tasks:
    """The owner of background tasks: they end with it, and none fails silently."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(coroutine)
        self._running[task] = None
        task.add_done_callback(self._reap)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def aclose(self) -> None:
        """Cancel the tasks, and wait until they have cleaned up."""
        self.cancel()
        if self._running:
            await asyncio.wait(list(self._running))

    def _reap(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            logger.error("A background task failed", exc_info=error)


class Signal:
    """Says that something has changed, to tasks that wait and to callbacks that listen."""

    def __init__(self) -> None:
        self._listeners: dict[Callable[[], None], None] = {}

    def notify(self) -> None:
        for listener in list(self._listeners):
            listener()

    def listen(self, listener: Callable[[], None]) -> None:
        self._listeners[listener] = None

    @contextlib.contextmanager
    def listening(self, listener: Callable[[], None]) -> Iterator[None]:
        self.listen(listener)
        try:
            yield
        finally:
            del self._listeners[listener]

    async def wait(self, timeout: float | None = None) -> None:
        """Return at the next change, or after `timeout` seconds."""
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, settle, woken, None)
        try:
            with self.listening(lambda: settle(woken, None)):
                await woken
        finally:
            if timer:
                timer.cancel()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for `condition` to hold, and return whether it did within `timeout` seconds."""
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        while not condition():
            remaining = None if deadline is None else deadline - loop.time()
            if remaining is not None and remaining <= 0:
                return False
            await self.wait(remaining)
        return True


def settle(future: asyncio.Future[T], outcome: T | BaseException) -> None:
    """Give a future its result or its error, unless it has one or was cancelled."""
    if future.done():
        return
    if isinstance(outcome, BaseException):
        future.set_exception(outcome)
        future.exception()  # A future that nobody awaits any more is no fault.
    else:
        future.set_result(outcome)


def outcome_of(function: Callable[..., T], *args: Any) -> T | Exception:
    """Call a job on a thread that must outlive it. Return its result, or an error that any future can carry."""
    try:
        return function(*args)
    except BaseException as error:
        # A future would take these for its own cancellation, refuse them, or pass them on to stop its loop.
        if isinstance(error, Exception) and not isinstance(error, StopIteration | concurrent.futures.CancelledError):
            return error
        failure = RuntimeError(f"a background job raised {error!r}")
        failure.__cause__ = error
        return failure


async def shielded(future: asyncio.Future[T]) -> T:
    """Await work that goes on if we are cancelled. Python 3.14's `asyncio.shield` would then log its failure."""
    if not future.done():
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([future])
    return future.result()


async def uninterrupted(future: asyncio.Future[T]) -> T:
    """Await work that must not be left halfway. A cancellation that comes meanwhile is too late, and is dropped."""
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future])
    return future.result()


async def first_result(attempts: Iterable[Coroutine[Any, Any, T]], *, discard: Callable[[T], object]) -> T:
    """Return the first to succeed, or raise the last failure. The rest are cancelled, or their results discarded."""
    tasks = [asyncio.ensure_future(attempt) for attempt in attempts]
    pending, winner = set(tasks), None
    try:
        while winner is None:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            winner = next((task for task in done if not task.exception()), None if pending else next(iter(done)))
        return winner.result()
    finally:
        for task in tasks:
            if task is not winner:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception() or discard(task.result()))
