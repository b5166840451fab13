"""Metadata and tensors to a snapshot and back."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import torch

from covey.averaging.sharing import Snapshot
from covey.compression import CompressionBase, CompressionInfo, Float16Compression, NoCompression, SerializedTensor
from covey.compression.raw import parse_dtype, to_bytes
from covey.errors import ProtocolError
from covey.net.frames import Count, decode, encode
from covey.utils.serialization import pack, unpack
from covey.utils.text import describe, printable

_CHUNK_BYTES = 1 << 20
_BUILT_IN_CODECS = {repr(codec): codec for codec in (NoCompression(), Float16Compression())}


class CopiedState(NamedTuple):
    """A state whose tensors nobody else holds, so a snapshot need not copy them again."""

    metadata: Any
    tensors: Sequence[torch.Tensor]
    infos: Sequence[CompressionInfo]


class _TensorHeader(msgspec.Struct, array_like=True):
    dtype: str
    size: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    is_encoded: bool


class _Header(msgspec.Struct, array_like=True):
    metadata: bytes
    codec: str
    tensors: list[_TensorHeader]


def copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def encode_state(state: Sequence[Any], codec: CompressionBase) -> Snapshot:
    """Take `(metadata, tensors)` or `(metadata, tensors, infos)`. Integers and scalars travel exactly."""
    metadata, tensors, *rest = state
    infos = rest[0] if rest and rest[0] else [CompressionInfo.from_tensor(t, key) for key, t in enumerate(tensors)]
    headers, chunks = [], []
    for tensor, info in zip(tensors, infos, strict=True):
        flat = (tensor if isinstance(state, CopiedState) else copy_to_cpu(tensor)).reshape(-1)
        # Scalars include an optimizer's step count, which half precision cannot hold beyond 2048.
        is_encoded = flat.is_floating_point() and tensor.dim() > 0 and not codec.is_verbatim(info)
        headers.append(_TensorHeader(str(tensor.dtype), tuple(tensor.shape), is_encoded))
        capacity = _CHUNK_BYTES // flat.dtype.itemsize
        for index, start in enumerate(range(0, len(flat), capacity)):
            part = flat[start : start + capacity]
            data = codec.compress(part, info.get_part(index, capacity)).buffer if is_encoded else to_bytes(part)
            chunks.append(memoryview(data).cast("B"))
    return Snapshot.of(encode(_Header(pack(metadata), repr(codec), headers)), chunks)


def decode_state(snapshot: Snapshot, own_codec: CompressionBase, max_bytes: int) -> tuple[Any, list[torch.Tensor]]:
    header: _Header = decode(snapshot.header, _Header)
    codec = {**_BUILT_IN_CODECS, repr(own_codec): own_codec}.get(header.codec)
    if codec is None:
        raise ProtocolError(f"its state uses {printable(header.codec, 100)}; pass that as state_compression here too")
    dtypes = [parse_dtype(spec.dtype) for spec in header.tensors]
    # Zeros count as ones, because torch refuses absurd dimensions even in an empty tensor.
    bounds = [
        math.prod(max(n, 1) for n in spec.size) * dtype.itemsize
        for spec, dtype in zip(header.tensors, dtypes, strict=True)
    ]
    if sum(bounds) > max_bytes:
        raise ProtocolError("its state is larger than Limits.state_bytes")
    counts = [
        -(-math.prod(spec.size) * dtype.itemsize // _CHUNK_BYTES)
        for spec, dtype in zip(header.tensors, dtypes, strict=True)
    ]
    if sum(counts) != len(snapshot.chunks):
        raise ProtocolError("its state's header does not match its chunks")

    chunks, tensors = iter(snapshot.chunks), []
    for spec, dtype in zip(header.tensors, dtypes, strict=True):
        try:
            tensors.append(_decode_tensor(spec.size, dtype, chunks, codec if spec.is_encoded else NoCompression()))
        except Exception as error:  # A codec, or torch, may raise anything on bytes that it did not make.
            raise ProtocolError(f"its tensor {len(tensors)} cannot be decoded: {describe(error)}") from error
    return unpack(header.metadata), tensors


def _decode_tensor(
    size: tuple[int, ...], dtype: torch.dtype, chunks: Iterator[memoryview], codec: CompressionBase
) -> torch.Tensor:
    tensor = torch.empty(size, dtype=dtype, device="cpu")
    for part in torch.split(tensor.view(-1), _CHUNK_BYTES // dtype.itemsize) if tensor.numel() else ():
        values = codec.extract(SerializedTensor(next(chunks), (len(part),), dtype, False, codec.compression_type))
        part.copy_(values.reshape(part.shape))
    return tensor
