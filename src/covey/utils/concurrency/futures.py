"""The bridge between callers' threads and the background loop."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

from covey.utils.concurrency.runtime import background_loop, in_worker, on_background_loop
from covey.utils.signals import interruptible, wait_for

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """The result of background work. Block on it with `result()`, await it on any loop, or `cancel()` the work."""

    def __init__(self) -> None:
        super().__init__()
        self._task: asyncio.Task[T] | None = None
        self._unwound = threading.Event()
        self._commit_lock = threading.RLock()

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            refuse_to_block_the_loop()
        for seconds in interruptible(timeout):
            try:
                return super().exception(seconds)
            except TimeoutError:
                if seconds is timeout:  # It was not cut up, and a signal's handler may have raised this.
                    raise
        return super().exception(0)

    def cancel(self) -> bool:
        """Stop the work. Return False if it has ended, or has begun to make its changes."""
        with self._commit_lock:
            if not super().cancel():
                return False
        background_loop().call_soon_threadsafe(self._cancel_task)
        return True

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self).__await__()

    def _cancel_task(self) -> None:
        if self._task:
            self._task.cancel()


def start_work(future: Future[T], work: Callable[[], Awaitable[T]], if_interrupted: Exception) -> asyncio.Task[T]:
    """On the loop: run `work` for `future`, which gets `if_interrupted` should anyone else cancel the task."""

    async def run() -> T:
        if future.cancelled():
            raise asyncio.CancelledError
        return await work()

    def finish(task: asyncio.Task[T]) -> None:
        future._task = None
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # The caller has cancelled.
            if error := if_interrupted if task.cancelled() else task.exception():
                future.set_exception(error)
            else:
                future.set_result(task.result())
        if future.cancelled():
            future.set_running_or_notify_cancel()  # Wakes `concurrent.futures.wait`.
        future._unwound.set()

    future._task = task = asyncio.get_running_loop().create_task(run())
    task.add_done_callback(finish)
    return task


def on_worker(function: Callable[[], T]) -> Future[T]:
    """From any thread: run a blocking function on a worker."""
    future = Future[T]()
    interrupted = RuntimeError("a background job was interrupted")
    background_loop().call_soon_threadsafe(start_work, future, lambda: in_worker(function), interrupted)
    return future


def commit(future: Future[Any]) -> None:
    """On the loop: pass the point after which the caller cannot cancel, unless it already has."""
    with future._commit_lock:
        if future.cancelled():
            raise asyncio.CancelledError
        if not future.running():
            future.set_running_or_notify_cancel()


def block_on(future: Future[T]) -> T:
    """Wait for a future on behalf of a blocking call. Ctrl-C cancels the work and lets it clean up."""
    try:
        return future.result()
    finally:
        if not future.done():
            future.cancel()
            wait_for(future._unwound)


def refuse_to_block_the_loop() -> None:
    if on_background_loop():
        raise RuntimeError("a blocking call on covey's own loop would never return; ask for a future and await it")
