"""Values with tensors nested in them: a model's inputs and outputs, an expert's schema, and stored state.

`_walk` visits them all. Its callers differ in what they look into, and in what they build from the results.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from covey.utils.serialization import MAX_DEPTH, pack

_MAX_DEPTH = MAX_DEPTH // 2 - 2  # A tuple's tag doubles its depth, and callers wrap the result.

_Parts = dict[Any, Any]  # What a container holds, by key, index or field name.


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Look into tuples, lists, dicts and dataclasses, and keep their types. What has not changed is returned itself."""
    return _walk(value, _object_parts, lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, _like)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Those that `map_tensors` visits, in its order."""
    return [leaf for leaf in _leaves(value, _object_parts) if isinstance(leaf, torch.Tensor)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Build plain containers. A dict's values go in the order of their keys, so keyword arguments may come in any."""
    return _walk(value, _sorted_parts, function, _plain)


def leaves_of(value: Any) -> list[Any]:
    """Those that `map_leaves` visits, in its order."""
    return _leaves(value, _sorted_parts)


def with_leaves(value: Any, leaves: Iterable[Any]) -> Any:
    """Undo `leaves_of`: the containers of `value` around other leaves."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), value)


def structure_of(value: Any) -> Any:
    """Equal for values that differ only in their leaves, or by a list in place of a tuple."""
    return _walk(value, _sorted_parts, lambda _: None, lambda old, _, new: (isinstance(old, list | tuple), new))


def flatten(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Move a nested value's tensors to the end of `tensors`. Tuples get a tag, to tell them from references."""

    def refer(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors.append(leaf)
        return ("tensor", len(tensors) - 1)

    return _walk(value, _data_parts, refer, _tagged)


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
    if (parts := _data_parts(value)) is None:
        return None if _can_pack(value) else f"{place} is of type {type(value).__name__}"
    if not depth:
        return f"{place} is nested too deeply"
    for key, item in parts.items():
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


def _walk(
    value: Any,
    parts_of: Callable[[Any], _Parts | None],
    on_leaf: Callable[[Any], Any],
    build: Callable[[Any, _Parts, _Parts], Any],
) -> Any:
    """A leaf has no parts. `build` gets a container, its parts, and what has become of them."""
    if isinstance(value, torch.Tensor) or (parts := parts_of(value)) is None:
        return on_leaf(value)
    return build(value, parts, {key: _walk(part, parts_of, on_leaf, build) for key, part in parts.items()})


def _leaves(value: Any, parts_of: Callable[[Any], _Parts | None]) -> list[Any]:
    leaves: list[Any] = []
    _walk(value, parts_of, leaves.append, lambda *_: None)
    return leaves


def _data_parts(value: Any) -> _Parts | None:
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


def _sorted_parts(value: Any) -> _Parts | None:
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return {key: value[key] for key in sorted(value)} if isinstance(value, Mapping) else None


def _object_parts(value: Any) -> _Parts | None:
    if isinstance(value, PackedSequence):  # Its `batch_sizes` must stay on the CPU.
        return {0: value.data, 2: value.sorted_indices, 3: value.unsorted_indices}
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _plain(container: Any, _: _Parts, new: _Parts) -> Any:
    if isinstance(container, tuple):
        return tuple(new.values())
    return list(new.values()) if isinstance(container, list) else new


def _tagged(container: Any, old: _Parts, new: _Parts) -> Any:
    return ("tuple", list(new.values())) if isinstance(container, tuple) else _plain(container, old, new)


def _like(container: Any, old: _Parts, new: _Parts) -> Any:
    changes = {key: part for key, part in new.items() if part is not old[key]}
    if not changes:
        return container
    if isinstance(container, tuple):
        items = [changes.get(index, item) for index, item in enumerate(container)]
        return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)
    result = copy.copy(container)
    for key, part in changes.items():
        if isinstance(result, (list, MutableMapping)):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # The dataclass may be frozen.
    return result
