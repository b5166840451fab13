"""The life cycle that every blocking facade shares."""

import abc
import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

from covey.errors import NotRunningError
from covey.utils.concurrency.futures import Future, block_on, refuse_to_block_the_loop, start_work
from covey.utils.concurrency.runtime import background_loop, on_background_loop
from covey.utils.concurrency.tasks import shielded

T = TypeVar("T")

_running: dict["Service", None] = {}


class Service(abc.ABC):
    """Something that runs on the background loop, and that any thread may call.

    It starts after its parent and stops before it. Whatever still runs at exit is shut down then.
    """

    def __init__(self, parent: "Service | None" = None, *, shutdown_timeout: float) -> None:
        self.shutdown_timeout = shutdown_timeout
        self._parent = parent
        self._process = os.getpid()
        self._life_lock = threading.RLock()
        self._started: Future[None] | None = None
        self._stopped: Future[None] | None = None
        # Asking `_started` takes its lock, which Ctrl-C could leave held, and the loop would then wait for ever.
        self._has_started = self._has_failed = False
        self._calls: set[asyncio.Task[Any]] = set()

    @abc.abstractmethod
    async def _start(self) -> None:
        """Acquire what the service needs."""

    @abc.abstractmethod
    async def _stop(self) -> None:
        """Release it. This also runs after a start that failed halfway."""

    def run_in_background(self, await_ready: bool = True, timeout: float | None = None) -> None:
        """Start the service. Start-up errors are raised here, or else by `wait_until_ready` and by every call."""
        if await_ready:
            refuse_to_block_the_loop()
        with self._life_lock:
            self._check_not_stopped()
            if self._started is None:
                self._started = self._submit(self._start_after_parent, needs_start=False)
                _running[self] = None
        if await_ready:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self.shutdown)
                self.wait_until_ready(timeout)
                on_failure.pop_all()

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Block until the service has started, and raise what kept it from starting."""
        started = self._start_future()
        try:
            started.result(timeout)
        except TimeoutError:
            if started.done():
                raise
            raise TimeoutError(f"{type(self).__name__} was not ready within {timeout} s") from None

    def is_alive(self) -> bool:
        """Whether the service has been started, and has neither failed to start nor shut down."""
        if self._started is None or self._stopped or self._process != os.getpid():
            return False
        return not self._has_failed

    def shutdown(self) -> None:
        """End the calls in progress, leave the swarm politely and release everything. Safe to repeat."""
        if self._process == os.getpid():
            stopped = self._begin_shutdown()
            if not on_background_loop():
                stopped.result()

    def __enter__(self) -> Self:
        self.run_in_background()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    def _call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the loop and block for its result."""
        refuse_to_block_the_loop()
        return block_on(self._submit(work))

    def _submit(
        self, work: Callable[[], Awaitable[T]], future: Future[T] | None = None, *, needs_start: bool = True
    ) -> Future[T]:
        """Run `work` on the loop, once the service is ready."""
        result: Future[T] = Future() if future is None else future

        async def when_ready() -> T:
            if needs_start:
                await self._ready()
            return await work()

        def begin() -> None:
            task = start_work(result, when_ready, NotRunningError(f"{type(self).__name__} was shut down"))
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)

        self._check_not_stopped()  # Also before the lock, which a fork may have copied while it was held.
        with self._life_lock:
            self._check_not_stopped()
            if needs_start:
                self._start_future()
            background_loop().call_soon_threadsafe(begin)
        return result

    async def _ready(self) -> None:
        if self._has_started:
            return
        started = self._start_future()
        if not started.done():
            await shielded(asyncio.wrap_future(started))
        started.result()

    def _start_future(self) -> Future[None]:
        if self._started is None:
            raise NotRunningError(f"{type(self).__name__} has not started: pass start=True or call run_in_background()")
        return self._started

    def _check_not_stopped(self) -> None:
        if self._process != os.getpid():
            raise NotRunningError(f"this {type(self).__name__} belongs to the process that created it, not to a fork")
        if self._stopped:
            raise NotRunningError(f"{type(self).__name__} was shut down")

    async def _start_after_parent(self) -> None:
        try:
            if self._parent:
                self._parent._check_not_stopped()
                await self._parent._ready()
            await self._start()
            self._has_started = True
        finally:
            self._has_failed = not self._has_started

    def _begin_shutdown(self) -> Future[None]:
        with self._life_lock:
            if self._stopped is None:
                self._stopped = Future()
                interrupted = NotRunningError("the shutdown was interrupted")
                background_loop().call_soon_threadsafe(start_work, self._stopped, self._wind_down, interrupted)
            return self._stopped

    async def _wind_down(self) -> None:
        try:
            await asyncio.gather(*(child._begin_shutdown() for child in list(_running) if child._parent is self))
            for call in self._calls:
                call.cancel()
            if self._calls:
                await asyncio.wait(self._calls, timeout=self.shutdown_timeout)
            await self._stop()
        finally:
            _running.pop(self, None)


@atexit.register
def _shut_down_the_forgotten() -> None:
    for service in reversed(list(_running)):
        service.shutdown()
