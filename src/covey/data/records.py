"""Samples to bytes and back. Only plain data is kept, so nothing that is read from a store can run code.

A record is a version byte, an xxh3 checksum of its key and body, and the body: msgpack, with extensions for the rest.
"""

import collections
import math
from typing import Any

import numpy as np
import torch
import xxhash
from msgspec import msgpack

from covey.compression.raw import from_bytes, parse_dtype, to_bytes

_VERSION = b"\x01"
_HEADER_BYTES = 9
_ATOMS = (type(None), bool, int, float, str, bytes)
_TUPLE, _DICT, _ORDERED_DICT, _TENSOR, _ARRAY, _NUMBER = range(6)


def encode(key: str, value: Any) -> bytes:
    """Raise `TypeError` or `OverflowError` for what would not come back as it is."""
    body = msgpack.encode(_lower(value))
    return _header(key, body) + body


def decode(key: str, record: bytes) -> Any:
    """Raise for a record that is damaged, another key's, or of another version."""
    body = memoryview(record)[_HEADER_BYTES:]
    if record[:_HEADER_BYTES] != _header(key, body):
        raise ValueError("a record is damaged, or was not written by this version of covey")
    return msgpack.decode(body, ext_hook=_lift)


def _header(key: str, body: bytes | memoryview) -> bytes:
    return _VERSION + xxhash.xxh3_64_digest(body, xxhash.xxh3_64_intdigest(key.encode()))


def _lower(value: Any) -> Any:
    """Types must match exactly: a subclass would come back as its base."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is list:
        return list(map(_lower, value))
    if kind is tuple:
        return _extension(_TUPLE, list(map(_lower, value)))
    if kind in (dict, collections.OrderedDict):
        return _extension(_DICT if kind is dict else _ORDERED_DICT, [[_lower(k), _lower(v)] for k, v in value.items()])
    if kind is torch.Tensor:
        if not value.is_cpu or value.layout is not torch.strided or value.requires_grad or value.is_quantized:
            raise TypeError("only dense CPU tensors without gradients can be cached")
        return _extension(_TENSOR, [str(value.dtype).removeprefix("torch."), list(value.shape), to_bytes(value)])
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        return _extension(_ARRAY if kind is np.ndarray else _NUMBER, [value.dtype.str, value.shape, value.tobytes()])
    raise TypeError(f"a {kind.__name__} cannot be cached; use tensors, arrays, numbers, text, lists, tuples and dicts")


def _extension(code: int, parts: list[Any]) -> msgpack.Ext:
    return msgpack.Ext(code, msgpack.encode(parts))


def _lift(code: int, data: memoryview) -> Any:
    parts = msgpack.decode(data, ext_hook=_lift)
    if code in (_TUPLE, _DICT, _ORDERED_DICT):
        return (tuple, dict, collections.OrderedDict)[code](parts)
    name, shape, raw = parts
    if not isinstance(raw, bytes):
        raise ValueError("a record has an array without bytes")
    if code == _TENSOR:
        return from_bytes(raw, parse_dtype(f"torch.{name}"), math.prod(shape)).view(shape)
    array = np.frombuffer(bytearray(raw), np.dtype(name)).reshape(shape)  # It refuses arrays of objects.
    return array if code == _ARRAY else array[()]
