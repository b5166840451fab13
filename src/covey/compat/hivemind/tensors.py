"""Hivemind's helpers for tensors and nests of them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch

from covey import compression as codecs
from covey import moe
from covey.compat.hivemind.lookalikes import Lookalike
from covey.compat.notices import without
from covey.tensors.nested import leaves_of, structure_of, with_leaves

_NEEDLESS = {"a schema has only shapes, dtypes and codecs": "device layout pin_memory requires_grad"}

DUMMY_BATCH_SIZE = 3


@dataclasses.dataclass(frozen=True, init=False)
class TensorDescriptor(codecs.TensorDescriptor, metaclass=Lookalike):
    layout: torch.layout = torch.strided
    device: torch.device | None = None
    pin_memory: bool = False
    compression: int = codecs.CompressionType.NONE

    def __init__(
        self,
        size: tuple[int, ...],
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        device: torch.device | None = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
        compression: int = codecs.CompressionType.NONE,
    ) -> None:
        super().__init__(tuple(size), dtype or torch.get_default_dtype(), requires_grad)
        vars(self).update(layout=layout, device=device, pin_memory=pin_memory, compression=compression)

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.shape, tensor.dtype, tensor.layout, tensor.device, tensor.requires_grad, tensor.is_pinned())

    def make_zeros(self, **options: Any) -> torch.Tensor:
        return torch.zeros(**{name: value for name, value in vars(self).items() if name != "compression"} | options)


class CompressionInfo(codecs.CompressionInfo, metaclass=Lookalike):
    @classmethod
    def from_tensor(  # type: ignore[override]
        cls, tensor: torch.Tensor, key: Any = None, descriptor: codecs.TensorDescriptor | None = None, **fields: Any
    ) -> Self:
        return cls(key, descriptor or TensorDescriptor.from_tensor(tensor), **fields)


class BatchTensorDescriptor(moe.BatchTensorDescriptor, metaclass=Lookalike):
    def __init__(self, *instance_size: Any, dtype: torch.dtype | None = None, **options: Any) -> None:
        super().__init__(*instance_size, dtype=dtype or torch.get_default_dtype(), **without(options, _NEEDLESS))


def nested_compare(t: Any, u: Any) -> bool:
    return bool(structure_of(t) == structure_of(u))


def nested_flatten(t: Any) -> Iterator[Any]:
    return iter(leaves_of(t))


def nested_pack(flat: Iterable[Any], structure: Any) -> Any:
    return with_leaves(structure, flat)


def nested_map(fn: Callable[..., Any], *trees: Any) -> Any:
    return nested_pack([fn(*leaves) for leaves in zip(*map(leaves_of, trees), strict=True)], trees[0])
