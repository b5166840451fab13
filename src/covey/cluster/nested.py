"""The tensors within a model's inputs or outputs."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Look into tuples, lists, dicts and dataclasses. What holds no changed tensor is returned itself."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, PackedSequence):  # Its `batch_sizes` must stay on the CPU.
        before = value.data, value.sorted_indices, value.unsorted_indices
        data, *indices = after = map_tensors(function, before)
        return value if after is before else type(value)(data, value.batch_sizes, *indices)
    if isinstance(value, MutableMapping):
        parts, put = dict(value), type(value).__setitem__
    elif isinstance(value, list | tuple):
        parts, put = dict(enumerate(value)), list.__setitem__  # type: ignore[assignment]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        put = object.__setattr__
    else:
        return value
    changes = {key: new for key, old in parts.items() if (new := map_tensors(function, old)) is not old}
    if not changes:
        return value
    if isinstance(value, tuple):
        items = (parts | changes).values()
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    result = copy.copy(value)
    for key, new in changes.items():
        put(result, key, new)
    return result
