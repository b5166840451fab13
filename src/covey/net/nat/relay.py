"""A relay: it introduces two peers that are linked to it, and copies their encrypted bytes if they find no other way.

For a circuit, each end gets a ticket, and shows it on a new plain connection. The relay joins the two connections,
and tells each end where it sees the other, for a try at hole punching.
"""

import asyncio
import collections
import contextlib
import socket
from typing import Annotated, Any

import msgspec

from covey.errors import LimitError, UnreachableError
from covey.net.frames import Address, Message, Token
from covey.net.identity import PeerID
from covey.net.links.calls import Method, Stream
from covey.net.links.link import Link
from covey.net.nat.local_host import LocalHost
from covey.net.tcp.sockets import far_end, hang_up
from covey.net.tcp.transport import TICKET_BYTES, TcpTransport
from covey.utils.concurrency.tasks import Tasks

TOPIC = "covey.relay"

_BUFFER_BYTES = 1 << 17
_ARRIVAL_SECONDS = 8.0

Ticket = Annotated[bytes, msgspec.Meta(min_length=TICKET_BYTES, max_length=TICKET_BYTES)]


class Circuit(Message):
    other: Token  # The peer at the other end.
    may_punch: bool


class Issued(Message):
    ticket: Ticket


class Joined(Message):
    other: Address | None  # Where to punch.


class CallMe(Message):
    """Asks the `other` to connect to the asker, at an `address` that the relay fills in."""

    other: Token
    ticket: Ticket
    address: Address = ""


Stage = Issued | Joined

RESERVE = Method("covey.relay.reserve", bool, bool, is_open=True)
OPEN: Method[Circuit, Stage] = Method("covey.relay.open", Circuit, Stage, is_open=True)  # type: ignore[arg-type]
REVERSE = Method("covey.relay.reverse", CallMe, bool, is_open=True)
# A relay calls these on the peer that has reserved.
INCOMING: Method[Circuit | Stage, bool] = Method("covey.relay.incoming", Circuit | Stage, bool, is_open=True)  # type: ignore[arg-type]
CALL_BACK = Method("covey.relay.call_back", CallMe, bool, is_open=True)


class Relay:
    def __init__(self, host: LocalHost, transport: TcpTransport, tasks: Tasks) -> None:
        self.bytes_forwarded = 0
        self._host, self._transport, self._tasks, self._limits = host, transport, tasks, host.limits
        self._reserved: dict[PeerID, Link] = {}
        self._circuits = collections.Counter[PeerID]()  # Each counts for both of its ends.
        self._paid_until: dict[PeerID, float] = {}
        self._now = asyncio.get_running_loop().time
        host.serve_stream(RESERVE, self._reserve)
        host.serve_stream(OPEN, self._open)
        host.serve_stream(REVERSE, self._reverse)

    async def _reserve(self, stream: Stream[bool, bool]) -> None:
        self._reserved = {peer: link for peer, link in self._reserved.items() if not link.error}
        if not self._host.is_dialable:
            raise UnreachableError("it cannot be dialled itself")
        if stream.peer_id not in self._reserved and len(self._reserved) >= self._limits.relayed_peers:
            raise LimitError("it relays for too many peers (Limits.relayed_peers)")
        self._reserved[stream.peer_id] = Link.of(stream)
        await stream.send(True, last=True)

    async def _reverse(self, stream: Stream[CallMe, bool]) -> None:
        request, addresses = await stream.receive(), Link.of(stream).addresses
        call = CallMe(stream.peer_id.to_bytes(), request.ticket, addresses[0] if addresses else "")
        await stream.send(bool(addresses) and await self._reserved_link(request.other).call(CALL_BACK, call), last=True)

    async def _open(self, stream: Stream[Circuit, Stage]) -> None:
        request = await stream.receive()
        links = Link.of(stream), self._reserved_link(request.other)
        with contextlib.ExitStack() as circuit:
            self._charge_circuit(circuit, [link.peer_id for link in links])
            async with asyncio.timeout(_ARRIVAL_SECONDS), links[1].stream(INCOMING) as onward:
                await onward.send(Circuit(stream.peer_id.to_bytes(), request.may_punch))
                may_punch = await onward.receive()
                ends: list[Stream[Any, Any]] = [stream, onward]
                arrivals = []
                for end in ends:
                    ticket, arrival = circuit.enter_context(self._transport.expecting())
                    arrivals.append(arrival)
                    await end.send(Issued(ticket))
                sockets = [await arrival for arrival in arrivals]
                for end, other in zip(ends, reversed(sockets), strict=True):
                    await end.send(Joined(str(far_end(other)) if may_punch else None), last=True)
                await onward.receive()  # Leaving sooner would cancel the callee's handler.
            self._splice(links, sockets, circuit.pop_all())

    def _reserved_link(self, peer: bytes) -> Link:
        link = self._reserved.get(PeerID(peer))
        if link is None or link.error:
            raise UnreachableError("that peer is not connected to this relay")
        return link

    def _charge_circuit(self, circuit: contextlib.ExitStack, peers: list[PeerID]) -> None:
        most = self._limits.relay_circuits
        if self._circuits.total() >= 2 * most or any(2 * self._circuits[peer] >= most for peer in peers):
            raise LimitError("it carries too many circuits (Limits.relay_circuits)")
        self._circuits.update(peers)
        circuit.callback(self._release_circuit, peers)

    def _release_circuit(self, peers: list[PeerID]) -> None:
        self._circuits -= collections.Counter(peers)
        for peer in peers:
            if peer not in self._circuits:
                self._paid_until.pop(peer, None)

    def _splice(self, links: tuple[Link, Link], sockets: list[socket.socket], circuit: contextlib.ExitStack) -> None:
        """The circuit ends with either link, so a peer that loses its admission loses its circuits."""
        for sock in sockets:
            circuit.callback(hang_up, sock)
            if hasattr(socket, "TCP_NOTSENT_LOWAT"):  # Or megabytes would queue here, behind a slow receiver.
                with contextlib.suppress(OSError):
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _BUFFER_BYTES)
        pumps = [
            self._tasks.spawn(self._pump(source, sink, link.peer_id))
            for source, sink, link in zip(sockets, reversed(sockets), links, strict=True)
        ]

        def end(_: object) -> None:
            for pump in pumps:
                pump.cancel()
            if all(pump.done() for pump in pumps):
                circuit.close()

        for pump, link in zip(pumps, links, strict=True):
            pump.add_done_callback(end)
            circuit.callback(link.watch(TOPIC, end).cancel)

    async def _pump(self, source: socket.socket, sink: socket.socket, sender: PeerID) -> None:
        loop, rate = asyncio.get_running_loop(), self._limits.relay_bytes_per_second
        buffer = memoryview(bytearray(min(_BUFFER_BYTES, rate // 16 + 1)))
        with contextlib.suppress(OSError):
            while nbytes := await loop.sock_recv_into(source, buffer):
                await loop.sock_sendall(sink, buffer[:nbytes])
                self.bytes_forwarded += nbytes
                # A second's worth may go at once. Even a wait of zero lets other connections have their turn.
                paid_until = self._paid_until[sender] = (
                    max(self._paid_until.get(sender, 0), self._now()) + nbytes / rate
                )
                await asyncio.sleep(max(paid_until - self._now() - 1, 0))
