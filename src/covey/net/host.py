"""One peer's presence on the network."""

import asyncio
import contextlib
import functools
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Self

from covey.errors import AddressError, AdmissionError, LimitError, NotRunningError, UnreachableError
from covey.net import speed_test
from covey.net.address import Addresses, Multiaddr, is_direct, parse_addresses
from covey.net.frames import MAX_ADDRESSES
from covey.net.identity import Identity, PeerID
from covey.net.limits import Limits
from covey.net.links.admission import Gate
from covey.net.links.calls import Method, Request, Response, Stream
from covey.net.links.connection_count import MAX_DATA_CONNECTIONS
from covey.net.links.link import Link, LinkContext, Listener
from covey.net.links.linking import Admission, LinkTable
from covey.net.nat.circuits import Circuits
from covey.net.nat.dial_back import DIAL_BACK, dial_back
from covey.net.nat.reachability import Reachability
from covey.net.nat.relay import Relay
from covey.net.nat.reservations import Reservations
from covey.net.tcp.gateway import Offer
from covey.net.tcp.proxy import Proxy
from covey.net.tcp.transport import TcpTransport
from covey.net.transport import Transport, most_telling
from covey.utils.checks import check_count
from covey.utils.concurrency.tasks import settle, shielded

logger = logging.getLogger(__name__)

DEFAULT_HOST_MADDRS = ("/ip4/127.0.0.1/tcp/0",)

Resolver = Callable[[PeerID], Awaitable[Sequence[str]]]
_Dial = tuple[PeerID | None, tuple[Multiaddr, ...]]


class Host:
    """Listens, dials and serves calls. Callers name a peer ID, and the host finds or opens the connection.

    A DHT has one, as `dht.node.host`. An asyncio program can make its own with `await Host.create()`, and must use it
    only on the event loop that made it. Handlers run on that loop, and must not block it.

    Requests and responses are checked against their `Method`'s types on arrival. A handler's exception reaches the
    caller as `RemoteError`, with its message, and a lost peer gives `UnreachableError`. Calls have no deadline of their
    own. Cancelling a call, or leaving a stream's block, cancels its handler.
    """

    def __init__(
        self,
        identity: Identity,
        transport: Transport,
        limits: Limits,
        admit: Admission | None,
        rng: random.Random,
        parallel_streams: int | None = None,
        gate: Gate | None = None,
    ) -> None:
        self.identity, self.peer_id = identity, identity.peer_id
        self.limits, self.rng = limits, rng
        self.resolver: Resolver | None = None  # Finds the addresses of a peer that we know only by ID.
        self._transport = transport
        self._context = LinkContext(limits, parallel_streams)
        self._table = LinkTable(self.peer_id, transport, self._context, admit, gate, rng)
        self.gate, self.known_peers = gate, self._context.known_peers
        self.relay: Relay | None = None
        self.circuits: Circuits | None = None
        self.reservations: Reservations | None = None
        self.reachability: Reachability | None = None
        self._may_warn_of_strangers = gate is None and admit is None
        self._dials: dict[_Dial, asyncio.Future[Link]] = {}
        self._closed = False

    @classmethod
    async def create(
        cls,
        *,
        identity: Identity | None = None,
        host_maddrs: Addresses | None = None,
        announce_maddrs: Addresses | None = None,
        client_mode: bool = False,
        limits: Limits | None = None,
        parallel_streams: int | None = None,
        admit: Admission | None = None,
        transport: Transport | None = None,
        rng: random.Random | None = None,
        gate: Gate | None = None,
        proxy: str | None = None,
        use_relay: bool = True,
        use_auto_relay: bool = True,
    ) -> Self:
        """Start listening at `host_maddrs`, or only dial out in `client_mode`.

        `covey.dht.DHTNode.create` describes the arguments that the two have in common.
        """
        if parallel_streams is not None and check_count("parallel_streams", parallel_streams) > MAX_DATA_CONNECTIONS:
            raise LimitError(f"parallel_streams can be at most {MAX_DATA_CONNECTIONS}, not {parallel_streams}")
        wanted = parse_addresses(DEFAULT_HOST_MADDRS if host_maddrs is None else host_maddrs)
        announced = parse_addresses(announce_maddrs)
        if wildcard := next((address for address in announced if address.is_wildcard), None):
            raise AddressError(f"cannot announce {wildcard}: others need an address that they can dial")
        identity, limits = identity or Identity(), limits or Limits()
        if circuit := next((address for address in wanted if address.relay), None):
            raise AddressError(f"cannot listen on {circuit}, which is a relay's address")
        transport = transport or TcpTransport(identity, limits, proxy=Proxy(proxy) if proxy else None)
        if gate:
            await gate.renew()
        host = cls(identity, transport, limits, admit, rng or random.Random(), parallel_streams, gate)
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(host.shutdown)
            bound = []
            for address in [] if client_mode else wanted:
                bound += await host._transport.listen(address, host._table.accept)
            if bound and announced:
                bound = [address.with_port(address.port or bound[0].port).with_peer(None) for address in announced]
            host.announce(bound)
            if isinstance(transport, TcpTransport):
                transport.on_channel = host._table.accept
                host._cross_nat(transport, use_relay, use_auto_relay, finds_addresses=bool(bound and not announced))
            on_failure.pop_all()
        return host

    def _cross_nat(
        self, transport: TcpTransport, use_relay: bool, use_auto_relay: bool, *, finds_addresses: bool
    ) -> None:
        tasks = self._context.tasks
        self.serve_stream(DIAL_BACK, functools.partial(dial_back, transport))
        self.serve_stream(speed_test.UPLOAD, speed_test.serve_upload)
        self.serve_stream(speed_test.DOWNLOAD, speed_test.serve_download)
        if use_relay:
            self.relay, self.circuits = Relay(self, transport, tasks), Circuits(self, transport, tasks)
            self.reservations = Reservations(self, self.circuits) if use_auto_relay else None
        if finds_addresses:
            self.reachability = Reachability(self, transport.listening, self.reservations)
            tasks.spawn(self.reachability.keep_up())

    @property
    def addresses(self) -> tuple[str, ...]:
        """Where others can dial this host. Empty in client mode."""
        return self._table.addresses

    @property
    def client_mode(self) -> bool:
        return not self.addresses

    @property
    def only_follows(self) -> bool:
        """Whether this host is admitted only to follow runs, and to send them rollouts."""
        return self.gate is not None and self.gate.only_follows

    @property
    def holds_records(self) -> bool:
        """Whether it may keep a part of the DHT for others."""
        return not (self.client_mode or self.only_follows)

    def check_is_member(self, deed: str) -> None:
        if self.only_follows:
            raise AdmissionError(
                f"this peer's invitation or token admits it only to follow runs and to send rollouts, not to {deed}"
            )

    @property
    def is_dialable(self) -> bool:
        """Whether others can dial this host without a relay, as far as it knows."""
        is_hidden = self.reachability is not None and self.reachability.is_hidden
        return bool(self.addresses) and not is_hidden and all(map(is_direct, self.addresses))

    @property
    def links(self) -> list[Link]:
        """To other peers."""
        return self._table.others()

    @property
    def bytes_sent(self) -> int:
        return self._context.bytes_sent

    @property
    def bytes_received(self) -> int:
        return self._context.bytes_received

    def get_visible_maddrs(self) -> list[Multiaddr]:
        """The addresses to give to other peers, each with this host's ID."""
        return [Multiaddr(address).with_peer(self.peer_id) for address in self.addresses]

    def announce(self, addresses: Sequence[Multiaddr]) -> None:
        """Tell all peers, present and future, where to dial us."""
        self._table.announce(tuple(map(str, addresses[:MAX_ADDRESSES])))
        if self._may_warn_of_strangers and (public := next((a for a in addresses if a.is_public), None)):
            self._may_warn_of_strangers = False
            logger.warning(
                "Anyone who can reach %s can join this swarm, read its model and spoil it. To keep strangers out, "
                "start it with `covey dht`, or give all peers a secret",
                public.host,
            )

    async def add_gateway(self, offer: Offer) -> Callable[[], object]:
        """Spread data connections over another machine's link too, until the returned function is called."""
        listening = self._transport.listening() if isinstance(self._transport, TcpTransport) else []
        return await self._table.paths.add(offer, listening)

    def serve(
        self, method: Method[Request, Response], handler: Callable[[Request, PeerID], Awaitable[Response]]
    ) -> None:
        """Answer calls of `method` with `await handler(request, caller)`, where `caller` is an authenticated ID."""

        async def answer(stream: Stream[Request, Response]) -> None:
            await stream.send(await handler(await stream.receive(), stream.peer_id), last=True)

        self.serve_stream(method, answer)

    def serve_stream(
        self, method: Method[Request, Response], handler: Callable[[Stream[Request, Response]], Awaitable[None]]
    ) -> None:
        """Answer streams of `method` with `await handler(stream)`, which is cancelled if the caller leaves."""
        if method.name in self._context.handlers:
            raise ValueError(f"this host already serves {method.name}")
        self._context.handlers[method.name] = (method, handler)

    def stop_serving(self, method: Method[Any, Any]) -> None:
        self._context.handlers.pop(method.name, None)

    async def call(self, peer_id: PeerID, method: Method[Request, Response], request: Request) -> Response:
        """Send one request and return its response. Cancelling this cancels the peer's handler."""
        return await (await self.connect(peer_id)).call(method, request)

    @contextlib.asynccontextmanager
    async def stream(
        self, peer_id: PeerID, method: Method[Request, Response]
    ) -> AsyncIterator[Stream[Response, Request]]:
        """Open a two-way stream, which lasts as long as the block."""
        async with (await self.connect(peer_id)).stream(method) as stream:
            yield stream

    def subscribe(self, topic: str, kind: Any, listener: Listener) -> None:
        """Call `listener(link, message, payload)` for each post to `topic`."""
        if topic in self._context.topics:
            raise ValueError(f"this host already listens to {topic}")
        self._context.topics[topic] = (kind, listener)

    def unsubscribe(self, topic: str) -> None:
        self._context.topics.pop(topic, None)

    def link_to(self, peer_id: PeerID) -> Link | None:
        """Return the link to a peer, if one is open now."""
        return self._table.links.get(peer_id)

    async def dial(self, address: str | Multiaddr) -> Link:
        """Link to the peer at an address. If the address names a peer ID, no other peer will do."""
        address = Multiaddr(address)
        if isinstance(self._transport, TcpTransport):
            self._transport.dialler.trusted_names.add(address.host)
        return await self._join_dial((address.peer_id, (address,)))

    async def connect(self, peer_id: PeerID, addresses: Sequence[str] = ()) -> Link:
        """Return the link to a peer, dialling `addresses` or those that the resolver finds."""
        self._check_open()
        if link := self.link_to(peer_id):
            return link
        if not addresses and self.resolver:
            addresses = await self.resolver(peer_id) or self.known_peers.addresses_of(peer_id)
            if link := self.link_to(peer_id):  # The search has probably asked the peer itself.
                return link
        try:
            if not addresses:
                raise UnreachableError("no address is known for it; it has left, or is in client mode")
            # It may have moved since these were written down.
            addresses = [*addresses[:MAX_ADDRESSES], *self.known_peers.addresses_of(peer_id)]
            return await self._join_dial((peer_id, tuple(parse_addresses(dict.fromkeys(addresses)))))
        except (UnreachableError, AddressError) as error:
            if link := self.link_to(peer_id):
                return link
            raise most_telling([error])(f"cannot reach peer {peer_id}: {error}") from None

    async def through(self, relay: PeerID) -> list[str]:
        """The addresses of a peer that `relay` can call, from where we ourselves know that relay to listen."""
        known = self.known_peers.addresses_of(relay) or (await self.resolver(relay) if self.resolver else ())
        return [str(Multiaddr(address).via(relay)) for address in known if is_direct(address)]

    async def accept_from(self, peer_id: PeerID, timeout: float) -> Link:
        """Wait for a peer that cannot be dialled to connect to us."""
        if not await self._table.changed.until(lambda: self._closed or self.link_to(peer_id), timeout):
            raise UnreachableError(f"peer {peer_id} is in client mode and did not connect within {timeout:.0f} s")
        self._check_open()
        return self._table.links[peer_id]

    async def _join_dial(self, dial: _Dial) -> Link:
        """Dial once for everyone who wants this peer at these addresses, in a task that ends with the host."""
        self._check_open()
        if dial not in self._dials:
            self._dials[dial] = asyncio.get_running_loop().create_future()
            self._context.tasks.spawn(self._run_dial(dial))
        return await shielded(self._dials[dial])

    async def _run_dial(self, dial: _Dial) -> None:
        peer_id, addresses = dial
        outcome: Link | Exception = NotRunningError("the host was shut down")
        try:
            outcome = await self._table.dial(addresses, peer_id)
        except UnreachableError as error:
            outcome = error
        finally:
            settle(self._dials.pop(dial), outcome)

    async def shutdown(self) -> None:
        """Close every connection, and cancel the handlers that still run. Safe to repeat."""
        self._closed = True
        await self._transport.aclose()
        self._table.close()
        await self._context.tasks.aclose()
        self._table.close()  # A dial may have succeeded meanwhile.
        while self._dials:
            settle(self._dials.popitem()[1], NotRunningError("the host was shut down"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.shutdown()

    def _check_open(self) -> None:
        if self._closed:
            raise NotRunningError("the host was shut down")
