"""The members that may be grouped with each other, and one member's request to their leader."""

import msgspec

from covey.averaging.grouping.attendance import Attendance
from covey.averaging.grouping.leader import AskQueue
from covey.averaging.grouping.quorum import Quorum
from covey.averaging.membership.member import Member
from covey.averaging.membership.roster import Entry, Roster
from covey.averaging.membership.terms import Terms
from covey.averaging.round.group import Ask, Withdraw, Withdrawn
from covey.averaging.round.mailbox import Mailbox
from covey.dht import DHTNode


class CandidatePool:
    """The leader is the live, reachable member with the lowest ID. Everyone has a queue, in case it is them."""

    def __init__(
        self, node: DHTNode, key: str, me: Member, terms: Terms, window: float, *, is_brief: bool = False
    ) -> None:
        self.key = key
        self.roster = Roster(node, key, me, terms, 0, is_brief=is_brief)
        self.attendance = Attendance(self.roster, window)
        self.quorum = Quorum(node.host, key, self.roster)
        self._host = node.host
        self._queue = AskQueue(node.host, self._queue_topic(me))

    def _queue_topic(self, member: Member) -> str:
        return f"{self.key}/asks/{member.index}"

    def leader(self) -> Entry[int] | None:
        """Return the leader's entry, or None if we lead. A client leads only while it knows nobody who can."""
        me, members = self.roster.me, self.roster.members
        lowest = min((id_ for id_, entry in members.items() if not entry.member.is_client), default=None)
        return None if lowest is None or (not me.is_client and me.id < lowest) else members[lowest]

    def post_to_leader(self, leader: Entry[int] | None, message: Ask | Withdraw) -> None:
        link = leader.watch.link if leader else self._host.link_to(self._host.peer_id)
        if link:
            link.post(self._queue_topic(leader.member if leader else self.roster.me), message)

    def close(self) -> None:
        self._queue.close()
        self.quorum.close()
        self.roster.close()


class PendingAsk:
    """Keeps one ticket's ask in the queue of whoever leads, and in no other."""

    def __init__(self, pool: CandidatePool, mailbox: Mailbox) -> None:
        self._pool, self._mailbox = pool, mailbox
        self._holder: Entry[int] | None = None
        self._sent: Ask | None = None  # What waits in the holder's queue.
        self._is_withdrawing = False

    def has_just_lost_its_leader(self) -> bool:
        """Call before `update`."""
        holder = self._holder if self._sent else None
        if not holder or self._pool.roster.members.get(holder.member.id) is holder:
            return False
        self._mailbox.orphan()
        self._sent = None
        return True

    def update(self, ask: Ask) -> None:
        """Call after any change to the ask, the roster or the mailbox."""
        leader = self._pool.leader()
        if self._sent:
            if isinstance(self._mailbox.answer, Withdrawn):
                self._mailbox.answer = self._sent = None
            elif self._holder is not leader:
                self._withdraw()  # We wait for its answer, or two leaders could each put us in a group.
        if self._sent is None:
            self._holder, self._is_withdrawing = leader, False
        if not self._is_withdrawing and ask != self._sent:
            self._pool.post_to_leader(self._holder, msgspec.structs.replace(ask, is_update=self._sent is not None))
            self._sent = ask

    def forget_overdue(self) -> None:
        """The leader has answered `TooFew`, and no longer counts the ask as overdue."""
        if self._sent:
            self._sent.is_overdue = False

    def conclude(self) -> None:
        """Take the ask back, unless the leader that holds it has surely answered it."""
        if self._mailbox.group is None or self._mailbox.is_orphan:
            self._withdraw()

    def _withdraw(self) -> None:
        if self._sent and not self._is_withdrawing:
            self._pool.post_to_leader(self._holder, Withdraw(self._mailbox.ticket))
            self._is_withdrawing = True
