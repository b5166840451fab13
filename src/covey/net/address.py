"""Where a peer listens: multiaddresses and plain `host:port`."""

import copy
import dataclasses
import functools
import ipaddress
import re
from collections.abc import Iterable
from typing import Self

from covey.errors import AddressError
from covey.net.identity import PeerID
from covey.utils.text import printable

MAX_LENGTH = 400
INVITATION_PREFIX = "covey-invitation-"

_CIRCUIT = "/p2p-circuit"
_PRIVATE_NETWORKS = [
    ipaddress.ip_network(network)
    for network in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")
]
_IPV6_HOST = re.compile(r"[0-9a-f:.]+(%[\w-]{1,15}(\.\d{1,4})?)?", re.ASCII | re.IGNORECASE)
_HOST_NAME = re.compile(r"(?!-)[A-Za-z0-9_-]{1,63}(\.(?!-)[A-Za-z0-9_-]{1,63})*\.?")
# Longer than any word of a host name or peer ID. A double click selects it without an invitation's prefix.
_BASE32_WORD = re.compile(r"[2-7][a-z2-7]{63}", re.IGNORECASE)
_NAME_PROTOCOLS = ("dns", "dns4", "dns6")


@dataclasses.dataclass(frozen=True, init=False)
class Multiaddr:
    """A TCP address, with or without the ID of the peer that must answer there.

    It takes these forms, and raises `AddressError` for anything else:

    - `192.0.2.7:31337`, `[2001:db8::7]:31337` or `node.example:31337`.
    - `/ip4/192.0.2.7/tcp/31337`, and the same with `ip6`, `dns`, `dns4` or `dns6`.
    - `/ip4/192.0.2.7/tcp/31337/p2p/ID`. Only that peer is accepted there. Without an ID, whoever answers is.
    - `/ip4/192.0.2.7/tcp/31337/p2p/RELAY/p2p-circuit/p2p/ID`, where the host and port are those of a relay.

    A port of `0` or `*` means any free port. A peer that has several addresses is dialled at the next one every 0.25 s,
    or 2.5 s after a relay's, until one answers.
    """

    protocol: str
    host: str
    port: int
    peer_id: PeerID | None
    relay: PeerID | None

    def __init__(self, address: "str | Multiaddr") -> None:
        if not isinstance(address, str | Multiaddr):
            raise AddressError(f"an address must be a string such as 'host:port', not a {type(address).__name__}")
        text = str(address).strip().removeprefix("\ufeff")
        if INVITATION_PREFIX in text.lower():  # It holds a secret, so the error must not repeat it.
            raise AddressError("an invitation works only as initial_peers or secret, not as an address")
        try:
            if len(text) > MAX_LENGTH:
                raise ValueError(f"it is longer than {MAX_LENGTH} characters")
            first, circuit, last = text.partition(_CIRCUIT)
            protocol, host, port, peer = _split_multiaddress(first) if text.startswith("/") else _split_host_port(first)
            relay, peer = _split_circuit(peer, last) if circuit else (None, peer)
            object.__setattr__(self, "relay", None if relay is None else PeerID.from_base58(relay))
            object.__setattr__(self, "protocol", protocol)
            object.__setattr__(self, "host", _check_host(protocol, host))
            object.__setattr__(self, "port", _check_port(port))
            object.__setattr__(self, "peer_id", None if peer is None else PeerID.from_base58(peer))
        except ValueError as error:
            if may_hold_invitation(text):
                raise AddressError(
                    f"malformed address: it may be part of an invitation, which must start with '{INVITATION_PREFIX}'"
                ) from None
            raise AddressError(
                f"malformed address '{printable(text, 200)}': {printable(str(error), 200)}. "
                "Write host:port, [ipv6]:port or /ip4/HOST/tcp/PORT[/p2p/ID]"
            ) from None

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def is_name(self) -> bool:
        return self.protocol in _NAME_PROTOCOLS

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" if self.is_name else _ip_of(self.host).is_loopback

    @property
    def is_local(self) -> bool:
        """Whether it means another machine to each who dials it: loopback, link-local or a wildcard."""
        if self.is_name:
            return self.is_loopback
        ip = _ip_of(self.host)
        return ip.is_loopback or ip.is_link_local or ip.is_unspecified

    @property
    def is_public(self) -> bool:
        """Whether strangers might reach it. Any name but `localhost` counts."""
        return not self.is_local and (self.is_name or not any(_ip_of(self.host) in net for net in _PRIVATE_NETWORKS))

    def with_port(self, port: int) -> Self:
        return self._with(port=_check_port(str(port)))

    def with_peer(self, peer_id: PeerID | None) -> Self:
        return self._with(peer_id=peer_id)

    def via(self, relay: PeerID) -> Self:
        """The address of a peer that `relay`, which listens here, can call."""
        return self._with(relay=relay, peer_id=None)

    def of_relay(self) -> Self:
        return self._with(relay=None, peer_id=self.relay)

    def _with(self, **fields: object) -> Self:
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def __str__(self) -> str:
        relay = f"/p2p/{self.relay}{_CIRCUIT}" if self.relay else ""
        return f"/{self.protocol}/{self.host}/tcp/{self.port}{relay}" + (f"/p2p/{self.peer_id}" if self.peer_id else "")

    def __repr__(self) -> str:
        return f"Multiaddr({str(self)!r})"


Addresses = str | Multiaddr | Iterable[str | Multiaddr]


def parse_addresses(addresses: Addresses | None) -> list[Multiaddr]:
    """Read one address or several, dropping repeats."""
    if addresses is None:
        return []
    if isinstance(addresses, str | bytes) or not isinstance(addresses, Iterable):
        return [Multiaddr(addresses)]
    return list(dict.fromkeys(map(Multiaddr, addresses)))


def socket_address(host: str, port: int) -> Multiaddr:
    """Describe an address that the operating system reported."""
    return Multiaddr(f"/{'ip6' if ':' in host else 'ip4'}/{host}/tcp/{port}")


def may_hold_invitation(text: str) -> bool:
    """No error may repeat such a text."""
    return _BASE32_WORD.search(text) is not None


def is_direct(address: str) -> bool:
    return _CIRCUIT not in address


def heard_from(is_local_peer: bool, addresses: Iterable[str]) -> tuple[str, ...]:
    """The well-formed ones. A peer on another machine must not make us dial our own loopback, or our link."""
    return tuple(text for text in addresses if (found := _parsed(text)) and (is_local_peer or not found.is_local))


@functools.lru_cache(maxsize=1 << 12)
def _parsed(text: str) -> Multiaddr | None:
    try:
        return Multiaddr(text)
    except AddressError:
        return None


@functools.lru_cache(maxsize=1 << 12)
def _ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    ip = ipaddress.ip_address(host)
    return getattr(ip, "ipv4_mapped", None) or ip


def _split_circuit(relay: str | None, rest: str) -> tuple[str, str | None]:
    match rest.removesuffix("/").split("/"):
        case [""] if relay:
            return relay, None
        case ["", "p2p", peer] if relay:
            return relay, peer
    raise ValueError("a relay's address ends in /p2p/RELAY/p2p-circuit/p2p/ID")


def _split_multiaddress(text: str) -> tuple[str, str, str, str | None]:
    match text.removesuffix("/").split("/")[1:]:
        case [protocol, host, "tcp", port]:
            return protocol, host, port, None
        case [protocol, host, "tcp", port, "p2p", peer]:
            return protocol, host, port, peer
        case [_, _, "udp", *_]:
            raise ValueError("covey speaks only TCP")
    raise ValueError("it does not have the parts of a TCP multiaddress")


def _split_host_port(text: str) -> tuple[str, str, str, None]:
    host, colon, port = text.rpartition(":")
    if "://" in text:
        raise ValueError("it is a URL")
    if not colon or text.endswith("]"):
        raise ValueError("it has no port")
    if host.startswith("[") and host.endswith("]"):
        return "ip6", host[1:-1], port, None
    if ":" in host:
        raise ValueError("an IPv6 host needs brackets")
    return "ip4" if re.fullmatch(r"[0-9.]+", host) else "dns", host, port, None


def _check_host(protocol: str, host: str) -> str:
    if protocol == "ip4":
        return str(ipaddress.IPv4Address(host))
    if protocol == "ip6":
        if not _IPV6_HOST.fullmatch(host):
            raise ValueError(f"'{host}' is not an IPv6 address")
        return str(ipaddress.IPv6Address(host))
    if protocol not in _NAME_PROTOCOLS:
        raise ValueError(f"'{protocol}' is none of ip4, ip6, dns, dns4 and dns6")
    name = host.encode("idna").decode().lower()
    if not _HOST_NAME.fullmatch(name) or len(name) > 253:
        raise ValueError(f"'{host}' is not a host name")
    return name


def _check_port(port: str) -> int:
    if port == "*":
        return 0
    if not (port.isascii() and port.isdecimal() and int(port) <= 65535):
        raise ValueError(f"the port '{port}' is not a number from 0 to 65535")
    return int(port)
