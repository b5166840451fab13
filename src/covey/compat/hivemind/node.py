"""A DHT node, with the options of libp2p's daemon and the spellings of 0.9."""

import dataclasses
import logging
from typing import Any, Self

from covey import dht
from covey.compat.hivemind.addresses import choose_ip_address, tcp_only
from covey.compat.hivemind.identities import OldIdentity, with_present_ids
from covey.compat.hivemind.searches import SearchingNode
from covey.compat.hivemind.services import ProcessLike
from covey.compat.notices import renamed, without
from covey.dht.storage import REPLY_OVERHEAD
from covey.net import Limits, Multiaddr
from covey.utils import environment
from covey.utils.checks import check_count

logger = logging.getLogger(__name__)

_WORKERS = 4
_VALUES_AT_ONCE = 16  # As many as the default limits hold.
_NEEDLESS = {
    "it has no daemon, and no gRPC": "channel_options conn_manager dht_mode idle_timeout receiver_threads "
    "startup_timeout",
    "it finds its own way through NAT, and never asks a router": "auto_nat force_reachability nat_port_map "
    "relay_hop_limit use_relay_discovery use_relay_hop",
    "it always speaks encrypted TCP": "quic tls",
    "it always checks that": "check_if_identity_free",
    "its DHT has no such setting": "bootstrap_timeout cache_on_store cache_refresh_before_expiry chunk_size "
    "depth_modulo refresh_timeout reuse_get_requests",
}
_IMPOSSIBLE = {
    "use_ipfs": "covey cannot speak to IPFS; run `covey dht` on a machine that all can reach",
    "trusted_relays": "covey chooses its relays among the swarm's members",
    "node_id": "a node's ID follows from its key; pass identity_path",
    "p2p": "a DHT owns its connections; make it first, and await its replicate_p2p()",
}


class NodeOptions:
    """Hivemind's options, as covey's."""

    def __init__(self, initial_peers: Any, options: dict[str, Any]) -> None:
        options, endpoint = without(options, _NEEDLESS), options.get("endpoint")
        for name, reason in _IMPOSSIBLE.items():
            if options.pop(name, None):
                raise ValueError(f"{name} cannot be honoured: {reason}")
        options = renamed(
            options,
            listen_on="host_maddrs",
            endpoint="announce_maddrs",
            max_workers="num_workers",
        )
        if not options.pop("strict", True):
            options["ensure_bootstrap_success"] = False
        if (size := options.pop("persistent_conn_max_msg_size", None)) is not None:
            options["limits"] = _with_room_for(check_count("persistent_conn_max_msg_size", size), options.get("limits"))
        if options.pop("no_listen", False) | (not options.pop("listen", True)):
            options["client_mode"] = True
        if validator := options.pop("record_validator", None):
            options["record_validators"] = [*options.get("record_validators", ()), validator]
        if options.get("num_workers") is None:
            options["num_workers"] = environment.number("HIVEMIND_DHT_NUM_WORKERS", _WORKERS, minimum=1)
        if endpoint and not Multiaddr(endpoint).is_loopback:
            options.setdefault("host_maddrs", "0.0.0.0:0")  # Where 0.9 listens.
        options |= {
            name: tcp_only(name, options[name]) for name in ("host_maddrs", "announce_maddrs") if name in options
        }
        self._old = OldIdentity.read(options["identity_path"]) if options.get("identity_path") else None
        if self._old:
            options |= {"identity": self._old.identity, "identity_path": None}
        self._initial_peers, self.options = tcp_only("initial_peers", initial_peers), options

    async def initial_peers(self) -> Any:
        return await with_present_ids(self._initial_peers, self.options)

    def adopt(self, node: dht.DHTNode) -> None:
        if self._old and self._old.peer_id != node.peer_id:
            self._old.vouch_on(node.host)
            logger.info("Hivemind knew this peer as %s; in covey it is %s", self._old.peer_id, node.peer_id)


def _with_room_for(size: int, limits: Limits | None) -> Limits:
    """It only raises limits, since covey's rounds share these connections."""
    limits = limits or Limits()
    if size <= limits.value_bytes:
        return limits
    return dataclasses.replace(
        limits,
        value_bytes=size,
        message_bytes=max(limits.message_bytes, size + 2 * REPLY_OVERHEAD),
        buffered_bytes=max(limits.buffered_bytes, _VALUES_AT_ONCE * size),
        stored_bytes=max(limits.stored_bytes, _VALUES_AT_ONCE * size),
    )


class DHTNode(SearchingNode):
    @classmethod
    async def create(cls, initial_peers: Any = None, **options: Any) -> Self:
        return await cls.create_with(NodeOptions(initial_peers, options))

    @classmethod
    async def create_with(cls, given: NodeOptions) -> Self:
        node = await super().create(await given.initial_peers(), **given.options)
        given.adopt(node)
        return node

    async def get_visible_maddrs(self, latest: bool = False) -> list[Multiaddr]:
        return await super().get_visible_maddrs()


class BackgroundNode(dht.DHT, ProcessLike):
    """What a `DHT` and a `P2P` both run."""

    def __init__(
        self,
        initial_peers: Any = None,
        *,
        start: bool,
        daemon: bool = True,
        shutdown_timeout: float = 3.0,
        await_ready: bool = True,
        **options: Any,
    ) -> None:
        initial_peers = tcp_only("initial_peers", initial_peers)
        self._given = NodeOptions(initial_peers, without(options, {"each record has its own": "expiration"}))
        super().__init__(initial_peers, start=start, shutdown_timeout=shutdown_timeout, await_ready=await_ready)

    async def _start(self) -> None:
        self._node = await DHTNode.create_with(self._given)

    @property
    def port(self) -> int | None:
        return next((address.port for address in self.get_visible_maddrs()), None)

    def get_visible_address(self) -> str:
        return choose_ip_address(self.get_visible_maddrs())
