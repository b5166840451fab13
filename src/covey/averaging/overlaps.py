"""Finding values that lie at one address. Views that only interleave, such as a matrix's columns, have none."""

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def find_overlap(tensors: Sequence[torch.Tensor]) -> tuple[int, int] | None:
    """The indices of two tensors that share memory. They are equal if one tensor overlaps itself."""
    reaching: list[tuple[int, int]] = []  # The index and end of each that may reach the next.
    for start, index in sorted((t.data_ptr(), index) for index, t in enumerate(tensors) if t.numel()):
        tensor = tensors[index]
        if _overlaps_itself(addresses := _addresses(tensor)):
            return index, index
        reaching = [(other, end) for other, end in reaching if end > start]
        for other, _ in reaching:
            if tensors[other].device == tensor.device and np.shares_memory(_addresses(tensors[other]), addresses):
                return min(other, index), max(other, index)
        last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        reaching.append((index, start + (last + 1) * tensor.itemsize))
    return None


def _addresses(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """An array that lies where the tensor does. Never read it, since that may be on a GPU."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _overlaps_itself(array: np.ndarray[Any, Any]) -> bool:
    """Two indices with one address can be shifted until one is 0 on the first axis on which they differ."""
    for axis in range(array.ndim):
        array, rest = np.split(array, [1], axis)
        if np.shares_memory(array, rest):
            return True
    return False
