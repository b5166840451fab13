"""Norms of tensors, and whether they are finite. A device is waited for once, however many tensors it has."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from covey.tensors.kinds import NUMPY_FLOATS, wide_dtype
from covey.tensors.transfer import Readback


def is_finite(values: torch.Tensor) -> bool:
    """Two reductions, which carry NaN along, are several times faster than `isfinite`."""
    if not values.is_cpu:
        return all_finite([values])
    if not values.dtype.is_floating_point or not values.numel():
        return True
    if values.dtype in NUMPY_FLOATS:
        return is_finite_array(values.detach().numpy())
    return all(math.isfinite(bound) for bound in _reducible(values).aminmax())


def is_finite_array(array: npt.NDArray[Any]) -> bool:
    """A sum carries NaN and infinity along, in one pass. Only one that may have overflowed needs a second look."""
    if math.isfinite(np.einsum(array, range(array.ndim), ())):  # Faster than `sum`, and it never warns.
        return True
    return math.isfinite(np.minimum.reduce(array, None)) and math.isfinite(np.maximum.reduce(array, None))


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return FiniteCheck(tensors).get()


def largest_magnitude(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """On their device. It is finite just if they all are."""
    values = [_reducible(tensor) for tensor in tensors if tensor.dtype.is_floating_point and tensor.numel()]
    if values and values[0].device.type == "mps":  # Its norm skips NaN.
        return torch.stack([tensor.abs().amax().float() for tensor in values]).amax()
    return torch.nn.utils.get_total_norm(values, math.inf)


class FiniteCheck:
    """It starts at once, and waits for a device only when it is asked."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        local, remote = _by_place(tensors)
        self._is_finite = all(map(is_finite, local))
        self._readback = Readback([largest_magnitude(remote)] if remote else [])

    @property
    def is_ready(self) -> bool:
        return self._readback.is_ready

    def get(self) -> bool:
        return self._is_finite and all(map(math.isfinite, self._readback.get()))


def norm_of(tensors: Iterable[torch.Tensor]) -> float:
    """Of all their values together."""
    return Norm(tensors).get()


class Norm:
    """Like `FiniteCheck`, for `norm_of`."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        local, remote = _by_place(tensor for tensor in tensors if tensor.is_floating_point())
        # On the CPU, a dot product is several times faster than torch's norm.
        self._squares = sum(flat.dot(flat).item() for flat in (_widened(tensor).reshape(-1) for tensor in local))
        wide = [tensor for tensor in remote if tensor.dtype in NUMPY_FLOATS]
        norms = [torch.nn.utils.get_total_norm(wide)] if wide else []
        # One at a time, since wide copies of them all would take twice their memory.
        norms += [_widened(tensor).norm() for tensor in remote if tensor.dtype not in NUMPY_FLOATS]
        self._readback = Readback(norms)

    def get(self) -> float:
        return math.hypot(math.sqrt(self._squares), *self._readback.get())


def _by_place(tensors: Iterable[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    tensors = list(tensors)
    return [tensor for tensor in tensors if tensor.is_cpu], [tensor for tensor in tensors if not tensor.is_cpu]


def _reducible(values: torch.Tensor) -> torch.Tensor:
    """torch has no reductions for 8-bit floats."""
    return values.detach() if values.dtype.itemsize > 1 else values.detach().float()


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype in NUMPY_FLOATS else values.to(wide_dtype(values))
