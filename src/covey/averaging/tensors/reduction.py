"""The arithmetic of a round. It uses numpy, which stays on the calling thread, where torch would wake its pool.

Each call takes a whole chunk, since each gives up the GIL.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from covey.tensors.kinds import NUMPY_FLOATS
from covey.tensors.norms import is_finite_array


def widen(values: torch.Tensor) -> torch.Tensor:
    """Sums are taken in fp32, or in fp64 for fp64."""
    return values if values.dtype in NUMPY_FLOATS else values.float()


def narrow(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Undo `widen`. `values` are clamped in place, since rounding can carry the largest floats over the edge."""
    largest = torch.finfo(dtype).max
    return values.clamp_(-largest, largest).to(dtype)


def are_identical(buffers: Sequence[memoryview]) -> bool:
    first, *others = buffers
    if any(other[:64] != first[:64] or len(other) != len(first) for other in others):
        return False
    return all(np.array_equal(np.frombuffer(other, np.uint8), np.frombuffer(first, np.uint8)) for other in others)


def weighted_mean(
    arrays: Sequence[npt.NDArray[Any]], weights: Sequence[float], mean: npt.NDArray[Any], keep_agreed: bool
) -> None:
    """Sum into `mean`, in the order given. The mean is finite just if the inputs are."""
    if len(arrays) < 2 or len(set(weights)) > 1 or not _plain_mean(arrays, mean):
        _scaled_mean(arrays, weights, mean)
    if keep_agreed:
        np.copyto(mean, arrays[0], where=np.logical_and.reduce([array == arrays[0] for array in arrays]))


def mean_in_place(tensors: Iterable[torch.Tensor], weights: Sequence[float]) -> torch.Tensor:
    """The same for decoded values, on their device and one at a time. The first tensor is overwritten.

    The mean has yet to be narrowed, which would hide an infinity among the inputs.
    """
    total, rest = math.fsum(weights), iter(tensors)
    mean = widen(next(rest)).mul_(weights[0] / total)
    for tensor, weight in zip(rest, weights[1:], strict=True):
        mean.add_(widen(tensor), alpha=weight / total)
    return mean


def _plain_mean(arrays: Sequence[npt.NDArray[Any]], mean: npt.NDArray[Any]) -> bool:
    """With equal weights, one pass for each input is enough. Return False if the sum overflows."""
    try:
        with np.errstate(all="ignore", over="raise"):
            np.add(arrays[0], arrays[1], out=mean)
            for array in arrays[2:]:
                mean += array
            mean /= len(arrays)
    except FloatingPointError:
        return False
    return True


def _scaled_mean(arrays: Sequence[npt.NDArray[Any]], weights: Sequence[float], mean: npt.NDArray[Any]) -> None:
    total = math.fsum(weights)
    shares = [weight / total for weight in weights]
    scratch = np.empty_like(mean)
    overflows: list[object] = []
    with np.errstate(all="ignore", over="call", call=lambda *details: overflows.append(details)):
        np.multiply(arrays[0], shares[0], out=mean)
        for array, share in zip(arrays[1:], shares[1:], strict=True):
            mean += np.multiply(array, share, out=scratch)
    # Shares that round to just above one can carry the very largest floats over the edge.
    if overflows and all(map(is_finite_array, arrays)):
        np.nan_to_num(mean, copy=False)
