"""Everything between this host and one peer: a control connection, and data connections opened on demand."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, cast

import msgspec

from covey.errors import LimitError, ProtocolError, UnreachableError
from covey.net import frames
from covey.net.address import Multiaddr, heard_from
from covey.net.known_peers import KnownPeers
from covey.net.limits import Limits
from covey.net.links.calls import Calls, Handler, Method, Request, Response, Stream
from covey.net.links.connection_count import MAX_DATA_CONNECTIONS
from covey.net.links.data_connections import DataConnections, Traffic
from covey.net.links.liveness import TICK_SECONDS, Liveness
from covey.net.transport import Channel, EchoChannel, Frame, Payload, Way
from covey.utils.concurrency.tasks import Signal, Tasks
from covey.utils.text import describe, printable

logger = logging.getLogger(__name__)

# Up to this size a payload delays control messages less than a second connection would cost.
SMALL_PAYLOAD_BYTES = 32 << 10

Listener = Callable[["Link", Any, Payload], None]


@dataclasses.dataclass
class LinkContext:
    """What the links of one host share."""

    limits: Limits
    parallel_streams: int | None = None
    data_traffic: Traffic = dataclasses.field(default_factory=Traffic)
    tasks: Tasks = dataclasses.field(default_factory=Tasks)
    handlers: dict[str, tuple[Method[Any, Any], Handler]] = dataclasses.field(default_factory=dict)
    topics: dict[str, tuple[Any, Listener]] = dataclasses.field(default_factory=dict)
    open_topics: set[str] = dataclasses.field(default_factory=set)  # To followers too.
    known_peers: KnownPeers = dataclasses.field(default_factory=KnownPeers)
    bytes_sent: int = 0
    bytes_received: int = 0


@dataclasses.dataclass(eq=False)
class Watch:
    """A wish to hear when a topic on another peer goes away."""

    link: "Link"
    topic: str
    on_gone: Callable[[str], None]
    allocate: Callable[[int], memoryview] | None = None  # Set by whoever expects large payloads from that peer.

    def cancel(self) -> None:
        self.link._watches.pop(self, None)

    def _fire(self, reason: str) -> None:
        if self in self.link._watches:
            self.cancel()
            self.on_gone(reason)


class Link:
    """A live association with one peer. It ends as a whole, for both sides, and is never revived.

    Posts without a large payload arrive in order, or else the link ends. Only a link in use is pinged.
    """

    def __init__(
        self,
        control: Channel,
        context: LinkContext,
        *,
        token: bytes,
        process: bytes,
        addresses: tuple[str, ...],
        round_trip: float,
        credential: frames.Credential | None,
        only_follows: bool,
        dialled: Multiaddr | None,
        dial_data: Callable[["Link", int], None],
    ) -> None:
        self.peer_id, self.route, self.binding = control.peer_id, control.route, control.binding
        self.token, self.process, self.credential = token, process, credential
        self.only_follows = only_follows  # The peer is admitted as a follower, and not as a member.
        self.dialled = dialled  # None if the peer has dialled us.
        self.entrances: list[frames.Entrance] = []  # The peer's gateways.
        self.liveness = Liveness(round_trip)
        self.error: UnreachableError | None = None
        self.was_silent = False  # We ended it for that, so the peer has not hung up.
        self.changed = Signal()  # The link has ended, or the peer has answered a ping.
        self._loop = asyncio.get_running_loop()
        self.last_used = self._made_at = self._loop.time()
        self._control, self._context = control, context
        dial = functools.partial(dial_data, self) if dialled else None
        self.data_connections = DataConnections(self.send, dial, context.data_traffic, context.parallel_streams)
        self._acknowledged_at: dict[Channel, float] = {}
        self._frames_left, self._second_ends = context.limits.messages_per_second, self._loop.time() + 1
        self._calls = Calls(self, context.handlers, context.limits, context.tasks)
        self._watches: dict[Watch, None] = {}
        self._ticker: asyncio.TimerHandle | None = None
        self._take_addresses(addresses)
        control.attach(self)

    @staticmethod
    def of(stream: Stream[Any, Any]) -> "Link":
        """The link that carries a stream. Only links make streams."""
        return cast(Link, stream.link)

    @property
    def is_remote(self) -> bool:
        """Whether it leads straight to another machine."""
        return self.route.way is Way.DIRECT and not self.route.is_local

    @property
    def in_use(self) -> bool:
        return bool(self._watches or self._calls)

    def post(
        self,
        topic: str,
        message: object,
        payload: memoryview | None = None,
        owner: object = None,
        *,
        bulk: bool = False,
    ) -> None:
        """Send a one-way message to a topic. The payload must not change until it has left or is revoked.

        A large payload takes a data connection, and so does a small one that is part of a `bulk` transfer.
        """
        bulk = payload is not None and (bulk or payload.nbytes > SMALL_PAYLOAD_BYTES)
        self.send(frames.Post(topic, msgspec.Raw(frames.encode(message))), payload, owner, bulk=bulk)

    def revoke(self, owner: object) -> None:
        """Take back the posts of `owner` that are still queued."""
        self.data_connections.queue.revoke(owner)
        for channel in (self._control, *self.data_connections.channels):
            channel.revoke(owner)

    def watch(self, topic: str, on_gone: Callable[[str], None]) -> Watch:
        """Call `on_gone` once, with the reason, when the link ends or a post to `topic` finds no listener."""
        watch = Watch(self, topic, on_gone)
        self._watches[watch] = None
        if self.error:
            self._loop.call_soon(watch._fire, str(self.error))
        self._keep_ticking()
        return watch

    async def call(self, method: Method[Request, Response], request: Request) -> Response:
        stream = await self._calls.open(method)
        try:
            self._keep_ticking()
            await stream.send(request, last=True)
            return await stream.receive()
        finally:
            self._calls.close(stream)

    @contextlib.asynccontextmanager
    async def stream(self, method: Method[Request, Response]) -> AsyncIterator[Stream[Response, Request]]:
        stream = await self._calls.open(method)
        try:
            self._keep_ticking()
            yield stream
        finally:
            self._calls.close(stream)

    def ping(self) -> None:
        self.send(frames.Ping(self._loop.time()))

    async def answers(self, timeout: float) -> bool:
        """Ping the peer, and return whether it answered in time."""
        answered = asyncio.Event()
        with self.changed.listening(answered.set), contextlib.suppress(TimeoutError):
            self.ping()
            async with asyncio.timeout(0 if self.error else timeout):
                await answered.wait()
        return answered.is_set() and not self.error

    def close(self, reason: str, *, farewell: str | None = None) -> None:
        """End the link. `reason` goes to whoever uses it here, and `farewell` to the peer."""
        if self.error:
            return
        if farewell:
            self.send(frames.Goodbye(farewell))
        self.error = UnreachableError(f"lost peer {self.peer_id}: {reason}")
        logger.debug("%s", self.error)
        self._control.close()
        self.data_connections.close()
        if self._ticker:
            self._ticker.cancel()
        self._calls.fail(self.error)
        for watch in self._watches:
            self._loop.call_soon(watch._fire, str(self.error))
        self.changed.notify()

    def give_up(self, reason: str) -> None:
        """End the link because the peer is silent."""
        self.was_silent = self.was_silent or not self.error
        self.close(reason)

    def refuse(self, reason: str) -> None:
        """End the link, and tell the peer why it is not admitted."""
        self.send(frames.Refusal("not admitted", reason))
        self.close(f"it is not admitted: {reason}")

    def send(
        self, frame: frames.Message, payload: memoryview | None = None, owner: object = None, *, bulk: bool = False
    ) -> None:
        if self.error:
            return
        header = frames.encode(frame)
        nbytes = len(header) + (payload.nbytes if payload else 0)
        if nbytes > self._context.limits.message_bytes:
            raise LimitError(f"a message of {nbytes} bytes is past Limits.message_bytes")
        self._context.bytes_sent += nbytes
        if not bulk:
            self._control.send(header, payload, owner)
            return
        self.data_connections.send(Frame(header, payload, owner))
        if self.data_connections.queue.nbytes > self._context.limits.buffered_bytes:
            fault = "read what we send" if self.data_connections.channels else "open a data connection"
            self._loop.call_soon(self.close, f"it does not {fault} (Limits.buffered_bytes)")

    def add_data_connection(self, connection: Channel) -> None:
        if self.error or len(self.data_connections.channels) >= MAX_DATA_CONNECTIONS:
            connection.close()
            return
        self.data_connections.add(connection)
        if connection is not self._control:
            connection.attach(self)

    def on_frame(self, channel: Channel, header: bytes, payload: Payload) -> None:
        self._context.bytes_received += len(header) + payload.nbytes
        self._frames_left -= 1
        if self._frames_left <= 0:
            self._throttle(channel)
        try:
            frame = frames.decode(header, frames.LinkFrame)
            self._heard(channel, is_data=not isinstance(frame, frames.Ping | frames.Pong))
            self._dispatch(channel, frame, payload)
        except ProtocolError as error:
            logger.warning("Disconnected peer %s: %s", self.peer_id, error)
            self.close(str(error), farewell=f"it refused what we sent: {error}")
        except Exception as error:
            # Dropping one message could leave both sides waiting; ending the link sets off recovery.
            logger.exception("Could not handle a message from peer %s", self.peer_id)
            self.close(f"we could not handle its message ({describe(error)})")

    def on_progress(self, channel: Channel) -> None:
        self._heard(channel, is_data=True)

    def buffer_for(self, nbytes: int) -> memoryview | None:
        return next((watch.allocate(nbytes) for watch in reversed(self._watches) if watch.allocate), None)

    def on_closed(self, channel: Channel, reason: str) -> None:
        self.close(reason)

    def _take_addresses(self, addresses: tuple[str, ...]) -> None:
        self.addresses = heard_from(self.route.is_local, addresses)
        proven = [str(self.dialled.with_peer(None))] if self.dialled and not self.dialled.relay else []
        # Relays and the peers to rejoin by are chosen among the known, and a follower is not trusted with either.
        if not (isinstance(self._control, EchoChannel) or self.only_follows):
            self._context.known_peers.note(self.peer_id, [*proven, *self.addresses] if addresses else [])

    def _take_entrances(self, gateways: Sequence[frames.Entrance]) -> None:
        is_near = self.route.far_end is not None and self.route.far_end.is_loopback
        self.entrances = [frames.Entrance(heard_from(is_near, each.addresses), each.key) for each in gateways]
        self.data_connections.their_gateways = len(gateways)

    def _throttle(self, channel: Channel) -> None:
        """Stop reading for the rest of this second. A post cannot be refused, so its sender is made to wait."""
        if self._loop.time() >= self._second_ends or isinstance(channel, EchoChannel):
            self._begin_second()
        else:
            channel.attach(None)
            self._loop.call_at(self._second_ends, self._resume, channel)

    def _resume(self, channel: Channel) -> None:
        if not self.error:
            self._begin_second()
            channel.attach(self)

    def _begin_second(self) -> None:
        self._frames_left, self._second_ends = self._context.limits.messages_per_second, self._loop.time() + 1

    def _heard(self, channel: Channel, *, is_data: bool) -> None:
        self.liveness.heard(channel)
        self.last_used = self._loop.time()
        if not is_data:
            return
        if channel in self.data_connections.channels:
            self.data_connections.note_data(channel)
        # The peer's pings may be stuck behind its own data, so we say unasked that the data arrives.
        if self.last_used - self._acknowledged_at.get(channel, self._made_at) > TICK_SECONDS:
            self._acknowledged_at[channel] = self.last_used
            channel.send(frames.encode(frames.Pong(None)))

    def _dispatch(self, channel: Channel, frame: frames.LinkFrame, payload: Payload) -> None:
        match frame:
            case frames.Post():
                may_post = not self.only_follows or frame.topic in self._context.open_topics
                if may_post and (subscription := self._context.topics.get(frame.topic)):
                    kind, listener = subscription
                    listener(self, frames.decode(frame.body, kind), payload)
                elif not payload.nbytes:  # A bounce for each late chunk would be noise.
                    self.send(frames.Unheard(frame.topic))
            case frames.Unheard():
                for watch in [watch for watch in self._watches if watch.topic == frame.topic]:
                    watch._fire(f"peer {self.peer_id} is no longer there for this")
            case frames.Ping():
                channel.send(frames.encode(frames.Pong(frame.sent_at if channel is self._control else None)))
            case frames.Pong():
                if frame.sent_at is not None:
                    self.liveness.measured(self._loop.time() - frame.sent_at)
                    self.changed.notify()
            case frames.WantConnections():
                self.data_connections.request(frame.count)
            case frames.Receipt():
                self.data_connections.on_receipt(frame, self.liveness.round_trip)
            case frames.Numbered():
                self._calls.on_numbered(frame)
                self._keep_ticking()
            case frames.Goodbye():
                self.close(printable(frame.reason, 300))
            case frames.Refusal():
                logger.warning("Peer %s does not admit us: %s", self.peer_id, printable(frame.reason, 300))
                self.close(f"it does not admit us: {printable(frame.reason, 300)}")
            case frames.Moved():
                self._take_addresses(frame.addresses)
            case frames.Entrances():
                self._take_entrances(() if self.only_follows else frame.gateways)
            case _:
                self._calls.on_frame(frame)
                self._keep_ticking()

    def _keep_ticking(self) -> None:
        if not self._ticker and not self.error:
            self._ticker = self._loop.call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._ticker = None
        if not self.in_use:
            return
        # A first data connection that never opens has stalled too.
        if reason := self.liveness.tick(
            self.data_connections.channels or ["unopened"][: self.data_connections.requested]
        ):
            self.give_up(reason)
            return
        ping = frames.encode(frames.Ping(self._loop.time()))
        for channel in (self._control, *self.data_connections.channels):
            channel.send(ping)
        self._keep_ticking()
