"""One peer's way through a run: count batches, close an epoch when it is due, and catch up when it is behind."""

import contextlib
import logging
import math

import msgspec

from covey.errors import NonFiniteError, OriginError, TooSlowError, ZeroWeightError
from covey.net.frames import Count, Token
from covey.run.config import RunConfig
from covey.run.foreground.catch_up import CatchUp, SaveAbandoned
from covey.run.foreground.epochs import EpochState
from covey.run.foreground.termination import Termination
from covey.run.progress import Activity, Fault, prevailing
from covey.run.screening import Baseline
from covey.run.service import RunService
from covey.run.version import Version, new_origin
from covey.run.vitals import UPDATE

logger = logging.getLogger(__name__)

_SETBACKS = NonFiniteError, TooSlowError, ZeroWeightError


class Provenance(msgspec.Struct, frozen=True):
    """What a checkpoint says about the training behind it."""

    run_id: str
    origin: Token
    first_epoch: Count
    samples: Count
    baseline: Baseline = msgspec.field(name="usual")  # Its key in stored checkpoints.


class Participant:
    def __init__(self, run: RunService, save_abandoned: SaveAbandoned) -> None:
        self._run, self._learner, self._save_abandoned = run, run.learner, save_abandoned
        self._membership, self._timing, self._publish = run.membership, run.timing, run.membership.publish
        self.epochs = EpochState(run)
        self._catch_up = CatchUp(run, self.epochs, save_abandoned)
        self.termination = Termination(run, self.epochs, self._catch_up)
        self._away_until = self._beat_at = -math.inf

    @property
    def _config(self) -> RunConfig:
        return self._membership.config

    @property
    def version(self) -> Version:
        return self._membership.version

    @property
    def is_behind(self) -> bool:
        return not self.epochs.is_exchanging and self._membership.is_behind()

    @property
    def open_counts(self) -> tuple[int, int]:
        """Our steps and samples since the last result, set aside or not."""
        status = self._membership.status
        counts = [status, self.epochs.offered] if status.has_offered else [status]
        return sum(part.steps for part in counts), sum(part.samples_accumulated for part in counts)

    @property
    def is_in_last_batch(self) -> bool:
        """Whether the batch under way is going to close the epoch, with a group that stands."""
        is_training = self._membership.status.activity is Activity.TRAINING and not self.is_behind
        return self.epochs.is_idle and self.epochs.has_standing_group and is_training and self._timing.is_last_batch()

    @property
    def needs_a_call(self) -> bool:
        """Whether `idle` would now catch up, close the epoch or end the run."""
        status = self._membership.status
        has_work = self.is_behind or (status.is_idle and self._timing.is_due())
        return self.termination.is_due or (has_work and status.activity is not Activity.AWAY)

    def join(self, digest: bytes) -> None:
        """Enter the run with the state of this hash. Raise `MismatchError` if the run's settings are not ours."""
        self._membership.check_settings()
        if self._config.auxiliary:
            self._publish(is_auxiliary=True)
            self._run.wait(self._run.rounds.start_assisting)
            return
        arrivals = [other.version.arrival for other in self._membership.others() if other.version.arrival is not None]
        self.epochs.visit_groups()
        first = Version(arrival=max(arrivals, default=-1) + 1)
        self.epochs.restart(first.revised(digest, origin=new_origin(self._config.run_id, digest), revision=0))
        self._run.ancestry.begin(self.version)
        self._timing.begin_batch()

    def step(self, batch_size: int, samples_per_second: float) -> None:
        """Count a batch, unless it was computed on outdated weights. Then close the epoch if it is due."""
        membership, timing, epochs = self._membership, self._timing, self.epochs
        membership.check_settings()
        if self._is_away():
            self._learner.discard()
            timing.begin_batch()
            return
        batch_seconds, pace = batch_size / samples_per_second, timing.end_batch()
        if self.is_behind:
            self._publish(samples_per_second=samples_per_second, batch_seconds=pace)
        try:
            is_counted = not (self._collect_interrupted_round() or self.catch_up() or self.termination.is_over)
            timing.note_batch(is_counted=is_counted)
            if is_counted:
                self._accumulate(batch_size)
                membership.count(batch_size, samples_per_second, pace)
                self._close_epoch_if_due(batch_seconds)
                membership.announce_count()
            epochs.visit_groups()
        except _SETBACKS as error:
            self.recover(error)
        timing.begin_batch()

    def _accumulate(self, batch_size: int) -> None:
        with contextlib.ExitStack() as on_failure:
            if not self._config.mode.takes_local_steps:  # Some of the gradients would hold this batch, and others not.
                on_failure.callback(self.drop_batches)
            self._learner.accumulate(batch_size)
            on_failure.pop_all()

    def idle(self) -> None:
        """Call it again and again while the program waits for its data, and then call `stop_idling`.

        The batches that we have counted go into the epoch's round. Without any, nobody is to wait for us.
        """
        membership = self._membership
        membership.check_settings()
        self._publish(is_idle=True)
        if self._is_away():
            return
        try:
            if self.is_behind:
                self.catch_up()
            self._close_epoch_if_due(None)
            self.epochs.visit_groups()
        except _SETBACKS as error:
            self.recover(error)
        status = membership.status
        if status.steps or status.has_offered or self.epochs.is_exchanging:
            if self._run.now() - self._beat_at >= membership.heartbeat_seconds:  # Or we would count as stopped.
                self._beat_at = self._run.now()
                membership.send_heartbeat()
        elif status.activity is Activity.TRAINING and not self.termination.is_over:
            self.pause(is_idle=True)

    def stop_idling(self, *, has_batch: bool) -> None:
        """Then `catch_up`. A batch that began during a round without us would be dropped, so it waits for that."""
        if has_batch and self._membership.status.activity is Activity.PAUSED:
            self._run.wait_while(self._timing.patience_for_a_round)
        self._publish(is_idle=False)

    def _close_epoch_if_due(self, batch_seconds: float | None) -> None:
        """`batch_seconds` is None if there is no batch to go on with."""
        self.epochs.collect()
        if not self._timing.is_due():
            self.end_if_due()
            return
        self.epochs.flush()  # A delayed round of the epoch before.
        is_open = self._timing.is_due() and not self.is_behind and not self.termination.is_due
        if is_open and (batch_seconds is None or not self._timing.may_train_on() or self._has_group(batch_seconds)):
            self.epochs.send()
            if self.version.epoch + 1 == self._config.max_epochs:  # No later batch would count.
                self.epochs.flush()
        self.catch_up()

    def catch_up(self) -> bool:
        """Reach the best state in the swarm, or the run's end, and return whether ours changed."""
        before = self.version
        self._check_origin()
        if self.is_behind and not self.termination.is_due:
            self.epochs.abandon()
            self._catch_up.run()
            self.termination.reconsider()
        if self._membership.status.activity is Activity.PAUSED:
            self._publish(activity=Activity.TRAINING)
        self.end_if_due()
        self._timing.begin_batch()
        return self.version != before

    def end_if_due(self) -> None:
        if self.termination.is_due and not (self.termination.is_over and self.version.is_final):
            self.flush()
            self.epochs.abandon()
            self.termination.conclude()

    def pause(self, *, is_idle: bool = False) -> None:
        self.flush()
        self.epochs.abandon()
        self._publish(activity=Activity.PAUSED, is_idle=is_idle)

    def hand_over(self) -> None:
        """Once paused: stay for as long as the others need our state."""
        self._run.wait_until(lambda: not self._membership.is_needed())

    def flush(self) -> None:
        try:
            self.epochs.flush()
        except _SETBACKS as error:
            self.recover(error)

    def drop_batches(self) -> None:
        self._learner.discard()
        self._publish(samples_accumulated=0, steps=0)

    def provenance(self, version: Version) -> Provenance:
        baseline = self._run.screener.baseline
        return Provenance(self._config.run_id, version.origin, version.first_epoch, version.samples, baseline)

    def start_over(self, epoch: int, digest: bytes) -> None:
        """The program has changed the state. Unless it was untrained, it stays one of this run's, and gains nothing."""
        self.epochs.abandon()
        if self.version.samples or not self.version.history:
            self.epochs.restart(self.version.revised(digest, epoch=epoch))
        else:
            self.restore(epoch, digest, None, self.version.generation)

    def restore(
        self, epoch: int, digest: bytes, saved: Provenance | None, generation: int, *, imposes: bool = False
    ) -> None:
        """The state is a checkpoint's. That of another run, or one that does not say, is a new start for this run."""
        self.epochs.abandon()
        config = self._config
        guess = epoch * (config.target_batch_size or config.mode.inner_steps or 1)
        origin, first_epoch = new_origin(config.run_id, digest), epoch
        if saved and saved.run_id == config.run_id:
            origin, first_epoch = saved.origin, saved.first_epoch
        if imposes and (sides := self._membership.sides()) and not (best := prevailing(sides).best).is_untrained:
            origin, first_epoch = best.origin, best.first_epoch  # So that the run's peers take it for a rollback.
        lineage = {"origin": origin, "first_epoch": first_epoch, "samples": saved.samples if saved else guess}
        self.epochs.restart(self.version.revised(digest, epoch=epoch, generation=generation, **lineage))
        self._run.ancestry.begin(self.version)
        self._run.screener.start_from(saved.baseline if saved else Baseline(), is_own_state=True)
        self._publish(fault=Fault.NONE)
        self.termination.reconsider()

    def resume_counting(self, steps: int, samples: int) -> None:
        """The checkpoint was taken some local steps into an epoch."""
        self._publish(steps=steps, samples_accumulated=samples)

    def save_before_rollback(self) -> None:
        self._catch_up.save_if_abandoned(b"", "it rolls the run back")

    def recover(self, error: NonFiniteError | TooSlowError | ZeroWeightError) -> None:
        if isinstance(error, NonFiniteError):
            self._run.log.vitals.note_numbers([], [UPDATE])
            self._run.log.vitals.note_numbers([UPDATE], [])  # It has been dropped.
            self._recover_from_non_finite(error)
            self.catch_up()
            return
        if isinstance(error, ZeroWeightError):  # The screen has left out every member.
            verdict = self._run.screener.verdict_alone()
            self._run.screener.accept(verdict)
            self._learner.reject(verdict.fault)
            self.epochs.restart(self.version)
            return
        logger.warning("This peer drops its batches for the next %.0f s: %s", error.retry_after, error)
        self._away_until = self._run.now() + error.retry_after
        self.epochs.restart(self.version)
        self._publish(activity=Activity.AWAY)

    def _check_origin(self) -> None:
        if (side := self._membership.rival_to_yield_to()) is None:
            if self._membership.status.fault is Fault.ORIGIN:
                self._publish(fault=Fault.NONE)
            return
        ours = self._membership.sides()[self.version.origin]
        self.epochs.abandon()
        self._publish(fault=Fault.ORIGIN)
        place = self._save_abandoned() if self._run.ancestry.has_training_beyond(b"") else None
        raise OriginError(
            f"this peer's state is from another run, or another start, than that of run '{self._config.run_id}', "
            f"and both have real training. The run has {side}; this side has {ours._replace(size=ours.size or 1)}. "
            + (f"This peer's state is saved in {place}. " if place else "")
            + "To join the run, start again without this state; to train it on, use another run_id; to make all "
            "peers take it in place of theirs, pass its checkpoint to roll_back()"
        )

    def _collect_interrupted_round(self) -> bool:
        """Ctrl-C has left it behind, and it may share its tensors with the next batch. Return whether it counted."""
        before = self.version
        if self.epochs.is_exchanging and not self._config.mode.overlaps:
            self.epochs.flush()
        return self.version != before

    def _has_group(self, batch_seconds: float) -> bool:
        """Local steps lose nothing by going on, so they do while a straggler finishes its batch."""
        round_ = self._run.rounds.of_epoch
        if round_ is None or self._membership.status.activity is not Activity.CLOSING:
            patience = self._timing.patience(batch_seconds)
            round_ = asked = self.epochs.ask(patience)
            self._publish(activity=Activity.CLOSING)
            self._run.wait(lambda: asked.wait(lambda: asked.has_group, patience))
        return round_.has_group

    def _is_away(self) -> bool:
        """Following the run would take the slow link as long as being in it, so we wait until it may have changed."""
        if self._membership.status.activity is not Activity.AWAY:
            return False
        if self._run.now() < self._away_until and self._membership.others() and not self.termination.is_due:
            return True
        self._publish(activity=Activity.TRAINING)
        return False

    def _recover_from_non_finite(self, error: NonFiniteError) -> None:
        self.epochs.abandon()
        self._publish(activity=Activity.TRAINING)
        if self._learner.recover():
            logger.warning("Dropped this peer's gradients of epoch %d: %s", self.version.epoch, error)
            self.epochs.restart(self.version)
        elif any(other.version.history for other in self._membership.others()):
            logger.warning("This peer's weights hold NaN or infinity, so it will load another peer's")
            self.epochs.restart(Version())
        else:
            self.epochs.restart(self.version)
            raise NonFiniteError("the model's weights hold NaN or infinity, and no other peer has a copy") from error
