"""A group that meets again without a word to its leader. Each member derives it from the result of the round before."""

import hashlib

import msgspec

from covey.averaging.round.group import Group, Seat
from covey.averaging.round.mailbox import Mailbox
from covey.averaging.round.speeds import is_outdated
from covey.averaging.round.workload import Outcome
from covey.net import Host, PeerID
from covey.net.frames import encode
from covey.utils.concurrency.tasks import Signal


class StandingGroup:
    """Make it as a round begins, since the first member to finish that may send its next input at once.

    To decline, close it. Whoever has come then regroups, so a group that is out of date costs only time.
    """

    def __init__(self, host: Host, ticket: bytes) -> None:
        self.mailbox = Mailbox(host, Signal(), _derive(ticket))
        self._seats: tuple[Seat, ...] = ()
        self._origin: object = None

    @property
    def size(self) -> int:
        return 0 if self.mailbox.is_closed else len(self._seats)

    def follow(self, outcome: Outcome) -> None:
        """A member that was left out would only be again, and a standing group finds that out too late."""
        if all(seat.may_stand for seat in outcome.seats) and all(weight for _, weight in outcome.contributions):
            self._seats = tuple(msgspec.structs.replace(seat, ticket=_derive(seat.ticket)) for seat in outcome.seats)
            self._origin = outcome.group.round_id, outcome.view
        else:
            self.close()

    def group(self, tag: bytes) -> Group:
        """Members whose tags differ get different groups, and so regroup."""
        positions = tuple(range(len(self._seats)))
        return Group(_derive(self._origin, tag), self._seats, positions, 0, False, 0, is_standing=True)

    def close(self) -> None:
        self.mailbox.close()


def is_up_to_date(group: Group, seat: Seat, awaited: set[PeerID] | None) -> bool:
    """Whether a leader would form this very group for a member with this seat. A passive one has no `awaited`."""
    ours = group.seats[position := group.position(seat.ticket) or 0]
    if msgspec.structs.replace(seat, bandwidth=ours.bandwidth) != ours or is_outdated(
        group.seats, position, seat.bandwidth
    ):
        return False
    members = [other.member for other in group.seats]
    unheard = {seat.member.id, *(member.id for member in members if member.is_client and seat.member.is_client)}
    return awaited is None or awaited - unheard == {member.id for member in members} - unheard


def _derive(*parts: object) -> bytes:
    return hashlib.blake2b(encode(parts), digest_size=12).digest()
