"""How a peer tells monitors about itself. No torch here.

Monitors ask, so a run that nobody watches sends nothing. Nobody can dial a client, so another peer passes the question
on. The answer is signed, with the monitor's nonce, so that this peer can neither change nor repeat it.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec

from covey.averaging.membership.member import Member
from covey.averaging.membership.roster import Roster
from covey.errors import ProtocolError, UnreachableError
from covey.net import Host, Method, PeerID
from covey.net.frames import Count, Message, Token, decode, encode
from covey.optim.journal import MAX_PAGES, Journal, Label, Page
from covey.optim.progress import Progress, Stamp
from covey.optim.roles import EpochOptions
from covey.utils.concurrency.tasks import Signal

logger = logging.getLogger(__name__)

_PURPOSE = b"covey.bulletin"  # The same key signs other things.
_KEEPER_SECONDS = 15.0


class Inquiry(Message):
    """`keeps` says that the asker saves checkpoints, and has yet to get the final one.

    `holds` asks the peer to keep its final state even if the asker goes away, until somebody asks with False.
    """

    about: Member
    nonce: Token
    after: Count | None
    keeps: bool
    holds: bool | None = None


class Bulletin(msgspec.Struct, array_like=True):
    name: Label | None
    progress: Progress
    fingerprint: Token
    reachability: Literal["direct", "relayed", "client"]
    samples: Count
    bytes_sent: Count
    bytes_received: Count
    target_batch_size: Count | None
    inner_steps: Count | None
    max_epochs: Count | None
    pages: Annotated[list[Page], msgspec.Meta(max_length=MAX_PAGES)]
    clients: list[Member]
    farewells: list[Label]  # Of those who have lately left in good order.
    has_concluded: bool = False  # Its state is final, and it has stopped waiting for a better one.


class Signed(Message):
    bulletin: bytes
    signature: Token


def method_of(run_id: str, member: Member) -> Method[Inquiry, Signed]:
    return Method(f"{run_id}/bulletin/{member.index}", Inquiry, Signed)


def sign(host: Host, run_id: str, inquiry: Inquiry, bulletin: bytes) -> Signed:
    return Signed(bulletin, host.identity.sign(_message(run_id, inquiry, bulletin)))


async def inquire(host: Host, run_id: str, inquiry: Inquiry, via: Member) -> Bulletin:
    signed = await (await via.connect(host)).call(method_of(run_id, via), inquiry)
    if not inquiry.about.contact.peer_id.has_signed(_message(run_id, inquiry, signed.bulletin), signed.signature):
        raise ProtocolError("the signature is not its own")
    bulletin: Bulletin = decode(signed.bulletin, Bulletin)
    return bulletin


def _message(run_id: str, inquiry: Inquiry, bulletin: bytes) -> bytes:
    return _PURPOSE + encode([run_id, inquiry.about.index, inquiry.nonce, bulletin])


class Reporter:
    """One peer's. Make it on the loop."""

    def __init__(
        self,
        host: Host,
        roster: Roster[Progress],
        options: EpochOptions,
        journal: Journal,
        name: str | None,
        fingerprint: Callable[[], bytes],
    ) -> None:
        self._host, self._roster, self._options, self._journal = host, roster, options, journal
        self._name, self._fingerprint = name, fingerprint
        self._now, self._asked = asyncio.get_running_loop().time, Signal()
        self._keepers: dict[PeerID, float] = {}  # Until when each is awaited.
        self._held_at: float | None = None
        self._concluded: Stamp | None = None
        host.serve(method_of(options.run_id, roster.me), self._answer)

    def close(self) -> None:
        self._host.stop_serving(method_of(self._options.run_id, self._roster.me))

    async def await_keepers(self) -> None:
        """At the run's end: stay while a live monitor lacks the final state, or `covey stop` has yet to save it."""
        started, timeout, self._concluded = self._now(), self._options.load_state_timeout, self._roster.status.stamp
        if self._held_at is not None:
            logger.info("Waiting for `covey stop` to save the final state. If it has failed, run it again")
        while True:
            kept_until = min(max(self._keepers.values(), default=-math.inf), started + timeout)
            held_until = -math.inf if self._held_at is None else max(self._held_at, started) + timeout
            if (patience := max(kept_until, held_until) - self._now()) <= 0:
                break
            await self._asked.wait(patience)
        if self._held_at is not None:
            logger.warning("`covey stop` has not saved the final state within %.0f s", timeout)
            self._held_at = None

    async def _answer(self, inquiry: Inquiry, caller: PeerID) -> Signed:
        roster, run_id = self._roster, self._options.run_id
        if inquiry.about.id != roster.me.id:
            if not (entry := roster.members.get(inquiry.about.id)) or not entry.member.is_client:
                raise UnreachableError("it is not a client of this run")
            return await entry.watch.link.call(method_of(run_id, entry.member), inquiry)
        self._keepers = {id_: until for id_, until in self._keepers.items() if until > self._now() and id_ != caller}
        if inquiry.keeps:
            self._keepers[caller] = self._now() + _KEEPER_SECONDS
        if inquiry.holds is not None:
            self._held_at = self._now() if inquiry.holds else None
        self._asked.notify()
        return sign(self._host, run_id, inquiry, encode(self._bulletin(inquiry.after)))

    def _bulletin(self, after: int | None) -> Bulletin:
        host, roster, options = self._host, self._roster, self._options
        return Bulletin(
            name=self._name,
            progress=msgspec.structs.replace(roster.status, lanes=()),
            fingerprint=self._fingerprint(),
            reachability="client" if roster.me.is_client else "direct" if host.is_dialable else "relayed",
            samples=self._journal.samples,
            bytes_sent=host.bytes_sent,
            bytes_received=host.bytes_received,
            target_batch_size=options.target_batch_size,
            inner_steps=options.inner_steps,
            max_epochs=options.max_epochs,
            pages=self._journal.read(after),
            clients=[entry.member for entry in roster.members.values() if entry.member.is_client],
            farewells=[str(id_) for id_ in roster.farewells],
            has_concluded=roster.status.stamp == self._concluded,
        )
