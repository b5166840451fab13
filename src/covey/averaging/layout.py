"""How a round's tensors are cut into chunks. Every member derives the same cut from the group."""

import dataclasses
import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from covey.averaging.group import MIN_CHUNK_BYTES, Group
from covey.compression import CompressionBase, CompressionInfo, NoCompression

_SMALLEST_USEFUL_CHUNK = 32 << 10
_CHUNKS_PER_MEMBER = 8
_CHUNK_SECONDS = 0.05


class Rule(enum.Enum):
    MEAN = "mean"
    MAXIMUM = "maximum"
    GATHER = "all-gather"


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """Tensors that travel together, under one codec and one rule."""

    name: str
    tensors: Sequence[torch.Tensor]
    infos: Sequence[CompressionInfo]
    codec: CompressionBase = dataclasses.field(default_factory=NoCompression)
    rule: Rule = Rule.MEAN
    alpha: float = 1.0  # How far a tensor moves towards the mean.
    keeps_residual: bool = False  # Apply a lossy result as a difference, so what the codec cannot express stays local.
    keeps_agreed: bool = False  # Leave each value on which all members agree exactly as it is.


def segment_of(name: str, tensors: Mapping[str, torch.Tensor], **options: Any) -> Segment:
    infos = [CompressionInfo.from_tensor(tensor, key) for key, tensor in tensors.items()]
    return Segment(name, list(tensors.values()), infos, **options)


@dataclasses.dataclass(frozen=True)
class Piece:
    """A range of one tensor's values, in row-major order."""

    tensor: int
    start: int
    stop: int


@dataclasses.dataclass
class Chunk:
    """Verbatim pieces of one dtype are packed together; a piece that a codec encodes travels alone."""

    segment: Segment
    dtype: torch.dtype
    pieces: list[Piece]
    count: int
    info: CompressionInfo | None = None  # Set if the codec is to be called.

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


def choose_chunk_bytes(group: Group, total_bytes: int) -> int:
    """Large, for few system calls; but small enough to share out evenly, and to pass a slow link quickly."""
    even = total_bytes // (_CHUNKS_PER_MEMBER * len(group.seats))
    slowest = min((seat.bandwidth for seat in group.seats if seat.bandwidth), default=math.inf)
    wanted = max(int(min(even, slowest * 1e6 / 8 * _CHUNK_SECONDS)), _SMALLEST_USEFUL_CHUNK)
    return 1 << (min(wanted, *(seat.chunk_bytes for seat in group.seats)).bit_length() - 1)


def cut(segments: Sequence[Segment], chunk_bytes: int, members: int) -> list[Chunk]:
    chunks: list[Chunk] = []
    for segment in segments:
        nbytes = max(chunk_bytes // members, MIN_CHUNK_BYTES) if segment.rule is Rule.GATHER else chunk_bytes
        open_chunks: dict[torch.dtype, Chunk] = {}
        for index, info in enumerate(segment.infos):
            dtype, size = info.descriptor.dtype, info.descriptor.numel()
            capacity = nbytes // dtype.itemsize
            # Alone, there is nothing to send and so nothing to lose to a codec.
            is_verbatim = members == 1 or segment.codec.is_verbatim(info)
            start = 0
            while start < size:
                chunk = open_chunks.get(dtype) if is_verbatim else None
                if chunk is None or chunk.count == capacity:
                    chunk = Chunk(
                        segment, dtype, [], 0, None if is_verbatim else info.get_part(start // capacity, capacity)
                    )
                    chunks.append(chunk)
                    if is_verbatim:
                        open_chunks[dtype] = chunk
                stop = min(size, start + capacity - chunk.count)
                chunk.pieces.append(Piece(index, start, stop))
                chunk.count += stop - start
                start = stop
    # Even a round with no values needs one chunk, to carry the weights.
    return chunks or [Chunk(Segment("nothing", [], []), torch.float32, [], 0)]


def views_of(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Yield views that cover a row-major range of a tensor with any strides, without copying it."""
    if tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    row = math.prod(tensor.shape[1:])
    first, last = -(-start // row), stop // row
    if first > last:
        yield from views_of(tensor[last], start - last * row, stop - last * row)
        return
    if start < first * row:
        yield from views_of(tensor[first - 1], start - (first - 1) * row, row)
    if first < last:
        yield tensor[first:last]
    if last * row < stop:
        yield from views_of(tensor[last], 0, stop - last * row)
