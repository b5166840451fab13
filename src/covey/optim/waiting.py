"""For whom a closing epoch waits, and for how long. No torch here.

Any peer is awaited for a window after it last moved. Where batches take longer than that, peers of the usual pace are
awaited for their batch, and a much slower one only if its samples outweigh those that the others lose by waiting.
"""

import asyncio
import collections
import logging
import math
import statistics
from collections.abc import Collection

from covey.averaging.membership.roster import Entry
from covey.net import PeerID
from covey.optim.company import Company
from covey.optim.progress import Activity, Fault, Progress
from covey.optim.roles import EpochOptions

logger = logging.getLogger(__name__)

_WINDOWS_FOR_A_LATE_GROUP = 2  # One that it may spend waiting for a member, and one for its round.
_PACE_SLACK = 1.5
_TIMED_BATCHES = 3
_DROPS_BEFORE_A_WARNING = 2
_WARNING_SECONDS = 600.0


class Waiting:
    """Make it on the loop; the trainer's thread may then use it too."""

    def __init__(self, company: Company, options: EpochOptions) -> None:
        self._company, self._options, self._now = company, options, asyncio.get_running_loop().time
        self._idle: dict[PeerID, float] = {}  # Who missed a window, and when they had last spoken.
        self._batch_times = collections.deque[float](maxlen=_TIMED_BATCHES)
        self._batch_began = self._now()
        self._known_pace: float | None = None
        self._drops, self._warned_at = 0, -math.inf

    def begin_batch(self) -> None:
        self._batch_began = self._now()

    def end_batch(self) -> float:
        """Return our pace, in seconds for a batch. One long gap, such as an evaluation, does not change it."""
        self._batch_times.append(self._now() - self._batch_began)
        self._known_pace = None
        return statistics.median_low(self._batch_times)

    def note_batch(self, *, is_counted: bool) -> None:
        """Say so if our batches keep outlasting the epochs for which they were begun."""
        company = self._company
        self._drops = 0 if is_counted else self._drops + 1
        seconds = company.roster.status.batch_seconds
        if self._drops < _DROPS_BEFORE_A_WARNING or seconds <= self._options.matchmaking_time:
            return
        company.publish(fault=Fault.PACE)
        if self._now() - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = self._now()
            logger.warning(
                "This peer's work is unused: its batches take %.3g s, and the others would lose more samples by "
                "waiting than it brings. Give it batches that take under %.3g s, or raise matchmaking_time on all "
                "peers, or make epochs longer than its batch",
                seconds,
                self._options.matchmaking_time,
            )

    def window(self) -> float:
        """How long a peer of the usual pace may take."""
        return max(self._options.matchmaking_time, _PACE_SLACK * self._usual_pace())

    def due_by(self, entry: Entry[Progress]) -> float:
        """When a peer that has not moved again counts as stopped."""
        pace = entry.status.batch_seconds or _PACE_SLACK * self._usual_pace()  # A first batch is often slower.
        return _moved_at(entry) + max(self._options.matchmaking_time, _PACE_SLACK * pace)

    def awaited(self) -> dict[PeerID, Entry[Progress]]:
        return {
            id_: entry
            for id_, entry in self._company.entries().items()
            if entry.status.activity not in (Activity.DOWNLOADING, Activity.AWAY, Activity.PAUSED)
            and (entry.status.is_auxiliary or self._idle.get(id_) != entry.updated_at)
            and self._is_worth_its_batch(entry)
        }

    def stopped_earlier(self) -> set[PeerID]:
        """Those that stopped in an earlier epoch. One group has already waited for them."""
        epoch, now = self._company.stamp.epoch, self._now()
        return {id_ for id_, e in self._company.entries().items() if e.status.epoch < epoch and self.due_by(e) <= now}

    def is_anyone_on_the_way(self) -> bool:
        """Whether an awaited peer that has not asked yet is still moving. Slow is not absent."""
        now = self._now()
        return any(e.status.activity is not Activity.CLOSING and self.due_by(e) > now for e in self.awaited().values())

    def is_a_group_late(self) -> bool:
        """Whether some are still ending the epoch before ours. If we ended ours, they would have to download."""
        ours, now = self._company.stamp, self._now()
        late = any(
            (entry.status.stamp.history, entry.status.epoch) == (ours.history, ours.epoch - 1)
            and self.due_by(entry) > now
            for entry in self.awaited().values()
        )
        return late and now < self._company.stamped_at + _WINDOWS_FOR_A_LATE_GROUP * self.window()

    def note_absent(self, absent: Collection[PeerID]) -> None:
        """Stop waiting for these peers until they speak again."""
        entries = self._company.entries()
        self._idle = {id_: moment for id_, moment in self._idle.items() if id_ in entries}
        for id_ in entries.keys() & absent:
            logger.warning("Epoch %d ends without peer %s, which did not ask in time", self._company.stamp.epoch, id_)
            self._idle[id_] = entries[id_].updated_at

    def _usual_pace(self) -> float:
        """Worked out once for each batch, since it is asked about for every peer."""
        if (pace := self._known_pace) is None:
            paces = [other.batch_seconds for other in self._company.others()]
            paces += [statistics.median_low(self._batch_times)] if self._batch_times else []
            pace = self._known_pace = statistics.median_low(list(filter(None, paces)) or [0.0])
        return pace

    def _is_worth_its_batch(self, entry: Entry[Progress]) -> bool:
        theirs, ours, options = entry.status, self._company.roster.status, self._options
        if theirs.batch_seconds <= options.matchmaking_time or theirs.batch_seconds <= self.window():
            return True
        if theirs.activity is not Activity.TRAINING:
            return theirs.activity is not Activity.CATCHING_UP
        if theirs.stamp.key != ours.stamp.key and not theirs.is_in_step_with(ours):
            return False
        others = [peer for peer in (ours, *self._company.others()) if peer is not theirs]
        speed = sum(peer.samples_per_second for peer in others if peer.activity is not Activity.PAUSED)
        epoch_seconds = (options.inner_steps or 1) * self._usual_pace()
        if options.target_batch_size and speed:
            epoch_seconds = max(epoch_seconds, options.target_batch_size / speed)
        # After one wait its batches begin with the epochs, and then cost only the time by which they outlast them.
        seconds = min(_moved_at(entry) + theirs.batch_seconds - self._now(), theirs.batch_seconds - epoch_seconds)
        if options.takes_local_steps or options.delays_round:  # These train on for an epoch while their group forms.
            seconds -= epoch_seconds
        return seconds * speed <= theirs.samples_accumulated + theirs.batch_seconds * theirs.samples_per_second


def _moved_at(entry: Entry[Progress]) -> float:
    return max(entry.updated_at, entry.met_at)
