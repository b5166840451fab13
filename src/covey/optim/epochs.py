"""When an epoch ends, who is waited for, and how a peer that is behind catches up. No torch here.

The methods that a trainer calls are coroutines, but they wait only through `on_loop`. The Optimizer hands in
an `on_loop` that blocks, so its model is touched only on the caller's thread; a simulator hands in one that awaits.
"""

import asyncio
import dataclasses
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

import msgspec

from covey.averaging.member import Member
from covey.averaging.roster import Roster
from covey.averaging.sharing import Donor, Download, Snapshot
from covey.averaging.step import Step
from covey.averaging.workload import Outcome
from covey.errors import AveragingError, GroupingError, MismatchError, NonFiniteError, PeerError, StateError
from covey.net import Host, PeerID
from covey.optim.progress import Activity, Progress, Stamp
from covey.optim.results import ResultLog, outcome_from, snapshot_of

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DOWNLOAD_TRIES = 5
_RETRY_SECONDS = 0.5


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
    averaging_timeout: float
    load_state_timeout: float
    average_state_every: int = 1


class Epochs:
    """One peer's way through a run. Make it on the loop."""

    def __init__(
        self, host: Host, roster: Roster[Progress], trainee: Trainee, options: EpochOptions, on_loop: OnLoop
    ) -> None:
        self.last_round: dict[PeerID, int] = {}
        self._host, self._roster, self._trainee, self._options, self._on_loop = host, roster, trainee, options, on_loop
        self._now = asyncio.get_running_loop().time
        self._results = ResultLog()
        self._idle: dict[PeerID, Progress] = {}  # Who missed a window, and what they last said.
        self._warned_about: set[PeerID] = set()
        self._donor = Donor(host, options.run_id, roster.me, self._provide)

    def close(self) -> None:
        self._donor.close()

    @property
    def stamp(self) -> Stamp:
        return self._roster.status.stamp

    @property
    def is_behind(self) -> bool:
        return any(other.stamp.outranks(self.stamp) for other in self._others().values())

    async def join(self, history: bytes) -> None:
        """Meet the run, and take the last place in its queue. Raise `MismatchError` if its settings are not ours."""
        await self._on_loop(lambda: self._roster.changed.until(lambda: self._roster.is_synced))
        self._check_settings()
        arrivals = [other.stamp.arrival for other in self._others().values() if other.stamp.arrival is not None]
        self._become(Stamp(0, history, 0, max(arrivals, default=-1) + 1))

    def start_over(self, epoch: int, history: bytes) -> None:
        """The state was set from outside, as from a checkpoint."""
        self._become(Stamp(epoch, history, epoch * self._options.target_batch_size, self.stamp.arrival))

    async def step(self, batch_size: int, samples_per_second: float) -> None:
        """Count a batch, unless it was computed on outdated weights; then close the epoch if it is due."""
        self._check_settings()
        if await self.catch_up():
            return
        self._trainee.accumulate(batch_size)
        samples = self._roster.status.samples_accumulated + batch_size
        self._publish(samples_accumulated=samples, samples_per_second=samples_per_second)
        fellows = self._fellows().values()
        samples += sum(fellow.samples_accumulated for fellow in fellows)
        is_closing = any(fellow.activity in (Activity.CLOSING, Activity.AVERAGING) for fellow in fellows)
        if samples >= self._options.target_batch_size or is_closing:
            try:
                await self._close_epoch()
            finally:
                self._publish(activity=Activity.TRAINING)
            await self.catch_up()

    async def catch_up(self) -> bool:
        """Reach the best state in the swarm, and return whether ours changed."""
        if not self.is_behind:
            return False
        before, has_downloaded, failures = self.stamp, False, 0
        try:
            while self.is_behind:
                if await self._replay():
                    continue
                # A second download means that the swarm outran the first, so now it should wait for us.
                self._publish(activity=Activity.CATCHING_UP if has_downloaded else Activity.DOWNLOADING)
                try:
                    await self._download()
                    has_downloaded, failures = True, 0
                except PeerError as error:
                    failures += 1
                    if failures == _DOWNLOAD_TRIES:
                        raise StateError(f"could not catch up with run '{self._options.run_id}': {error}") from error
                    await self._on_loop(lambda: self._roster.changed.until(lambda: not self.is_behind, _RETRY_SECONDS))
        finally:
            self._publish(activity=Activity.TRAINING)
        return self.stamp != before

    async def _close_epoch(self) -> None:
        self._publish(activity=Activity.CLOSING)
        self._results.trim(self._others().values())
        self._trainee.offer_gradients()
        step = Step(
            weight=self._roster.status.samples_accumulated,
            tag=self.stamp.history,
            deadline=self._now() + self._options.averaging_timeout,
            awaited=self._awaited,
            is_wanted=lambda: not self.is_behind,
            # Going on alone while the others are in a round would fork the run.
            may_time_out=lambda: all(fellow.activity is not Activity.AVERAGING for fellow in self._fellows().values()),
            on_search=lambda: self._publish(activity=Activity.CLOSING),
            on_group=lambda: self._publish(activity=Activity.AVERAGING),
        )
        try:
            outcome = await self._take_part(step, self._trainee.average_gradients)
        except NonFiniteError as error:
            self._recover_from_poison(error)
            return
        except GroupingError as error:
            if not self.is_behind:
                logger.warning("Epoch %d stays open, and keeps its gradients: %s", self.stamp.epoch, error)
            return

        members = [seat.member.id for seat in outcome.seats]
        others = self._others()
        for absent in step.absent:
            if absent in others:
                logger.warning("Epoch %d ended without peer %s, which did not call step()", self.stamp.epoch, absent)
                self._idle[absent] = others[absent]
        self._idle = {id_: progress for id_, progress in self._idle.items() if others.get(id_) == progress}
        has_drifted = self._apply(outcome)
        if has_drifted and self.stamp.epoch % self._options.average_state_every == 0:
            await self._average_weights(members)

    def _apply(self, outcome: Outcome) -> bool:
        stamp = self.stamp.after(outcome)
        self._results.add(self.stamp.history, outcome)
        has_drifted = self._trainee.update(stamp)
        self.last_round = {seat.member.id: round(n) for seat, n in zip(outcome.seats, outcome.weights, strict=True)}
        activity = Activity.CATCHING_UP if self._roster.status.activity is Activity.CATCHING_UP else Activity.TRAINING
        self._become(stamp, activity)
        return has_drifted

    async def _average_weights(self, members: list[PeerID]) -> None:
        step = Step(
            weight=1.0,
            tag=self.stamp.history,
            deadline=self._now() + self._options.averaging_timeout,
            awaited=lambda: [id_ for id_ in members if id_ in self._roster.members],
            is_wanted=lambda: not self.is_behind,
        )
        try:
            await self._take_part(step, self._trainee.average_weights)
            self._trainee.refresh_fingerprint()
        except NonFiniteError as error:
            self._recover_from_poison(error)
        except AveragingError as error:
            logger.warning(
                "The peers' weights have drifted apart, and will be averaged after the next epoch: %s", error
            )

    async def _take_part(self, step: Step, average: Callable[[Step], Awaitable[T]]) -> T:
        async def run() -> T:
            with self._roster.changed.listening(step.changed.notify):
                return await average(step)

        return await self._on_loop(run)

    def _recover_from_poison(self, error: NonFiniteError) -> None:
        if self._trainee.has_finite_weights():
            logger.warning("Dropped this peer's gradients of epoch %d: %s", self.stamp.epoch, error)
            self._become(self.stamp)
        elif self._others():
            logger.warning("This peer's weights hold NaN or infinity, so it will load another peer's")
            self._become(Stamp())
        else:
            self._become(self.stamp)
            raise NonFiniteError("the model's weights hold NaN or infinity, and no other peer has a copy") from error

    async def _replay(self) -> bool:
        """Apply the result that follows our history, if a peer ahead has kept it."""
        donors = self._donors(lambda stamp: stamp.epoch > self.stamp.epoch)
        if not donors or not self.stamp.history:
            return False

        async def fetch() -> Outcome | None:
            snapshot = await self._fetch([donors[0][:2]], self.stamp.history)
            if snapshot is None:
                return None
            outcome = outcome_from(snapshot)
            await self._trainee.adopt_gradients(outcome)
            return outcome

        self._publish(activity=Activity.CATCHING_UP)
        try:
            outcome = await self._on_loop(fetch)
        except (PeerError, AveragingError) as error:
            logger.debug("Could not apply the result of epoch %d: %s", self.stamp.epoch, error)
            return False
        if outcome:
            self._apply(outcome)
        return outcome is not None

    async def _download(self) -> None:
        snapshot = await self._on_loop(lambda: self._fetch(self._donors(lambda _: True), b""))
        stamp = self._trainee.load(snapshot, instead_of=self.stamp) if snapshot else None
        if stamp is None:
            raise StateError("the peers that are ahead offered no newer state")
        logger.debug("Loaded the state of epoch %d, in place of ours of epoch %d", stamp.epoch, self.stamp.epoch)
        self._become(stamp, Activity.CATCHING_UP)

    async def _fetch(self, donors: list[list[Member]], subject: bytes) -> Snapshot | None:
        run_id, timeout = self._options.run_id, self._options.load_state_timeout
        return await Download(self._host, run_id, donors, subject=subject, stall_timeout=timeout).run()

    async def _provide(self, subject: bytes) -> Snapshot | None:
        if not subject:
            return await self._trainee.snapshot()
        outcome = self._results.get(subject)
        return await snapshot_of(outcome) if outcome else None

    def _donors(self, is_useful: Callable[[Stamp], bool]) -> list[list[Member]]:
        """The peers that outrank us, in tiers of equal history, the best first."""
        entries = [(entry.status.stamp, entry.member) for entry in self._roster.members.copy().values()]
        entries = [entry for entry in entries if entry[0].outranks(self.stamp) and is_useful(entry[0])]
        self._host.rng.shuffle(entries)
        entries.sort(key=lambda entry: entry[0].rank, reverse=True)
        return [
            [member for _, member in tier] for _, tier in itertools.groupby(entries, lambda entry: entry[0].history)
        ]

    def _awaited(self) -> list[PeerID]:
        return [
            id_
            for id_, other in self._others().items()
            if other.activity is not Activity.DOWNLOADING and self._idle.get(id_) != other
        ]

    def _others(self) -> dict[PeerID, Progress]:
        return {id_: entry.status for id_, entry in self._roster.members.copy().items()}

    def _fellows(self) -> dict[PeerID, Progress]:
        return {id_: other for id_, other in self._others().items() if other.is_in_step_with(self._roster.status)}

    def _become(self, stamp: Stamp, activity: Activity = Activity.TRAINING) -> None:
        self._trainee.restamp(stamp)
        self._trainee.discard()
        self._publish(stamp=stamp, activity=activity, samples_accumulated=0)

    def _publish(self, **changes: Any) -> None:
        status = msgspec.structs.replace(self._roster.status, **changes)
        if status != self._roster.status:
            self._roster.publish(status)

    def _check_settings(self) -> None:
        """The run's settings are those of its most senior peer. A peer that has trained is never turned out."""
        strangers = self._roster.recent_strangers()
        if not strangers:
            return
        ours = [(self.stamp, self._roster.me.id), *((other.stamp, id_) for id_, other in self._others().items())]
        for stranger in strangers:
            id_, stamp = stranger.member.id, stranger.status.stamp
            if self.stamp.epoch == 0 and all((stamp.seniority, id_) > (s.seniority, i) for s, i in ours):
                raise MismatchError(
                    f"this peer cannot join run '{self._options.run_id}', whose peer {id_} differs from it: "
                    f"{stranger.difference}. Use the run's settings, or another run_id"
                )
            if id_ not in self._warned_about:
                self._warned_about.add(id_)
                logger.warning("Not training with peer %s: %s", id_, stranger.difference)
