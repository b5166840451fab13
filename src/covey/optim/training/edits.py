"""Notices what a program does to its model's weights between the Optimizer's calls."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from covey.tensors.kinds import NUMPY_FLOATS, is_sharded, local_part
from covey.tensors.transfer import to_device

_EPOCHS_FOR_A_HABIT = 2
_VALUES_PER_TENSOR = 16  # Each costs a cache miss, at every step.


class Edits:
    """It compares a sample of each tensor, and waits for no device until someone asks for a size.

    A size is that of the largest edit to any tensor, relative to that tensor.
    """

    def __init__(self) -> None:
        self.are_spoilt = False  # The weights have held NaN or infinity.
        self.looks_at_every_step = True  # Or only when asked, which will do if no other step changes the weights.
        self.update_from_others: Callable[[], None] = lambda: None  # A site's leader asks its ranks, and calls `add`.
        self._probe = Probe([])
        self._is_step, self._has_looked, self._is_outdated = False, True, True
        self._left: torch.Tensor | None = None  # As the last call left them.
        self._offset: torch.Tensor | None = None  # Since the last step. Swapping weights in and out again cancels.
        self._largest: torch.Tensor | None = None  # Of the offsets at which batches were computed.
        self._size, self._epochs_in_a_row = 0.0, 0

    @property
    def are_habitual(self) -> bool:
        """Whether the program edits in every epoch, as one does that clamps or masks its weights."""
        return self._epochs_in_a_row >= _EPOCHS_FOR_A_HABIT

    def watch(self, weights: Iterable[torch.Tensor]) -> None:
        """These, as they are when the present call ends."""
        self._probe = Probe(weights)
        self._left = self._offset = self._largest = None
        self.note_own_change()

    def enter(self, *, is_step: bool) -> None:
        """At the start of a call."""
        self._is_step, self._has_looked = is_step, False
        if self.looks_at_every_step or not is_step:
            self._look()

    def note_own_change(self) -> None:
        """The present call has changed the weights."""
        self._has_looked = self._is_outdated = True

    def leave(self) -> None:
        """At the end of a call."""
        if self._is_outdated or not self._is_step:
            self._left, self._is_outdated = self._probe.read(), False

    def add(self, size: float) -> None:
        """That of another rank's edits."""
        self._size = max(self._size, size)

    def size(self) -> float:
        """Of all that have not been taken."""
        self.update_from_others()
        self._look()
        return max(self._size, self._size_of(self._largest, self._offset))

    def take(self) -> float:
        """The size of those that batches have been computed with."""
        self.update_from_others()
        self._look()
        size = max(self._size, self._size_of(self._largest))
        self._size, self._largest = 0.0, None
        return size

    def note_epoch(self, size: float) -> None:
        self._epochs_in_a_row = self._epochs_in_a_row + 1 if size else 0

    def forget(self) -> None:
        """The edits have been undone, or have become the state."""
        self.update_from_others()
        self._offset = self._largest = None
        self._size, self.are_spoilt = 0.0, False
        self.note_own_change()

    def _look(self) -> None:
        if self._has_looked:
            return
        left, self._left, self._has_looked = self._left, self._probe.read(), True
        if left is not None and not (left.is_cpu and torch.equal(left, self._left)):
            self._offset = self._left - left + (0 if self._offset is None else self._offset)
        if self._is_step and self._offset is not None:
            moved, self._offset = self._offset.abs(), None
            self._largest = moved if self._largest is None else torch.maximum(moved, self._largest)

    def _size_of(self, *changes: torch.Tensor | None) -> float:
        """It waits for the device once."""
        left, made = self._left, [values for values in changes if values is not None]
        if left is None or not made or not left.numel():
            return 0.0
        norms, sizes = self._probe.norms(left), []
        for moved in map(self._probe.norms, made):
            before = torch.minimum(norms, (norms - moved).abs())  # An overwrite may have made them any size.
            relative = moved / (before + before.median()).clamp(min=1e-30)  # A bias may be near zero.
            sizes.append(relative.masked_fill_(moved == 0, 0))
        size: float = torch.cat(sizes).max().item()
        return math.inf if math.isnan(size) else size


class Probe:
    """Reads evenly spaced values of each tensor, in one call into torch for each device."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.tensors = sorted((t for t in tensors if local_part(t).numel()), key=lambda t: (t.is_cpu, str(t.device)))
        self._is_sharded = any(map(is_sharded, self.tensors))
        self._addresses: list[int] = []
        self._views: list[list[torch.Tensor]] = []
        self._arrays: list[npt.NDArray[Any]] = []  # The same views, if numpy can read them all, which is quicker.
        self._owners: torch.Tensor | None = None  # The tensor that each value is from.

    def norms(self, values: torch.Tensor) -> torch.Tensor:
        """For each tensor, that of its part of values like those last read."""
        sizes = [len(view) for views in self._views for view in views]
        if self._owners is None:
            owners = torch.repeat_interleave(torch.tensor(sizes, device="cpu"))
            self._owners = to_device(owners, values.device)
        squares = values.abs().to(torch.float64 if values.is_cpu else torch.float32).square_()
        return squares.new_zeros(len(sizes)).index_add_(0, self._owners, squares).sqrt_()

    def read(self) -> torch.Tensor:
        tensors = list(map(local_part, self.tensors)) if self._is_sharded else self.tensors
        if (addresses := [tensor.data_ptr() for tensor in tensors]) != self._addresses:  # As after `p.data = other`.
            by_device: dict[torch.device, list[torch.Tensor]] = {}
            for tensor in tensors:
                by_device.setdefault(tensor.device, []).append(_spaced(tensor.detach()))
            self._addresses, self._views, self._owners = addresses, list(by_device.values()), None
            views = [view for views in self._views for view in views]
            is_plain = all(view.is_cpu and view.dtype in NUMPY_FLOATS for view in views)
            self._arrays = [view.numpy() for view in views] if is_plain else []
        if self._arrays:
            return torch.from_numpy(np.concatenate(self._arrays))
        first, *others = [torch.cat(views) for views in self._views] or [torch.empty(0, device="cpu")]
        return torch.cat([first, *(to_device(other, first.device) for other in others)]) if others else first


def _spaced(tensor: torch.Tensor) -> torch.Tensor:
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    flat = in_memory_order.view(-1) if in_memory_order.is_contiguous() else in_memory_order[(0,) * (tensor.dim() - 1)]
    return flat[:: len(flat) // _VALUES_PER_TENSOR | 1][: _VALUES_PER_TENSOR * 2]
