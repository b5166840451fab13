"""Many tensors in one buffer, so that they travel as one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

T = TypeVar("T")


def strides_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its own, unless it has gaps or overlaps. Autograd lays out a gradient by the same rule."""
    return torch.empty_like(tensor, device="meta").stride()


class Flat:
    """A buffer with a view for each of some tensors of one dtype and device, and then zeros up to the alignment."""

    def __init__(self, tensors: Sequence[torch.Tensor], alignment: int = 1) -> None:
        self.tensors = list(tensors)
        count = sum(tensor.numel() for tensor in tensors)
        self.buffer = tensors[0].new_zeros(count + -count % alignment)
        self.padding = self.buffer[count:]
        self.views, offset = [], 0
        for tensor in tensors:
            self.views.append(self.buffer.as_strided(tensor.shape, strides_of(tensor), offset))
            offset += tensor.numel()

    def read(self) -> torch.Tensor:
        for view, tensor in zip(self.views, self.tensors, strict=True):
            view.copy_(tensor.detach())
        return self.buffer

    def write(self) -> None:
        for view, tensor in zip(self.views, self.tensors, strict=True):
            tensor.data.copy_(view)  # Through `data`, since a retained graph would refuse a changed tensor.


def split(items: Iterable[T], tensor_of: Callable[[T], torch.Tensor], limits: Sequence[float]) -> Iterator[list[T]]:
    """Group by dtype and device. Group n closes once it has `limits[n]` bytes; the last limit repeats.

    Groups come in the order of their last items, which is the order in which they would become ready.
    """
    open_groups: dict[object, tuple[list[T], int]] = {}
    groups, closed = [], 0
    for position, item in enumerate(items):
        tensor = tensor_of(item)
        group, nbytes = open_groups.pop((tensor.dtype, tensor.device), ([], 0))
        group.append(item)
        groups.append((position, group))
        if (nbytes := nbytes + tensor.nbytes) < limits[min(closed, len(limits) - 1)]:
            open_groups[tensor.dtype, tensor.device] = group, nbytes
        else:
            closed += 1
    ends = {id(group): position for position, group in groups}
    return (group for position, group in groups if ends[id(group)] == position)


def flats_of(tensors: Iterable[torch.Tensor], limit: float = float("inf")) -> Iterator[Flat]:
    return (Flat(group) for group in split(tensors, lambda tensor: tensor, [limit]))
