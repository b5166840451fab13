"""Cheap views of large tensors: a sample of their values, their checksums, their norm, and a sketch of them all."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from covey.averaging.tensors.reduction import NUMPY_FLOATS
from covey.optim.damage import SKETCH_LENGTH
from covey.optim.inner_optimizer import is_sharded, local_part, wide_dtype

_VALUES_PER_TENSOR = 16  # Each costs a cache miss, at every step.
_COLUMNS = 251  # A prime, so that no layer's width lines up with it.


class Probe:
    """Reads evenly spaced values of each tensor, in one call into torch for each device."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.tensors = sorted((t for t in tensors if local_part(t).numel()), key=lambda tensor: str(tensor.device))
        self._is_sharded = any(map(is_sharded, self.tensors))
        self._addresses: list[int] = []
        self._views: list[list[torch.Tensor]] = []
        self._arrays: list[npt.NDArray[Any]] = []  # The same views, if numpy can read them all, which is quicker.

    @property
    def sizes(self) -> list[int]:
        """How many of the values that were last read belong to each tensor."""
        return [len(view) for views in self._views for view in views]

    def read(self) -> torch.Tensor:
        tensors = list(map(local_part, self.tensors)) if self._is_sharded else self.tensors
        if (addresses := [tensor.data_ptr() for tensor in tensors]) != self._addresses:  # As after `p.data = other`.
            by_device: dict[torch.device, list[torch.Tensor]] = {}
            for tensor in tensors:
                by_device.setdefault(tensor.device, []).append(_spaced(tensor.detach()))
            self._addresses, self._views = addresses, list(by_device.values())
            views = [view for views in self._views for view in views]
            is_plain = all(view.is_cpu and view.dtype in NUMPY_FLOATS for view in views)
            self._arrays = [view.numpy() for view in views] if is_plain else []
        if self._arrays:
            return torch.from_numpy(np.concatenate(self._arrays))
        first, *others = [torch.cat(views) for views in self._views] or [torch.empty(0, device="cpu")]
        return torch.cat([first, *(other.to(first.device) for other in others)]) if others else first


def _spaced(tensor: torch.Tensor) -> torch.Tensor:
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    flat = in_memory_order.view(-1) if in_memory_order.is_contiguous() else in_memory_order[(0,) * (tensor.dim() - 1)]
    return flat[:: len(flat) // _VALUES_PER_TENSOR | 1][: _VALUES_PER_TENSOR * 2]


def checksums_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    """The sum of each one's bits, taken where it lies."""
    flat = (local_part(tensor).reshape(-1) for tensor in tensors)
    sums = [values.view(torch.int16 if values.itemsize > 1 else torch.int8).sum() for values in flat]
    return [int(checksum) for checksum in sums]


def norm_of(tensors: Iterable[torch.Tensor]) -> float:
    """Of all their values together. On the CPU, a dot product is several times faster than torch's norm."""
    squares, others = 0.0, []
    for tensor in tensors:
        if tensor.is_cpu and tensor.dtype in NUMPY_FLOATS:
            flat = tensor.reshape(-1)
            squares += flat.dot(flat).item()
        elif tensor.is_floating_point():
            others.append(tensor.to(wide_dtype(tensor)))
    return math.hypot(math.sqrt(squares), torch.nn.utils.get_total_norm(others).item() if others else 0.0)


def sketch_of(tensors: Iterable[torch.Tensor]) -> tuple[float, ...]:
    """Sums of all values, on the CPU, with random signs that every peer draws alike."""
    signs = np.random.RandomState(0)  # numpy keeps this generator's stream the same in all versions.
    sums = torch.zeros(_COLUMNS, dtype=torch.float64, device="cpu")
    for tensor in tensors:
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor.to(wide_dtype(tensor))).reshape(-1)
        rows = len(flat) // _COLUMNS
        factors = torch.from_numpy(2 * signs.randint(2, size=rows + 1) - 1).to(flat.dtype)
        sums += factors[:rows] @ flat[: rows * _COLUMNS].view(rows, _COLUMNS)
        sums[: len(flat) % _COLUMNS] += factors[rows] * flat[rows * _COLUMNS :]
    projection = torch.from_numpy(2.0 * signs.randint(2, size=(SKETCH_LENGTH, _COLUMNS)) - 1)
    return tuple((projection @ sums).nan_to_num(1e150).clamp(-1e150, 1e150).tolist())
