"""Plain TCP connections: looked up, opened directly or through a proxy, and explained when that fails."""

import asyncio
import contextlib
import errno
import os
import socket
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from covey.errors import ProtocolError, UnreachableError
from covey.net.address import Multiaddr, socket_address
from covey.net.tcp.proxy import Proxy
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import shielded

CONNECT_SECONDS = 8.0

_KEEPALIVE_SECONDS = 60
_PARALLEL_NAME_LOOKUPS = 16
_FAMILIES = {"ip4": socket.AF_INET, "dns4": socket.AF_INET, "ip6": socket.AF_INET6, "dns6": socket.AF_INET6}
_ADVICE = {
    errno.ECONNREFUSED: "nothing listens on that port, so check it, and that the peer's host_maddrs let others in",
    errno.EHOSTUNREACH: "that machine is off, or on a network that this one cannot reach",
    errno.ENETUNREACH: "this machine has no route there, so check its connection, or give it a proxy",
}
# The same words on every system. On Windows, `os.strerror` knows no error of a socket.
_WORDS = {
    errno.EADDRINUSE: "address already in use",
    errno.EADDRNOTAVAIL: "cannot assign requested address",
    errno.ECONNREFUSED: "connection refused",
    errno.ECONNRESET: "connection reset by peer",
    errno.EHOSTUNREACH: "no route to host",
    errno.ENETUNREACH: "network is unreachable",
}
# Windows' default event loop gives its errors other numbers.
_OF_THE_PROACTOR = {64: errno.ECONNRESET, 1225: errno.ECONNREFUSED, 1231: errno.ENETUNREACH, 1232: errno.EHOSTUNREACH}

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Dialler:
    """Only a name in `trusted_names`, which the user has given, may stand for this machine or its link."""

    def __init__(self, proxy: Proxy | None = None) -> None:
        self.proxy = proxy
        self.trusted_names = {"localhost"}
        self._name_lookups = asyncio.Semaphore(_PARALLEL_NAME_LOOKUPS)

    def uses_proxy(self, address: Multiaddr) -> bool:
        return self.proxy is not None and not address.is_loopback

    async def targets(self, address: Multiaddr) -> list[Multiaddr]:
        """What to connect to, in order. A proxy looks names up itself."""
        if not address.is_name or self.uses_proxy(address):
            return [address]
        try:
            found = await self.look_up(address)
        except OSError as error:
            raise UnreachableError(f"{explain(error)}; check its spelling, and this machine's DNS") from None
        if allowed := [target for target in found if address.host in self.trusted_names or not target.is_local]:
            return allowed
        raise UnreachableError("another peer gave us that name, and it stands for a loopback or link-local address")

    async def look_up(self, address: Multiaddr) -> list[Multiaddr]:
        if not address.is_name:
            return [address]
        # Peers choose these names, and a lookup keeps its thread even when we stop waiting for it.
        await self._name_lookups.acquire()
        family = _FAMILIES.get(address.protocol, socket.AF_UNSPEC)
        lookup = in_worker(socket.getaddrinfo, address.host, address.port, family, socket.SOCK_STREAM, only_waits=True)
        lookup.add_done_callback(lambda _: self._name_lookups.release())
        return [socket_address(str(target[0]), int(target[1])) for *_, target in await shielded(lookup)]

    async def connect(self, target: Multiaddr, *, shares_port: bool = False) -> socket.socket:
        """Raise `UnreachableError`. With `shares_port`, other sockets may use its local port too."""
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                if self.proxy and self.uses_proxy(target):
                    return tuned(adopt(await self.proxy.connect(target)))
                family, where = endpoint(target)
                with closed_on_failure(new_socket(family, ("", 0) if shares_port else None)) as sock:
                    await asyncio.get_running_loop().sock_connect(sock, where)
                    return tuned(sock)
        except UnreachableError:
            raise
        except TimeoutError:
            raise UnreachableError(
                f"no answer in {CONNECT_SECONDS:.0f} s; that machine is off, or a firewall or NAT is in the way, "
                f"which must then let TCP port {target.port} through"
            ) from None
        except OSError as error:
            advice = _ADVICE.get(_number_of(error))
            raise UnreachableError(f"{explain(error)}; {advice}" if advice else explain(error)) from None


def endpoint(address: Multiaddr) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """Of a numeric address."""
    family = _FAMILIES[address.protocol]
    if family == socket.AF_INET:
        return family, (address.host, address.port)
    if "%" not in address.host:
        return family, (address.host, address.port, 0, 0)  # Windows' default event loop tells IPv6 by this length.
    return family, socket.getaddrinfo(address.host, address.port, family, flags=socket.AI_NUMERICHOST)[0][4]


def near_end(sock: socket.socket) -> Multiaddr:
    return socket_address(*sock.getsockname()[:2])


def far_end(sock: socket.socket) -> Multiaddr:
    return socket_address(*sock.getpeername()[:2])


def new_socket(family: socket.AddressFamily, shared_port: tuple[Any, ...] | None = None) -> socket.socket:
    with closed_on_failure(adopt(socket.socket(family))) as sock:
        if shared_port:
            sock.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_REUSEPORT", socket.SO_REUSEADDR), 1)
            sock.bind(shared_port)
        return sock


def adopt(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    _open_sockets.add(sock)
    return sock


def tuned(sock: socket.socket) -> socket.socket:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Idle links are not pinged, so the kernel keeps NAT entries open and notices vanished hosts.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with contextlib.suppress(OSError):  # A system may name an option, and yet refuse it.
        if sys.platform == "darwin":
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPALIVE, _KEEPALIVE_SECONDS)
        elif hasattr(socket, "TCP_KEEPIDLE"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
    return sock


def hang_up(sock: socket.socket) -> None:
    """Close a connection for good, even if a forked child holds a copy of the descriptor."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()


@contextlib.contextmanager
def closed_on_failure(sock: socket.socket) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(hang_up, sock)
        yield sock
        on_failure.pop_all()


async def receive_exactly(sock: socket.socket, nbytes: int) -> bytes:
    data = b""
    while len(data) < nbytes:
        if not (more := await asyncio.get_running_loop().sock_recv(sock, nbytes - len(data))):
            raise ProtocolError("it hung up during the handshake; is it a covey peer?")
        data += more
    return data


def explain(error: Exception) -> str:
    if isinstance(error, socket.gaierror):
        return f"the name does not resolve ({error.strerror})"
    if isinstance(error, OSError) and error.errno:
        if words := _WORDS.get(_number_of(error)):
            return words
        if sys.platform != "win32":
            return os.strerror(error.errno).lower()
    return str(error) or "timed out"


def _number_of(error: OSError) -> int:
    return _OF_THE_PROACTOR.get(getattr(error, "winerror", 0), error.errno or 0)


def _close_sockets_after_fork() -> None:
    # A DataLoader worker that kept these would hide its parent's death from the swarm.
    for sock in list(_open_sockets):
        sock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_sockets_after_fork)
