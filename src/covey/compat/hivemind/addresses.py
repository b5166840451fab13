"""Hivemind's ways with addresses and peer IDs."""

import contextlib
import ipaddress
import logging
import socket
from collections.abc import Iterable, Sequence
from typing import Any

from covey.compat.hivemind.identities import OldIdentity
from covey.compat.notices import notice
from covey.errors import AddressError
from covey.net import Multiaddr, PeerID

logger = logging.getLogger(__name__)

LOCALHOST = "127.0.0.1"


def add_spellings() -> None:
    """Results hold covey's own IDs and addresses, so a subclass would not do."""
    for kind, name, value in [
        (PeerID, "pretty", PeerID.to_base58),
        (PeerID, "to_string", PeerID.to_base58),
        (PeerID, "from_identity", staticmethod(lambda data: OldIdentity(data).identity.peer_id)),
        (Multiaddr, "value_for_protocol", _value_for_protocol),
        (Multiaddr, "__getitem__", _value_for_protocol),
    ]:
        setattr(kind, name, value)


def tcp_only(name: str, addresses: Any) -> Any:
    """Hivemind's programs often list a QUIC address beside each TCP one."""
    if isinstance(addresses, str) or not isinstance(addresses, Iterable):
        return addresses
    given = list(addresses)
    kept = [address for address in given if "/udp/" not in str(address)]
    if given and not kept:
        raise AddressError(f"{name} has only UDP addresses, and covey speaks only TCP")
    if len(kept) < len(given):
        notice(f"The UDP addresses in {name} have no effect in covey: it speaks only TCP")
    return kept


def choose_ip_address(
    maddrs: Sequence[Multiaddr], prefer_global: bool = True, protocol_priority: Sequence[str] = ("ip4", "ip6")
) -> str:
    ranks = {protocol: rank for rank, protocol in enumerate(protocol_priority)}
    numeric = [ipaddress.ip_address(address.host) for address in map(Multiaddr, maddrs) if not address.is_name]
    if not (numeric := [ip for ip in numeric if f"ip{ip.version}" in ranks]):
        raise ValueError(f"none of {list(map(str, maddrs))} has an IP address of {' or '.join(ranks)}")
    return str(min(numeric, key=lambda ip: (ip.is_global != prefer_global, ip.is_loopback, ranks[f"ip{ip.version}"])))


def log_visible_maddrs(visible_maddrs: Sequence[Multiaddr], only_p2p: bool = False) -> None:
    logger.info("To connect other peers to this one, use --initial_peers %s", " ".join(map(str, visible_maddrs)))


def get_free_port() -> int:
    with contextlib.closing(socket.socket()) as probe:
        probe.bind((LOCALHOST, 0))
        return int(probe.getsockname()[1])


def _value_for_protocol(address: Multiaddr, protocol: str) -> str:
    values = {address.protocol: address.host, "tcp": address.port, "p2p": address.peer_id}
    if values.get(protocol) is None:
        raise LookupError(f"{address} has no {protocol}")
    return str(values[protocol])
