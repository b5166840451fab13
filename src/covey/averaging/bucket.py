"""The members that may be grouped with each other, and one member's request to their leader."""

import msgspec

from covey.averaging.attendance import Attendance
from covey.averaging.desk import Desk
from covey.averaging.group import Ask, Withdraw, Withdrawn
from covey.averaging.mailbox import Mailbox
from covey.averaging.member import Member
from covey.averaging.roster import Roster
from covey.averaging.terms import Terms
from covey.dht import DHTNode
from covey.net.link import Link


class Bucket:
    """The leader is the live, reachable member with the lowest ID. Everyone keeps a desk, in case it is them."""

    def __init__(self, node: DHTNode, key: str, me: Member, terms: Terms, window: float) -> None:
        self.key = key
        self.roster = Roster(node, key, me, terms, 0)
        self.attendance = Attendance(self.roster, window)
        self._host = node.host
        self._desk = Desk(node.host, self.desk_topic(me))

    def desk_topic(self, member: Member) -> str:
        return f"{self.key}/desk/{member.index}"

    def leader(self) -> tuple[Member, Link | None]:
        me, members = self.roster.me, self.roster.members
        lowest = min((id_ for id_, entry in members.items() if not entry.member.is_client), default=None)
        if lowest is None or (not me.is_client and me.id < lowest):
            return me, self._host.link_to(self._host.peer_id)
        return members[lowest].member, members[lowest].watch.link

    def close(self) -> None:
        self._desk.close()
        self.roster.close()


class Petition:
    """Keeps one ticket's ask on the desk of whoever leads, and on no other."""

    def __init__(self, bucket: Bucket, mailbox: Mailbox) -> None:
        self._bucket, self._mailbox = bucket, mailbox
        self._lodged: tuple[Member, Link] | None = None
        self._sent: Ask | None = None
        self._is_withdrawing = False

    def update(self, ask: Ask) -> None:
        """Call after any change to the ask, the roster or the mailbox."""
        leader, link = self._bucket.leader()
        if self._lodged:
            holder, holder_link = self._lodged
            entry = self._bucket.roster.members.get(holder.id)
            if holder != self._bucket.roster.me and (entry is None or entry.watch.link is not holder_link):
                self._mailbox.orphan()
                self._lodged = None
            elif isinstance(self._mailbox.answer, Withdrawn):
                self._mailbox.answer = self._lodged = None
            elif holder != leader and not self._is_withdrawing:
                # We wait for its answer, or two leaders could each put us in a group.
                self.withdraw()
        if self._lodged is None and link:
            self._lodged, self._sent, self._is_withdrawing = (leader, link), None, False
        if self._lodged and not self._is_withdrawing and ask != self._sent:
            holder, link = self._lodged
            link.post(self._bucket.desk_topic(holder), msgspec.structs.replace(ask, is_update=self._sent is not None))
            self._sent = ask

    def forget_overdue(self) -> None:
        """The desk has answered `Lonely`, and no longer counts the ask as overdue."""
        if self._sent:
            self._sent.is_overdue = False

    def withdraw(self) -> None:
        if self._lodged and not self._is_withdrawing:
            holder, link = self._lodged
            link.post(self._bucket.desk_topic(holder), Withdraw(self._mailbox.ticket))
            self._is_withdrawing = True

    def conclude(self) -> None:
        """Take the ask back, unless the desk that holds it has surely answered it."""
        if self._mailbox.group is None or self._mailbox.is_orphan:
            self.withdraw()
