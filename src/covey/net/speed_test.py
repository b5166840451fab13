"""Measures a link with filler bytes, for `covey doctor`."""

import asyncio
import contextlib
from typing import Any

from covey.errors import RemoteError
from covey.net.links.calls import Method, Stream
from covey.net.links.link import Link

_PIECE = bytes(1 << 16)
_LONGEST_SECONDS = 3.0
_MOST_BYTES = 256 << 20

UPLOAD = Method("covey.speed.upload", bytes, float, bulk=True, is_open=True)
DOWNLOAD = Method("covey.speed.download", bool, bytes, bulk=True, is_open=True)


async def serve_upload(stream: Stream[bytes, float]) -> None:
    await stream.send(await _rate_of(stream), last=True)


async def serve_download(stream: Stream[bool, bytes]) -> None:
    await _fill(stream)


async def measure(link: Link) -> tuple[float, float]:
    """Return the bytes a second that we send, and that we receive."""
    async with link.stream(UPLOAD) as upload:
        with contextlib.suppress(RemoteError):  # It has seen enough.
            await _fill(upload)
        sent = await upload.receive()
    async with link.stream(DOWNLOAD) as download:
        return sent, await _rate_of(download)


async def _fill(stream: Stream[Any, bytes]) -> None:
    for _ in range(_MOST_BYTES // len(_PIECE)):
        await stream.send(_PIECE)
    stream.finish()


async def _rate_of(stream: Stream[bytes, Any]) -> float:
    """From the first piece on, so that opening the data connection does not count."""
    now, nbytes = asyncio.get_running_loop().time, 0
    await stream.receive()
    started = now()
    async for piece in stream:
        nbytes += len(piece)
        if now() - started > _LONGEST_SECONDS:
            break
    return nbytes / max(now() - started, 1e-9)
