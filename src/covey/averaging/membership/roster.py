"""The live members under one key, each with a status that it pushes to the others.

A member announces itself in the DHT, then reads it, then dials; so of two that start together, at least one
sees the other. The DHT only introduces: a member is live for exactly as long as its link is.
"""

import asyncio
import collections
import dataclasses
import hashlib
import heapq
import logging
import math
from typing import Generic, TypeVar

import msgspec

from covey.averaging.membership.directory import Directory
from covey.averaging.membership.member import Index, Member
from covey.averaging.membership.terms import Terms, digest_of, first_difference
from covey.dht import DHTNode
from covey.errors import ProtocolError, UnreachableError, VersionError
from covey.net import PeerID
from covey.net.frames import Message, Token, decode, encode
from covey.net.links.link import Link, Watch
from covey.net.transport import Payload
from covey.utils.concurrency.tasks import Signal, Tasks

logger = logging.getLogger(__name__)

Status = TypeVar("Status")

_STRANGER_SECONDS = 12.0  # A listed stranger is greeted at every reading, so older news means that it has left.
_LISTING_SECONDS = 30.0
_RELIST_SECONDS = 5.0
_FIRST_READ_GAP, _LONGEST_READ_GAP = 0.25, 5.0
_FIRST_GREETINGS_SECONDS = 3.0
_REMEMBERED_OUTSIDERS = 64
_REMEMBERED_FAREWELLS = 16
_SAMPLE_SIZE = 4


class Here(Message):
    member: Member
    digest: Token
    status: msgspec.Raw
    wants_answer: bool


class Update(Message):
    index: Index
    status: msgspec.Raw


class Explain(Message):
    """Answers a `Here` whose digest is not ours."""

    member: Member
    terms: list[tuple[str, str]]
    status: msgspec.Raw
    wants_answer: bool


class Introduce(Message):
    """Tells a client, which nobody can dial, of a newcomer."""

    member: Member


class Bye(Message):
    index: Index
    clients: tuple[Member, ...] = ()  # For a client, which hears of the others in no other way.


RosterMessage = Here | Update | Explain | Introduce | Bye


@dataclasses.dataclass(eq=False)
class Entry(Generic[Status]):
    """One unbroken stay of a member. If it leaves and comes back, it gets a new entry."""

    member: Member
    status: Status
    watch: Watch
    met_at: float
    updated_at: float = -math.inf  # When it last pushed a new status.


@dataclasses.dataclass
class Stranger(Generic[Status]):
    """A member whose terms are not ours, as we last saw it."""

    member: Member
    status: Status
    difference: str
    seen_at: float


@dataclasses.dataclass
class Absentee:
    """A listed member that we cannot reach."""

    error: UnreachableError
    first_version: float
    is_alive: bool  # It goes on renewing its entry, or answers in another version of the protocol.


class Roster(Generic[Status]):
    """`members` are the others that are live and share our terms. `changed` fires on any news.

    When more than `sample_above` are listed, we greet only a few. Since others greet us too, news still reaches
    everyone in a few hops. A roster that `is_brief`, as one of many, spares the DHT its quick first rereadings.
    """

    def __init__(
        self,
        node: DHTNode,
        key: str,
        me: Member,
        terms: Terms,
        status: Status,
        sample_above: float = math.inf,
        *,
        is_brief: bool = False,
    ) -> None:
        self.me, self.status = me, status
        self.estimated_size: int | None = None  # Set while `members` are only a sample.
        self._sample_above = sample_above
        self.members: dict[PeerID, Entry[Status]] = {}
        self._strangers: dict[PeerID, Stranger[Status]] = {}
        self.absentees: dict[PeerID, Absentee] = {}
        self.farewells = collections.deque[PeerID](maxlen=_REMEMBERED_FAREWELLS)  # Who left in good order.
        # Who fell silent, when, and at which host, until it is back or another has come in its place.
        self.missing: dict[PeerID, tuple[float, str]] = {}
        self.left_behind: list[PeerID] = []  # The clients of the latest to do so.
        self.changed = Signal()
        self.is_synced = False  # Everyone who was listed when we came has been greeted.
        self._loop = asyncio.get_running_loop()
        self._now = self._loop.time
        self._pushed: Status | None = None
        self.last_arrival = self._now()
        self._host, self._key, self._terms, self._digest = node.host, key, terms, digest_of(terms)
        self._directory = Directory(node, key, me)
        self._greetings: dict[PeerID, asyncio.Future[None]] = {}
        self._redials: dict[PeerID, asyncio.TimerHandle] = {}  # Members that have just hung up.
        self._hurry, self._listed_at = Signal(), -math.inf
        self._tasks = Tasks()
        self._host.subscribe(self._topic(me), RosterMessage, self._on_message)
        self._tasks.spawn(self._keep_up(_LONGEST_READ_GAP if is_brief else _FIRST_READ_GAP))

    def publish(self, status: Status) -> None:
        """Tell the members our new status. Any thread may call this."""
        self.status = status
        if self.members:
            self._loop.call_soon_threadsafe(self._push_status)

    @property
    def is_in_doubt(self) -> bool:
        """Half of the members or more have hung up, and may only have given up on us. We are calling them back."""
        return len(self._redials) > len(self.members)

    def recent_strangers(self) -> list[Stranger[Status]]:
        """Those with other terms that are still there, or were a moment ago. Any thread may call this."""
        since = self._now() - _STRANGER_SECONDS
        return [stranger for stranger in self._strangers.copy().values() if stranger.seen_at > since]

    def hurry(self) -> None:
        """Look for more members now."""
        self._hurry.notify()

    def move(self, addresses: tuple[str, ...]) -> None:
        """For a client: be called at these addresses from now on, or with none, be a client again."""
        if addresses != self.me.contact.addresses:
            self.me = self._directory.me = self.me.at(addresses)
            self._broadcast(self._here(wants_answer=False))
            self._tasks.spawn(self._relist_and_look())

    async def relist(self) -> None:
        if not self.me.is_client:
            self._listed_at = self._now()
            await self._directory.write(_LISTING_SECONDS, status=self.status)

    def introduce(self, member: Member) -> None:
        self._greet(member)

    def close(self) -> None:
        clients = tuple(entry.member for entry in self.members.values() if entry.member.is_client)
        self._broadcast(Bye(self.me.index, clients))
        self._host.unsubscribe(self._topic(self.me))
        self._tasks.cancel()
        for timer in self._redials.values():
            timer.cancel()
        while self.members:
            self.members.popitem()[1].watch.cancel()

    def _topic(self, member: Member) -> str:
        return f"{self._key}/roster/{member.index}"

    def _push_status(self) -> None:
        if self.status is not self._pushed:
            self._pushed = self.status
            self._broadcast(Update(self.me.index, msgspec.Raw(encode(self._pushed))))

    def _broadcast(self, message: RosterMessage) -> None:
        for entry in self.members.values():
            entry.watch.link.post(entry.watch.topic, message)

    def _here(self, *, wants_answer: bool) -> Here:
        return Here(self.me.moved_with(self._host), self._digest, msgspec.Raw(encode(self.status)), wants_answer)

    def _explanation(self, *, wants_answer: bool) -> Explain:
        return Explain(self.me, list(self._terms), msgspec.Raw(encode(self.status)), wants_answer)

    async def _relist_and_look(self) -> None:
        await self.relist()
        self.hurry()

    async def _keep_up(self, gap: float) -> None:
        while True:
            if self._now() - self._listed_at >= _RELIST_SECONDS:
                await self.relist()
            listings = (await self._directory.read())[: self._host.limits.members]
            listed = {listing.member.id for listing, _ in listings}
            self.absentees = {id_: absentee for id_, absentee in self.absentees.items() if id_ in listed}
            self.estimated_size = len(listed) - len(self.absentees) if len(listed) > self._sample_above else None
            if self.estimated_size is not None:
                reachable = [item for item in listings if item[0].member.id not in self.absentees]
                listings = heapq.nsmallest(_SAMPLE_SIZE, reachable, key=lambda item: self._lot(item[0].member))
            for listing, version in listings:
                self._greet(listing.member, version)
            if not self.is_synced:
                await self.changed.until(lambda: not self._greetings, _FIRST_GREETINGS_SECONDS)
                self.is_synced = True
                self.changed.notify()
            await self._hurry.wait(gap)
            gap = min(2 * gap, _LONGEST_READ_GAP)

    def _lot(self, member: Member) -> bytes:
        """Random, but the same at each reading."""
        return hashlib.blake2b(self.me.id.to_bytes() + member.id.to_bytes(), digest_size=8).digest()

    def _greet(self, member: Member, version: float | None = None, addresses: tuple[str, ...] = ()) -> None:
        id_ = member.id
        is_known = id_ == self.me.id or id_ in self.members or id_ in self._greetings
        if not is_known and not member.is_client and len(self._greetings) < self._host.limits.members:
            self._greetings[id_] = asyncio.get_running_loop().create_future()
            self._tasks.spawn(self._await_answer(member, version, addresses))

    async def _await_answer(self, member: Member, version: float | None, addresses: tuple[str, ...]) -> None:
        answered = self._greetings[member.id]
        try:
            link = await member.connect(self._host, addresses)
            self.absentees.pop(member.id, None)
            watch = link.watch(self._topic(member), lambda _: self._end_greeting(member.id))
            try:
                link.post(watch.topic, self._here(wants_answer=True))
                announced = self.me
                await answered
                if self.me is not announced and member.id in self.members:  # It missed the word that we moved.
                    link.post(watch.topic, self._here(wants_answer=False))
            finally:
                watch.cancel()
        except UnreachableError as error:
            if version is not None and member.id not in self.members:
                first = self.absentees[member.id].first_version if member.id in self.absentees else version
                self.absentees[member.id] = Absentee(error, first, version > first or isinstance(error, VersionError))
        finally:
            del self._greetings[member.id]
            self._end_redial(member.id)

    def _end_redial(self, id_: PeerID) -> None:
        if timer := self._redials.pop(id_, None):
            timer.cancel()
        self.changed.notify()

    def _end_greeting(self, id_: PeerID) -> None:
        if (answered := self._greetings.get(id_)) and not answered.done():
            answered.set_result(None)

    def _on_message(self, link: Link, message: RosterMessage, payload: Payload) -> None:
        if isinstance(message, Here | Explain) and message.member.contact.peer_id != link.peer_id:
            raise ProtocolError("it spoke in another peer's name")
        match message:
            case Here() if message.digest == self._digest:
                self._admit(link, message)
            case Here():
                link.post(self._topic(message.member), self._explanation(wants_answer=True))
            case Explain():
                self._note_stranger(link, message)
            case Update() if entry := self.members.get(link.peer_id.derive(message.index)):
                entry.status, entry.updated_at = decode(message.status, type(self.status)), self._now()
            case Introduce():
                self._greet(message.member)
            case Bye():
                self._drop(id_ := link.peer_id.derive(message.index))
                self._end_greeting(id_)
                self.farewells.append(id_)
                self.left_behind = [client.id for client in message.clients[: self._host.limits.members]]
        self.changed.notify()

    def _admit(self, link: Link, here: Here) -> None:
        member, id_, topic = here.member, here.member.id, self._topic(here.member)
        status = decode(here.status, type(self.status))
        if id_ not in self.members:
            if len(self.members) >= self._host.limits.members:
                logger.warning("Ignored peer %s, since %s is full (Limits.members)", id_, self._key)
                self._end_greeting(id_)
                link.post(topic, Bye(self.me.index))
                return
            self.last_arrival = self._now()
            self.missing.pop(id_ if id_ in self.missing else next(iter(self.missing), id_), None)
            while id_ in self.farewells:
                self.farewells.remove(id_)
        known = self.members.get(id_)
        if not member.is_client and (known is None or known.member.is_client):
            for entry in self.members.values():
                if entry.member.is_client and entry is not known:
                    entry.watch.link.post(entry.watch.topic, Introduce(member))
        if known and known.watch.link is link:
            known.member, known.status = member, status
        else:
            self._drop(id_)
            watch = link.watch(topic, lambda reason: self._on_lost(id_, reason))
            self.members[id_] = Entry(member, status, watch, self._now())
        self._strangers.pop(id_, None)
        self.absentees.pop(id_, None)
        self._end_greeting(id_)
        if here.wants_answer:
            link.post(topic, self._here(wants_answer=False))

    def _note_stranger(self, link: Link, message: Explain) -> None:
        id_, difference = message.member.id, first_difference(self._terms, message.terms)
        if self._strangers.pop(id_, None) is None:
            logger.debug("Peer %s differs from us under %s: %s", id_, self._key, difference)
        self._strangers[id_] = Stranger(
            message.member, decode(message.status, type(self.status)), difference, self._now()
        )
        if len(self._strangers) > _REMEMBERED_OUTSIDERS:
            del self._strangers[next(iter(self._strangers))]
        self._end_greeting(id_)
        if message.wants_answer:
            link.post(self._topic(message.member), self._explanation(wants_answer=False))

    def _on_lost(self, id_: PeerID, reason: str) -> None:
        logger.debug("Under %s: %s", self._key, reason)
        entry = self.members[id_]
        self._drop(id_)
        if (link := entry.watch.link).was_silent and len(self.missing) < _REMEMBERED_FAREWELLS:
            self.missing[id_] = self._now(), link.route.far_end.host if link.route.far_end else ""
        self._greet(entry.member, addresses=entry.watch.link.addresses)  # A reset connection is back at once.
        if id_ in self._greetings and id_ not in self._redials and not entry.watch.link.was_silent:
            self._redials[id_] = self._loop.call_later(_FIRST_GREETINGS_SECONDS, self._end_redial, id_)
        self.changed.notify()

    def _drop(self, id_: PeerID) -> None:
        if entry := self.members.pop(id_, None):
            entry.watch.cancel()
