"""Typed calls and streams on one link, with cancellation and backpressure."""

import asyncio
import collections
import dataclasses
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, Protocol, Self, TypeVar

import msgspec

from covey.errors import AdmissionError, LimitError, PeerError, ProtocolError, RemoteError, UnreachableError
from covey.net.frames import Abort, CallFrame, Credit, End, Item, Message, Numbered, Open, decode, encode
from covey.net.identity import PeerID
from covey.net.limits import Limits
from covey.utils.concurrency.tasks import Signal, Tasks
from covey.utils.text import describe, printable

logger = logging.getLogger(__name__)

In = TypeVar("In")
Out = TypeVar("Out")
Request = TypeVar("Request")
Response = TypeVar("Response")

WINDOW_BYTES = 4 << 20
_ITEM_COST = 256  # Keeps a flood of tiny items within the window too.


@dataclasses.dataclass(frozen=True)
class Method(Generic[Request, Response]):
    """A call that peers can serve: its name, and the types that msgspec checks on arrival.

    A `bulk` call travels on the data connections, where it cannot delay control messages. Only one that `is_open` may
    be made by, or to, a peer that is admitted as a follower.
    """

    name: str
    request: type[Request]
    response: type[Response]
    bulk: bool = False
    is_open: bool = False


class FrameLink(Protocol):
    """What calls need of the link that carries them. `Link.of` gives a handler the rest."""

    peer_id: PeerID
    only_follows: bool
    error: UnreachableError | None

    def send(self, frame: Message, *, bulk: bool = False) -> None: ...


class Stream(Generic[In, Out]):
    """One end of a call. Iterate over it to read the other end's items."""

    def __init__(self, calls: "Calls", call: int, method: Method[Any, Any], *, is_caller: bool) -> None:
        self.link = calls.link
        self._calls, self._call, self._method, self._is_caller = calls, call, method, is_caller
        self._inbox: collections.deque[msgspec.Raw] = collections.deque()
        self._changed = Signal()
        self._room = self._their_room = WINDOW_BYTES
        self._read_bytes = 0
        self._we_ended = self._they_ended = False
        self._error: PeerError | None = None
        self._handler: asyncio.Task[None] | None = None

    @property
    def peer_id(self) -> PeerID:
        """The authenticated peer at the other end."""
        return self.link.peer_id

    async def send(self, item: Out, *, last: bool = False) -> None:
        """Send an item. This waits while 4 MiB of the stream are unread at the other end; other streams go on."""
        body = encode(item)
        if len(body) + _ITEM_COST > self._calls.limits.message_bytes:
            raise LimitError(f"a message of {len(body)} bytes is past Limits.message_bytes; stream it in pieces")
        while self._room <= 0 and not self._error:
            await self._changed.wait()
        if self._error:
            raise self._error
        if self._we_ended:
            raise RuntimeError("this side of the stream has already finished")
        self._room -= len(body) + _ITEM_COST
        self._we_ended = last
        self._transmit(Item(self._call, self._is_caller, msgspec.Raw(body), last))

    def finish(self) -> None:
        """Tell the other end that no more items follow."""
        if not self._we_ended and not self._error:
            self._we_ended = True
            self._transmit(End(self._call, self._is_caller))

    async def receive(self) -> In:
        """Return the next item, which must come."""
        try:
            return await self.__anext__()
        except StopAsyncIteration:
            raise ProtocolError(f"peer {self.peer_id} ended {self._method.name} without a message") from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> In:
        while not self._inbox:
            if self._they_ended:
                raise StopAsyncIteration
            if self._error:
                raise self._error
            await self._changed.wait()
        body = self._inbox.popleft()
        self._calls.buffered_bytes -= len(body)
        self._read_bytes += len(body) + _ITEM_COST
        if self._read_bytes >= WINDOW_BYTES // 4 and not self._they_ended:
            self._transmit(Credit(self._call, self._is_caller, self._read_bytes))
            self._their_room += self._read_bytes
            self._read_bytes = 0
        item: In = decode(body, self._method.response if self._is_caller else self._method.request)
        return item

    def _transmit(self, frame: CallFrame) -> None:
        if self._method.bulk:
            self._calls.send_in_bulk(frame)
        else:
            self.link.send(frame)

    def _on_frame(self, frame: Item | End | Credit | Abort) -> None:
        match frame:
            case Item():
                if self._their_room <= 0 or self._they_ended:
                    raise ProtocolError("it sent more than its stream had room for")
                self._their_room -= len(frame.body) + _ITEM_COST
                self._calls.buffered_bytes += len(frame.body)
                self._inbox.append(frame.body)
                self._they_ended = frame.last
                if self._calls.buffered_bytes > self._calls.limits.buffered_bytes:
                    raise ProtocolError("it sent more than we have read (Limits.buffered_bytes)")
            case End():
                self._they_ended = True
            case Credit():
                # Without the cap, a sender could be given so much room that it never yields to the loop.
                self._room = min(self._room + frame.nbytes, WINDOW_BYTES)
            case Abort():
                self._break(
                    RemoteError(f"{self._method.name} failed on peer {self.peer_id}: {printable(frame.reason)}")
                )
        self._changed.notify()

    def _break(self, error: PeerError) -> None:
        self._error = self._error or error
        self._changed.notify()
        if self._handler:
            self._handler.cancel()

    def _close(self, reason: str) -> None:
        """Forget the call, and say why to an end that may still be sending or waiting."""
        if not self._error and not (self._we_ended and self._they_ended):
            self._transmit(Abort(self._call, self._is_caller, reason))
        self._error = self._error or RemoteError(f"the stream {self._method.name} is closed")
        self._calls.buffered_bytes -= sum(map(len, self._inbox))
        self._inbox.clear()
        self._handler = None
        self._changed.notify()


Handler = Callable[[Stream[Any, Any]], Awaitable[None]]


class Calls:
    """The calls in progress on one link, in both directions."""

    def __init__(
        self, link: FrameLink, handlers: Mapping[str, tuple[Method[Any, Any], Handler]], limits: Limits, tasks: Tasks
    ) -> None:
        self.link, self.limits = link, limits
        self.buffered_bytes = 0
        self._handlers, self._tasks = handlers, tasks
        self._made: dict[int, Stream[Any, Any]] = {}
        self._served: dict[int, Stream[Any, Any]] = {}
        self._numbers = itertools.count()
        self._bulk_sent = self._bulk_received = 0
        self._early: dict[int, CallFrame] = {}
        # Half of what we would accept, since a cancelled handler may take a moment to end.
        self._slots = asyncio.Semaphore(max(limits.streams // 2, 1))
        self._allowance = float(limits.requests_per_second)
        self._allowance_time = asyncio.get_running_loop().time()

    def __bool__(self) -> bool:
        return bool(self._made or self._served)

    async def open(self, method: Method[Request, Response]) -> Stream[Response, Request]:
        if self.link.only_follows and not method.is_open:
            raise AdmissionError(f"peer {self.link.peer_id} is admitted only to follow, so it may not answer that")
        await self._slots.acquire()
        stream: Stream[Response, Request] = Stream(self, next(self._numbers), method, is_caller=True)
        self._made[stream._call] = stream
        if self.link.error:
            stream._break(self.link.error)
        stream._transmit(Open(stream._call, method.name))
        return stream

    def close(self, stream: Stream[Any, Any]) -> None:
        stream._close("the caller cancelled")
        del self._made[stream._call]
        self._slots.release()

    def fail(self, error: PeerError) -> None:
        for stream in [*self._made.values(), *self._served.values()]:
            stream._break(error)

    def send_in_bulk(self, frame: CallFrame) -> None:
        self.link.send(Numbered(self._bulk_sent, frame), bulk=True)
        self._bulk_sent += 1

    def on_numbered(self, numbered: Numbered) -> None:
        if numbered.number < self._bulk_received or numbered.number in self._early:
            raise ProtocolError("it reused the number of a frame")
        self._early[numbered.number] = numbered.frame
        self.buffered_bytes += _cost(numbered.frame)
        while frame := self._early.pop(self._bulk_received, None):
            self._bulk_received += 1
            self.buffered_bytes -= _cost(frame)
            self.on_frame(frame)
        if self.buffered_bytes > self.limits.buffered_bytes:
            raise ProtocolError("it sent too much out of order (Limits.buffered_bytes)")

    def on_frame(self, frame: CallFrame) -> None:
        if isinstance(frame, Open):
            self._on_open(frame)
        elif stream := (self._served if frame.from_caller else self._made).get(frame.call):
            stream._on_frame(frame)

    def _on_open(self, frame: Open) -> None:
        if frame.call in self._served:
            raise ProtocolError("it reused the number of a call")
        if refusal := self._reason_to_refuse(frame.method):
            self.link.send(Abort(frame.call, False, refusal))
            return
        method, handler = self._handlers[frame.method]
        self._served[frame.call] = stream = Stream[Any, Any](self, frame.call, method, is_caller=False)
        stream._handler = self._tasks.spawn(self._serve(stream, handler))
        # A callback, not `finally`: a task that is cancelled before it starts runs none of its code.
        stream._handler.add_done_callback(lambda _: self._served.pop(frame.call)._close("the handler has ended"))

    def _reason_to_refuse(self, method: str) -> str | None:
        now, rate = asyncio.get_running_loop().time(), self.limits.requests_per_second
        self._allowance = min(self._allowance + (now - self._allowance_time) * rate, rate)
        self._allowance_time = now
        if self._allowance < 1:
            return f"more than {rate} calls a second (Limits.requests_per_second)"
        self._allowance -= 1
        if len(self._served) >= self.limits.streams:
            return f"more than {self.limits.streams} calls at once (Limits.streams)"
        if method not in self._handlers:
            return "it does not serve that method"
        is_barred = self.link.only_follows and not self._handlers[method][0].is_open
        return "the caller is admitted only to follow runs and to send rollouts" if is_barred else None

    @staticmethod
    async def _serve(stream: Stream[Any, Any], handler: Handler) -> None:
        try:
            await handler(stream)
            stream.finish()
        except Exception as error:
            logger.debug("%s failed for peer %s", stream._method.name, stream.peer_id, exc_info=True)
            stream._close(printable(describe(error)))


def _cost(frame: CallFrame) -> int:
    return _ITEM_COST + len(frame.body if isinstance(frame, Item) else encode(frame))
