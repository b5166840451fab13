"""Protobuf messages on one of covey's streams, for code that runs on the user's own event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from covey.errors import LimitError, ProtocolError
from covey.net import Host, Method, PeerID, Stream
from covey.utils.concurrency.runtime import background_loop

T = TypeVar("T")
Piece = tuple[bytes, bool]  # With whether it is its message's last.

MOST_MESSAGE_BYTES = 1 << 30
_PIECE_BYTES = 1 << 20


def method_named(name: str) -> Method[Piece, Piece]:
    return Method(f"hivemind.p2p.{name}", tuple[bytes, bool], tuple[bytes, bool], bulk=True)


async def on_loop(loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[T]]) -> T:
    """Cancelling this cancels the work."""

    async def run() -> T:
        return await work()

    if loop is asyncio.get_running_loop():
        return await work()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop))


class Pipe:
    def __init__(self, stream: Stream[Piece, Piece], incoming_type: Any) -> None:
        self._stream, self._incoming_type = stream, incoming_type

    @classmethod
    @contextlib.asynccontextmanager
    async def to(cls, host: Host, peer_id: PeerID, name: str, incoming_type: Any) -> AsyncIterator["Pipe"]:
        loop, opened = background_loop(), contextlib.AsyncExitStack()
        try:
            stream = await on_loop(loop, lambda: opened.enter_async_context(host.stream(peer_id, method_named(name))))
            yield cls(stream, incoming_type)
        finally:
            asyncio.run_coroutine_threadsafe(opened.aclose(), loop)

    async def send_all(self, messages: Any) -> None:
        """One message, or an asynchronous iterable of them. Nothing follows."""
        if not isinstance(messages, AsyncIterable):
            data = _serialized(messages)
            await on_loop(background_loop(), lambda: self._send(data, is_final=True))
            return
        async for message in messages:
            data = _serialized(message)
            await on_loop(background_loop(), lambda: self._send(data))  # noqa: B023
        background_loop().call_soon_threadsafe(self._stream.finish)

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (data := await on_loop(background_loop(), self._receive)) is not None:
            yield self._incoming_type.FromString(data)

    async def only_message(self) -> Any:
        if (data := await on_loop(background_loop(), self._receive)) is None:
            raise ProtocolError(f"peer {self._stream.peer_id} sent no message")
        return self._incoming_type.FromString(data)

    async def _send(self, data: bytes, *, is_final: bool = False) -> None:
        for start in range(0, len(data) or 1, _PIECE_BYTES):
            is_last = start + _PIECE_BYTES >= len(data)
            await self._stream.send((data[start : start + _PIECE_BYTES], is_last), last=is_last and is_final)

    async def _receive(self) -> bytes | None:
        data = bytearray()
        async for piece, is_last in self._stream:
            data += piece
            if len(data) > MOST_MESSAGE_BYTES:
                raise ProtocolError(f"peer {self._stream.peer_id} sent a message of over {MOST_MESSAGE_BYTES} bytes")
            if is_last:
                return bytes(data)
        return None


def _serialized(message: Any) -> bytes:
    if not hasattr(message, "SerializeToString"):
        raise TypeError(f"expected a protobuf message, not a {type(message).__name__}")
    if len(data := message.SerializeToString()) > MOST_MESSAGE_BYTES:
        raise LimitError(f"a message may have at most {MOST_MESSAGE_BYTES} bytes; stream it in several")
    return bytes(data)
