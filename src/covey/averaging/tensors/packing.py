"""Shortens floats without loss, for slow links.

A value's top byte has its sign and its rough magnitude, and a chunk has few common ones. So that byte
becomes a code of four bits. A packed chunk's size depends on its length alone, since an eavesdropper can see it.

| Part | Holds |
|---|---|
| Table | The top byte for each code. The last code stands for the next of the exceptions. |
| Exceptions | The top bytes that have no code, in order, and then zeros. |
| Body | The first values, whole but for their top bytes. Those hold all codes, and then the rest of the last values. |
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch

from covey.errors import ProtocolError

FASTEST_LINK = 300  # Mbit/s. Packing and unpacking a value then take half of the time that they save on the wire.
_DTYPES = torch.bfloat16, torch.float32, torch.float64  # The top byte of fp16 holds digits too.
_FEWEST_VALUES = 4096
_CODES, _ESCAPE = 16, 15
_VALUES_PER_EXCEPTION = 32
_SAMPLING_STRIDE = 7  # Odd, so that it meets all columns of the usual matrix.

Allocate = Callable[[int], memoryview]
_Bytes = npt.NDArray[np.uint8]


class _Form(NamedTuple):
    code_bytes: int
    body_start: int
    body_values: int
    nbytes: int

    @classmethod
    def of(cls, count: int, itemsize: int) -> Self:
        start, values = _CODES + count // _VALUES_PER_EXCEPTION, count - count // 2 // itemsize
        return cls(-(-count // 2), start, values, start + values * itemsize)


def packed_bytes(count: int, dtype: torch.dtype) -> int | None:
    """None if such values are never packed."""
    is_packable = dtype in _DTYPES and count >= _FEWEST_VALUES
    return _Form.of(count, dtype.itemsize).nbytes if is_packable else None


def pack(data: memoryview, itemsize: int, allocate: Allocate) -> memoryview:
    """Return `data` itself if its magnitudes are too varied."""
    values = np.frombuffer(data, np.uint8).reshape(-1, itemsize)
    form, tops = _Form.of(len(values), itemsize), values[:, -1].copy()
    table = np.argsort(np.bincount(tops[::_SAMPLING_STRIDE], minlength=256))[-_ESCAPE:].astype(np.uint8)
    code_of = np.full(256, _ESCAPE, np.uint8)
    code_of[table] = range(_ESCAPE)
    codes = _translated(tops, code_of)
    if _CODES + len(exceptions := tops[codes == _ESCAPE]) > form.body_start:
        return data

    slots = np.zeros(form.body_values, np.uint8)
    slots[: form.code_bytes] = codes[: form.code_bytes]
    slots[: len(codes) // 2] |= codes[form.code_bytes :] * 16
    for column, place in enumerate(_rest_in(slots, form, len(values), itemsize)):
        place[:] = values[form.body_values :, column]

    packed = np.frombuffer(buffer := allocate(form.nbytes), np.uint8)
    packed[: form.body_start] = 0
    packed[:_ESCAPE], packed[_CODES : _CODES + len(exceptions)] = table, exceptions
    body = packed[form.body_start :].reshape(-1, itemsize)
    body[:] = values[: form.body_values]
    body[:, -1] = slots
    return buffer


def unpack(data: memoryview, count: int, itemsize: int, allocate: Allocate) -> memoryview:
    """`data` must have `packed_bytes`."""
    form, packed = _Form.of(count, itemsize), np.frombuffer(data, np.uint8)
    body = packed[form.body_start :].reshape(-1, itemsize)
    slots = body[:, -1].copy()
    codes = np.concatenate([slots[: form.code_bytes] & 15, slots[: count // 2] // 16], dtype=np.uint8)
    tops = _translated(codes, np.resize(packed[:_CODES], 256))
    if _CODES + len(escaped := np.flatnonzero(codes == _ESCAPE)) > form.body_start:
        raise ProtocolError("a member sent a packed chunk that lacks some of its values")
    tops[escaped] = packed[_CODES : _CODES + len(escaped)]

    values = np.frombuffer(buffer := allocate(count * itemsize), np.uint8).reshape(-1, itemsize)
    values[: form.body_values] = body
    for column, place in enumerate(_rest_in(slots, form, count, itemsize)):
        values[form.body_values :, column] = place
    values[:, -1] = tops
    return buffer


def _rest_in(slots: _Bytes, form: _Form, count: int, itemsize: int) -> _Bytes:
    """A row for each lower byte of the last values."""
    rest = count - form.body_values
    return slots[form.code_bytes : form.code_bytes + rest * (itemsize - 1)].reshape(itemsize - 1, rest)


def _translated(values: _Bytes, table: _Bytes) -> _Bytes:
    """Several times as fast as indexing, which first widens every index."""
    return np.frombuffer(bytearray(values.data).translate(table.tobytes()), np.uint8)
