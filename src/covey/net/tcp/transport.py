"""The real network: TCP sockets, each opened with the handshake."""

import asyncio
import contextlib
import errno
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator

from covey.errors import ListenError, ProtocolError, UnreachableError, VersionError
from covey.net.address import Multiaddr, socket_address
from covey.net.identity import Identity, PeerID
from covey.net.limits import Limits
from covey.net.refusals import RefusalLog
from covey.net.tcp import sockets
from covey.net.tcp.bulk import BulkWorkers
from covey.net.tcp.channel import SecureChannel
from covey.net.tcp.interfaces import local_hosts
from covey.net.tcp.proxy import Proxy
from covey.net.tcp.readiness import readiness
from covey.net.tcp.records import Scratch
from covey.net.tcp.secure import MAGIC, PREAMBLE, PROTOCOL_VERSION, Credentials, Handshake
from covey.net.tcp.sockets import Dialler, closed_on_failure, explain, hang_up, receive_exactly
from covey.net.transport import Channel, Route, Way, most_telling
from covey.utils.concurrency.tasks import Tasks
from covey.utils.files import increase_file_limit

logger = logging.getLogger(__name__)

TICKET_BYTES = 16

_TICKET_MAGIC = b"covet"
_LIBP2P_GREETING = b"\x13/multistream/1.0.0\n"  # Both ends of a libp2p connection start with it.
_HANDSHAKE_SECONDS = 10.0
_MAX_HANDSHAKE_BYTES = 1024
_FILES_FOR_EACH_LINK = 8


class TcpTransport:
    """A `Transport` over TCP, for IPv4 and IPv6.

    A connection may show a ticket in place of a handshake. It then goes, as it is, to whoever is `expecting` that.
    """

    def __init__(
        self, identity: Identity, limits: Limits, *, version: int = PROTOCOL_VERSION, proxy: Proxy | None = None
    ) -> None:
        increase_file_limit(_FILES_FOR_EACH_LINK * limits.connections)  # macOS starts a program with room for 256.
        self.dialler = Dialler(proxy)
        self.open_circuit: Callable[[Multiaddr], Awaitable[tuple[socket.socket, Way]]] | None = None
        self.on_channel: Callable[[Channel], None] = lambda channel: channel.close()
        self._credentials = Credentials(identity)
        self._limits, self._version = limits, version
        self._scratch, self._workers = Scratch(), BulkWorkers()
        self._listeners: dict[socket.socket, Multiaddr] = {}
        self._handshakes: dict[socket.socket, asyncio.Task[None]] = {}
        self._expected: dict[bytes, asyncio.Future[socket.socket]] = {}
        self._refusals = RefusalLog()
        self._tasks = Tasks()

    async def listen(self, address: Multiaddr, on_channel: Callable[[Channel], None]) -> list[Multiaddr]:
        try:
            family, target = sockets.endpoint((await self.dialler.look_up(address))[0])
            listener = sockets.adopt(socket.create_server(target, family=family, backlog=socket.SOMAXCONN))
        except OSError as error:
            advice = {errno.EADDRINUSE: "; stop its user, or choose another port (0 picks a free one)"}
            raise ListenError(
                f"cannot listen on {address}: {explain(error)}{advice.get(error.errno or 0, '')}"
            ) from None
        self._listeners[listener] = address.with_port(listener.getsockname()[1]).with_peer(None)
        self.on_channel = on_channel
        self._watch(listener)
        return self._addresses_of(listener)

    def listening(self) -> list[Multiaddr]:
        """What `listen` would return now, since a machine's addresses can change."""
        return [address for listener in self._listeners for address in self._addresses_of(listener)]

    async def dial(self, address: Multiaddr) -> Channel:
        try:
            if address.relay:
                if self.open_circuit is None:
                    raise UnreachableError("it is behind a relay, and this peer has use_relay=False")
                return await self.greet(*await self.open_circuit(address))
            way = Way.PROXIED if self.dialler.uses_proxy(address) else Way.DIRECT
            *others, last = await self.dialler.targets(address)
            for target in others:
                try:
                    async with asyncio.timeout(_HANDSHAKE_SECONDS / 4):
                        return await self.greet(await self.dialler.connect(target), way)
                except VersionError:
                    raise  # It says more than the next address's silence would.
                except (OSError, ProtocolError):
                    continue
            return await self.greet(await self.dialler.connect(last), way)
        except (OSError, ProtocolError) as error:
            raise most_telling([error])(f"{address}: {explain(error)}") from None

    async def dial_through(self, gateway: Multiaddr, preface: bytes) -> Channel:
        """Connect to a numeric address, which passes the connection on when it has read the `preface`."""
        try:
            with closed_on_failure(await self.dialler.connect(gateway)) as sock:
                await asyncio.get_running_loop().sock_sendall(sock, preface)
            return await self.greet(sock, Way.RELAYED)
        except (OSError, ProtocolError) as error:
            raise UnreachableError(f"{gateway}: {explain(error)}") from None

    async def greet(self, sock: socket.socket, way: Way) -> Channel:
        """Start the handshake."""
        with closed_on_failure(sock):
            handshake = Handshake(self._credentials, dialler=True, version=self._version)
            await _send(sock, handshake.write_opening(), PREAMBLE.pack(MAGIC, self._version))
            self._check_version(_version_in(await receive_exactly(sock, PREAMBLE.size)))
            peer_id = handshake.read_identity(await _receive_message(sock))
            await _send(sock, handshake.write_identity())
            return self._secure(sock, peer_id, handshake, way)

    def answer(self, sock: socket.socket, way: Way) -> None:
        """Wait for the other end to start the handshake."""
        if len(self._handshakes) >= self._limits.handshakes:
            # The oldest goes, or connections that say nothing would lock everyone else out.
            oldest = next(iter(self._handshakes))
            task = self._handshakes.pop(oldest)
            task.cancel()
            task.add_done_callback(lambda _: hang_up(oldest))  # It may not have started.
        self._handshakes[sock] = self._tasks.spawn(self._answer(sock, way))

    @contextlib.contextmanager
    def expecting(self) -> Iterator[tuple[bytes, asyncio.Future[socket.socket]]]:
        """Yield a new ticket, and the connection that will show it. Unless taken, that is closed at the block's end."""
        ticket, arrival = secrets.token_bytes(TICKET_BYTES), asyncio.get_running_loop().create_future()
        self._expected[ticket] = arrival
        try:
            yield ticket, arrival
        finally:
            if self._expected.pop(ticket, None) and not arrival.cancel() and not arrival.cancelled():
                arrival.result().close()

    async def take(self, ticket: bytes) -> socket.socket:
        """Wait for an expected connection, which is then the caller's."""
        sock = await self._expected[ticket]
        del self._expected[ticket]
        return sock

    async def show(self, ticket: bytes, address: Multiaddr, *, shares_port: bool = False) -> socket.socket:
        """Connect to whoever expects `ticket`."""
        *others, last = await self.dialler.targets(address)
        for target in others:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_HANDSHAKE_SECONDS / 4):
                    return await self._show(ticket, target, shares_port)
        return await self._show(ticket, last, shares_port)

    async def aclose(self) -> None:
        while self._listeners:
            listener, _ = self._listeners.popitem()
            readiness().remove_reader(listener.fileno())
            hang_up(listener)
        self.on_channel = lambda channel: channel.close()
        await self._tasks.aclose()
        while self._handshakes:
            hang_up(self._handshakes.popitem()[0])

    def _addresses_of(self, listener: socket.socket) -> list[Multiaddr]:
        address = self._listeners[listener]
        if address.is_wildcard:
            return [socket_address(host, address.port) for host in local_hosts(listener.family)]
        return [address]

    async def _show(self, ticket: bytes, target: Multiaddr, shares_port: bool) -> socket.socket:
        with closed_on_failure(await self.dialler.connect(target, shares_port=shares_port)) as sock:
            await asyncio.get_running_loop().sock_sendall(sock, PREAMBLE.pack(_TICKET_MAGIC, self._version) + ticket)
            return sock

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            readiness().add_reader(listener.fileno(), lambda: self._accept(listener))

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            logger.warning("Cannot accept connections for a second: %s", explain(error))
            readiness().remove_reader(listener.fileno())
            asyncio.get_running_loop().call_later(1, self._watch, listener)
            return
        self.answer(sockets.adopt(sock), Way.DIRECT)

    async def _answer(self, sock: socket.socket, way: Way) -> None:
        origin = "a peer that has gone"
        try:
            with closed_on_failure(sock):
                async with asyncio.timeout(_HANDSHAKE_SECONDS):
                    origin = sockets.far_end(sockets.tuned(sock)).host
                    preamble = await receive_exactly(sock, PREAMBLE.size)
                    if way is Way.DIRECT and preamble.startswith(_TICKET_MAGIC):
                        self._hand_over(sock, await receive_exactly(sock, TICKET_BYTES))
                        return
                    version, opening = _version_in(preamble), await _receive_message(sock)
                    await asyncio.get_running_loop().sock_sendall(sock, PREAMBLE.pack(MAGIC, self._version))
                    self._check_version(version)
                    handshake = Handshake(self._credentials, dialler=False, version=self._version)
                    handshake.read_opening(opening)
                    await _send(sock, handshake.write_identity())
                    peer_id = handshake.read_identity(await _receive_message(sock))
                channel = self._secure(sock, peer_id, handshake, way)
            self.on_channel(channel)
        except VersionError as error:
            self._refusals.note(f"a connection from {origin}", str(error))
        except (OSError, ProtocolError) as error:
            logger.debug("Refused a connection from %s: %s", origin, explain(error))
        finally:
            self._handshakes.pop(sock, None)

    def _hand_over(self, sock: socket.socket, ticket: bytes) -> None:
        arrival = self._expected.get(ticket)
        if arrival is None or arrival.done():
            raise ProtocolError("its ticket is unknown, or has been used")
        arrival.set_result(sock)

    def _check_version(self, theirs: int) -> None:
        if theirs != self._version:
            raise VersionError(
                f"it speaks protocol version {theirs} and we speak version {self._version}; "
                "install the same release of covey on both"
            )

    def _secure(self, sock: socket.socket, peer_id: PeerID, handshake: Handshake, way: Way) -> Channel:
        route = Route(way)
        if way not in (Way.RELAYED, Way.PROXIED):
            far_end = sockets.far_end(sock)
            route = Route(way, far_end, far_end.is_loopback or far_end.host == sockets.near_end(sock).host)
        keys = handshake.record_keys()
        return SecureChannel(
            sock, peer_id, keys, self._scratch, self._workers, self._limits, route=route, binding=handshake.hash
        )


async def _send(sock: socket.socket, message: bytes, preamble: bytes = b"") -> None:
    await asyncio.get_running_loop().sock_sendall(sock, preamble + len(message).to_bytes(2) + message)


def _version_in(preamble: bytes) -> int:
    if _LIBP2P_GREETING.startswith(preamble):
        raise VersionError(
            "it speaks libp2p, as Hivemind does, and covey has a protocol of its own; "
            "all peers of a run must use covey, the bootstrap node too"
        )
    magic, version = PREAMBLE.unpack(preamble)
    if magic != MAGIC:
        raise ProtocolError("it does not speak covey's protocol; check the port")
    return int(version)


async def _receive_message(sock: socket.socket) -> bytes:
    nbytes = int.from_bytes(await receive_exactly(sock, 2))
    if nbytes > _MAX_HANDSHAKE_BYTES:
        raise ProtocolError("its handshake is too long")
    return await receive_exactly(sock, nbytes)
