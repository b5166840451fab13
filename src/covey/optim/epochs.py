"""One peer's way through a run: count batches, close an epoch when it is due, and apply its result. No torch here.

The methods that a trainer calls are coroutines, but they wait only through `on_loop`. The Optimizer hands in
an `on_loop` that blocks, so its model is touched only on the caller's thread; a simulator hands in one that awaits.
"""

import asyncio
import logging
import math

from covey.averaging.membership.roster import Roster
from covey.averaging.report import RoundReport
from covey.errors import NonFiniteError, OriginError, TooSlowError, ZeroWeightError
from covey.net import Host, PeerID
from covey.optim.auxiliary import assist
from covey.optim.catching_up import Follower
from covey.optim.closer import Closer
from covey.optim.company import Company
from covey.optim.ending import Ending
from covey.optim.errand import OnLoop
from covey.optim.origins import Provenance, new_origin, prevailing
from covey.optim.progress import Activity, Fault, Progress, Stamp
from covey.optim.roles import EpochOptions, Trainee
from covey.optim.screening import Usual
from covey.optim.timing import Timing
from covey.optim.waiting import Waiting
from covey.utils.concurrency.tasks import Tasks

logger = logging.getLogger(__name__)

_SETBACKS = NonFiniteError, TooSlowError, ZeroWeightError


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
        self._waiting = Waiting(self._company, options)
        self._timing = Timing(self._company, self._waiting, options)
        self._closer = Closer(self._company, self._waiting, trainee, options, self._tasks, on_loop)
        self._follower = Follower(host, self._company, self._closer, trainee, options, on_loop)
        self.ending = Ending(self._company, self._waiting, self._closer, self._follower, trainee, options, on_loop)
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

    async def join(self, digest: bytes, *, auxiliary: bool = False) -> None:
        """Meet the run, and take the last place in its queue. Raise `MismatchError` if its settings are not ours."""
        await self._on_loop(lambda: self._roster.changed.until(lambda: self._roster.is_synced))
        self._company.check_settings()
        if auxiliary:
            self._publish(is_auxiliary=True)
            await self._on_loop(self._start_assisting)
            return
        arrivals = [other.stamp.arrival for other in self._company.others() if other.stamp.arrival is not None]
        await self._closer.visit_buckets()
        first = Stamp(arrival=max(arrivals, default=-1) + 1)
        self._closer.become(first.revised(digest, origin=new_origin(self._options.run_id, digest), revision=0))
        self._closer.ancestry.begin(self.stamp)
        self._waiting.begin_batch()

    def provenance(self, stamp: Stamp) -> Provenance:
        return Provenance(
            self._options.run_id, stamp.origin, stamp.first_epoch, stamp.samples, self._closer.claimant.usual
        )

    async def start_over(self, epoch: int, digest: bytes) -> None:
        """The program has changed the state. Unless it was untrained, it stays one of this run's, and gains nothing."""
        await self.abandon()
        if self.stamp.samples or not self.stamp.history:
            self._closer.become(self.stamp.revised(digest, epoch=epoch))
        else:
            await self.restore(epoch, digest, None, self.stamp.generation)

    async def restore(
        self, epoch: int, digest: bytes, saved: Provenance | None, generation: int, *, imposes: bool = False
    ) -> None:
        """The state is a checkpoint's. That of another run, or one that does not say, is a new start for this run."""
        await self.abandon()
        options = self._options
        guess = epoch * (options.target_batch_size or options.inner_steps or 1)
        origin, first_epoch = new_origin(options.run_id, digest), epoch
        if saved and saved.run_id == options.run_id:
            origin, first_epoch = saved.origin, saved.first_epoch
        if imposes and (sides := self._company.sides()) and not (best := prevailing(sides).best).is_untrained:
            origin, first_epoch = best.origin, best.first_epoch  # So that the run's peers take it for a rollback.
        lineage = {"origin": origin, "first_epoch": first_epoch, "samples": saved.samples if saved else guess}
        self._closer.become(self.stamp.revised(digest, epoch=epoch, generation=generation, **lineage))
        self._closer.ancestry.begin(self.stamp)
        self._closer.claimant.start_from(saved.usual if saved else Usual(), is_own_state=True)
        self._publish(fault=Fault.NONE)
        self.ending.reconsider()

    def resume_counting(self, steps: int, samples: int) -> None:
        """The checkpoint was taken some local steps into an epoch."""
        self._publish(steps=steps, samples_accumulated=samples)

    def save_before_rollback(self) -> None:
        self._follower.save_if_abandoned(b"", "it rolls the run back")

    async def step(self, batch_size: int, samples_per_second: float) -> None:
        """Count a batch, unless it was computed on outdated weights; then close the epoch if it is due."""
        self._company.check_settings()
        if self._is_away():
            self._trainee.discard()
            self._waiting.begin_batch()
            return
        batch_seconds, pace = batch_size / samples_per_second, self._waiting.end_batch()
        if self.is_behind:
            self._publish(samples_per_second=samples_per_second, batch_seconds=pace)
        try:
            is_counted = not (await self._collect_interrupted_round() or await self.catch_up() or self.ending.is_over)
            self._waiting.note_batch(is_counted=is_counted)
            if is_counted:
                self._trainee.accumulate(batch_size)
                self._company.count(batch_size, samples_per_second, pace)
                await self._advance(batch_seconds)
            await self._closer.visit_buckets()
            if self._closer.is_idle and not self.ending.is_over and self._timing.should_ask_ahead(batch_seconds):
                await self._closer.ask(self._timing.patience(batch_seconds))
        except _SETBACKS as error:
            await self.recover(error)
        self._waiting.begin_batch()

    def drop_batches(self) -> None:
        self._trainee.discard()
        self._publish(samples_accumulated=0, steps=0)

    async def catch_up(self) -> bool:
        """Reach the best state in the swarm, or the run's end, and return whether ours changed."""
        before = self.stamp
        await self._check_origin()
        if self.is_behind and not self.ending.is_due:
            await self.abandon()
            await self._follower.catch_up(self._closer.replay)
            self.ending.reconsider()
        if self._roster.status.activity is Activity.PAUSED:
            self._publish(activity=Activity.TRAINING)
        await self.end_if_due()
        self._waiting.begin_batch()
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
        except _SETBACKS as error:
            await self.recover(error)

    async def abandon(self) -> None:
        """Stop whatever runs in the background. A round that has got too far for that is applied."""
        await self._closer.abandon()

    async def recover(self, error: NonFiniteError | TooSlowError | ZeroWeightError) -> None:
        if isinstance(error, NonFiniteError):
            await self._recover_from_poison(error)
            await self.catch_up()
            return
        if isinstance(error, ZeroWeightError):  # The screen has left out every member.
            verdict = self._closer.claimant.verdict_alone()
            self._closer.claimant.accept(verdict)
            self._trainee.reject(verdict.fault)
            self._closer.become(self.stamp)
            return
        logger.warning("This peer drops its batches for the next %.0f s: %s", error.retry_after, error)
        self._away_until = self._now() + error.retry_after
        self._closer.become(self.stamp)
        self._publish(activity=Activity.AWAY)

    async def _check_origin(self) -> None:
        if (side := self._company.rival_to_yield_to()) is None:
            if self._roster.status.fault is Fault.ORIGIN:
                self._publish(fault=Fault.NONE)
            return
        ours = self._company.sides()[self.stamp.origin]
        await self.abandon()
        self._publish(fault=Fault.ORIGIN)
        place = self._trainee.save_abandoned() if self._closer.ancestry.has_training_beyond(b"") else None
        raise OriginError(
            f"this peer's state is from another run, or another start, than that of run '{self._options.run_id}', "
            f"and both have real training. The run has {side}; this side has {ours._replace(size=ours.size or 1)}. "
            + (f"This peer's state is saved in {place}. " if place else "")
            + "To join the run, start again without this state; to train it on, use another run_id; to make all "
            "peers take it in place of theirs, pass its checkpoint to roll_back()"
        )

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
        self._tasks.spawn(assist(self._company, self._trainee, self._options))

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
