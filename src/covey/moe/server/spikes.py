"""Telling a gradient that would ruin a shared expert, such as a loss-scaled one, from its usual ones."""

import collections
import statistics
from collections.abc import Iterable

import torch

_WINDOW = 32
_MOST_TIMES = 1000
_HARMLESS_NORM = 1.0  # Or an expert that has converged could never learn anything new.


class SpikeError(ValueError):
    """The expert was not updated. The gradients of its inputs are right all the same."""

    def __init__(self, input_gradients: list[torch.Tensor]) -> None:
        super().__init__(
            f"its gradient was over {_MOST_TIMES} times as large as its recent ones, so it was not updated. "
            "If you use a GradScaler, use bf16 without one instead"
        )
        self.input_gradients = input_gradients


class RecentNorms:
    """Those of the gradients on which an expert has stepped."""

    def __init__(self, norms: Iterable[float] = ()) -> None:
        self.norms = collections.deque(map(float, norms), _WINDOW)

    def admit(self, norm: float) -> bool:
        if self.norms and norm > max(_MOST_TIMES * statistics.median_low(self.norms), _HARMLESS_NORM):
            return False
        if norm:  # Zeros say nothing of the scale.
            self.norms.append(norm)
        return True
