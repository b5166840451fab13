"""What a peer concludes from the others' progress: who is ahead, who is in step, and who is worth waiting for."""

import asyncio
import itertools
import logging
import math
import threading
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar

import msgspec

from covey.averaging.member import Member
from covey.averaging.roster import Entry, Roster
from covey.errors import MismatchError
from covey.net import PeerID
from covey.optim.progress import Activity, Progress, Stamp
from covey.optim.roles import EpochOptions

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SIGNS_OF_LIFE_PER_WINDOW = 4
_WINDOWS_FOR_A_LATE_GROUP = 2  # One that it may spend waiting for a member, and one for its round.
_LAG_SLACK = 2
_COUNTS_PER_EPOCH = 6


class Company:
    """A view of a run's roster. Make it on the loop; the trainer's thread may then use it too."""

    def __init__(self, roster: Roster[Progress], options: EpochOptions) -> None:
        self.roster = roster
        self._run_id, self._window, self._group_size = options.run_id, options.matchmaking_time, options.group_size
        self._now = asyncio.get_running_loop().time
        self._idle: dict[PeerID, float] = {}  # Who missed a window, and when they had last spoken.
        self._inner_steps, self._counted_at = options.inner_steps, -math.inf
        self._stamped_at = self._now()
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
                self._stamped_at = self._now()
                self._tolerated_lag = min(self._tolerated_lag, self._lag_to_tolerate(status.stamp))
            if status != self.roster.status:
                self.roster.publish(status)

    def count(self, batch_size: int, samples_per_second: float) -> None:
        with self._status_lock:
            before = self.roster.status
            self.roster.status = status = msgspec.structs.replace(
                before,
                samples_accumulated=before.samples_accumulated + batch_size,
                steps=before.steps + 1,
                samples_per_second=samples_per_second,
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
            trainers = [entry for entry in self._entries().values() if entry.status.population]
            told = max(trainers, key=lambda entry: entry.updated_at).status.population if trainers else 0
        return max(self._heard(), self.roster.estimated_size or 0, told)

    def rotates(self) -> bool:
        return self.population() > self._group_size

    def peers_for_each_heard(self) -> float:
        """One, unless the run is so large that we hear only a sample."""
        return max((self.roster.estimated_size or 0) / self._heard(), 1)

    def round_trip(self) -> float:
        """To the farthest peer, without queues."""
        return max((entry.watch.link.liveness.least_round_trip or 0.0 for entry in self._entries().values()), default=0)

    def others(self) -> list[Progress]:
        return [entry.status for entry in self._entries().values()]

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

    def is_a_group_late(self) -> bool:
        """Whether some are still ending the epoch before ours. If we ended ours, they would have to download."""
        ours, now = self.stamp, self._now()
        return now < self._stamped_at + _WINDOWS_FOR_A_LATE_GROUP * self._window and any(
            (entry.status.stamp.history, entry.status.epoch) == (ours.history, ours.epoch - 1)
            and entry.updated_at > now - self._window
            for entry in self.awaited().values()
        )

    def lag(self) -> int:
        """In epochs, of which a begun one counts."""
        ours = self.stamp
        stamps = [other.stamp for other in self.others() if other.stamp.generation == ours.generation]
        return max((stamp.epoch + (stamp.phase > ours.phase) for stamp in stamps), default=0) - ours.epoch

    def donors(self) -> list[list[Member]]:
        """The peers that outrank us, in tiers of equal history, the best first."""
        ahead = [(entry.status.stamp, entry.member) for entry in self._entries().values()]
        ahead = [(stamp, member) for stamp, member in ahead if stamp.outranks(self.stamp)]
        ahead.sort(key=lambda donor: donor[0].rank, reverse=True)
        return [[member for _, member in tier] for _, tier in itertools.groupby(ahead, lambda donor: donor[0].history)]

    def awaited(self) -> dict[PeerID, Entry[Progress]]:
        return {
            id_: entry
            for id_, entry in self._entries().items()
            if entry.status.activity not in (Activity.DOWNLOADING, Activity.AWAY, Activity.PAUSED)
            and (entry.status.is_auxiliary or self._idle.get(id_) != entry.updated_at)
        }

    def stopped_earlier(self) -> set[PeerID]:
        """Those that have been silent for a window, in an earlier epoch. One group has already waited for them."""
        epoch, since = self.stamp.epoch, self._now() - self._window
        return {id_ for id_, e in self._entries().items() if e.status.epoch < epoch and e.updated_at <= since}

    def is_anyone_on_the_way(self) -> bool:
        """Whether an awaited peer that has not asked yet has moved within a window. Slow is not absent."""
        since = self._now() - self._window
        return any(
            entry.status.activity is not Activity.CLOSING and entry.updated_at > since
            for entry in self.awaited().values()
        )

    def note_absent(self, absent: Collection[PeerID]) -> None:
        """Stop waiting for these peers until they speak again."""
        entries = self._entries()
        self._idle = {id_: moment for id_, moment in self._idle.items() if id_ in entries}
        for id_ in entries.keys() & absent:
            logger.warning("Epoch %d ends without peer %s, which did not ask in time", self.stamp.epoch, id_)
            self._idle[id_] = entries[id_].updated_at

    def is_needed(self) -> bool:
        """Whether some who train on lack our state, and could get it from nobody else."""
        ours = self.stamp
        staying = [o.stamp for o in self.others() if o.activity is not Activity.PAUSED and not o.is_auxiliary]
        return bool(staying) and all(map(ours.outranks, staying))

    def claim_lanes(self, lanes: Collection[int]) -> None:
        self.publish(lanes=tuple(sorted(lanes)))

    def claimed_lanes(self) -> tuple[set[int], set[int]]:
        entries, me = self._entries(), self.roster.me.id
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
        ours = [(entry.status.stamp.seniority, id_) for id_, entry in self._entries().items()]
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

    def _entries(self) -> dict[PeerID, Entry[Progress]]:
        return self.roster.members.copy()  # The loop may change the original meanwhile.
