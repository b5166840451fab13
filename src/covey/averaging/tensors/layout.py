"""How a round's tensors are cut into chunks. Every member derives the same cut from the group."""

import bisect
import dataclasses
import enum
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from covey.averaging.round.group import MIN_CHUNK_BYTES, Group
from covey.compression import CompressionBase, CompressionInfo, NoCompression
from covey.compression.device import DeviceCodec, on_device

_SMALLEST_USEFUL_CHUNK = 32 << 10
_CHUNKS_PER_MEMBER = 8
_CHUNK_SECONDS = 0.02
_WHOLE_TENSORS = 1 << 62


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

    def label(self, index: int) -> str:
        key = self.infos[index].key
        return f"{self.name} {index if key is None else key}"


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
    """Verbatim pieces of one dtype are packed together.

    So are pieces of one length with the same `DeviceCodec`, as the rows that it encodes in one call. For any other
    codec, a piece travels alone.
    """

    segment: Segment
    dtype: torch.dtype
    pieces: list[Piece]
    count: int
    info: CompressionInfo | None = None  # Set if the codec is to be called.

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def is_verbatim(self) -> bool:
        return self.info is None

    @functools.cached_property
    def codec(self) -> CompressionBase:
        return self.segment.codec.resolve(self.info) if self.info else NoCompression()

    @functools.cached_property
    def device_codec(self) -> DeviceCodec | None:
        return on_device(self.codec) if self.info else None

    @property
    def row_length(self) -> int:
        return self.count // len(self.pieces)

    @property
    def accelerator(self) -> torch.device | None:
        """That of its first piece that is not on the host."""
        tensors = (self.segment.tensors[piece.tensor] for piece in self.pieces)
        return next((tensor.device for tensor in tensors if not tensor.is_cpu), None)

    def views(self) -> list[torch.Tensor]:
        """Of the tensors' own memory, in the order of the chunk's values."""
        tensors = self.segment.tensors
        return [view for p in self.pieces for view in views_of(tensors[p.tensor].detach(), p.start, p.stop)]

    @property
    def has_built_in_codec(self) -> bool:
        return type(self.codec).__module__.startswith("covey.compression.")

    @property
    def wire_bytes(self) -> int:
        """Exact, except for a codec that cannot tell in advance."""
        codec = self.device_codec
        return len(self.pieces) * codec.encoded_bytes(self.row_length, self.dtype) if codec else self.nbytes


class Draft(Protocol):
    """The values that the first segment's tensors are going to have."""

    @property
    def ready(self) -> int:
        """How many of the first tensors have theirs. It only grows."""

    def values(self, chunk: Chunk) -> torch.Tensor:
        """Flat, and on the chunk's device."""


class Layout:
    def __init__(self, segments: Sequence[Segment], chunk_bytes: int, members: int) -> None:
        self.chunk_bytes, self.members = chunk_bytes, members
        chunks = [chunk for segment in segments for chunk in _cut(segment, chunk_bytes, members)]
        # Even a round with no values needs one chunk, to carry the weights.
        self.chunks = chunks or [Chunk(Segment("nothing", [], []), torch.float32, [], 0)]
        self.costs = [chunk.wire_bytes for chunk in self.chunks]
        self.is_verbatim = all(chunk.is_verbatim for chunk in self.chunks)
        self.tensors = [tensor for segment in segments for tensor in segment.tensors]
        self.first_segment = segments[0] if segments else self.chunks[0].segment
        self._last_tensors = [chunk.pieces[-1].tensor for chunk in chunks if chunk.segment is self.first_segment]

    def chunks_within(self, tensors: int) -> int:
        """How many of the first chunks hold nothing but the first so many tensors of the first segment."""
        return bisect.bisect_left(self._last_tensors, tensors)


def wire_ratio(segments: Sequence[Segment]) -> float:
    """The bytes that travel for each byte of the tensors."""
    chunks = [chunk for segment in segments for chunk in _cut(segment, _WHOLE_TENSORS, 2)]
    return max(sum(chunk.wire_bytes for chunk in chunks), 1) / max(sum(chunk.nbytes for chunk in chunks), 1)


def choose_chunk_bytes(group: Group, total_bytes: int, ratio: float) -> int:
    """Large, for few system calls; but small enough to share out evenly, and to pass a slow link quickly."""
    even = total_bytes // (_CHUNKS_PER_MEMBER * len(group.seats))
    quick = max(group.slowest_link * 1e6 / 8 * _CHUNK_SECONDS, _SMALLEST_USEFUL_CHUNK) / ratio
    wanted = max(int(min(even, quick)), _SMALLEST_USEFUL_CHUNK)
    return 1 << (min(wanted, *(seat.chunk_bytes for seat in group.seats)).bit_length() - 1)


def _cut(segment: Segment, chunk_bytes: int, members: int) -> list[Chunk]:
    nbytes = max(chunk_bytes // members, MIN_CHUNK_BYTES) if segment.rule is Rule.GATHER else chunk_bytes
    chunks: list[Chunk] = []
    open_chunks: dict[Hashable, Chunk] = {}
    for index, info in enumerate(segment.infos):
        dtype, size = info.descriptor.dtype, info.descriptor.numel()
        capacity = nbytes // dtype.itemsize
        # Alone, there is nothing to send and so nothing to lose to a codec. Only means are ever encoded.
        codec = segment.codec.resolve(info) if members > 1 and segment.rule is Rule.MEAN else NoCompression()
        is_verbatim, start = codec.is_verbatim(info), 0
        while start < size:
            row = 1 if is_verbatim else min(size - start, capacity)
            kind = dtype if is_verbatim else (dtype, repr(codec), row) if on_device(codec) else (index, start)
            if (chunk := open_chunks.get(kind)) is None or chunk.count + row > capacity:
                part = None if is_verbatim else info.get_part(start // capacity, capacity)
                open_chunks[kind] = chunk = Chunk(segment, dtype, [], 0, part)
                chunks.append(chunk)
            stop = min(size, start + capacity - chunk.count)
            chunk.pieces.append(Piece(index, start, stop))
            chunk.count += stop - start
            start = stop
    return sorted(chunks, key=lambda chunk: chunk.pieces[-1].tensor)  # In the order in which a draft completes them.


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
