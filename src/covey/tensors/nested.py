"""Nested values with tensors in them, as plain data and a flat list of tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from covey.utils.serialization import MAX_DEPTH, pack

_MAX_DEPTH = MAX_DEPTH // 2 - 2  # A tuple's tag doubles its depth, and callers wrap the result.


def flatten(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Move a nested value's tensors to the end of `tensors`. Tuples get a tag, to tell them from references."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ("tensor", len(tensors) - 1)
    if isinstance(value, dict):
        return {key: flatten(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [flatten(item, tensors) for item in value]
        return items if isinstance(value, list) else ("tuple", items)
    return value


def unflatten(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: unflatten(item, tensors) for key, item in value.items()}
    if isinstance(value, list):
        return [unflatten(item, tensors) for item in value]
    if isinstance(value, tuple):
        tag, content = value
        return tensors[content] if tag == "tensor" else tuple(unflatten(content, tensors))
    return value


def is_plain(value: Any) -> bool:
    """Whether a value is only data and dense tensors, with no functions or other objects."""
    return find_unplain(value) is None


def find_unplain(value: Any, place: str = "", depth: int = _MAX_DEPTH) -> str | None:
    """Say where a value holds something other than data and dense tensors, if it does."""
    if isinstance(value, torch.Tensor):
        is_dense = value.layout == torch.strided and not (value.is_quantized or value.is_meta or value.is_nested)
        return None if is_dense else f"{place} is not a dense tensor"
    if not isinstance(value, dict | list | tuple):
        return None if _can_pack(value) else f"{place} is of type {type(value).__name__}"
    if not depth:
        return f"{place} is nested too deeply"
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if not _can_pack(key):
            return f"{place} has a key of type {type(key).__name__}"
        if found := find_unplain(item, f"{place}[{key!r}]" if place else str(key), depth - 1):
            return found
    return None


def _can_pack(value: Any) -> bool:
    try:
        pack(value)
    except (TypeError, ValueError):
        return False
    return True
