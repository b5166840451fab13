"""Who is in a run, and how far each has got: who is ahead, who is in step, and who does not belong."""

import hashlib
import itertools
import logging
import math
import threading
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from covey.averaging.membership.member import Member
from covey.averaging.membership.roster import Entry, Roster
from covey.errors import MismatchError
from covey.net import PeerID
from covey.run.config import RunConfig
from covey.run.progress import Activity, Fault, Progress, Side, origins_to_ignore, prevailing, sides_of
from covey.run.version import Version

logger = logging.getLogger(__name__)

WHOLE_RUN = ""  # The group key of a run that fits one group.

_HEARTBEATS_PER_WINDOW = 4
_LAG_SLACK = 2
_COUNTS_PER_EPOCH = 6


def group_key_of(member: PeerID, epoch: int, population: int, group_size: int) -> str:
    """Assign a large run's peers anew for each epoch, to groups of half to all of `group_size` on average.

    The number of groups is a power of two, so peers whose counts of the run differ a little mostly agree on it.
    """
    bits = (-(-population // group_size) - 1).bit_length()
    if not bits:
        return WHOLE_RUN
    lot = int.from_bytes(hashlib.blake2b(epoch.to_bytes(8) + member.to_bytes(), digest_size=8).digest())
    return f"{lot % (1 << bits):0{bits}b}.{epoch}"


def groups_beside(group_key: str) -> int:
    """How many groups share an epoch with this one, itself included."""
    return 1 << len(group_key.partition(".")[0])


def most_heard(group_size: int) -> int:
    """Up to this many peers all hear one another's progress. Beyond it, each hears only a sample."""
    return group_size + max(group_size // 2, 16)


class Membership:
    """The live peers of a run, each with the `Progress` that it last sent, and our own."""

    def __init__(
        self,
        roster: Roster[Progress],
        config: RunConfig,
        now: Callable[[], float],
        on_status: Callable[[Progress], object] = bool,
    ) -> None:
        self.roster, self._now, self._on_status = roster, now, on_status
        self.config = config  # With the run's changes, as of our version.
        self._run_id, self._window, self._group_size = config.run_id, config.matchmaking_time, config.group_size
        self._inner_steps, self._counted_at = config.mode.inner_steps, -math.inf
        self.heartbeat_seconds = max(self._window / _HEARTBEATS_PER_WINDOW, 0.1)
        self.version_changed_at = self._now()
        self._tolerated_lag = 1  # In epochs, behind peers of our own history.
        self._status_lock = threading.Lock()  # A round on the loop and the training thread both change the status.
        self.version_listeners: list[Callable[[], object]] = []  # Called on whichever thread publishes.
        self._warned_about: set[PeerID] = set()

    @property
    def status(self) -> Progress:
        return self.roster.status

    @property
    def version(self) -> Version:
        return self.roster.status.version

    def publish(self, **changes: Any) -> None:
        with self._status_lock:
            status = msgspec.structs.replace(self.roster.status, **changes)
            if is_new := status.version != self.version:
                self.version_changed_at = self._now()
                self._tolerated_lag = min(self._tolerated_lag, self._lag_to_tolerate(status.version))
            if status != self.roster.status:
                self.roster.publish(status)
                self._on_status(status)
        for listener in list(self.version_listeners) if is_new else ():
            listener()

    def count(self, batch_size: int, samples_per_second: float, batch_seconds: float) -> None:
        """The others hear of it with our next news, or by `announce_count`."""
        with self._status_lock:
            before = self.roster.status
            self.roster.status = msgspec.structs.replace(
                before,
                samples_accumulated=before.samples_accumulated + batch_size,
                steps=before.steps + 1,
                samples_per_second=samples_per_second,
                batch_seconds=batch_seconds,
                batch_size=batch_size,
                is_idle=False,
                population=self.population(),
            )

    def announce_count(self) -> None:
        """Once we know that we will begin another batch, since the others will count on that."""
        with self._status_lock:
            if self._is_news(self.roster.status.steps):
                self._counted_at = self._now()
                self.roster.publish(self.roster.status)

    def _is_news(self, steps: int) -> bool:
        """Word of every inner step would outweigh a sparse update."""
        if self._inner_steps is None or self._now() - self._counted_at > self._window / _HEARTBEATS_PER_WINDOW:
            return True
        return (self._inner_steps - 1 - steps) % max(self._inner_steps // _COUNTS_PER_EPOCH, 1) == 0

    def send_heartbeat(self) -> None:
        """Show those who wait for us that we have not stopped."""
        with self._status_lock:
            self.roster.publish(msgspec.structs.replace(self.roster.status))

    def population(self) -> int:
        """How many peers train in the run. Clients cannot hear each other, so they go by the latest word of that."""
        told = 0
        if self.roster.me.is_client:
            trainers = [entry for entry in self.entries().values() if entry.status.population]
            told = max(trainers, key=lambda entry: entry.updated_at).status.population if trainers else 0
        return max(self._heard(), self.roster.estimated_size or 0, told)

    def rotates(self) -> bool:
        return self.population() > self._group_size

    def group_keys(self) -> list[str]:
        """Ours for this epoch, and for the next. Being seen under that already makes its members wait for us."""
        me, epoch, population = self.roster.me.id, self.version.epoch, self.population()
        return [group_key_of(me, epoch + ahead, population, self._group_size) for ahead in (0, 1)]

    def peers_for_each_heard(self) -> float:
        """One, unless the run is so large that we hear only a sample."""
        return max((self.roster.estimated_size or 0) / self._heard(), 1)

    def round_trip(self) -> float:
        """To the farthest peer, without queues."""
        return max((entry.watch.link.liveness.least_round_trip or 0.0 for entry in self.entries().values()), default=0)

    def entries(self) -> dict[PeerID, Entry[Progress]]:
        """The members with whom we can train: all but the rivals."""
        entries, ours = self.roster.members.copy(), self.roster.status  # The loop may change the original meanwhile.
        if all(entry.status.version.origin == ours.version.origin for entry in entries.values()):
            return entries
        ignored = origins_to_ignore(ours, (entry.status for entry in entries.values()))
        return {id_: entry for id_, entry in entries.items() if entry.status.version.origin not in ignored}

    def sides(self) -> dict[bytes, Side]:
        return sides_of([self.roster.status, *(entry.status for entry in self.roster.members.copy().values())])

    def rival_to_yield_to(self) -> Side | None:
        """The run's side, if our state is its rival."""
        entries, ours = self.roster.members.copy(), self.version
        if all(entry.status.version.origin == ours.origin for entry in entries.values()) or not ours.origin:
            return None
        sides = self.sides()
        if not (side := prevailing(sides)).best.is_rival_of(sides[ours.origin].best):
            for id_ in entries.keys() - self.entries().keys():
                self._warn_once(id_, Fault.ORIGIN.description)
            return None
        # A client cannot count the other clients, so it stays for as long as the peers that can.
        has_ally = any(e.status.version.origin == ours.origin and not e.status.fault for e in entries.values())
        return None if self.roster.me.is_client and has_ally else side

    def others(self) -> list[Progress]:
        return [entry.status for entry in self.entries().values()]

    def versions(self) -> list[Version]:
        """Ours, and the others'."""
        return [self.version, *(other.version for other in self.others())]

    def furthest_trainer(self) -> Entry[Progress] | None:
        trainers = [e for e in self.entries().values() if not e.status.is_auxiliary and e.status.version.history]
        return max(trainers, key=lambda entry: entry.status.version.rank, default=None)

    def in_step(self) -> list[Progress]:
        """Those whose gradients belong in the same round as ours."""
        return [other for other in self.others() if other.is_in_step_with(self.roster.status)]

    def is_behind(self) -> bool:
        ours = self.version
        return any(
            other.version.outranks(ours)
            and (other.version.history != ours.history or other.epoch > ours.epoch + self._tolerated_lag)
            for other in self.others()
        )

    def tolerate_lag(self) -> None:
        """Call after a download. Rotating groups keep no results, and a second download would end as late as the
        first, so we make up the epochs that it took in short ones of our own, for as long as we gain on the others.
        """
        self._tolerated_lag = self._lag_to_tolerate(self.version)

    def lag(self) -> int:
        """In epochs, of which a begun one counts. The losing side of a fork may have any number."""
        ours = self.version
        ahead = [s for s in self.versions() if s.generation == ours.generation and s.rank > ours.rank]
        return max((version.epoch + (version.phase > ours.phase) for version in ahead), default=ours.epoch) - ours.epoch

    def donors(self) -> list[list[Member]]:
        """The peers that outrank us, in tiers of equal history, the best first."""
        ahead = [(entry.status.version, entry.member) for entry in self.entries().values()]
        ahead = [(version, member) for version, member in ahead if version.outranks(self.version)]
        ahead.sort(key=lambda donor: donor[0].rank, reverse=True)
        return [[member for _, member in tier] for _, tier in itertools.groupby(ahead, lambda donor: donor[0].history)]

    def is_needed(self) -> bool:
        """Whether some who train on lack our state, and could get it from nobody else."""
        ours = self.version
        trainers = [other for other in self.others() if not other.is_auxiliary]
        staying = [other.version for other in trainers if other.activity is not Activity.PAUSED or other.is_idle]
        return bool(staying) and all(map(ours.outranks, staying))

    def claim_partitions(self, partitions: Collection[int]) -> None:
        self.publish(partitions=tuple(sorted(partitions)))

    def claimed_partitions(self) -> tuple[set[int], set[int]]:
        entries, me = self.entries(), self.roster.me.id
        contested = {part for id_, entry in entries.items() if id_ < me for part in entry.status.partitions}
        return {part for entry in entries.values() for part in entry.status.partitions}, contested

    def check_settings(self) -> None:
        """The run's settings are those of its most senior peer. A peer that has trained is never turned out."""
        for id_, absentee in self.roster.absentees.copy().items():
            if absentee.is_alive:
                self._warn_once(id_, f"{absentee.error}. `covey doctor` on that peer says why")
        # One without a history is only watching, or is still joining and will meet this check itself.
        strangers = [stranger for stranger in self.roster.recent_strangers() if stranger.status.version.history]
        if not strangers:
            return
        ours = [(entry.status.version.seniority, id_) for id_, entry in self.entries().items()]
        most_senior = max([(self.version.seniority, self.roster.me.id), *ours])
        for stranger in strangers:
            id_ = stranger.member.id
            if self.version.epoch == 0 and (stranger.status.version.seniority, id_) > most_senior:
                raise MismatchError(
                    f"this peer cannot join run '{self._run_id}', whose peer {id_} differs from it: "
                    f"{stranger.difference}. Use the run's settings, or another run_id. Those are the ones that its "
                    "peers were started with: `covey change` alters a live run, and its changes reach a joiner"
                )
            self._warn_once(id_, stranger.difference)

    def _warn_once(self, id_: PeerID, reason: str) -> None:
        if id_ not in self._warned_about:
            self._warned_about.add(id_)
            logger.warning("Not training with peer %s: %s", id_, reason)

    def _lag_to_tolerate(self, version: Version) -> int:
        lag = max(
            (peer.epoch - version.epoch for peer in self.others() if peer.version.history == version.history), default=0
        )
        return lag + _LAG_SLACK if lag > 0 else 1

    def _heard(self) -> int:
        return max(sum(not peer.is_auxiliary for peer in (self.roster.status, *self.others())), 1)
