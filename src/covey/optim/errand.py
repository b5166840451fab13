"""Work on the loop, which the trainer's thread starts at one step and may collect at a later one."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, Protocol, TypeVar

from covey.utils.concurrency.tasks import Signal, Tasks

T = TypeVar("T")


class OnLoop(Protocol):
    """How epoch logic waits. The Optimizer's blocks the caller's thread; a simulator's awaits."""

    async def __call__(self, work: Callable[[], Awaitable[T]], /) -> T: ...


class Errand(Generic[T]):
    """Make it on the loop. Any thread may read `is_done`, and then the `result`."""

    def __init__(self, tasks: Tasks, work: Coroutine[Any, Any, T]) -> None:
        self.changed = Signal()
        self._outcome: T | Exception | None = None
        self._task = tasks.spawn(self._run(work))
        self._task.add_done_callback(lambda _: work.close())  # A task that is cancelled at once never starts it.
        self._task.add_done_callback(lambda _: self.changed.notify())

    @property
    def is_done(self) -> bool:
        return self._task.done()

    def result(self) -> T | None:
        """Raise the work's error, or return its result, which is None if it was cancelled."""
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def wait(self, condition: Callable[[], bool] = lambda: False, timeout: float | None = None) -> None:
        """Wait for the end, or for `condition`. If the wait is cancelled, as by Ctrl-C, so is the work."""
        with contextlib.ExitStack() as unless_over:
            unless_over.callback(self._task.cancel)
            await self.changed.until(lambda: self.is_done or condition(), timeout)
            unless_over.pop_all()

    async def cancel(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self, work: Coroutine[Any, Any, T]) -> None:
        try:
            self._outcome = await work
        except Exception as error:
            self._outcome = error
