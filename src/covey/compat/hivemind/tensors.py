"""Hivemind's helpers for tensors and nests of them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from covey import moe
from covey.compat.hivemind.lookalikes import Lookalike
from covey.compat.notices import without
from covey.tensors.nested import leaves_of, with_leaves

_NEEDLESS = {"a schema has only shapes, dtypes and codecs": "device layout pin_memory requires_grad"}


class BatchTensorDescriptor(moe.BatchTensorDescriptor, metaclass=Lookalike):
    def __init__(self, *instance_size: Any, dtype: torch.dtype | None = None, **options: Any) -> None:
        super().__init__(*instance_size, dtype=dtype or torch.get_default_dtype(), **without(options, _NEEDLESS))


def nested_flatten(tree: Any) -> Iterator[Any]:
    return iter(leaves_of(tree))


def nested_pack(flat: Iterable[Any], structure: Any) -> Any:
    return with_leaves(structure, flat)


def nested_map(function: Callable[..., Any], *trees: Any) -> Any:
    return nested_pack([function(*leaves) for leaves in zip(*map(leaves_of, trees), strict=True)], trees[0])
