"""Plain Python data to bytes and back: msgpack in which tuples stay tuples. Nothing is ever evaluated."""

import numbers
from collections.abc import Mapping
from typing import Any

from msgspec import DecodeError, msgpack

from covey.errors import LimitError, ProtocolError

MAX_DEPTH = 32

_TUPLE, _PAIRS = 1, 2
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


def pack(value: Any) -> bytes:
    """Serialize None, booleans, numbers, strings, bytes, and lists, tuples and dictionaries of those."""
    try:
        return msgpack.encode(_to_wire(value, MAX_DEPTH))
    except OverflowError:
        raise LimitError("integers must fit in 64 bits") from None


def unpack(data: bytes) -> Any:
    """Undo `pack`. Raise `ProtocolError` for bytes that `pack` cannot have made."""
    try:
        return _from_wire(msgpack.decode(data), MAX_DEPTH)
    except (DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"malformed value: {error}") from None


def _descend(depth: int) -> int:
    if depth == 0:
        raise LimitError(f"values may be nested at most {MAX_DEPTH} deep")
    return depth - 1


def _to_wire(value: Any, depth: int) -> Any:
    if type(value) in _ATOMS:
        return value
    if isinstance(value, list | tuple):
        depth = _descend(depth)
        items = [_to_wire(item, depth) for item in value]
        return items if isinstance(value, list) else msgpack.Ext(_TUPLE, msgpack.encode(items))
    if isinstance(value, Mapping):
        depth = _descend(depth)
        pairs = [(_to_wire(key, depth), _to_wire(item, depth)) for key, item in value.items()]
        if all(type(key) in _ATOMS for key, _ in pairs):
            return dict(pairs)
        return msgpack.Ext(_PAIRS, msgpack.encode(pairs))
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(
        f"cannot send a {type(value).__name__}: use None, booleans, numbers, strings, bytes, lists, tuples and dicts"
    )


def _from_wire(value: Any, depth: int) -> Any:
    if type(value) in _ATOMS:
        return value
    depth = _descend(depth)
    if isinstance(value, list):
        return [_from_wire(item, depth) for item in value]
    if isinstance(value, dict):
        return {_from_wire(key, depth): _from_wire(item, depth) for key, item in value.items()}
    if isinstance(value, msgpack.Ext) and value.code == _TUPLE:
        return tuple(_from_wire(item, depth) for item in msgpack.decode(value.data, type=list))
    if isinstance(value, msgpack.Ext) and value.code == _PAIRS:
        pairs = msgpack.decode(value.data, type=list[tuple[Any, Any]])
        return {_from_wire(key, depth): _from_wire(item, depth) for key, item in pairs}
    raise TypeError(f"unexpected {type(value).__name__}")
