"""Both ends of a connection to a peer that has only a relay's address.

In order of preference: that peer dials us, or both punch through their NATs, or the relay carries the bytes.
Whichever socket results, the usual handshake follows, from end to end.
"""

import asyncio
import contextlib
import logging
import socket
from typing import Any

from covey.errors import NotRunningError, PeerError, ProtocolError, UnreachableError
from covey.net.address import Multiaddr, heard_from
from covey.net.identity import PeerID
from covey.net.links.calls import Stream
from covey.net.links.link import Link
from covey.net.nat import relay
from covey.net.nat.local_host import LocalHost
from covey.net.nat.punching import punch
from covey.net.nat.relay import CallMe, Circuit, Issued, Joined
from covey.net.tcp.sockets import closed_on_failure, hang_up, near_end
from covey.net.tcp.transport import TcpTransport
from covey.net.transport import Way, most_telling
from covey.utils.concurrency.tasks import Signal, Tasks

logger = logging.getLogger(__name__)

_PUNCH_SECONDS = 1.2  # Enough for one repeat of a first packet.
_REVERSE_SECONDS = 1.5
_TRIES = 2
_GIVE_UP_SECONDS = 600.0
_REMEMBERED_FAILURES = 4096


class Circuits:
    """`reserved` holds the relays through which we can be called, each with the address to dial it at."""

    def __init__(self, host: LocalHost, transport: TcpTransport, tasks: Tasks) -> None:
        self.reserved: dict[Link, Multiaddr] = {}
        self.changed = Signal()
        self._host, self._transport, self._tasks = host, transport, tasks
        self._failures: dict[tuple[PeerID, Way], tuple[int, float]] = {}
        self._now = asyncio.get_running_loop().time
        transport.open_circuit = self._open
        host.serve_stream(relay.INCOMING, self._answer)
        host.serve_stream(relay.CALL_BACK, self._call_back)

    async def reserve(self, link: Link) -> None:
        """Raise `PeerError` if that peer will not relay for us."""
        if link.dialled is None or link.dialled.relay:
            raise UnreachableError("we have not dialled it directly")
        await link.call(relay.RESERVE, True)
        self.reserved[link] = link.dialled
        link.watch(relay.TOPIC, lambda _: self._forget(link))
        self.changed.notify()

    async def call_ourselves(self, link: Link) -> None:
        """Raise `PeerError` unless a relay of ours carries a handshake."""
        circuit = await self._through(link, self._address_of(link), self._host.peer_id, may_punch=False)
        (await self._transport.greet(*circuit)).close()

    def _forget(self, link: Link) -> None:
        self.reserved.pop(link, None)
        self.changed.notify()

    async def _open(self, address: Multiaddr) -> tuple[socket.socket, Way]:
        target = address.peer_id
        if target is None or address.relay is None:
            raise UnreachableError("a relay's address must end in /p2p/ and the ID of the peer to call")
        if address.relay == self._host.peer_id:
            raise UnreachableError("we are its relay, and it is not connected to us")
        try:
            link = await self._host.connect(address.relay, [str(address.of_relay())])
            if sock := await self._ask_to_be_called(link, target):
                return sock, Way.REVERSED
            may_punch = self._may_try(target, Way.PUNCHED) and not self._transport.dialler.proxy
            return await self._through(link, link.dialled or address.of_relay(), target, may_punch)
        except (PeerError, NotRunningError) as error:
            raise most_telling([error])(f"its relay failed: {error}") from None

    async def _ask_to_be_called(self, link: Link, target: PeerID) -> socket.socket | None:
        if not (self._host.is_dialable and self._may_try(target, Way.REVERSED)):
            return None
        with self._transport.expecting() as (ticket, _), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * _REVERSE_SECONDS):
                if await link.call(relay.REVERSE, CallMe(target.to_bytes(), ticket)):
                    return self._noting(target, Way.REVERSED, await self._transport.take(ticket))
        return self._noting(target, Way.REVERSED, None)

    async def _through(
        self, link: Link, address: Multiaddr, target: PeerID, may_punch: bool
    ) -> tuple[socket.socket, Way]:
        async with link.stream(relay.OPEN) as stream:
            await stream.send(Circuit(target.to_bytes(), may_punch), last=True)
            relayed, other = await self._join(stream, address)
            with closed_on_failure(relayed):
                async for _ in stream:  # Leaving sooner would cancel the circuit.
                    pass
        with closed_on_failure(relayed):
            seconds, listens = self._punch_seconds(link), not self._host.client_mode
            punched = await punch(near_end(relayed), other, seconds, listens=listens) if other else None
        if may_punch and self._noting(target, Way.PUNCHED, punched) and punched:
            hang_up(relayed)
            return punched, Way.PUNCHED
        return relayed, Way.RELAYED

    async def _answer(self, stream: Stream[Any, bool]) -> None:
        """The caller chooses between the two sockets, by starting the handshake on one."""
        address, request = self._address_of(Link.of(stream)), await _next(stream, Circuit)
        # A client listens on no port, not even for the moment that punching takes.
        await stream.send(request.may_punch and not (self._transport.dialler.proxy or self._host.client_mode))
        relayed, other = await self._join(stream, address)
        if other:
            self._tasks.spawn(self._answer_punch(near_end(relayed), other))
        self._transport.answer(relayed, Way.RELAYED)
        await stream.send(True, last=True)

    async def _answer_punch(self, own: Multiaddr, other: Multiaddr) -> None:
        """For longer than the caller does, lest it choose a connection that we have just given up."""
        if punched := await punch(own, other, 3 * _PUNCH_SECONDS):
            self._transport.answer(punched, Way.PUNCHED)

    async def _call_back(self, stream: Stream[CallMe, bool]) -> None:
        self._address_of(Link.of(stream))
        request, has_called = await stream.receive(), False
        for address in map(Multiaddr, heard_from(Link.of(stream).route.is_local, [request.address])):
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_REVERSE_SECONDS):
                    self._transport.answer(await self._transport.show(request.ticket, address), Way.REVERSED)
                has_called = True
        await stream.send(has_called, last=True)

    async def _join(self, stream: Stream[Any, Any], address: Multiaddr) -> tuple[socket.socket, Multiaddr | None]:
        """Return our connection to the relay, and where to punch."""
        ticket = (await _next(stream, Issued)).ticket
        with closed_on_failure(await self._transport.show(ticket, address, shares_port=True)) as sock:
            other = (await _next(stream, Joined)).other
        usable = heard_from(Link.of(stream).route.is_local, [other] if other else [])
        return sock, Multiaddr(usable[0]) if usable else None

    def _address_of(self, link: Link) -> Multiaddr:
        if link not in self.reserved:
            raise UnreachableError("it is not one of our relays")
        return self.reserved[link]

    def _punch_seconds(self, link: Link) -> float:
        return _PUNCH_SECONDS + min(2 * link.liveness.round_trip, 1.0)

    def _may_try(self, peer: PeerID, way: Way) -> bool:
        count, at = self._failures.get((peer, way), (0, 0.0))
        return count < _TRIES or self._now() - at > _GIVE_UP_SECONDS

    def _noting(self, peer: PeerID, way: Way, sock: socket.socket | None) -> socket.socket | None:
        count, _ = self._failures.pop((peer, way), (0, 0.0))
        if sock is None:
            logger.debug("No %s connection to peer %s", way.value, peer)
            self._failures[peer, way] = count + 1, self._now()
            if len(self._failures) > _REMEMBERED_FAILURES:
                del self._failures[next(iter(self._failures))]
        return sock


async def _next(stream: Stream[Any, Any], kind: type[Any]) -> Any:
    if not isinstance(message := await stream.receive(), kind):
        raise ProtocolError(f"a relay sent {type(message).__name__} in place of {kind.__name__}")
    return message
