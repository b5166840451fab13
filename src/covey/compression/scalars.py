"""Arithmetic on the few numbers that describe a flat tensor, or each row of a matrix.

For a flat tensor on a CPU they are Python floats, since each call into torch costs microseconds. Otherwise they are
tensors whose last axis has length one, and nothing waits for the device. Operators and the functions here take either.
"""

from typing import Any

import torch

Scalar = Any  # float | torch.Tensor, never mixed in ways that torch's overloads would refuse.


def uses_floats(values: torch.Tensor) -> bool:
    return values.is_cpu and values.dim() == 1


def extremes(values: torch.Tensor) -> tuple[Scalar, Scalar]:
    if not uses_floats(values):
        return values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)  # Along an axis, `aminmax` is slower.
    low, high = torch.aminmax(values)
    return low.item(), high.item()


def total(values: torch.Tensor) -> Scalar:
    return values.sum().item() if uses_floats(values) else values.sum(-1, keepdim=True)


def dot(first: torch.Tensor, second: torch.Tensor) -> Scalar:
    return first.dot(second).item() if uses_floats(first) else total(first * second)


def median(values: torch.Tensor) -> Scalar:
    if uses_floats(values):
        return values.median().item()
    # Along an axis, a GPU's `median` raises if the user has asked for deterministic algorithms.
    return values.sort().values.narrow(-1, (values.shape[-1] - 1) // 2, 1)


def clamp_(values: torch.Tensor, low: Scalar, high: Scalar) -> torch.Tensor:
    if uses_floats(values):
        return values.clamp_(low, high)
    return values.clamp_min_(low).clamp_max_(high)  # With tensors for bounds, a CPU's `clamp_` is not vectorised.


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
    return like.new_tensor(numbers) if uses_floats(like) else torch.cat(numbers, -1)


def from_tensor(numbers: torch.Tensor) -> list[Scalar]:
    return numbers.tolist() if uses_floats(numbers) else list(torch.split(numbers, 1, -1))
