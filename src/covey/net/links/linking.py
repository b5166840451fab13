"""How channels become links: exactly one for each peer, whoever dials and whenever."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from covey.errors import AdmissionError, IdentityInUseError, PeerError, ProtocolError, UnreachableError
from covey.net.address import Multiaddr, is_direct
from covey.net.frames import Hello, Moved, Refusal, Welcome, decode, encode
from covey.net.identity import PeerID
from covey.net.links.admission import AdmissionControl, Gate
from covey.net.links.link import Link, LinkContext
from covey.net.links.paths import Detour, Paths
from covey.net.tcp.transport import TcpTransport
from covey.net.transport import Channel, EchoChannel, Payload, Transport, most_telling
from covey.utils.concurrency.tasks import Signal, first_result, settle
from covey.utils.text import printable

logger = logging.getLogger(__name__)

DIAL_SECONDS = 10.0
_NEXT_ADDRESS_SECONDS = 0.25
_NEXT_RELAY_SECONDS = 2.5  # A try at hole punching comes first.
_PROBE_SECONDS = 2.0
_ERRORS = {"identity in use": IdentityInUseError, "not admitted": AdmissionError}

Admission = Callable[[PeerID], str | None]
"""Returns the reason to refuse a peer, or None to let it in."""


class LinkTable:
    """The links of one host, and the rules by which new ones come about."""

    def __init__(
        self,
        peer_id: PeerID,
        transport: Transport,
        context: LinkContext,
        admit: Admission | None,
        gate: Gate | None,
        rng: random.Random,
    ) -> None:
        self.addresses: tuple[str, ...] = ()
        self.links: dict[PeerID, Link] = {}
        self.changed = Signal()
        self._peer_id, self._transport, self._context, self._admit, self._rng = peer_id, transport, context, admit, rng
        self._admission = AdmissionControl(peer_id, gate, context, self.others)
        self.paths = Paths(self.others, context.tasks)
        self._process = rng.randbytes(16)
        self._greeting: set[PeerID] = set()  # Peers that have our Hello and have not answered it yet.
        self._unintroduced: dict[Channel, asyncio.Task[None]] = {}
        echo = EchoChannel(peer_id)
        self._add(echo, b"", Welcome(self._process, ()), 0.0, None).add_data_connection(echo)

    def others(self) -> list[Link]:
        return [link for link in self.links.values() if link.peer_id != self._peer_id]

    def announce(self, addresses: tuple[str, ...]) -> None:
        if addresses != self.addresses:
            self.addresses = addresses
            for link in self.others():
                link.send(Moved(addresses))

    def close(self) -> None:
        for link in list(self.links.values()):
            link.close("we shut down", farewell="it shut down")
        while self._unintroduced:
            self._unintroduced.popitem()[0].close()
        self.changed.notify()

    async def dial(self, addresses: Sequence[Multiaddr], expected: PeerID | None) -> Link:
        """Link to whoever answers first at `addresses`; if `expected` is given, only to that peer."""
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                return await self._greet(*await self._race(addresses, expected))
        except TimeoutError:
            where = ", ".join(map(str, addresses))
            raise UnreachableError(f"{where}: no answer in {DIAL_SECONDS:.0f} s; is a firewall in the way?") from None

    async def _race(self, addresses: Sequence[Multiaddr], expected: PeerID | None) -> tuple[Channel, Multiaddr]:
        """Try the addresses in turn, without waiting long for any (RFC 8305)."""
        winner: asyncio.Future[tuple[Channel, Multiaddr]] = asyncio.get_running_loop().create_future()
        errors: list[UnreachableError] = []
        ended = Signal()

        async def attempt(address: Multiaddr) -> None:
            try:
                channel = await self._open(address, expected)
                if winner.done():
                    channel.close()
                settle(winner, (channel, address))
            except UnreachableError as error:
                errors.append(error)
            ended.notify()

        def give_up() -> None:
            if not winner.cancel():
                winner.result()[0].close()

        attempts = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(give_up)
            try:
                for address in addresses:
                    attempts.append(self._context.tasks.spawn(attempt(address)))
                    await ended.wait(_NEXT_RELAY_SECONDS if address.relay else _NEXT_ADDRESS_SECONDS)
                    if winner.done():
                        break
                await ended.until(lambda: winner.done() or len(errors) == len(addresses))
            finally:
                for task in attempts:
                    task.cancel()
            if not winner.done():
                raise most_telling(errors)("; ".join(map(str, errors)))
            on_failure.pop_all()
        return winner.result()

    async def _open(self, address: Multiaddr, expected: PeerID | None) -> Channel:
        channel = await self._transport.dial(address.with_peer(expected) if address.relay else address)
        if expected and channel.peer_id != expected:
            channel.close()
            raise UnreachableError(f"{address}: peer {channel.peer_id} answers there, not {expected}")
        if self._admit and (reason := self._admit(channel.peer_id)):
            channel.close()
            raise UnreachableError(f"{address}: we do not admit peer {channel.peer_id}: {reason}")
        return channel

    async def _greet(self, channel: Channel, address: Multiaddr) -> Link:
        peer_id, loop = channel.peer_id, asyncio.get_running_loop()
        with _closed_unless_kept(channel) as keep:
            await self.changed.until(lambda: peer_id not in self._greeting)
            # Our own ID goes on to the Hello, which tells whether it is this process or a twin.
            if peer_id in self.links and peer_id != self._peer_id:
                return self.links[peer_id]
            token, sent_at = self._rng.randbytes(16), loop.time()
            hello = Hello(self._process, self.addresses, token, False, self._admission.credential(channel.binding))
            self._greeting.add(peer_id)
            try:
                answer = await _ask(channel, hello, address)
            finally:
                self._greeting.discard(peer_id)
                self.changed.notify()
            if isinstance(answer, Welcome):
                if reason := self._admission.objection(peer_id, answer.credential, channel.binding):
                    channel.send(encode(Refusal("not admitted", reason)))
                    raise AdmissionError(f"{address}: we do not admit the peer there: {reason}")
                keep()
                link = self._add(channel, token, answer, loop.time() - sent_at, address)
                if hello.addresses != self.addresses:
                    link.send(Moved(self.addresses))
                return link
        if answer.kind == "already linked":
            await self.changed.until(lambda: peer_id in self.links)
            return self.links[peer_id]
        error = _ERRORS.get(answer.kind, UnreachableError)
        raise error(f"{address} refused us: {printable(answer.reason, 300)}")

    async def _take_detour(self, link: Link, number: int) -> Channel | None:
        """Return None if this connection is to go directly, or if no gateway has got through."""

        async def attempt(detour: Detour) -> Channel:
            channel = await cast(TcpTransport, self._transport).dial_through(*detour)
            if channel.peer_id != link.peer_id:
                channel.close()
                raise UnreachableError(f"peer {channel.peer_id} answers there")
            return channel

        for detours in self.paths.detours(link, number):
            try:
                async with asyncio.timeout(_PROBE_SECONDS + 4 * link.liveness.round_trip):
                    return await first_result(map(attempt, detours), discard=lambda channel: channel.close())
            except (UnreachableError, TimeoutError) as error:
                logger.debug("Could not reach peer %s through a gateway: %r", link.peer_id, error)
        return None

    async def _dial_data(self, link: Link, address: Multiaddr, number: int) -> None:
        try:
            async with asyncio.timeout(DIAL_SECONDS + 4 * link.liveness.patience):
                if address.relay:  # A punched link outlives the relay that introduced it.
                    relays = [address.with_peer(None), *(Multiaddr(a) for a in link.addresses if not is_direct(a))]
                    channel, address = await self._race(list(dict.fromkeys(relays)), link.peer_id)
                else:
                    channel = await self._take_detour(link, number) or await self._open(address, link.peer_id)
                with _closed_unless_kept(channel) as keep:
                    answer = await _ask(channel, Hello(self._process, (), link.token, True), address)
                    if isinstance(answer, Refusal):
                        raise UnreachableError(printable(answer.reason, 300))
                    keep()
            link.add_data_connection(channel)
        except (UnreachableError, TimeoutError) as error:
            reason = str(error) or "timed out"
            if link.data_connections.channels:
                logger.debug("Could not open another data connection to peer %s: %s", link.peer_id, reason)
            else:
                link.close(f"no data connection could be opened ({reason})")

    def accept(self, channel: Channel) -> None:
        if len(self._unintroduced) >= self._context.limits.handshakes:
            oldest = next(iter(self._unintroduced))
            self._unintroduced.pop(oldest).cancel()
            oldest.close()
        self._unintroduced[channel] = self._context.tasks.spawn(self._answer(channel))

    async def _answer(self, channel: Channel) -> None:
        try:
            with _closed_unless_kept(channel) as keep:
                async with asyncio.timeout(DIAL_SECONDS):
                    hello = await _first_frame(channel, Hello)
                    refusal = self._check_admission(channel, hello) or await self._judge(channel.peer_id, hello)
                credential = None if refusal or hello.is_data else self._admission.credential(channel.binding)
                channel.send(encode(refusal or Welcome(self._process, self.addresses, credential)))
                if refusal or channel not in self._unintroduced:
                    return
                keep()
            if hello.is_data:
                self.links[channel.peer_id].add_data_connection(channel)
            else:
                self._add(channel, hello.link, hello, 0.0, None)
        except (PeerError, TimeoutError) as error:
            logger.debug("Peer %s connected but did not introduce itself: %r", channel.peer_id, error)
        finally:
            self._unintroduced.pop(channel, None)

    def _check_admission(self, channel: Channel, hello: Hello) -> Refusal | None:
        peer_id = channel.peer_id
        reason = self._admit(peer_id) if self._admit else None
        if not reason and not hello.is_data:
            reason = self._admission.objection(peer_id, hello.credential, channel.binding)
        if reason:
            self._admission.note_refusal(peer_id, reason)
        return Refusal("not admitted", reason) if reason else None

    async def _judge(self, peer_id: PeerID, hello: Hello) -> Refusal | None:
        link = self.links.get(peer_id)
        if hello.is_data:
            known = link and link.token == hello.link and peer_id != self._peer_id
            return None if known else Refusal("other", "the link has ended")
        # A second Hello is a crossed dial, a twin or a comeback. Only in the last is the old link dead.
        while link := self.links.get(peer_id):
            if await link.answers(_PROBE_SECONDS + 2 * link.liveness.round_trip):
                if link.process == hello.process:
                    return Refusal("already linked", "")
                return Refusal(
                    "identity in use",
                    f"another live process has the identity {peer_id}; give each process its own identity file",
                )
            link.close("it connected anew")
        if peer_id in self._greeting and self._peer_id < peer_id:
            return Refusal("already linked", "")  # Of two dials that cross, the lower ID's wins.
        if not self._make_room():
            return Refusal("other", "it has too many connections (Limits.connections)")
        return None

    def _make_room(self) -> bool:
        if len(self.links) <= self._context.limits.connections:  # The link to ourselves does not count.
            return True
        idle = [link for link in self.links.values() if not link.in_use and link.peer_id != self._peer_id]
        if idle:
            min(idle, key=lambda link: link.last_used).close("it was idle", farewell="it closed an idle connection")
        return bool(idle)

    def _add(
        self, channel: Channel, token: bytes, peer: Hello | Welcome, round_trip: float, dialled: Multiaddr | None
    ) -> Link:
        if previous := self.links.get(channel.peer_id):
            previous.close("it connected anew")
        self._make_room()
        self.links[channel.peer_id] = link = Link(
            channel,
            self._context,
            token=token,
            process=peer.process,
            addresses=peer.addresses,
            round_trip=round_trip,
            credential=peer.credential,
            only_follows=self._admission.is_a_followers(peer.credential),
            dialled=dialled,
            dial_data=self._start_data_connection,
        )
        if channel.peer_id != self._peer_id:
            self._admission.welcome(link)
            self.paths.welcome(link)
        link.changed.listen(lambda: self._remove_if_ended(link))
        self.changed.notify()
        return link

    def _start_data_connection(self, link: Link, number: int) -> None:
        if link.dialled:
            self._context.tasks.spawn(self._dial_data(link, link.dialled, number))

    def _remove_if_ended(self, link: Link) -> None:
        if link.error and self.links.get(link.peer_id) is link:
            del self.links[link.peer_id]


@contextlib.contextmanager
def _closed_unless_kept(channel: Channel) -> Iterator[Callable[[], object]]:
    with contextlib.ExitStack() as stack:
        stack.callback(channel.close)
        yield stack.pop_all


async def _ask(channel: Channel, hello: Hello, address: Multiaddr) -> Welcome | Refusal:
    channel.send(encode(hello))
    try:
        answer: Welcome | Refusal = await _first_frame(channel, Welcome | Refusal)
    except PeerError as error:
        raise UnreachableError(f"{address}: {error}") from None
    return answer


async def _first_frame(channel: Channel, kind: Any) -> Any:
    """Read one frame, and leave the rest for the link."""
    receiver = _FirstFrame(kind)
    channel.attach(receiver)
    return await receiver.frame


class _FirstFrame:
    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self.frame: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def on_frame(self, channel: Channel, header: bytes, payload: Payload) -> None:
        channel.attach(None)
        try:
            settle(self.frame, decode(header, self._kind))
        except ProtocolError as error:
            settle(self.frame, error)

    def buffer_for(self, nbytes: int) -> None:
        return None

    def on_progress(self, channel: Channel) -> None:
        """Only a whole frame counts."""

    def on_closed(self, channel: Channel, reason: str) -> None:
        settle(self.frame, UnreachableError(reason))
