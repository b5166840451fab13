"""Metadata and tensors to a snapshot and back."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import torch

from covey.averaging.state.transfer import Snapshot
from covey.compression import CompressionBase, CompressionInfo, NoCompression, SerializedTensor
from covey.compression.adaptive import concrete_codecs
from covey.compression.raw import parse_dtype, to_bytes
from covey.compression.registry import known_codecs
from covey.errors import ProtocolError
from covey.net.frames import Count, decode, encode
from covey.tensors.copies import copy_to_cpu
from covey.tensors.norms import is_finite
from covey.tensors.transfer import fetch
from covey.utils.serialization import pack, unpack
from covey.utils.spool import Spool
from covey.utils.text import describe, printable

_CHUNK_BYTES = 1 << 20


class CopiedState(NamedTuple):
    """A state whose tensors nobody else holds, so a snapshot need not copy them again."""

    metadata: Any
    tensors: Sequence[torch.Tensor]
    infos: Sequence[CompressionInfo]


class _TensorHeader(msgspec.Struct, array_like=True):
    dtype: str
    size: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    is_encoded: bool
    codec: str | None = None  # Only if it is not the header's.


class _Header(msgspec.Struct, array_like=True):
    metadata: bytes
    codec: str  # The `repr` of the first encoded tensor's codec; never a selector's.
    tensors: list[_TensorHeader]


def spooled_copies(tensors: Sequence[torch.Tensor], *, among: int = 1) -> list[torch.Tensor]:
    """Copies on the CPU. If they are large they lie in temporary files, so that they take no memory from training.

    They count as large if they would be with as many others as they are `among`.
    """
    spool = Spool(among * sum(tensor.nbytes for tensor in tensors))
    return [
        torch.frombuffer(spool.allocate(t.nbytes), dtype=t.dtype).view(t.shape).copy_(t.detach())
        if spool.uses_disk and t.numel()
        else copy_to_cpu(t)
        for t in fetch(tensors)
    ]


def encode_state(state: Sequence[Any], codec: CompressionBase) -> Snapshot:
    """Take `(metadata, tensors)` or `(metadata, tensors, infos)`."""
    metadata, tensors, *rest = state
    infos = rest[0] if rest else ()
    if not infos or (isinstance(state, CopiedState) and len(infos) != len(tensors)):  # A subclass has added some.
        infos = [CompressionInfo.from_tensor(tensor, key) for key, tensor in enumerate(tensors)]
    headers, chunks, first_name = [], [], None
    spool = Spool(sum(tensor.nbytes for tensor in tensors))
    for tensor, info in zip(fetch(tensors), infos, strict=True):
        values = tensor if isinstance(state, CopiedState) else copy_to_cpu(tensor)
        chosen = _choose_codec(values, info, codec)
        name = None if chosen is None else repr(chosen)
        first_name = first_name or name
        own_name = None if name == first_name else name
        headers.append(_TensorHeader(str(tensor.dtype), tuple(tensor.shape), chosen is not None, own_name))
        flat, capacity = values.reshape(-1), _CHUNK_BYTES // values.dtype.itemsize
        for index, start in enumerate(range(0, len(flat), capacity)):
            part = flat[start : start + capacity]
            data = to_bytes(part) if chosen is None else chosen.compress(part, info.get_part(index, capacity)).buffer
            chunk = memoryview(data).cast("B")
            chunks.append(chunk if chosen is None else spool.keep(chunk))
    return Snapshot.of(encode(_Header(pack(metadata), first_name or repr(NoCompression()), headers)), chunks)


def _choose_codec(tensor: torch.Tensor, info: CompressionInfo, codec: CompressionBase) -> CompressionBase | None:
    """Return None for a tensor that must travel exactly."""
    # Scalars include an optimizer's step count, which half precision cannot hold beyond 2048.
    if not tensor.is_floating_point() or tensor.dim() == 0:
        return None
    chosen = codec.resolve(info)
    # One infinity, as in an attention mask, would spoil every value that shares its scale.
    return None if chosen.is_verbatim(info) or not is_finite(tensor.detach()) else chosen


def _find_codecs(header: _Header, own_codec: CompressionBase) -> list[CompressionBase]:
    """Return each tensor's codec. Names are only looked up, never evaluated."""
    known = {repr(codec): codec for codec in [*known_codecs(), *concrete_codecs(own_codec)]}
    names = [spec.codec or header.codec for spec in header.tensors]
    for name in [header.codec, *names]:
        if name not in known:
            raise ProtocolError(f"its state uses {printable(name, 100)}; pass that as state_compression here too")
    exact = NoCompression()
    return [known[name] if spec.is_encoded else exact for spec, name in zip(header.tensors, names, strict=True)]


def decode_state(snapshot: Snapshot, own_codec: CompressionBase, max_bytes: int) -> tuple[Any, list[torch.Tensor]]:
    header: _Header = decode(snapshot.header, _Header)
    codecs = _find_codecs(header, own_codec)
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
    for spec, dtype, codec in zip(header.tensors, dtypes, codecs, strict=True):
        try:
            tensors.append(_decode_tensor(spec.size, dtype, chunks, codec))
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
