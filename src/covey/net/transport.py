"""What a `Host` needs from the network. `tcp` provides it over sockets; a simulator can do so on virtual time."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from covey.net.address import Multiaddr
from covey.net.identity import PeerID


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


class Channel(Protocol):
    """An authenticated, ordered pipe of frames. No method calls the receiver before it returns."""

    peer_id: PeerID

    def attach(self, receiver: Receiver | None) -> None:
        """Deliver frames to `receiver`. They wait while there is none."""

    def send(self, header: bytes, payload: memoryview | None = None, owner: object = None) -> None:
        """Queue a frame. The payload is read when its turn comes, so it must not change until then."""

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


class PlainPayload:
    """A payload that is already in memory."""

    def __init__(self, data: bytes | memoryview = b"") -> None:
        self._data = data
        self.nbytes = len(data)

    def read_into(self, target: memoryview) -> None:
        target[:] = self._data


NO_PAYLOAD = PlainPayload()


class EchoChannel:
    """A host's channel to itself, by which members that share one peer talk."""

    def __init__(self, peer_id: PeerID) -> None:
        self.peer_id = peer_id
        self._receiver: Receiver | None = None

    def attach(self, receiver: Receiver | None) -> None:
        self._receiver = receiver

    def send(self, header: bytes, payload: memoryview | None = None, owner: object = None) -> None:
        asyncio.get_running_loop().call_soon(self._deliver, header, PlainPayload(bytes(payload or b"")))

    def revoke(self, owner: object) -> None:
        """Frames leave at once, so there is never one to drop."""

    def close(self) -> None:
        self._receiver = None

    def _deliver(self, header: bytes, payload: Payload) -> None:
        if self._receiver:
            self._receiver.on_frame(self, header, payload)
