"""Runs the epoch logic on the trainer's thread, with its waits on the background loop."""

import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from covey.averaging.terms import Terms
from covey.dht import DHT
from covey.optim.epochs import Epochs
from covey.optim.progress import Progress
from covey.optim.progress_tracker import ProgressTracker
from covey.optim.roles import EpochOptions, Trainee
from covey.optim.rotation import most_companions

T = TypeVar("T")


class RunTracker(ProgressTracker):
    """The tracker whose roster the epoch logic drives, and through which it reaches the loop."""

    def __init__(self, dht: DHT, options: EpochOptions, settings: Terms, **tracker_options: Any) -> None:
        super().__init__(dht, options.run_id, options.target_batch_size or 1, start=False, **tracker_options)
        self._options, self._terms, self._sample_above = options, settings, most_companions(options.group_size)

    @property
    def member_index(self) -> int:
        return self._running_roster.me.index

    def start_epochs(self, trainee: Trainee) -> Epochs:
        async def make() -> Epochs:
            epochs = Epochs(self.dht.node.host, self._running_roster, trainee, self._options, self._block_on_loop)
            self._resources.push_async_callback(epochs.aclose)
            return epochs

        self.run_in_background()
        return self._call(make)

    def await_news(self, timeout: float) -> None:
        self._call(lambda: self._running_roster.changed.wait(timeout))

    def _target_of(self, fellows: list[Progress], samples: int) -> int:
        """An epoch of inner steps has as many samples as its steps so far suggest."""
        inner_steps, steps = self._options.inner_steps, sum(fellow.steps for fellow in fellows)
        if inner_steps is None:
            return self.target_batch_size
        return max(round(inner_steps * len(fellows) * (samples / steps if steps else 1)), 1)

    async def _block_on_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        return self._call(work)


def run_here(coroutine: Coroutine[Any, Any, object]) -> None:
    """Run epoch logic on this thread. It never suspends, because its only waits are `_block_on_loop`."""
    with contextlib.suppress(StopIteration):
        coroutine.send(None)
        raise RuntimeError("the epoch logic awaited something outside the loop")
