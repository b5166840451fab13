"""A gateway lends its machine's link to a host nearby, its *owner*, by copying the bytes of encrypted connections.

Each connection to it begins with one of three keys, which say what it is for. The owner has them all. Its peers get
only the one that leads to the owner, so a gateway is no open proxy, and opens no way to the owner for strangers.
"""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import socket
from collections.abc import Sequence

from covey.errors import AddressError, ProtocolError
from covey.net.address import Multiaddr, socket_address
from covey.net.frames import KEY_BYTES, MAX_ADDRESSES
from covey.net.tcp.interfaces import local_hosts
from covey.net.tcp.socket_tuning import BulkTuning
from covey.net.tcp.sockets import CONNECT_SECONDS, Dialler, adopt, closed_on_failure, hang_up, receive_exactly, tuned
from covey.utils.concurrency.service import Service
from covey.utils.concurrency.tasks import Tasks, first_result

logger = logging.getLogger(__name__)

_BUFFER_BYTES, _PROBE_BYTES = 1 << 17, 1 << 20
_MOST_CONNECTIONS = 1024


@dataclasses.dataclass(frozen=True)
class Offer:
    """What an owner must know of a gateway."""

    addresses: tuple[str, ...]
    owner_key: bytes = dataclasses.field(default_factory=lambda: secrets.token_bytes(KEY_BYTES), repr=False)
    outward_key: bytes = dataclasses.field(default_factory=lambda: secrets.token_bytes(KEY_BYTES), repr=False)
    inward_key: bytes = dataclasses.field(default_factory=lambda: secrets.token_bytes(KEY_BYTES), repr=False)


class Gateway(Service):
    """Shutting down waits for its owner to let go, whose last bytes may still be on their way.

    Connections that it carries then go on, since other services may share the owner's links.
    """

    offer: Offer

    def __init__(self, shutdown_timeout: float, host: str = "0.0.0.0") -> None:
        super().__init__(shutdown_timeout=shutdown_timeout)
        self.bytes_forwarded = 0
        self._host, self._acceptor, self._connections = host, Tasks(), Tasks()
        self._owner_address: Multiaddr | None = None
        self._is_free = asyncio.Event()
        self._is_free.set()
        self.run_in_background()

    async def _start(self) -> None:
        listener = adopt(socket.create_server((self._host, 0), backlog=socket.SOMAXCONN))
        self._acceptor.spawn(self._keep_accepting(listener)).add_done_callback(lambda _: hang_up(listener))
        bound = socket_address(*listener.getsockname())
        everywhere = [socket_address(host, bound.port) for host in local_hosts(socket.AF_INET)]
        own = [address for address in everywhere if not address.is_local] if bound.is_wildcard else [bound]
        self.offer = Offer(tuple(map(str, own[:MAX_ADDRESSES])))

    async def _stop(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_free.wait(), self.shutdown_timeout)
        await self._acceptor.aclose()

    async def _keep_accepting(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Such as a lack of files, which may pass.
                await asyncio.sleep(1)
                continue
            if len(self._connections) < _MOST_CONNECTIONS:
                self._connections.spawn(self._serve(adopt(sock)))
            else:
                sock.close()

    async def _serve(self, sock: socket.socket) -> None:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                key = await receive_exactly(tuned(sock), KEY_BYTES)
            if secrets.compare_digest(key, self.offer.owner_key):
                await self._serve_owner(sock)
            elif secrets.compare_digest(key, self.offer.outward_key) and (target := await _read_address(sock)):
                await self._forward(sock, target, is_outward=True)
            elif secrets.compare_digest(key, self.offer.inward_key) and self._owner_address:
                await self._forward(sock, self._owner_address, is_outward=False)
        except (OSError, ProtocolError, AddressError) as error:
            logger.debug("A connection through this gateway has ended: %r", error)
        finally:
            hang_up(sock)

    async def _serve_owner(self, sock: socket.socket) -> None:
        await receive_exactly(sock, _PROBE_BYTES)
        await asyncio.get_running_loop().sock_sendall(sock, b"!")
        self._owner_address = await _read_address(sock)
        self._is_free.clear()
        try:
            await until_closed(sock)
        finally:
            self._is_free.set()

    async def _forward(self, sock: socket.socket, target: Multiaddr, *, is_outward: bool) -> None:
        onward = await Dialler().connect(target)
        try:
            # The owner deals its data out to whichever connection has room, so we must not hoard any.
            (sock if is_outward else onward).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
            await first_result([self._pump(sock, onward), self._pump(onward, sock)], discard=lambda _: None)
        finally:
            hang_up(onward)

    async def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        loop, tuning, buffer = asyncio.get_running_loop(), BulkTuning(sink), memoryview(bytearray(_BUFFER_BYTES))
        with contextlib.suppress(OSError):
            while nbytes := await loop.sock_recv_into(source, buffer):
                tuning.before_sending(_BUFFER_BYTES - 1)
                await loop.sock_sendall(sink, buffer[:nbytes])
                self.bytes_forwarded += nbytes
                await asyncio.sleep(0)  # Neither call yields while its socket is ready.


async def claim(offer: Offer, listening: Sequence[Multiaddr]) -> tuple[socket.socket, bool]:
    """Become a gateway's owner, until the returned socket is closed. Also return whether it can call us.

    A machine may have several networks, so we keep the first on which a megabyte gets there.
    """
    loop = asyncio.get_running_loop()

    async def probe(address: str) -> socket.socket:
        with closed_on_failure(await Dialler().connect(Multiaddr(address))) as sock:
            await loop.sock_sendall(sock, offer.owner_key + bytes(_PROBE_BYTES))
            await receive_exactly(sock, 1)
            return sock

    async with asyncio.timeout(CONNECT_SECONDS):
        sock = await first_result(map(probe, offer.addresses), discard=hang_up)
    with closed_on_failure(sock):
        ours = next((address for address in listening if address.host == sock.getsockname()[0]), None)
        await loop.sock_sendall(sock, _written(ours))
    return sock, ours is not None


def outward_request(offer: Offer, target: Multiaddr) -> bytes:
    """What to send first, for a connection that goes on to the numeric `target`."""
    return offer.outward_key + _written(target)


async def until_closed(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        await asyncio.get_running_loop().sock_recv(sock, 1)


def _written(address: Multiaddr | None) -> bytes:
    text = str(address.with_peer(None)).encode() if address else b""
    return bytes([len(text)]) + text


async def _read_address(sock: socket.socket) -> Multiaddr | None:
    text = await receive_exactly(sock, (await receive_exactly(sock, 1))[0])
    return Multiaddr(text.decode(errors="replace")) if text else None
