"""When an epoch ends, who is waited for, and how a peer that is behind catches up. No torch here.

The methods that a trainer calls are coroutines, but they wait only through `on_loop`. The Optimizer hands in
an `on_loop` that blocks, so its model is touched only on the caller's thread; a simulator hands in one that awaits.
"""

import asyncio
import dataclasses
import logging
import math
from collections.abc import Awaitable, Callable, Collection
from typing import Protocol, TypeVar

from covey.averaging.roster import Roster
from covey.averaging.runner import EvictedError
from covey.averaging.sharing import Donor, Download, Snapshot
from covey.averaging.step import Step
from covey.averaging.workload import Outcome
from covey.errors import AveragingError, GroupingError, NonFiniteError, PeerError, StateError, TooSlowError
from covey.net import Host, PeerID
from covey.optim.company import Company
from covey.optim.progress import Activity, Progress, Stamp
from covey.optim.pursuit import Pursuit
from covey.optim.results import ResultLog, outcome_from, snapshot_of

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DOWNLOAD_TRIES = 5
_RETRY_SECONDS = 0.5
_SIGNS_OF_LIFE_PER_WINDOW = 4


class OnLoop(Protocol):
    async def __call__(self, work: Callable[[], Awaitable[T]], /) -> T: ...


class Trainee(Protocol):
    """The model's side. Coroutines run on the loop, and plain methods on the trainer's thread."""

    def accumulate(self, batch_size: int) -> None: ...

    def discard(self) -> None:
        """Forget the accumulated gradients."""

    def offer_gradients(self) -> None:
        """Make the accumulated gradients the input of the next round."""

    async def average_gradients(self, step: Step) -> Outcome: ...

    async def adopt_gradients(self, outcome: Outcome) -> None:
        """Take the result of a round that we were not in."""

    def update(self, stamp: Stamp) -> bool:
        """Step on the averaged gradients, becoming `stamp`. Return whether the members' weights had drifted apart."""

    async def average_weights(self, step: Step) -> None: ...

    def refresh_fingerprint(self) -> None: ...

    def has_finite_weights(self) -> bool: ...

    def restamp(self, stamp: Stamp) -> None: ...

    async def snapshot(self) -> Snapshot | None: ...

    def load(self, snapshot: Snapshot, instead_of: Stamp) -> Stamp | None:
        """Take all of a donor's state if it outranks ours, and return its stamp; or else change nothing."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpochOptions:
    run_id: str
    target_batch_size: int
    matchmaking_time: float = 15.0
    averaging_timeout: float
    load_state_timeout: float
    average_state_every: int = 1
    state_bytes: int = 0  # Roughly, to judge whether a download is worth several donors.


class Epochs:
    """One peer's way through a run. Make it on the loop."""

    def __init__(
        self, host: Host, roster: Roster[Progress], trainee: Trainee, options: EpochOptions, on_loop: OnLoop
    ) -> None:
        self.last_round: dict[PeerID, int] = {}
        self._host, self._roster, self._trainee, self._options, self._on_loop = host, roster, trainee, options, on_loop
        self._now = asyncio.get_running_loop().time
        self._company = Company(roster, options.run_id, options.matchmaking_time)
        self._publish = self._company.publish
        self._results = ResultLog()
        self._has_drifted = False
        self._away_until = -math.inf
        self._donor = Donor(host, options.run_id, roster.me, self._provide)

    def close(self) -> None:
        self._donor.close()

    @property
    def stamp(self) -> Stamp:
        return self._company.stamp

    @property
    def is_behind(self) -> bool:
        return self._company.is_behind()

    async def join(self, history: bytes) -> None:
        """Meet the run, and take the last place in its queue. Raise `MismatchError` if its settings are not ours."""
        await self._on_loop(lambda: self._roster.changed.until(lambda: self._roster.is_synced))
        self._company.check_settings()
        arrivals = [other.stamp.arrival for other in self._company.others() if other.stamp.arrival is not None]
        self._become(Stamp(0, history, 0, max(arrivals, default=-1) + 1))

    def start_over(self, epoch: int, history: bytes) -> None:
        """The state was set from outside, as from a checkpoint."""
        samples = epoch * self._options.target_batch_size
        self._become(Stamp(epoch, history, samples, self.stamp.arrival, self.stamp.revision + 1))

    async def step(self, batch_size: int, samples_per_second: float) -> None:
        """Count a batch, unless it was computed on outdated weights; then close the epoch if it is due."""
        self._company.check_settings()
        if self._is_away() or await self.catch_up():
            return
        self._trainee.accumulate(batch_size)
        samples = self._roster.status.samples_accumulated + batch_size
        self._publish(activity=Activity.TRAINING, samples_accumulated=samples, samples_per_second=samples_per_second)
        fellows = self._company.fellows()
        samples += sum(fellow.samples_accumulated for fellow in fellows)
        is_closing = any(fellow.activity in (Activity.CLOSING, Activity.AVERAGING) for fellow in fellows)
        if samples >= self._options.target_batch_size or is_closing:
            try:
                await self._close_epoch()
            except TooSlowError as error:
                logger.warning("This peer drops its batches for the next %.0f s: %s", error.retry_after, error)
                self._away_until = self._now() + error.retry_after
                self._become(self.stamp, Activity.AWAY)
                return
            finally:
                if self._roster.status.activity is not Activity.AWAY:
                    self._publish(activity=Activity.TRAINING)
            await self.catch_up()

    def _is_away(self) -> bool:
        """Following the run would take the slow link as long as being in it, so we wait until it may have changed."""
        return self._now() < self._away_until and bool(self._company.others())

    async def catch_up(self) -> bool:
        """Reach the best state in the swarm, and return whether ours changed."""
        if not self.is_behind:
            return False
        before, pursuit = self.stamp, Pursuit(self._company.lag())
        try:
            while self.is_behind:
                started = self._now()
                if pursuit.should_replay and await self._replay(pursuit.while_replaying):
                    pursuit.replayed(self._now() - started, self._company.lag())
                else:
                    await self._download(pursuit.while_downloading)
                    pursuit.downloaded(self._now() - started, self._company.lag())
        finally:
            self._publish(activity=Activity.TRAINING)
        return self.stamp != before

    async def _close_epoch(self) -> None:
        self._publish(activity=Activity.CLOSING)
        self._results.trim(self._company.others())
        self._trainee.offer_gradients()
        step = self._step(self._roster.status.samples_accumulated, self._company.awaited)
        step.may_time_out = lambda: not self._company.is_anyone_on_the_way()
        step.on_search = lambda: self._publish(activity=Activity.CLOSING)
        step.on_group = lambda: self._publish(activity=Activity.AVERAGING)
        try:
            outcome = await self._on_loop(lambda: self._take_part(step, self._trainee.average_gradients))
        except NonFiniteError as error:
            self._recover_from_poison(error)
            return
        except TooSlowError:
            raise
        except (GroupingError, EvictedError) as error:
            if not self.is_behind:
                logger.warning("Epoch %d stays open, and keeps its gradients: %s", self.stamp.epoch, error)
            return
        self._company.note_absent(step.absent)
        has_drifted = self._apply(outcome, Activity.TRAINING)
        if has_drifted and self.stamp.epoch % self._options.average_state_every == 0:
            await self._average_weights([seat.member.id for seat in outcome.seats])

    def _apply(self, outcome: Outcome, activity: Activity) -> bool:
        stamp = self.stamp.after(outcome)
        self._results.add(self.stamp.history, outcome)
        has_drifted = self._trainee.update(stamp)
        self.last_round = {seat.member.id: round(n) for seat, n in zip(outcome.seats, outcome.weights, strict=True)}
        self._become(stamp, activity)
        return has_drifted

    async def _average_weights(self, members: list[PeerID]) -> None:
        if not self._has_drifted:
            self._has_drifted = True
            logger.warning(
                "The peers' weights differ after the same steps, so they will be averaged whenever they do. That is "
                "usual on unlike hardware; otherwise, look for code that changes weights or rates outside step()"
            )
        step = self._step(1.0, lambda: [id_ for id_ in members if id_ in self._roster.members])
        try:
            await self._on_loop(lambda: self._take_part(step, self._trainee.average_weights))
            self._trainee.refresh_fingerprint()
        except NonFiniteError as error:
            self._recover_from_poison(error)
        except AveragingError as error:
            logger.warning("The peers' weights have drifted, and will be averaged after the next epoch: %s", error)

    def _step(self, weight: float, awaited: Callable[[], Collection[PeerID]]) -> Step:
        return Step(
            weight=weight,
            tag=self.stamp.history,
            deadline=self._now() + self._options.averaging_timeout,
            awaited=awaited,
            is_wanted=lambda: not self.is_behind,
        )

    async def _take_part(self, step: Step, average: Callable[[Step], Awaitable[T]]) -> T:
        with self._roster.changed.listening(step.changed.notify):
            return await self._while_moving(average(step))

    async def _while_moving(self, transfer: Awaitable[T]) -> T:
        """Await a transfer, and meanwhile show those who wait for us that we have not stopped."""
        loop, period = asyncio.get_running_loop(), max(self._options.matchmaking_time / _SIGNS_OF_LIFE_PER_WINDOW, 0.1)
        timer: asyncio.TimerHandle

        def show() -> None:
            nonlocal timer
            self._company.show_signs_of_life()
            timer = loop.call_later(period, show)

        timer = loop.call_later(period, show)
        try:
            return await transfer
        finally:
            timer.cancel()

    def _recover_from_poison(self, error: NonFiniteError) -> None:
        if self._trainee.has_finite_weights():
            logger.warning("Dropped this peer's gradients of epoch %d: %s", self.stamp.epoch, error)
            self._become(self.stamp)
        elif any(other.stamp.history for other in self._company.others()):
            logger.warning("This peer's weights hold NaN or infinity, so it will load another peer's")
            self._become(Stamp())
        else:
            self._become(self.stamp)
            raise NonFiniteError("the model's weights hold NaN or infinity, and no other peer has a copy") from error

    async def _replay(self, activity: Activity) -> bool:
        """Apply the result that follows our history, if a peer ahead has kept it."""

        async def fetch() -> Outcome | None:
            snapshot = await self._fetch(self.stamp.history, most_donors=2)
            if snapshot is None:
                return None
            outcome = outcome_from(snapshot)
            await self._trainee.adopt_gradients(outcome)
            return outcome

        if not self.stamp.history:
            return False
        self._publish(activity=activity)
        try:
            outcome = await self._on_loop(fetch)
        except (PeerError, AveragingError) as error:
            logger.debug("Could not apply the result of epoch %d: %s", self.stamp.epoch, error)
            return False
        if outcome:
            self._results.trim(self._company.others())
            self._apply(outcome, activity)
        return outcome is not None

    async def _download(self, activity: Activity) -> None:
        self._publish(activity=activity)
        for tries_left in reversed(range(_DOWNLOAD_TRIES)):
            try:
                snapshot = await self._on_loop(lambda: self._fetch(b"", expected_bytes=self._options.state_bytes))
                stamp = self._trainee.load(snapshot, instead_of=self.stamp) if snapshot else None
                if stamp is None:
                    raise StateError("the peers that are ahead offered no newer state")
            except PeerError as error:
                if await self._on_loop(lambda: self._roster.changed.until(lambda: not self.is_behind, _RETRY_SECONDS)):
                    return
                if not tries_left:
                    raise StateError(f"could not catch up with run '{self._options.run_id}': {error}") from error
            else:
                level = logging.INFO if self.stamp.epoch else logging.DEBUG
                logger.log(level, "Loaded the swarm's state of epoch %d over ours of %d", stamp.epoch, self.stamp.epoch)
                self._become(stamp, activity)
                return

    async def _fetch(
        self, subject: bytes, *, most_donors: int | None = None, expected_bytes: int = 0
    ) -> Snapshot | None:
        tiers = [self._host.rng.sample(tier, len(tier))[:most_donors] for tier in self._company.donors()[:most_donors]]
        download = Download(
            self._host,
            self._options.run_id,
            tiers,
            subject=subject,
            stall_timeout=self._options.load_state_timeout,
            expected_bytes=expected_bytes,
        )
        return await self._while_moving(download.run())

    async def _provide(self, subject: bytes) -> Snapshot | None:
        if not subject:
            return await self._trainee.snapshot()
        outcome = self._results.get(subject)
        return await snapshot_of(outcome) if outcome else None

    def _become(self, stamp: Stamp, activity: Activity = Activity.TRAINING) -> None:
        self._trainee.restamp(stamp)
        self._trainee.discard()
        self._publish(stamp=stamp, activity=activity, samples_accumulated=0)
