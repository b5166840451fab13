"""What an expert takes and returns: tensors with a batch dimension, nested in tuples, lists and dicts."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch

from covey.compression import CompressionType
from covey.tensors.nested import leaves_of, map_leaves, structure_of, with_leaves


@dataclasses.dataclass(frozen=True, init=False)
class BatchTensorDescriptor:
    """Describes one input or output of an expert.

    Args:
        *instance_size: The sizes after the batch dimension. A size of None may vary.
        dtype: The tensor's dtype.
        compression: The `CompressionType` of its values and gradients.
    """

    instance_size: tuple[int | None, ...]
    dtype: torch.dtype
    compression: int

    def __init__(
        self, *instance_size: Any, dtype: torch.dtype = torch.float32, compression: int = CompressionType.NONE
    ) -> None:
        is_wrapped = len(instance_size) == 1 and isinstance(instance_size[0], Sequence)
        vars(self).update(
            instance_size=tuple(instance_size[0] if is_wrapped else instance_size), dtype=dtype, compression=compression
        )

    def __eq__(self, other: object) -> bool:
        """A subclass's too, since a schema comes back from its server as this class."""
        return isinstance(other, BatchTensorDescriptor) and vars(self) == vars(other)

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor, compression: int = CompressionType.NONE) -> Self:
        return cls(tensor.shape[1:], dtype=tensor.dtype, compression=compression)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return None, *self.instance_size

    def make_zeros(self, *batch_size: int, **options: Any) -> torch.Tensor:
        sizes = [1 if size is None else size for size in self.instance_size]
        return torch.zeros(*batch_size, *sizes, **{"dtype": self.dtype, **options})

    def fits(self, shape: Sequence[int], dtype: torch.dtype) -> bool:
        is_alike = dtype == self.dtype and len(shape) == len(self.shape)
        return is_alike and all(ours in (None, theirs) for ours, theirs in zip(self.shape, shape, strict=True))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(['batch', *('any' if n is None else str(n) for n in self.instance_size)])}]"


class Schema:
    """A nested value whose leaves are descriptors. `noun` names them in errors."""

    def __init__(self, tree: Any, noun: str) -> None:
        self.tree, self._noun, self.descriptors = tree, noun, list[BatchTensorDescriptor](leaves_of(tree))
        if not self.descriptors or not all(isinstance(leaf, BatchTensorDescriptor) for leaf in self.descriptors):
            raise TypeError(f"the schema of an expert's {noun}s must hold BatchTensorDescriptors, and at least one")
        self._structure = structure_of(tree)

    def flatten(self, value: Any) -> list[torch.Tensor]:
        """Raise `TypeError` for another structure, and `ValueError` for another shape or, outside autocast, dtype."""
        tensors = leaves_of(value)
        if structure_of(value) != self._structure or not all(isinstance(leaf, torch.Tensor) for leaf in tensors):
            found = map_leaves(lambda leaf: type(leaf).__name__, value)
            raise TypeError(f"the expert's {self._noun}s must be {map_leaves(str, self.tree)}, not {found}")
        tensors = list(map(_undo_autocast, tensors, self.descriptors))
        self.count_rows([(tensor.shape, tensor.dtype) for tensor in tensors])
        return tensors

    def rebuild(self, tensors: Iterable[Any]) -> Any:
        return with_leaves(self.tree, tensors)

    def count_rows(self, forms: Sequence[tuple[Sequence[int], torch.dtype]]) -> int:
        """Check the shapes and dtypes of flattened tensors."""
        if len(forms) != len(self.descriptors):
            raise ValueError(f"the expert has {len(self.descriptors)} {self._noun}s, not {len(forms)}")
        for index, (descriptor, (shape, dtype)) in enumerate(zip(self.descriptors, forms, strict=True)):
            if not descriptor.fits(shape, dtype):
                raise ValueError(f"the expert's {self._noun} {index} must be {descriptor}, not {dtype}{list(shape)}")
        if len(rows := {shape[0] for shape, _ in forms}) > 1:
            raise ValueError(f"the expert's {self._noun}s must have one batch size, not {sorted(rows)}")
        return rows.pop()

    def differentiable(self) -> list[int]:
        return [index for index, descriptor in enumerate(self.descriptors) if descriptor.dtype.is_floating_point]


def _undo_autocast(tensor: torch.Tensor, descriptor: BatchTensorDescriptor) -> torch.Tensor:
    """Under autocast, the caller does not choose the precision of what an earlier layer returns."""
    are_floats, device = tensor.is_floating_point() and descriptor.dtype.is_floating_point, tensor.device.type
    is_cast = are_floats and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return tensor.to(descriptor.dtype) if is_cast else tensor
