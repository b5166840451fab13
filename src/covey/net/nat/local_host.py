"""What NAT traversal needs of the host that it runs on."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from covey.net.address import Multiaddr
from covey.net.identity import PeerID
from covey.net.known_peers import KnownPeers
from covey.net.limits import Limits
from covey.net.links.calls import Method, Request, Response, Stream
from covey.net.links.link import Link


class LocalHost(Protocol):
    """`covey.net.Host` describes each member."""

    peer_id: PeerID
    limits: Limits
    known_peers: KnownPeers

    @property
    def client_mode(self) -> bool: ...

    @property
    def is_dialable(self) -> bool: ...

    @property
    def links(self) -> list[Link]: ...

    def announce(self, addresses: Sequence[Multiaddr]) -> None: ...

    def serve_stream(
        self, method: Method[Request, Response], handler: Callable[[Stream[Request, Response]], Awaitable[None]]
    ) -> None: ...

    def link_to(self, peer_id: PeerID) -> Link | None: ...

    async def connect(self, peer_id: PeerID, addresses: Sequence[str] = ()) -> Link: ...
