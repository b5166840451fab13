"""One peer's way through a run: count batches, close an epoch when it is due, and apply its result. No torch here.

The methods that a trainer calls are coroutines, but they wait only through `on_loop`. The Optimizer hands in
an `on_loop` that blocks, so its model is touched only on the caller's thread; a simulator hands in one that awaits.
"""

import asyncio
import logging
import math

from covey.averaging.report import RoundReport
from covey.averaging.roster import Roster
from covey.averaging.runner import EvictedError
from covey.averaging.workload import Outcome
from covey.errors import AveragingError, GroupingError, NonFiniteError, TooSlowError
from covey.net import Host, PeerID
from covey.optim.auxiliary import assist
from covey.optim.catching_up import Follower
from covey.optim.closing import Closing
from covey.optim.company import Company
from covey.optim.drift import DriftRepair
from covey.optim.errand import OnLoop
from covey.optim.progress import Activity, Progress, Stamp
from covey.optim.roles import EpochOptions, Trainee
from covey.optim.rotation import WHOLE_RUN, bucket_of
from covey.optim.timing import Timing
from covey.utils.tasks import Tasks

logger = logging.getLogger(__name__)


class Epochs:
    """Make it on the loop."""

    def __init__(
        self, host: Host, roster: Roster[Progress], trainee: Trainee, options: EpochOptions, on_loop: OnLoop
    ) -> None:
        self.last_round: dict[PeerID, int] = {}
        self.last_report: RoundReport | None = None
        self._roster, self._trainee, self._options, self._on_loop = roster, trainee, options, on_loop
        self._now = asyncio.get_running_loop().time
        self._tasks = Tasks()
        self._company = Company(roster, options.run_id, options.matchmaking_time)
        self._publish = self._company.publish
        self._timing = Timing(self._company, options)
        self._follower = Follower(host, self._company, trainee, options, on_loop)
        self._drift = DriftRepair(self._company, trainee, options, self._tasks, on_loop)
        self._closing: Closing | None = None
        self._buckets: list[str] = []
        self._offered = Progress()  # Its counts are those of the batches that are set aside.
        self._away_until = -math.inf

    async def aclose(self) -> None:
        self._follower.close()
        await self._tasks.aclose()

    @property
    def stamp(self) -> Stamp:
        return self._company.stamp

    @property
    def is_exchanging(self) -> bool:
        """Whether a round that has our data has yet to be collected."""
        return self._closing is not None and self._closing.is_triggered

    @property
    def is_behind(self) -> bool:
        return not self.is_exchanging and self._company.is_behind()

    @property
    def open_counts(self) -> tuple[int, int]:
        """Our steps and samples since the last result, set aside or not."""
        status = self._roster.status
        counts = [status, self._offered] if status.has_offered else [status]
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
        await self._visit_buckets()
        self._become(Stamp(0, history, 0, max(arrivals, default=-1) + 1))

    async def start_over(self, epoch: int, history: bytes, *, steps: int = 0, samples: int = 0) -> None:
        """The state was set from outside, as from a checkpoint that was taken some steps into an epoch."""
        await self.abandon()
        total = epoch * (self._options.target_batch_size or 0)
        self._become(Stamp(epoch, history, total, self.stamp.arrival, self.stamp.revision + 1))
        self._publish(steps=steps, samples_accumulated=samples)

    async def step(self, batch_size: int, samples_per_second: float) -> None:
        """Count a batch, unless it was computed on outdated weights; then close the epoch if it is due."""
        self._company.check_settings()
        if self._is_away():
            self._trainee.discard()
            return
        batch_seconds = batch_size / samples_per_second
        try:
            if not await self.catch_up():
                self._trainee.accumulate(batch_size)
                self._company.count(batch_size, samples_per_second)
                await self._advance(batch_seconds)
            await self._visit_buckets()
            if not self._closing and not self._drift.is_running and self._timing.should_ask_ahead(batch_seconds):
                await self._ask(batch_seconds)
        except NonFiniteError as error:
            await self._recover_from_poison(error)
            await self.catch_up()
        except TooSlowError as error:
            logger.warning("This peer drops its batches for the next %.0f s: %s", error.retry_after, error)
            self._away_until = self._now() + error.retry_after
            self._become(self.stamp)
            self._publish(activity=Activity.AWAY)

    def drop_batches(self) -> None:
        self._trainee.discard()
        self._publish(samples_accumulated=0, steps=0)

    async def catch_up(self) -> bool:
        """Reach the best state in the swarm, and return whether ours changed."""
        if not self.is_behind:
            return False
        await self.abandon()
        before = self.stamp
        await self._follower.catch_up(self._replay, self._become)
        return self.stamp != before

    async def flush(self) -> None:
        """Wait for whatever runs in the background, and apply it."""
        while self.is_exchanging:
            await self._collect(wait=True)
        await self._drift.finish(wait=True)

    async def abandon(self) -> None:
        """Stop whatever runs in the background. A round that has got too far for that is applied."""
        if self._closing:
            await self._on_loop(self._closing.errand.cancel)
            await self._collect(wait=True, goes_on=False)
        await self._drift.cancel()

    async def _advance(self, batch_seconds: float) -> None:
        await self._collect(wait=False)
        await self._drift.finish(wait=False)
        if not self._timing.is_due():
            return
        await self.flush()
        if self._timing.is_due() and not self.is_behind and await self._has_company(batch_seconds):
            await self._send()
        await self.catch_up()

    async def _has_company(self, batch_seconds: float) -> bool:
        """Local steps lose nothing by going on, so they do while a straggler finishes its batch."""
        if not self._timing.may_train_on():
            return True
        if self._closing is None or self._roster.status.activity is not Activity.CLOSING:
            closing, patience = await self._ask(batch_seconds), self._timing.patience(batch_seconds)
            self._publish(activity=Activity.CLOSING)
            await self._on_loop(lambda: closing.errand.wait(lambda: closing.has_group, patience))
        return self._closing is not None and self._closing.has_group

    async def _ask(self, batch_seconds: float = 0.0, weight: float | None = None) -> Closing:
        """See to it that we are looking for a group, or have one. With a `weight`, let the data go."""
        await self._visit_buckets()

        async def ask() -> Closing:
            if self._closing is None or self._closing.is_over:
                rotates, lead = self._buckets[0] != WHOLE_RUN, self._timing.patience(batch_seconds)
                self._closing = Closing(
                    self._company, self._trainee, self._options, self._tasks, rotates=rotates, lead=lead
                )
            if weight is not None:
                self._closing.trigger(weight)
            return self._closing

        return await self._on_loop(ask)

    async def _send(self, *, is_next_round: bool = False) -> None:
        status = self._roster.status
        if not status.has_offered and not is_next_round:
            self._follower.results.trim(self._company.others())
            self._trainee.set_aside()
            self._offered = status
            if self._options.overlaps:
                self._trainee.discard()
                self._publish(has_offered=True, samples_accumulated=0, steps=0)
        self._trainee.contribute(self.stamp)
        closing = await self._ask(weight=self._offered.samples_accumulated)
        if self._options.delays_round:
            return
        if closing.updates_in_background:
            await self._on_loop(lambda: closing.errand.wait(lambda: closing.has_result))
        if not (closing.updates_in_background and closing.has_result):
            await self._collect(wait=True)

    async def _collect(self, *, wait: bool, goes_on: bool = True) -> None:
        if (closing := self._closing) is None or not (wait or closing.errand.is_done):
            return
        outcome = await self._outcome_of(closing)
        if outcome is None:
            return
        self._company.note_absent(closing.absent(outcome))
        after = closing.after(outcome)
        if not closing.updates_in_background:
            self._trainee.update(outcome, self.stamp, after)
        has_drifted = self._apply(outcome, after, is_chained=not closing.rotates)
        self._publish(activity=Activity.TRAINING)
        if goes_on and after.phase:
            await self._send(is_next_round=True)
        elif goes_on and has_drifted and after.epoch % self._options.average_state_every == 0:
            await self._drift.start([s.member.id for s in outcome.seats if not s.auxiliary], rotates=closing.rotates)
            await self._drift.finish(wait=not self._options.delays_weights)

    async def _outcome_of(self, closing: Closing) -> Outcome | None:
        outcome = None
        try:
            if not closing.errand.is_done:
                await self._on_loop(closing.errand.wait)
            outcome = closing.errand.result()
        except TooSlowError:
            raise
        except AveragingError as error:
            if closing.is_triggered and not isinstance(error, GroupingError | EvictedError):
                raise
            if closing.is_triggered and not self._company.is_behind():
                logger.warning("Epoch %d stays open, and keeps its gradients: %s", self.stamp.epoch, error)
        finally:
            if closing.errand.is_done:
                self._closing = None
            if closing.is_triggered:
                self.last_report = closing.step.report or self.last_report
            if outcome is None:
                self._publish(activity=Activity.TRAINING)
        return outcome

    def _replay(self, outcome: Outcome) -> None:
        after = self.stamp.after(outcome, self._options.rounds_per_epoch)
        self._trainee.update(outcome, self.stamp, after)
        self._apply(outcome, after, is_chained=True)
        self._become(after)

    def _apply(self, outcome: Outcome, after: Stamp, *, is_chained: bool) -> bool:
        """Finish what `update` began, and return whether the members' weights had differed."""
        if is_chained:
            self._follower.results.add(self.stamp.key, outcome)
        if after.phase:
            self._trainee.restamp(after)
            self._publish(stamp=after)
            return False
        has_drifted = self._trainee.present()
        self.last_round = {seat.member.id: round(n) for seat, n in zip(outcome.seats, outcome.weights, strict=True)}
        if self._roster.status.has_offered:  # What has been counted since belongs to the next epoch.
            self._trainee.restamp(after)
            self._publish(stamp=after, has_offered=False, activity=Activity.TRAINING)
        else:
            self._become(after)
        return has_drifted

    async def _visit_buckets(self) -> None:
        """Being seen in the next epoch's bucket already makes its members wait for us."""
        if self._closing is None and not self._drift.is_running:
            me, population, size = self._roster.me.id, self._company.population(), self._options.group_size
            buckets = [bucket_of(me, self.stamp.epoch + ahead, population, size) for ahead in (0, 1)]
            if buckets != self._buckets:
                await self._on_loop(lambda: self._trainee.visit(buckets))
                self._buckets = buckets

    async def _start_assisting(self) -> None:
        self._tasks.spawn(assist(self._company, self._trainee, self._options))

    def _is_away(self) -> bool:
        """Following the run would take the slow link as long as being in it, so we wait until it may have changed."""
        if self._roster.status.activity is not Activity.AWAY:
            return False
        if self._now() < self._away_until and self._company.others():
            return True
        self._publish(activity=Activity.TRAINING)
        return False

    async def _recover_from_poison(self, error: NonFiniteError) -> None:
        await self.abandon()
        self._publish(activity=Activity.TRAINING)
        if self._trainee.recover():
            logger.warning("Dropped this peer's gradients of epoch %d: %s", self.stamp.epoch, error)
            self._become(self.stamp)
        elif any(other.stamp.history for other in self._company.others()):
            logger.warning("This peer's weights hold NaN or infinity, so it will load another peer's")
            self._become(Stamp())
        else:
            self._become(self.stamp)
            raise NonFiniteError("the model's weights hold NaN or infinity, and no other peer has a copy") from error

    def _become(self, stamp: Stamp) -> None:
        self._trainee.restamp(stamp)
        self._trainee.discard()
        activity = self._roster.status.activity
        activity = Activity.TRAINING if activity is Activity.AVERAGING else activity
        self._publish(stamp=stamp, activity=activity, samples_accumulated=0, steps=0, has_offered=False)
