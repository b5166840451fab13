"""What a peer concludes from the others' progress: who is ahead, who is in step, and who does not belong."""

import asyncio
import itertools
import logging
import math
import threading
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar

import msgspec

from covey.averaging.membership.member import Member
from covey.averaging.membership.roster import Entry, Roster
from covey.errors import MismatchError
from covey.net import PeerID
from covey.optim.origins import Side, origins_to_ignore, prevailing, sides_of
from covey.optim.progress import Activity, Fault, Progress, Stamp
from covey.optim.roles import EpochOptions

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SIGNS_OF_LIFE_PER_WINDOW = 4
_LAG_SLACK = 2
_COUNTS_PER_EPOCH = 6


class Company:
    """A view of a run's roster. Make it on the loop; the trainer's thread may then use it too."""

    def __init__(self, roster: Roster[Progress], options: EpochOptions) -> None:
        self.roster = roster
        self._run_id, self._window, self._group_size = options.run_id, options.matchmaking_time, options.group_size
        self._now = asyncio.get_running_loop().time
        self._inner_steps, self._counted_at = options.inner_steps, -math.inf
        self.stamped_at = self._now()
        self._tolerated_lag = 1  # In epochs, behind peers of our own history.
        self._status_lock = threading.Lock()  # A round on the loop and the trainer both change the status.
        self._warned_about: set[PeerID] = set()

    @property
    def stamp(self) -> Stamp:
        return self.roster.status.stamp

    def publish(self, **changes: Any) -> None:
        with self._status_lock:
            status = msgspec.structs.replace(self.roster.status, **changes)
            if status.stamp != self.stamp:
                self.stamped_at = self._now()
                self._tolerated_lag = min(self._tolerated_lag, self._lag_to_tolerate(status.stamp))
            if status != self.roster.status:
                self.roster.publish(status)

    def count(self, batch_size: int, samples_per_second: float, batch_seconds: float) -> None:
        with self._status_lock:
            before = self.roster.status
            self.roster.status = status = msgspec.structs.replace(
                before,
                samples_accumulated=before.samples_accumulated + batch_size,
                steps=before.steps + 1,
                samples_per_second=samples_per_second,
                batch_seconds=batch_seconds,
                population=self.population(),
            )
            if self._is_news(status.steps):
                self._counted_at = self._now()
                self.roster.publish(status)

    def _is_news(self, steps: int) -> bool:
        """Word of every inner step would outweigh a sparse update."""
        if self._inner_steps is None or self._now() - self._counted_at > self._window / _SIGNS_OF_LIFE_PER_WINDOW:
            return True
        return (self._inner_steps - 1 - steps) % max(self._inner_steps // _COUNTS_PER_EPOCH, 1) == 0

    async def while_moving(self, work: Awaitable[T], is_moving: Callable[[], bool] = lambda: True) -> T:
        """On the loop: await a transfer, and meanwhile show those who wait for us that we have not stopped."""
        loop, period = asyncio.get_running_loop(), max(self._window / _SIGNS_OF_LIFE_PER_WINDOW, 0.1)
        timer: asyncio.TimerHandle

        def show() -> None:
            nonlocal timer
            if is_moving():
                with self._status_lock:
                    self.roster.publish(msgspec.structs.replace(self.roster.status))
            timer = loop.call_later(period, show)

        timer = loop.call_later(period, show)
        try:
            return await work
        finally:
            timer.cancel()

    def population(self) -> int:
        """How many peers train in the run. Clients cannot hear each other, so they go by the latest word of that."""
        told = 0
        if self.roster.me.is_client:
            trainers = [entry for entry in self.entries().values() if entry.status.population]
            told = max(trainers, key=lambda entry: entry.updated_at).status.population if trainers else 0
        return max(self._heard(), self.roster.estimated_size or 0, told)

    def rotates(self) -> bool:
        return self.population() > self._group_size

    def peers_for_each_heard(self) -> float:
        """One, unless the run is so large that we hear only a sample."""
        return max((self.roster.estimated_size or 0) / self._heard(), 1)

    def round_trip(self) -> float:
        """To the farthest peer, without queues."""
        return max((entry.watch.link.liveness.least_round_trip or 0.0 for entry in self.entries().values()), default=0)

    def entries(self) -> dict[PeerID, Entry[Progress]]:
        """The members with whom we can train: all but the rivals."""
        entries, ours = self.roster.members.copy(), self.roster.status  # The loop may change the original meanwhile.
        if all(entry.status.stamp.origin == ours.stamp.origin for entry in entries.values()):
            return entries
        ignored = origins_to_ignore(ours, (entry.status for entry in entries.values()))
        return {id_: entry for id_, entry in entries.items() if entry.status.stamp.origin not in ignored}

    def sides(self) -> dict[bytes, Side]:
        return sides_of([self.roster.status, *(entry.status for entry in self.roster.members.copy().values())])

    def rival_to_yield_to(self) -> Side | None:
        """The run's side, if our state is its rival."""
        entries, ours = self.roster.members.copy(), self.stamp
        if all(entry.status.stamp.origin == ours.origin for entry in entries.values()) or not ours.origin:
            return None
        sides = self.sides()
        if not (side := prevailing(sides)).best.is_rival_of(sides[ours.origin].best):
            for id_ in entries.keys() - self.entries().keys():
                self._warn_once(id_, Fault.ORIGIN.description)
            return None
        # A client cannot count the other clients, so it stays for as long as the peers that can.
        has_ally = any(e.status.stamp.origin == ours.origin and not e.status.fault for e in entries.values())
        return None if self.roster.me.is_client and has_ally else side

    def others(self) -> list[Progress]:
        return [entry.status for entry in self.entries().values()]

    def stamps(self) -> list[Stamp]:
        """Ours, and the others'."""
        return [self.stamp, *(other.stamp for other in self.others())]

    def fellows(self) -> list[Progress]:
        """Those whose gradients belong in the same round as ours."""
        return [other for other in self.others() if other.is_in_step_with(self.roster.status)]

    def is_behind(self) -> bool:
        ours = self.stamp
        return any(
            other.stamp.outranks(ours)
            and (other.stamp.history != ours.history or other.epoch > ours.epoch + self._tolerated_lag)
            for other in self.others()
        )

    def tolerate_lag(self) -> None:
        """Call after a download. Rotating groups keep no results, and a second download would end as late as the
        first, so we make up the epochs that it took in short ones of our own, for as long as we gain on the others.
        """
        self._tolerated_lag = self._lag_to_tolerate(self.stamp)

    def lag(self) -> int:
        """In epochs, of which a begun one counts. The losing side of a fork may have any number."""
        ours = self.stamp
        ahead = [s for s in self.stamps() if s.generation == ours.generation and s.rank > ours.rank]
        return max((stamp.epoch + (stamp.phase > ours.phase) for stamp in ahead), default=ours.epoch) - ours.epoch

    def donors(self) -> list[list[Member]]:
        """The peers that outrank us, in tiers of equal history, the best first."""
        ahead = [(entry.status.stamp, entry.member) for entry in self.entries().values()]
        ahead = [(stamp, member) for stamp, member in ahead if stamp.outranks(self.stamp)]
        ahead.sort(key=lambda donor: donor[0].rank, reverse=True)
        return [[member for _, member in tier] for _, tier in itertools.groupby(ahead, lambda donor: donor[0].history)]

    def is_needed(self) -> bool:
        """Whether some who train on lack our state, and could get it from nobody else."""
        ours = self.stamp
        staying = [o.stamp for o in self.others() if o.activity is not Activity.PAUSED and not o.is_auxiliary]
        return bool(staying) and all(map(ours.outranks, staying))

    def claim_partitions(self, lanes: Collection[int]) -> None:
        self.publish(lanes=tuple(sorted(lanes)))

    def claimed_partitions(self) -> tuple[set[int], set[int]]:
        entries, me = self.entries(), self.roster.me.id
        contested = {lane for id_, entry in entries.items() if id_ < me for lane in entry.status.lanes}
        return {lane for entry in entries.values() for lane in entry.status.lanes}, contested

    def check_settings(self) -> None:
        """The run's settings are those of its most senior peer. A peer that has trained is never turned out."""
        for id_, absentee in self.roster.absentees.copy().items():
            if absentee.is_alive:
                self._warn_once(id_, f"{absentee.error}. `covey doctor` on that peer says why")
        # One without a history is only watching, or is still joining and will meet this check itself.
        strangers = [stranger for stranger in self.roster.recent_strangers() if stranger.status.stamp.history]
        if not strangers:
            return
        ours = [(entry.status.stamp.seniority, id_) for id_, entry in self.entries().items()]
        most_senior = max([(self.stamp.seniority, self.roster.me.id), *ours])
        for stranger in strangers:
            id_ = stranger.member.id
            if self.stamp.epoch == 0 and (stranger.status.stamp.seniority, id_) > most_senior:
                raise MismatchError(
                    f"this peer cannot join run '{self._run_id}', whose peer {id_} differs from it: "
                    f"{stranger.difference}. Use the run's settings, or another run_id"
                )
            self._warn_once(id_, stranger.difference)

    def _warn_once(self, id_: PeerID, reason: str) -> None:
        if id_ not in self._warned_about:
            self._warned_about.add(id_)
            logger.warning("Not training with peer %s: %s", id_, reason)

    def _lag_to_tolerate(self, stamp: Stamp) -> int:
        lag = max(
            (peer.epoch - stamp.epoch for peer in self.others() if peer.stamp.history == stamp.history), default=0
        )
        return lag + _LAG_SLACK if lag > 0 else 1

    def _heard(self) -> int:
        return max(sum(not peer.is_auxiliary for peer in (self.roster.status, *self.others())), 1)
