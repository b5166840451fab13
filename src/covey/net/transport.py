"""What a `Host` needs from the network. `tcp` provides it over sockets; a simulator can do so on virtual time."""

import asyncio
import collections
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from covey.errors import UnreachableError
from covey.net.address import Multiaddr
from covey.net.identity import PeerID

_QUEUE_ENTRY_COST = 200


class Way(enum.Enum):
    DIRECT = "direct"
    REVERSED = "reversed"
    PUNCHED = "punched"
    RELAYED = "relayed"
    PROXIED = "proxied"


class Route(NamedTuple):
    """How a channel came about."""

    way: Way
    far_end: Multiaddr | None = None  # Unknown behind a relay or a proxy.
    is_local: bool = False  # The peer is on this machine.


class Frame(NamedTuple):
    """A frame on its way out. The payload is read when its turn comes, so it must not change until then."""

    header: bytes
    payload: memoryview | None = None
    owner: object = None


class FrameQueue:
    def __init__(self) -> None:
        self.nbytes = 0  # Of headers alone: payloads belong to their senders.
        self._frames = collections.deque[Frame]()

    def __bool__(self) -> bool:
        return bool(self._frames)

    def append(self, frame: Frame) -> None:
        self._frames.append(frame)
        self.nbytes += len(frame.header) + _QUEUE_ENTRY_COST

    def peek(self) -> Frame:
        return self._frames[0]

    def popleft(self) -> Frame:
        frame = self._frames.popleft()
        self.nbytes -= len(frame.header) + _QUEUE_ENTRY_COST
        return frame

    def revoke(self, owner: object) -> None:
        if self._frames:
            self._frames = collections.deque(frame for frame in self._frames if frame.owner is not owner)
            self.nbytes = sum(len(frame.header) + _QUEUE_ENTRY_COST for frame in self._frames)

    def clear(self) -> None:
        self._frames.clear()
        self.nbytes = 0


class Payload(Protocol):
    """The bulk bytes of a frame. Valid only during the callback that receives it."""

    @property
    def nbytes(self) -> int: ...

    def read_into(self, target: memoryview) -> None:
        """Fill `target`, which holds exactly `nbytes`. Raise `ProtocolError` if the bytes were tampered with."""


class Receiver(Protocol):
    def on_frame(self, channel: "Channel", header: bytes, payload: Payload) -> None: ...

    def on_progress(self, channel: "Channel") -> None:
        """Part of a frame has arrived."""

    def on_closed(self, channel: "Channel", reason: str) -> None: ...

    def buffer_for(self, nbytes: int) -> memoryview | None:
        """Memory for a large payload whose header is not known yet. It then arrives as an `OwnedPayload`."""


class Channel(Protocol):
    """An authenticated, ordered pipe of frames. No method calls the receiver before it returns."""

    peer_id: PeerID
    route: Route
    binding: bytes  # The same at both ends, and on no other channel.
    bytes_received: int  # Parts of frames included.

    def attach(self, receiver: Receiver | None) -> None:
        """Deliver frames to `receiver`. They wait while there is none."""

    def send(self, header: bytes, payload: memoryview | None = None, owner: object = None) -> None:
        """Queue a `Frame`."""

    def pull(self, source: Callable[[], Frame | None]) -> None:
        """Whenever nothing is queued and there is room, take a frame from `source`, until it has none."""

    def revoke(self, owner: object) -> None:
        """Drop the frames of `owner` that have not begun to leave."""

    def close(self) -> None:
        """Send what can go without waiting, and hang up. The receiver is not told."""


class Transport(Protocol):
    async def listen(self, address: Multiaddr, on_channel: Callable[[Channel], None]) -> list[Multiaddr]:
        """Accept channels at `address`, and return the addresses at which others can reach it."""

    async def dial(self, address: Multiaddr) -> Channel:
        """Connect to whoever is at `address`, or raise `UnreachableError`."""

    async def aclose(self) -> None: ...


def most_telling(errors: Sequence[Exception]) -> type[UnreachableError]:
    """Choose the type for a summary of failed dials: a refusal says more than silence."""
    kinds = [type(error) for error in errors if isinstance(error, UnreachableError)]
    return next((kind for kind in kinds if kind is not UnreachableError), UnreachableError)


class PlainPayload:
    """A payload that is already in memory."""

    def __init__(self, data: bytes | memoryview = b"") -> None:
        self._data = data
        self.nbytes = len(data)

    def read_into(self, target: memoryview) -> None:
        target[:] = self._data


class OwnedPayload(PlainPayload):
    """One whose receiver may keep its memory."""

    def __init__(self, buffer: memoryview) -> None:
        super().__init__(buffer)
        self.buffer = buffer


NO_PAYLOAD = PlainPayload()


class EchoChannel:
    """A host's channel to itself, by which members that share one peer talk."""

    def __init__(self, peer_id: PeerID) -> None:
        self.peer_id, self.route, self.binding = peer_id, Route(Way.DIRECT, is_local=True), b""
        self.bytes_received = 0  # Nothing crosses a wire.
        self._receiver: Receiver | None = None

    def attach(self, receiver: Receiver | None) -> None:
        self._receiver = receiver

    def send(self, header: bytes, payload: memoryview | None = None, owner: object = None) -> None:
        asyncio.get_running_loop().call_soon(self._deliver, header, PlainPayload(bytes(payload or b"")))

    def pull(self, source: Callable[[], Frame | None]) -> None:
        while frame := source():
            self.send(*frame)

    def revoke(self, owner: object) -> None:
        """Frames leave at once, so there is never one to drop."""

    def close(self) -> None:
        self._receiver = None

    def _deliver(self, header: bytes, payload: Payload) -> None:
        if self._receiver:
            self._receiver.on_frame(self, header, payload)
