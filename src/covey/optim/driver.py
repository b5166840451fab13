"""Runs the epoch logic on the trainer's thread, with its waits on the background loop."""

import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from covey.averaging.terms import Terms
from covey.dht import DHT
from covey.optim.epochs import EpochOptions, Epochs, Trainee
from covey.optim.progress_tracker import ProgressTracker

T = TypeVar("T")


class RunTracker(ProgressTracker):
    """The tracker whose roster the epoch logic drives, and through which it reaches the loop."""

    def __init__(self, dht: DHT, run_id: str, target_batch_size: int, settings: Terms, **options: Any) -> None:
        super().__init__(dht, run_id, target_batch_size, start=False, **options)
        self._terms = settings

    @property
    def member_index(self) -> int:
        return self._running_roster.me.index

    def start_epochs(self, trainee: Trainee, options: EpochOptions) -> Epochs:
        async def make() -> Epochs:
            epochs = Epochs(self.dht.node.host, self._running_roster, trainee, options, self._block_on_loop)
            self._resources.callback(epochs.close)
            return epochs

        self.run_in_background()
        return self._call(make)

    async def _block_on_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        return self._call(work)


def run_here(coroutine: Coroutine[Any, Any, object]) -> None:
    """Run epoch logic on this thread. It never suspends, because its only waits are `_block_on_loop`."""
    with contextlib.suppress(StopIteration):
        coroutine.send(None)
        raise RuntimeError("the epoch logic awaited something outside the loop")
