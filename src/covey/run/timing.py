"""When an epoch is due, and for whom its round waits.

An epoch is due once the peers' counts of samples, with the batches that they have under way, add up to the target. So
nobody begins a batch too many. The counts only trigger the round, which then takes whatever each member has.

The round waits for any peer for a *window* after that peer last moved. Where batches take longer than that, it waits
for the batches of peers of the usual pace, and for a much slower peer only if its samples outweigh those that the
others lose by waiting.
"""

import collections
import logging
import math
import statistics
from collections.abc import Callable, Collection

from covey.averaging.membership.roster import Entry
from covey.net import PeerID
from covey.run.config import RunConfig
from covey.run.membership import Membership
from covey.run.progress import Activity, Fault, Progress

logger = logging.getLogger(__name__)

_DISTANT_SECONDS = 0.01  # A shorter round trip shows the machines' load more than their distance.
_LEAST_PATIENCE = 0.05
_WINDOWS_FOR_A_LATE_GROUP = 2  # One that it may spend waiting for a member, and one for its round.
_PACE_SLACK, _PACE_NOISE = 1.5, 1.25
_LEAST_SURE_SHARE = 0.25
_TIMED_BATCHES, _TRIPS_FOR_A_REQUEST = 3, 3
_DROPS_BEFORE_A_WARNING = 2
_WARNING_SECONDS = 600.0


class Timing:
    def __init__(self, membership: Membership, now: Callable[[], float]) -> None:
        self._membership, self._now = membership, now
        self._idle: dict[PeerID, float] = {}  # Who missed a window, and when they had last spoken.
        self._on_the_way, self._asks_due = set[PeerID](), -math.inf
        self._batch_times = collections.deque[float](maxlen=_TIMED_BATCHES)
        self._batch_began = self._now()
        self._known_pace: float | None = None
        self._drops, self._warned_at = 0, -math.inf

    @property
    def _config(self) -> RunConfig:
        return self._membership.config

    def is_due(self) -> bool:
        ours = self._membership.roster.status
        has_failed_round = ours.has_offered and ours.activity is Activity.TRAINING
        if has_failed_round or (ours.activity is Activity.CLOSING and not ours.has_offered):
            return True
        is_full = ours.steps > 0 and (self._fullness() >= 1 or self._is_called())
        return is_full and not self._is_a_group_late()

    def may_train_on(self) -> bool:
        """Whether to take more local steps while a due epoch's group forms: up to another epoch's worth."""
        config = self._config
        return (
            config.mode.takes_local_steps
            and not config.mode.overlaps
            and bool(self._membership.others())
            and self._fullness() < 2
        )

    def is_last_batch(self) -> bool:
        """Whether the epoch will be due once our batch under way is counted, if it is like the one before."""
        return self._fullness(self._membership.status.batch_size) >= 1 or self._is_called()

    def patience(self, batch_seconds: float) -> float:
        """Time enough for a peer like us to finish its batch, and for word of that to arrive."""
        return max(2 * (batch_seconds + self._membership.round_trip()), _LEAST_PATIENCE)

    def begin_batch(self) -> None:
        self._batch_began = self._now()

    def end_batch(self) -> float:
        """Return our pace, in seconds for a batch. One long gap, such as an evaluation, does not change it."""
        self._batch_times.append(self._now() - self._batch_began)
        self._known_pace = None
        return statistics.median_low(self._batch_times)

    def note_batch(self, *, is_counted: bool) -> None:
        """Say so if our batches keep outlasting the epochs for which they were begun."""
        membership = self._membership
        self._drops = 0 if is_counted else self._drops + 1
        seconds = membership.roster.status.batch_seconds
        if self._drops < _DROPS_BEFORE_A_WARNING or seconds <= self._config.matchmaking_time:
            return
        membership.publish(fault=Fault.PACE)
        if self._now() - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = self._now()
            logger.warning(
                "This peer's work is unused: its batches take %.3g s, and the others would lose more samples by "
                "waiting than it brings. Give it batches that take under %.3g s, or raise matchmaking_time on all "
                "peers, or make epochs longer than its batch",
                seconds,
                self._config.matchmaking_time,
            )

    def window(self) -> float:
        """How long a peer of the usual pace may take."""
        return max(self._config.matchmaking_time, _PACE_SLACK * self._usual_pace())

    def due_by(self, entry: Entry[Progress]) -> float:
        """When a peer that has not moved again counts as stopped."""
        pace = entry.status.batch_seconds or _PACE_SLACK * self._usual_pace()  # A first batch is often slower.
        return _moved_at(entry) + max(self._config.matchmaking_time, _PACE_SLACK * pace)

    def awaited(self) -> dict[PeerID, Entry[Progress]]:
        return {
            id_: entry
            for id_, entry in self._membership.entries().items()
            if entry.status.activity not in (Activity.DOWNLOADING, Activity.AWAY, Activity.PAUSED)
            and (entry.status.is_auxiliary or self._idle.get(id_) != entry.updated_at)
            and not self._is_outdated(entry.status)
            and self._is_worth_its_batch(entry)
        }

    def stopped_earlier(self) -> set[PeerID]:
        """Those that stopped in an earlier epoch. One group has already waited for them."""
        epoch, now = self._membership.version.epoch, self._now()
        return {
            id_ for id_, e in self._membership.entries().items() if e.status.epoch < epoch and self.due_by(e) <= now
        }

    def is_anyone_on_the_way(self) -> bool:
        """Whether an awaited peer that has not asked yet is still moving. Slow is not absent."""
        now, awaited, before = self._now(), self.awaited(), self._on_the_way
        closing = {id_ for id_, entry in awaited.items() if entry.status.activity is Activity.CLOSING}
        self._on_the_way = {id_ for id_, entry in awaited.items() if id_ not in closing and self.due_by(entry) > now}
        for id_ in before & closing:  # Its status may have reached us before its request has reached the leader.
            self._asks_due = max(
                self._asks_due, now + _TRIPS_FOR_A_REQUEST * awaited[id_].watch.link.liveness.round_trip
            )
        return bool(self._on_the_way) or now < self._asks_due

    def patience_for_a_round(self) -> float:
        """For how long the others may yet be in a round that follows our state."""
        key, now = self._membership.version.key, self._now()
        busy = [entry for entry in self._membership.entries().values() if entry.status.activity is Activity.AVERAGING]
        return max((self.due_by(entry) - now for entry in busy if entry.status.version.key == key), default=0.0)

    def _is_a_group_late(self) -> bool:
        """Whether some are still ending the epoch before ours. If we ended ours, they would have to download."""
        ours, now = self._membership.version, self._now()
        late = any(
            (entry.status.version.history, entry.status.epoch) == (ours.history, ours.epoch - 1)
            and self.due_by(entry) > now
            for entry in self.awaited().values()
        )
        return late and now < self._membership.version_changed_at + _WINDOWS_FOR_A_LATE_GROUP * self.window()

    def note_absent(self, absent: Collection[PeerID]) -> None:
        """Stop waiting for these peers until they speak again."""
        entries = self._membership.entries()
        self._idle = {id_: moment for id_, moment in self._idle.items() if id_ in entries}
        for id_ in entries.keys() & absent:
            logger.warning(
                "Epoch %d ends without peer %s, which did not ask in time", self._membership.version.epoch, id_
            )
            self._idle[id_] = entries[id_].updated_at

    def _fullness(self, own_batch: int = 0) -> float:
        membership, config, ours = self._membership, self._config, self._membership.roster.status
        if config.mode.inner_steps:
            present = [e.status for e in self.awaited().values() if e.status.is_in_step_with(ours)]
            return sum(peer.steps for peer in (ours, *present)) / (config.mode.inner_steps * (len(present) + 1))
        steps, scale = ours.steps + (own_batch > 0), membership.peers_for_each_heard() / (config.target_batch_size or 1)
        # An idle peer has no batch too many to avoid, and another may be about to find that it has none either.
        under_way = [] if ours.is_idle else [self._samples_under_way(each, steps) for each in self.awaited().values()]
        samples = sum(peer.samples_accumulated for peer in self._counted()) + own_batch + sum(under_way)
        # If nearly all hangs on one peer's batch, and that never came, the model would take a step on next to nothing.
        without_the_largest = (samples - max(under_way, default=0)) * scale
        return samples * scale if without_the_largest >= _LEAST_SURE_SHARE else without_the_largest

    def _samples_under_way(self, entry: Entry[Progress], own_steps: int) -> int:
        """Every awaited peer brings the batch that it is computing. A distant one may have ended more, unheard."""
        theirs, ours = entry.status, self._membership.roster.status
        if theirs.is_idle or not (_is_sound(theirs) and theirs.batch_seconds):
            return 0
        pace, round_trip = max(theirs.batch_seconds, 1e-6), entry.watch.link.liveness.least_round_trip or 0.0
        unheard = int(round_trip / 2 / pace + 0.75) if round_trip >= _DISTANT_SECONDS else 0
        speed = ours.batch_seconds / pace
        begun = own_steps if 1 / _PACE_NOISE < speed < _PACE_NOISE else round(own_steps * speed)
        heard = theirs.steps if theirs.is_in_step_with(ours) else 0
        return theirs.batch_size * min(max(begun - heard, 1), 1 + unheard)

    def _counted(self) -> list[Progress]:
        """Samples that the round is likely to leave out must not cut the others' epoch short."""
        peers = [self._membership.roster.status, *self._membership.in_step()]
        sound = list(filter(_is_sound, peers))
        return sound if sound or any(_is_sound(entry.status) for entry in self.awaited().values()) else peers

    def _is_called(self) -> bool:
        return any(map(self._calls_us, self._membership.others()))

    def _calls_us(self, other: Progress) -> bool:
        """Whether it has begun to close the epoch that our batches are for."""
        ours = self._membership.roster.status
        is_closing = other.activity in (Activity.CLOSING, Activity.AVERAGING)
        if ours.has_offered:
            return is_closing and other.epoch == ours.epoch + 1
        is_in_a_faster_group = other.epoch > ours.epoch
        return other.version.history == ours.version.history and (
            is_in_a_faster_group or (is_closing and other.epoch == ours.epoch)
        )

    def _usual_pace(self) -> float:
        """Worked out once for each batch, since it is asked about for every peer."""
        if (pace := self._known_pace) is None:
            paces = [other.batch_seconds for other in self._membership.others()]
            paces += [statistics.median_low(self._batch_times)] if self._batch_times else []
            pace = self._known_pace = statistics.median_low(list(filter(None, paces)) or [0.0])
        return pace

    def _is_outdated(self, theirs: Progress) -> bool:
        """Whether it will drop the batch that it is computing, and then download, as a joiner does with its first."""
        ours = self._membership.version
        if ours.revision:  # We have just loaded our state, and it may be loading the same.
            return False
        if theirs.epoch >= ours.epoch - 1 or theirs.is_auxiliary or theirs.activity is Activity.CATCHING_UP:
            return False
        return theirs.version.history != ours.history and ours.outranks(theirs.version)

    def _is_worth_its_batch(self, entry: Entry[Progress]) -> bool:
        theirs, ours, config = entry.status, self._membership.roster.status, self._config
        if theirs.batch_seconds <= config.matchmaking_time or theirs.batch_seconds <= self.window():
            return True
        if theirs.activity is not Activity.TRAINING:
            return theirs.activity is not Activity.CATCHING_UP
        if theirs.version.key != ours.version.key and not theirs.is_in_step_with(ours):
            return False
        others = [peer for peer in (ours, *self._membership.others()) if peer is not theirs]
        speed = sum(peer.samples_per_second for peer in others if peer.activity is not Activity.PAUSED)
        epoch_seconds = (config.mode.inner_steps or 1) * self._usual_pace()
        if config.target_batch_size and speed:
            epoch_seconds = max(epoch_seconds, config.target_batch_size / speed)
        # After one wait its batches begin with the epochs, and then cost only the time by which they outlast them.
        seconds = min(_moved_at(entry) + theirs.batch_seconds - self._now(), theirs.batch_seconds - epoch_seconds)
        if (
            config.mode.takes_local_steps or config.mode.delays_round
        ):  # These train on for an epoch while their group forms.
            seconds -= epoch_seconds
        return seconds * speed <= theirs.samples_accumulated + theirs.batch_seconds * theirs.samples_per_second


def _moved_at(entry: Entry[Progress]) -> float:
    return max(entry.updated_at, entry.met_at)


def _is_sound(peer: Progress) -> bool:
    return peer.fault not in (Fault.UPDATE, Fault.BATCH_SIZE) and not peer.is_auxiliary
