"""A chunk's values between its tensors, its codec and host buffers, wherever the tensors are."""

from collections.abc import Iterator

import numpy as np
import torch

from covey.averaging.tensors.layout import Chunk, views_of
from covey.averaging.tensors.pool import BufferPool
from covey.averaging.tensors.reduction import widen
from covey.compression import CompressionInfo, SerializedTensor
from covey.compression.raw import from_bytes, to_bytes


class ChunkIO:
    """Good for one round, since the caller may give a tensor other storage between rounds."""

    def __init__(self, pool: BufferPool) -> None:
        self._allocate = pool.allocate
        self._memory: dict[int, memoryview | None] = {}

    def forget_memory(self) -> None:
        self._memory = {}

    def collect(self, chunk: Chunk) -> memoryview:
        """Return a chunk's bytes on the host: the tensor's own memory, if they lie there in one piece."""
        parts = self._memory_parts(chunk)
        if len(parts) == 1:
            return parts[0]
        buffer = self._allocate(chunk.nbytes)
        if parts:
            np.concatenate(parts, out=np.frombuffer(buffer, np.uint8))
        else:
            for view, part in _pair(chunk, values_in(chunk, buffer)):
                part.copy_(view)
        return buffer

    def write(self, chunk: Chunk, data: memoryview) -> None:
        """Move a chunk's tensors towards `data`, which must outlive the copies that this starts on a GPU."""
        alpha, offset = chunk.segment.alpha, 0
        if alpha == 1 and (parts := self._memory_parts(chunk)):
            for part in parts:
                part[:] = data[offset : offset + len(part)]
                offset += len(part)
            return
        for view, values in _pair(chunk, values_in(chunk, data)):
            if alpha == 1:
                view.copy_(values, non_blocking=view.is_cuda)
            else:
                view.copy_(torch.lerp(widen(view), widen(values.to(view.device)), alpha))

    def own_values(self, chunk: Chunk) -> torch.Tensor:
        """Return the flat values of a chunk that has a codec, where the codec will work on them."""
        if not chunk.device_codec:
            return values_in(chunk, self.collect(chunk))
        views = [view.reshape(-1) for view in _views(chunk)]
        return views[0] if len(views) == 1 else torch.cat(views)

    def encode(self, chunk: Chunk, values: torch.Tensor) -> memoryview:
        if chunk.device_codec:
            return self.to_host(chunk.device_codec.encode(values))
        serialized = chunk.codec.compress(values, chunk.info or CompressionInfo.from_tensor(values))
        return memoryview(serialized.buffer).cast("B")

    def decode(self, chunk: Chunk, data: memoryview) -> torch.Tensor:
        """The result is on the tensor's device if the codec can work there, and otherwise on the host."""
        if chunk.device_codec:
            packed = from_bytes(data, torch.uint8, len(data)).to(chunk.segment.tensors[chunk.pieces[0].tensor].device)
            return chunk.device_codec.decode(packed, chunk.count, chunk.dtype)
        codec = chunk.codec
        values = codec.extract(SerializedTensor(data, (chunk.count,), chunk.dtype, False, codec.compression_type))
        if values.numel() != chunk.count:
            raise ValueError(f"{codec!r} returned {values.numel()} values in place of {chunk.count}")
        # A copy, since a user's codec may return a view of the bytes, or a buffer that it reuses.
        return values_in(chunk, self._allocate(chunk.nbytes)).copy_(values.detach().reshape(-1))

    def to_host(self, values: torch.Tensor) -> memoryview:
        if values.is_cpu:
            return to_bytes(values)
        buffer = self._allocate(values.nbytes)
        from_bytes(buffer, values.dtype, values.numel()).copy_(values)
        return buffer

    def _memory_parts(self, chunk: Chunk) -> list[memoryview]:
        """Return the memory of each piece, if all are contiguous and on the host.

        It is looked up once, since each call into torch gives up the GIL, which a busy thread is slow to return.
        """
        size, parts = chunk.dtype.itemsize, []
        for piece in chunk.pieces:
            tensor = chunk.segment.tensors[piece.tensor]
            if id(tensor) not in self._memory:
                is_plain = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
                self._memory[id(tensor)] = to_bytes(tensor) if is_plain else None
            if not (memory := self._memory[id(tensor)]):
                return []
            parts.append(memory[piece.start * size : piece.stop * size])
        return parts


def values_in(chunk: Chunk, buffer: memoryview) -> torch.Tensor:
    return from_bytes(buffer, chunk.dtype, chunk.count)


def _views(chunk: Chunk) -> Iterator[torch.Tensor]:
    for piece in chunk.pieces:
        yield from views_of(chunk.segment.tensors[piece.tensor].detach(), piece.start, piece.stop)


def _pair(chunk: Chunk, flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Match the views that make up a chunk with their places in its flat values."""
    offset = 0
    for view in _views(chunk):
        yield view, flat[offset : offset + view.numel()].view(view.shape)
        offset += view.numel()
