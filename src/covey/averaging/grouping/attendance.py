"""Which live members are worth waiting for."""

import math
from collections.abc import Collection

from covey.averaging.membership.roster import Roster
from covey.net import PeerID


class Attendance:
    """A member that misses a window is not awaited again until it asks for a group.

    Asks go only to the leader, so an asker also signals its interest to all, by changing its status in the roster.
    Twice a window is often enough, and keeps quick rounds free of the extra messages.
    """

    def __init__(self, roster: Roster[int], window: float) -> None:
        self._roster, self._window = roster, window
        self._signalled_at = -math.inf
        self._idle: dict[PeerID, float] = {}  # When each of them last signalled.
        self._last_group: Collection[PeerID] = ()

    def signal_interest(self, now: float) -> None:
        if now - self._signalled_at >= self._window / 2:
            self._signalled_at = now
            self._roster.publish(self._roster.status + 1)

    def awaited(self) -> list[PeerID]:
        return [id_ for id_, entry in self._roster.members.items() if self._idle.get(id_) != entry.updated_at]

    def note_group(self, present: Collection[PeerID], absent: Collection[PeerID], asked_at: float) -> None:
        members = self._roster.members
        self._idle = {id_: moment for id_, moment in self._idle.items() if id_ in members and id_ not in present}
        for id_ in absent:
            # One that has just gone into another group is busy. Writing it off could split the two for good.
            grace = 0.0 if id_ in self._last_group else self._window
            if id_ in members and members[id_].updated_at <= asked_at - grace:
                self._idle[id_] = members[id_].updated_at
        self._last_group = present
