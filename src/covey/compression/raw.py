"""The memory of a tensor as bytes, and the reverse."""

from collections.abc import Iterable

import torch
import xxhash

from covey.errors import ProtocolError
from covey.tensors.transfer import fetch
from covey.utils.text import printable

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def to_bytes(tensor: torch.Tensor) -> memoryview:
    """Share the memory of a contiguous CPU tensor; copy any other."""
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().reshape(-1)
    if flat.stride(0) != 1:
        flat = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
    return flat.view(torch.uint8).numpy().data


def from_bytes(buffer: bytes | memoryview, dtype: torch.dtype, count: int) -> torch.Tensor:
    """View `buffer` as a flat tensor of `count` values. A read-only buffer is copied."""
    view = memoryview(buffer)
    if view.nbytes != count * dtype.itemsize:
        raise ProtocolError(f"{count} values of {dtype} take {count * dtype.itemsize} bytes, not {view.nbytes}")
    if count == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(view) if view.readonly else view, dtype=dtype)


def parse_dtype(name: str) -> torch.dtype:
    """Undo `str(dtype)`."""
    if name not in _DTYPES or name.startswith(("torch.qint", "torch.quint")):
        raise ProtocolError(f"'{printable(name, 40)}' is not a dtype that can be sent")
    return _DTYPES[name]


def hash_tensors(tensors: Iterable[torch.Tensor]) -> bytes:
    return hash_bytes(map(to_bytes, fetch(tensors)))


def hash_bytes(parts: Iterable[memoryview]) -> bytes:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.digest()
