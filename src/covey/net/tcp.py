"""The real network: TCP sockets, each opened with the handshake."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from covey.errors import ListenError, ProtocolError, UnreachableError, VersionError
from covey.net.address import Multiaddr, socket_address
from covey.net.channel import Scratch, SecureChannel, hang_up
from covey.net.identity import Identity, PeerID
from covey.net.interfaces import local_hosts
from covey.net.limits import Limits
from covey.net.secure import MAGIC, PREAMBLE, PROTOCOL_VERSION, Credentials, Handshake
from covey.net.transport import Channel
from covey.utils.runtime import in_worker
from covey.utils.tasks import Tasks

logger = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 10.0
_MAX_HANDSHAKE_BYTES = 1024
_KEEPALIVE_SECONDS = 60
_PARALLEL_NAME_LOOKUPS = 16
_FAMILIES = {"ip4": socket.AF_INET, "dns4": socket.AF_INET, "ip6": socket.AF_INET6, "dns6": socket.AF_INET6}

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class TcpTransport:
    """A `Transport` over TCP, for IPv4 and IPv6."""

    def __init__(self, identity: Identity, limits: Limits, *, version: int = PROTOCOL_VERSION) -> None:
        self._credentials = Credentials(identity)
        self._limits, self._version = limits, version
        self._scratch = Scratch()
        self._listeners: list[socket.socket] = []
        self._handshakes: dict[socket.socket, None] = {}
        self._name_lookups = asyncio.Semaphore(_PARALLEL_NAME_LOOKUPS)
        self._tasks = Tasks()

    async def listen(self, address: Multiaddr, on_channel: Callable[[Channel], None]) -> list[Multiaddr]:
        try:
            family, target = (await self._resolve(address))[0]
            listener = _adopt(socket.create_server(target, family=family, backlog=socket.SOMAXCONN))
        except OSError as error:
            advice = {errno.EADDRINUSE: "; stop its user, or choose another port (0 picks a free one)"}
            raise ListenError(
                f"cannot listen on {address}: {_explain(error)}{advice.get(error.errno or 0, '')}"
            ) from None
        self._listeners.append(listener)
        self._watch(listener, on_channel)
        port = listener.getsockname()[1]
        if address.is_wildcard:
            return [socket_address(host, port) for host in local_hosts(family)]
        return [address.with_port(port).with_peer(None)]

    async def dial(self, address: Multiaddr) -> Channel:
        try:
            *others, last = await self._resolve(address)
            for family, target in others:
                try:
                    async with asyncio.timeout(_HANDSHAKE_SECONDS / 4):
                        return await self._dial(family, target)
                except VersionError:
                    raise  # It says more than the next address's silence would.
                except (OSError, ProtocolError):
                    continue
            return await self._dial(*last)
        except VersionError as error:
            raise VersionError(f"{address}: {error}") from None
        except (OSError, ProtocolError) as error:
            raise UnreachableError(f"{address}: {_explain(error)}") from None

    async def aclose(self) -> None:
        while self._listeners:
            listener = self._listeners.pop()
            asyncio.get_running_loop().remove_reader(listener)
            hang_up(listener)
        await self._tasks.aclose()
        while self._handshakes:
            hang_up(self._handshakes.popitem()[0])

    async def _dial(self, family: socket.AddressFamily, target: tuple[Any, ...]) -> Channel:
        with _closed_on_failure(_adopt(socket.socket(family))) as sock:
            await asyncio.get_running_loop().sock_connect(sock, target)
            _tune(sock)
            handshake = Handshake(self._credentials, dialler=True, version=self._version)
            await _send(sock, handshake.write_opening(), PREAMBLE.pack(MAGIC, self._version))
            self._check_version(await _receive_version(sock))
            peer_id = handshake.read_identity(await _receive_message(sock))
            await _send(sock, handshake.write_identity())
            return self._secure(sock, peer_id, handshake)

    def _watch(self, listener: socket.socket, on_channel: Callable[[Channel], None]) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener, on_channel)

    def _accept(self, listener: socket.socket, on_channel: Callable[[Channel], None]) -> None:
        try:
            sock, origin = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            logger.warning("Cannot accept connections for a second: %s", _explain(error))
            asyncio.get_running_loop().remove_reader(listener)
            asyncio.get_running_loop().call_later(1, self._watch, listener, on_channel)
            return
        if len(self._handshakes) >= self._limits.handshakes:
            # The oldest goes, or connections that say nothing would lock everyone else out.
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._handshakes[_adopt(sock)] = None
        self._tasks.spawn(self._answer(sock, origin[0], on_channel))

    async def _answer(self, sock: socket.socket, origin: str, on_channel: Callable[[Channel], None]) -> None:
        try:
            with _closed_on_failure(sock):
                async with asyncio.timeout(_HANDSHAKE_SECONDS):
                    _tune(sock)
                    version, opening = await _receive_version(sock), await _receive_message(sock)
                    await asyncio.get_running_loop().sock_sendall(sock, PREAMBLE.pack(MAGIC, self._version))
                    self._check_version(version)
                    handshake = Handshake(self._credentials, dialler=False, version=self._version)
                    handshake.read_opening(opening)
                    await _send(sock, handshake.write_identity())
                    peer_id = handshake.read_identity(await _receive_message(sock))
            on_channel(self._secure(sock, peer_id, handshake))
        except (OSError, ProtocolError) as error:
            level = logging.WARNING if isinstance(error, VersionError) else logging.DEBUG
            logger.log(level, "Refused a connection from %s: %s", origin, _explain(error))
        finally:
            self._handshakes.pop(sock, None)

    def _check_version(self, theirs: int) -> None:
        if theirs != self._version:
            raise VersionError(
                f"it speaks protocol version {theirs} and we speak version {self._version}; "
                "install the same release of covey on both"
            )

    def _secure(self, sock: socket.socket, peer_id: PeerID, handshake: Handshake) -> Channel:
        return SecureChannel(sock, peer_id, handshake.record_keys(), self._scratch, self._limits)

    async def _resolve(self, address: Multiaddr) -> list[tuple[socket.AddressFamily, tuple[Any, ...]]]:
        query = (address.host, address.port, _FAMILIES.get(address.protocol, socket.AF_UNSPEC), socket.SOCK_STREAM)
        if address.protocol.startswith("dns"):
            # Peers choose these names, and a lookup keeps its thread even when we stop waiting for it.
            await self._name_lookups.acquire()
            lookup = in_worker(socket.getaddrinfo, *query)
            lookup.add_done_callback(lambda _: self._name_lookups.release())
            found = await asyncio.shield(lookup)
        else:
            found = socket.getaddrinfo(*query, flags=socket.AI_NUMERICHOST)
        return [(family, target) for family, _, _, _, target in found]


def _adopt(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    _open_sockets.add(sock)
    return sock


def _tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Idle links are not pinged, so the kernel keeps NAT entries open and notices vanished hosts.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)


@contextlib.contextmanager
def _closed_on_failure(sock: socket.socket) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(hang_up, sock)
        yield sock
        on_failure.pop_all()


async def _send(sock: socket.socket, message: bytes, preamble: bytes = b"") -> None:
    await asyncio.get_running_loop().sock_sendall(sock, preamble + len(message).to_bytes(2) + message)


async def _receive(sock: socket.socket, nbytes: int) -> bytes:
    data = b""
    while len(data) < nbytes:
        if not (more := await asyncio.get_running_loop().sock_recv(sock, nbytes - len(data))):
            raise ProtocolError("it hung up during the handshake; is it a covey peer?")
        data += more
    return data


async def _receive_version(sock: socket.socket) -> int:
    magic, version = PREAMBLE.unpack(await _receive(sock, PREAMBLE.size))
    if magic != MAGIC:
        raise ProtocolError("it does not speak covey's protocol")
    return int(version)


async def _receive_message(sock: socket.socket) -> bytes:
    nbytes = int.from_bytes(await _receive(sock, 2))
    if nbytes > _MAX_HANDSHAKE_BYTES:
        raise ProtocolError("its handshake is too long")
    return await _receive(sock, nbytes)


def _explain(error: Exception) -> str:
    if isinstance(error, socket.gaierror):
        return f"the name does not resolve ({error.strerror})"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error) or "timed out"


def _close_sockets_after_fork() -> None:
    # A DataLoader worker that kept these would hide its parent's death from the swarm.
    for sock in list(_open_sockets):
        sock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_sockets_after_fork)
