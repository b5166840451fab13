"""One peer's way through a run: count batches, close an epoch when it is due, and apply its result. No torch here.

The methods that a trainer calls are coroutines, but they wait only through `on_loop`. The Optimizer hands in
an `on_loop` that blocks, so its model is touched only on the caller's thread; a simulator hands in one that awaits.
"""

import asyncio
import logging
import math

from covey.averaging.report import RoundReport
from covey.averaging.roster import Roster
from covey.errors import NonFiniteError, TooSlowError
from covey.net import Host, PeerID
from covey.optim.auxiliary import assist
from covey.optim.catching_up import Follower
from covey.optim.closer import Closer
from covey.optim.company import Company
from covey.optim.ending import Ending
from covey.optim.errand import OnLoop
from covey.optim.progress import Activity, Progress, Stamp
from covey.optim.roles import EpochOptions, Trainee
from covey.optim.timing import Timing
from covey.utils.tasks import Tasks

logger = logging.getLogger(__name__)


class Epochs:
    """Make it on the loop."""

    def __init__(
        self, host: Host, roster: Roster[Progress], trainee: Trainee, options: EpochOptions, on_loop: OnLoop
    ) -> None:
        self._roster, self._trainee, self._options, self._on_loop = roster, trainee, options, on_loop
        self._now = asyncio.get_running_loop().time
        self._tasks = Tasks()
        self.company = self._company = Company(roster, options)
        self._publish = self._company.publish
        self._timing = Timing(self._company, options)
        self._follower = Follower(host, self._company, trainee, options, on_loop)
        self._closer = Closer(self._company, trainee, options, self._follower.results, self._tasks, on_loop)
        self.ending = Ending(self._company, self._closer, self._follower, trainee, options, on_loop)
        self.journal = self._closer.journal
        self._away_until = -math.inf

    async def aclose(self) -> None:
        self._follower.close()
        await self._tasks.aclose()

    @property
    def stamp(self) -> Stamp:
        return self._company.stamp

    @property
    def last_round(self) -> dict[PeerID, int]:
        return self._closer.last_round

    @property
    def last_report(self) -> RoundReport | None:
        return self._closer.last_report

    @property
    def is_exchanging(self) -> bool:
        """Whether a round that has our data has yet to be collected."""
        return self._closer.is_exchanging

    @property
    def is_behind(self) -> bool:
        return not self.is_exchanging and self._company.is_behind()

    @property
    def open_counts(self) -> tuple[int, int]:
        """Our steps and samples since the last result, set aside or not."""
        status = self._roster.status
        counts = [status, self._closer.offered] if status.has_offered else [status]
        return sum(part.steps for part in counts), sum(part.samples_accumulated for part in counts)

    async def join(self, history: bytes, *, auxiliary: bool = False) -> None:
        """Meet the run, and take the last place in its queue. Raise `MismatchError` if its settings are not ours."""
        await self._on_loop(lambda: self._roster.changed.until(lambda: self._roster.is_synced))
        self._company.check_settings()
        if auxiliary:
            self._publish(is_auxiliary=True)
            await self._on_loop(self._start_assisting)
            return
        arrivals = [other.stamp.arrival for other in self._company.others() if other.stamp.arrival is not None]
        await self._closer.visit_buckets()
        self._closer.become(Stamp(0, history, 0, max(arrivals, default=-1) + 1))

    async def start_over(
        self, epoch: int, history: bytes, *, generation: int | None = None, steps: int = 0, samples: int = 0
    ) -> None:
        """The state was set from outside, as from a checkpoint that was taken some steps into an epoch."""
        await self.abandon()
        total, before = epoch * (self._options.target_batch_size or 0), self.stamp
        generation = before.generation if generation is None else generation
        history += generation.to_bytes(8) if generation else b""
        self._closer.become(Stamp(epoch, history, total, before.arrival, before.revision + 1, generation=generation))
        self._publish(steps=steps, samples_accumulated=samples)

    async def step(self, batch_size: int, samples_per_second: float) -> None:
        """Count a batch, unless it was computed on outdated weights; then close the epoch if it is due."""
        self._company.check_settings()
        if self._is_away():
            self._trainee.discard()
            return
        batch_seconds = batch_size / samples_per_second
        try:
            if not await self._collect_interrupted_round() and not await self.catch_up() and not self.ending.is_over:
                self._trainee.accumulate(batch_size)
                self._company.count(batch_size, samples_per_second)
                await self._advance(batch_seconds)
            await self._closer.visit_buckets()
            if self._closer.is_idle and not self.ending.is_over and self._timing.should_ask_ahead(batch_seconds):
                await self._closer.ask(self._timing.patience(batch_seconds))
        except (NonFiniteError, TooSlowError) as error:
            await self.recover(error)

    def drop_batches(self) -> None:
        self._trainee.discard()
        self._publish(samples_accumulated=0, steps=0)

    async def catch_up(self) -> bool:
        """Reach the best state in the swarm, or the run's end, and return whether ours changed."""
        before = self.stamp
        if self.is_behind and not self.ending.is_due:
            await self.abandon()
            await self._follower.catch_up(self._closer.replay, self._closer.become)
        if self._roster.status.activity is Activity.PAUSED:
            self._publish(activity=Activity.TRAINING)
        await self.end_if_due()
        return self.stamp != before

    async def end_if_due(self) -> None:
        if self.ending.is_due and not (self.ending.is_over and self.stamp.is_final):
            await self.flush()
            await self.abandon()
            await self.ending.conclude()

    async def pause(self) -> None:
        await self.flush()
        await self.abandon()
        self._publish(activity=Activity.PAUSED)

    async def hand_over(self) -> None:
        """Once paused: stay for as long as the others need us."""
        await self._on_loop(lambda: self._roster.changed.until(lambda: not self._company.is_needed()))

    async def flush(self) -> None:
        """Wait for whatever runs in the background, and apply it."""
        try:
            await self._closer.flush()
        except (NonFiniteError, TooSlowError) as error:
            await self.recover(error)

    async def abandon(self) -> None:
        """Stop whatever runs in the background. A round that has got too far for that is applied."""
        await self._closer.abandon()

    async def recover(self, error: NonFiniteError | TooSlowError) -> None:
        if isinstance(error, NonFiniteError):
            await self._recover_from_poison(error)
            await self.catch_up()
            return
        logger.warning("This peer drops its batches for the next %.0f s: %s", error.retry_after, error)
        self._away_until = self._now() + error.retry_after
        self._closer.become(self.stamp)
        self._publish(activity=Activity.AWAY)

    async def _advance(self, batch_seconds: float) -> None:
        await self._closer.collect()
        if self._timing.is_due():
            await self._closer.flush()
            is_open = self._timing.is_due() and not self.is_behind and not self.ending.is_due
            if is_open and await self._has_company(batch_seconds):
                await self._closer.send()
                if self.stamp.epoch + 1 == self._options.max_epochs:  # No later batch would count.
                    await self._closer.flush()
            await self.catch_up()
        else:
            await self.end_if_due()

    async def _collect_interrupted_round(self) -> bool:
        """Ctrl-C has left it behind, and it may share its tensors with the next batch. Return whether it counted."""
        before = self.stamp
        if self.is_exchanging and not self._options.overlaps:
            await self._closer.flush()
        return self.stamp != before

    async def _has_company(self, batch_seconds: float) -> bool:
        """Local steps lose nothing by going on, so they do while a straggler finishes its batch."""
        if not self._timing.may_train_on():
            return True
        if not self._closer.has_asked or self._roster.status.activity is not Activity.CLOSING:
            patience = self._timing.patience(batch_seconds)
            closing = await self._closer.ask(patience)
            self._publish(activity=Activity.CLOSING)
            await self._on_loop(lambda: closing.errand.wait(lambda: closing.has_group, patience))
        return self._closer.has_group

    async def _start_assisting(self) -> None:
        self._tasks.spawn(assist(self._company, self._trainee))

    def _is_away(self) -> bool:
        """Following the run would take the slow link as long as being in it, so we wait until it may have changed."""
        if self._roster.status.activity is not Activity.AWAY:
            return False
        if self._now() < self._away_until and self._company.others() and not self.ending.is_due:
            return True
        self._publish(activity=Activity.TRAINING)
        return False

    async def _recover_from_poison(self, error: NonFiniteError) -> None:
        await self.abandon()
        self._publish(activity=Activity.TRAINING)
        if self._trainee.recover():
            logger.warning("Dropped this peer's gradients of epoch %d: %s", self.stamp.epoch, error)
            self._closer.become(self.stamp)
        elif any(other.stamp.history for other in self._company.others()):
            logger.warning("This peer's weights hold NaN or infinity, so it will load another peer's")
            self._closer.become(Stamp())
        else:
            self._closer.become(self.stamp)
            raise NonFiniteError("the model's weights hold NaN or infinity, and no other peer has a copy") from error
