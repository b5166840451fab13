"""Chunks on an accelerator. Each crosses to the host once and back once, at its codec's size, on the side stream."""

import math
import threading
from collections.abc import Sequence

import torch

from covey.averaging.tensors.chunk_io import pack, unpack, values_in, with_residual
from covey.averaging.tensors.layout import Chunk, Draft
from covey.averaging.tensors.reduction import widen
from covey.compression.raw import from_bytes, to_bytes
from covey.tensors.devices import Events, on_side_streams
from covey.tensors.norms import largest_magnitude
from covey.tensors.transfer import Readback, host_buffers, in_buckets, scatter, start_copy, to_device


class DeviceReader:
    """The first read of a chunk brings its whole bucket to the host, so that the device is waited for only once."""

    def __init__(self, chunks: Sequence[Chunk], accelerators: set[torch.device]) -> None:
        self._chunks, self._accelerators, self._lock = chunks, accelerators, threading.Lock()
        self._devices = {index: device for index, chunk in enumerate(chunks) if (device := chunk.accelerator)}
        buckets = list(in_buckets(self._devices, lambda index: chunks[index].wire_bytes))
        self._spans = [(bucket[0], bucket[-1]) for bucket in buckets]  # Chunks on the host may lie within one.
        self._buckets = {index: bucket for bucket in buckets for index in bucket}
        self._arrived: dict[int, memoryview | None] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._devices

    def in_whole_buckets(self, count: int) -> int:
        """How many of the first `count` chunks can be read without reading a later one."""
        return next((first for first, last in self._spans if first < count <= last), count)

    def read(self, index: int, draft: Draft | None) -> memoryview | None:
        """Encoded if the chunk has a `device_codec`, and then None if its values are not finite."""
        with self._lock:
            if index not in self._arrived:
                self._fetch(self._buckets[index], draft)
            return self._arrived.pop(index)

    def release(self) -> None:
        self._arrived = {}

    def _fetch(self, bucket: list[int], draft: Draft | None) -> None:
        buffers = host_buffers([self._chunks[index].wire_bytes for index in bucket], self._devices[bucket[0]])
        magnitudes: dict[int, torch.Tensor] = {}
        with on_side_streams(self._accelerators, restores_device=False):
            for index, buffer in zip(bucket, buffers, strict=True):
                chunk = self._chunks[index]
                values = draft.values(chunk) if draft else _gather(chunk, self._devices[index])
                if chunk.device_codec:
                    magnitudes[index] = largest_magnitude([values])
                    values = pack(chunk, chunk.device_codec, values)
                start_copy(buffer.view(values.dtype), values)
            readback = Readback(list(magnitudes.values()))
            Events(self._accelerators).synchronize()
        spoilt = {index for index, size in zip(magnitudes, readback.get(), strict=True) if not math.isfinite(size)}
        self._arrived |= {i: None if i in spoilt else to_bytes(b) for i, b in zip(bucket, buffers, strict=True)}


def write(chunk: Chunk, device: torch.device, data: memoryview, *, keeps_residual: bool) -> None:
    """Move a chunk's tensors towards its published bytes. If the device runs out of memory, they are untouched."""
    if codec := chunk.device_codec:
        values = unpack(chunk, codec, to_device(from_bytes(data, torch.uint8, chunk.wire_bytes), device))
        if keeps_residual:  # Encoding again gives the bytes that we sent, and spares copying those back.
            own = _gather(chunk, device)
            values = with_residual(values, own, unpack(chunk, codec, pack(chunk, codec, own)))
    else:
        values = to_device(values_in(chunk, data), device)
    if chunk.segment.alpha != 1:
        values = torch.lerp(widen(_gather(chunk, device)), widen(values), chunk.segment.alpha).to(chunk.dtype)
    scatter(values, chunk.views())


def _gather(chunk: Chunk, device: torch.device) -> torch.Tensor:
    views = [to_device(view, device).reshape(-1) for view in chunk.views()]
    return views[0].contiguous() if len(views) == 1 else torch.cat(views)
