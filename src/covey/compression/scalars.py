"""Arithmetic on the few numbers that describe a tensor.

On a CPU they are Python floats, since each call into torch costs microseconds. On other devices they stay tensors of
no dimensions, since reading one would wait for the device. Operators and the functions here take either.
"""

from typing import Any

import torch

Scalar = Any  # float | torch.Tensor, never mixed in ways that torch's overloads would refuse.


def is_free_to_read(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def scalar(tensor: torch.Tensor) -> Scalar:
    return tensor.item() if is_free_to_read(tensor) else tensor


def extremes(values: torch.Tensor) -> tuple[Scalar, Scalar]:
    low, high = torch.aminmax(values)
    return scalar(low), scalar(high)


def at_least(value: Scalar, bound: Scalar) -> Scalar:
    """A `value` of NaN stays NaN."""
    return value.clamp(min=bound) if isinstance(value, torch.Tensor) else max(value, bound)


def at_most(value: Scalar, bound: Scalar) -> Scalar:
    """A `value` of NaN stays NaN."""
    return value.clamp(max=bound) if isinstance(value, torch.Tensor) else min(value, bound)


def nearest_integer(value: Scalar) -> Scalar:
    return (value + 0.5) // 1  # `round` would raise on NaN.


def magnitude(low: Scalar, high: Scalar, dtype: torch.dtype) -> Scalar:
    """A divisor that brings the range within [-1, 1], where sums and differences cannot overflow."""
    return at_least(at_least(high, -low), torch.finfo(dtype).tiny)


def to_tensor(numbers: list[Scalar], like: torch.Tensor) -> torch.Tensor:
    return like.new_tensor(numbers) if is_free_to_read(like) else torch.stack(numbers)


def from_tensor(numbers: torch.Tensor) -> list[Scalar]:
    return numbers.tolist() if is_free_to_read(numbers) else list(numbers.unbind())
