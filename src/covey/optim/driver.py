"""Runs the epoch logic on the trainer's thread, with its waits on the background loop."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from covey.averaging.membership.terms import Terms
from covey.averaging.state.transfer import Donor, Provider
from covey.dht import DHT
from covey.optim.bulletins import Reporter
from covey.optim.epochs import Epochs
from covey.optim.front_desk import FrontDesk, Milestone
from covey.optim.progress import Progress, Stamp
from covey.optim.progress_tracker import ProgressTracker
from covey.optim.relay_fallback import RelayFallback
from covey.optim.roles import EpochOptions, Trainee
from covey.optim.rotation import most_companions
from covey.optim.solitude import Solitude
from covey.utils.concurrency.runtime import background_loop

T = TypeVar("T")


class Overdue(Exception):
    """The peer is leaving, and can wait no longer."""


class RunTracker(ProgressTracker):
    """The tracker whose roster the epoch logic drives, and through which it reaches the loop."""

    def __init__(self, dht: DHT, options: EpochOptions, settings: Terms, **tracker_options: Any) -> None:
        super().__init__(dht, options.run_id, options.target_batch_size or 1, start=False, **tracker_options)
        self._options, self._terms, self._sample_above = options, settings, most_companions(options.group_size)
        self.fallback: RelayFallback | None = None  # A client's.
        self._loop = background_loop()
        self._deadline: float | None = None
        self._timeout: asyncio.Timeout | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "target_batch_size" and hasattr(self, name):
            raise AttributeError("target_batch_size is fixed once the Optimizer has joined its run")
        super().__setattr__(name, value)

    def report_local_progress(self, local_epoch: int, samples_accumulated: int) -> None:
        """`update_epoch` ends here too. The others would try to download an epoch that this peer does not have."""
        raise RuntimeError(
            "the Optimizer counts its own samples and epochs; to count them yourself, make a ProgressTracker"
        )

    @property
    def member_index(self) -> int:
        return self._running_roster.me.index

    def start_epochs(
        self, trainee: Trainee, give_export: Provider, name: str | None, fingerprint: Callable[[], bytes]
    ) -> Epochs:
        async def make() -> Epochs:
            node, roster, options, resources = self.dht.node, self._running_roster, self._options, self._resources
            epochs = Epochs(node.host, roster, trainee, options, self._block_on_loop)
            resources.push_async_callback(epochs.aclose)
            resources.callback(Donor(node.host, f"{options.run_id}/export", roster.me, give_export).close)
            self._reporter = Reporter(node.host, roster, options, epochs.journal, name, fingerprint)
            resources.callback(self._reporter.close)
            self._desk = FrontDesk(node, roster, options.run_id, options.max_epochs, epochs.ending.hear)
            resources.push_async_callback(self._desk.aclose)
            epochs.ending.announce = self._desk.announce
            await self._desk.read()
            await self._seek_company()
            return epochs

        self.run_in_background()
        return self._call(make)

    async def _seek_company(self) -> None:
        node, roster, run_id = self.dht.node, self._running_roster, self._options.run_id
        if roster.me.is_client:
            self.fallback = RelayFallback(node, roster, run_id)
            self._resources.push_async_callback(self.fallback.aclose)
            await self.fallback.start()
        solitude = Solitude(node, roster, run_id, lambda: self.fallback and self.fallback.obstacle())
        self._resources.push_async_callback(solitude.aclose)
        await solitude.start()

    @property
    def milestone(self) -> Milestone:
        return self._desk.milestone

    def read_milestone(self) -> Milestone:
        return self._call(self._desk.read)

    def announce(self, stamp: Stamp) -> None:
        self._call(lambda: self._desk.announce(stamp))

    async def await_keepers(self) -> None:
        await self._block_on_loop(self._reporter.await_keepers)

    def cut_waits_short(self, deadline: float | None) -> None:
        """Make the epoch logic's waits raise `Overdue` at this time of the loop's. It takes no lock."""
        self._deadline = deadline
        self._loop.call_soon_threadsafe(self._reschedule)

    def now(self) -> float:
        return self._loop.time()

    def await_news(self, timeout: float) -> None:
        self._call(lambda: self._running_roster.changed.wait(timeout))

    def _target_of(self, fellows: list[Progress], samples: int) -> int:
        """An epoch of inner steps has as many samples as its steps so far suggest."""
        inner_steps, steps = self._options.inner_steps, sum(fellow.steps for fellow in fellows)
        if inner_steps is None:
            return self.target_batch_size
        return max(round(inner_steps * len(fellows) * (samples / steps if steps else 1)), 1)

    async def _block_on_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        return self._call(lambda: self._until_the_deadline(work))

    async def _until_the_deadline(self, work: Callable[[], Awaitable[T]]) -> T:
        self._timeout = timeout = asyncio.timeout_at(self._deadline)
        try:
            async with timeout:
                return await work()
        except TimeoutError:
            if timeout.expired():
                raise Overdue from None
            raise
        finally:
            self._timeout = None

    def _reschedule(self) -> None:
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(self._deadline)


def run_here(coroutine: Coroutine[Any, Any, object]) -> None:
    """Run epoch logic on this thread. It never suspends, because its only waits are `_block_on_loop`."""
    with contextlib.suppress(StopIteration):
        coroutine.send(None)
        raise RuntimeError("the epoch logic awaited something outside the loop")
