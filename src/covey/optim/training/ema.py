"""An exponential moving average of the shared weights."""

from collections.abc import Mapping

import torch

from covey.checkpoint.format import EMA, HAS_EMA
from covey.tensors.kinds import wide_dtype
from covey.tensors.transfer import copy_all


class MovingAverage:
    """Its `tensors` are on the CPU, and part of the shared state. As in torch's, the first update is a copy."""

    def __init__(self, decay: float, weights: Mapping[str, torch.Tensor]) -> None:
        self._decay, self._has_begun = decay, torch.zeros((), dtype=torch.float32, device="cpu")
        self._averages = {n: torch.zeros(t.shape, dtype=wide_dtype(t), device="cpu") for n, t in weights.items()}
        self.tensors = {HAS_EMA: self._has_begun} | {EMA + name: t for name, t in self._averages.items()}

    def update(self, weights: Mapping[str, torch.Tensor]) -> None:
        for name, average in self._averages.items():
            if self._has_begun:
                average.lerp_(weights[name].detach().to(average), 1 - self._decay)
            else:
                average.copy_(weights[name].detach())
        self._has_begun.fill_(1)

    def begin(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Those that were frozen until now are their own averages."""
        copy_all([self._averages[name] for name in weights], weights.values())

    def weights(self, shared: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return self._averages if self._has_begun else shared
