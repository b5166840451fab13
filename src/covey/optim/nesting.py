"""Nested values with tensors in them, as plain data and a flat list of tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from covey.errors import LimitError
from covey.utils.serialization import pack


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
    """Whether a value is only data and tensors, with no functions or other objects."""
    try:
        pack(flatten(value, []))
    except (TypeError, LimitError):
        return False
    return True
