"""A chunk's values between its tensors, its codec and its bytes, worked out on the host."""

import numpy as np
import torch

from covey.averaging.tensors.layout import Chunk
from covey.averaging.tensors.pool import BufferPool
from covey.averaging.tensors.reduction import narrow, widen
from covey.compression import CompressionInfo, SerializedTensor
from covey.compression.device import DeviceCodec
from covey.compression.raw import from_bytes, to_bytes
from covey.tensors.transfer import copy_all, places_in, scatter


class ChunkIO:
    """Good for one round, since the caller may give a tensor other storage between rounds."""

    def __init__(self, pool: BufferPool) -> None:
        self._allocate = pool.allocate
        self._memory: dict[int, memoryview | None] = {}

    def forget_memory(self) -> None:
        self._memory = {}

    def collect(self, chunk: Chunk) -> memoryview:
        """Return a chunk's bytes: the tensor's own memory, if they lie on the host in one piece."""
        parts = self._memory_parts(chunk)
        if len(parts) == 1:
            return parts[0]
        buffer = self._allocate(chunk.nbytes)
        if parts:
            np.concatenate(parts, out=np.frombuffer(buffer, np.uint8))
        else:
            copy_all(places_in(values_in(chunk, buffer), views := chunk.views()), views)
        return buffer

    def write(self, chunk: Chunk, data: memoryview) -> None:
        """Move a chunk's tensors towards `data`. It needs no memory on a device."""
        alpha, offset = chunk.segment.alpha, 0
        if alpha == 1 and (parts := self._memory_parts(chunk)):
            for part in parts:
                part[:] = data[offset : offset + len(part)]
                offset += len(part)
            return
        values = values_in(chunk, data)
        if alpha != 1:
            values = torch.lerp(widen(self.own_values(chunk)), widen(values), alpha)
        scatter(values, chunk.views())

    def own_values(self, chunk: Chunk) -> torch.Tensor:
        return values_in(chunk, self.collect(chunk))

    def encode(self, chunk: Chunk, values: torch.Tensor) -> memoryview:
        if chunk.device_codec:
            return to_bytes(pack(chunk, chunk.device_codec, values))
        serialized = chunk.codec.compress(values, chunk.info or CompressionInfo.from_tensor(values))
        return memoryview(serialized.buffer).cast("B")

    def decode(self, chunk: Chunk, data: memoryview) -> torch.Tensor:
        if chunk.device_codec:
            return unpack(chunk, chunk.device_codec, from_bytes(data, torch.uint8, chunk.wire_bytes))
        codec = chunk.codec
        values = codec.extract(SerializedTensor(data, (chunk.count,), chunk.dtype, False, codec.compression_type))
        if values.numel() != chunk.count:
            raise ValueError(f"{codec!r} returned {values.numel()} values in place of {chunk.count}")
        # A copy, since a user's codec may return a view of the bytes, or a buffer that it reuses.
        return values_in(chunk, self._allocate(chunk.nbytes)).copy_(values.detach().reshape(-1))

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


def pack(chunk: Chunk, codec: DeviceCodec, values: torch.Tensor) -> torch.Tensor:
    return codec.encode_rows(values.view(len(chunk.pieces), -1)).view(-1)


def unpack(chunk: Chunk, codec: DeviceCodec, packed: torch.Tensor) -> torch.Tensor:
    return codec.decode_rows(packed.view(len(chunk.pieces), -1), chunk.row_length, chunk.dtype).reshape(-1)


def with_residual(published: torch.Tensor, own: torch.Tensor, sent: torch.Tensor) -> torch.Tensor:
    """Add what the codec left out of our input."""
    return narrow((widen(own) - widen(sent)).add_(widen(published)), own.dtype)
