"""The Switch layer (Fedus, Zoph and Shazeer, 2021), over experts in the swarm."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from covey.moe.client.beam_search import Choice
from covey.moe.client.mixture import RemoteMixtureOfExperts
from covey.moe.client.remote_expert import RemoteExpert
from covey.tensors.transfer import to_device
from covey.utils.checks import check_amount


class RemoteSwitchMixtureOfExperts(RemoteMixtureOfExperts):
    """A Switch layer. It returns `input` plus the mixture, and a loss that evens out the use of the experts.

    An expert's weight is the product of its coordinates' probabilities. The loss is a sum over the grid's dimensions,
    of the dimension's size squared times the mean of each coordinate's probability times its use.
    `RemoteMixtureOfExperts` describes the other arguments.

    Args:
        utilization_alpha: The factor of the moving average that smooths each coordinate's use.
        grid_dropout: The share of coordinates that is *kept* in training.
        jitter_eps: In training, the gate's input is scaled at random by up to this much.
    """

    grid_utilization: torch.Tensor

    def __init__(
        self,
        *,
        grid_size: Sequence[int],
        utilization_alpha: float = 0.9,
        grid_dropout: float = 1.0,
        jitter_eps: float = 0.01,
        k_best: int = 1,
        k_min: int = 0,
        backward_k_min: int = 0,
        allow_zero_outputs: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(
            grid_size=grid_size,
            k_best=k_best,
            k_min=k_min,
            backward_k_min=backward_k_min,
            allow_zero_outputs=allow_zero_outputs,
            **options,
        )
        if not (0 <= utilization_alpha <= 1 and 0 < grid_dropout <= 1):
            raise ValueError("utilization_alpha must be from 0 to 1, and grid_dropout above 0 and at most 1")
        self.utilization_alpha, self.grid_dropout = utilization_alpha, grid_dropout
        self.jitter_eps = check_amount("jitter_eps", jitter_eps)
        even = [torch.full([size], 1 / size) for size in self.beam_search.grid_size]
        self.register_buffer("grid_utilization", torch.cat(even))

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        pooled = self._pooled(input)
        if self.training and self.jitter_eps:
            pooled = pooled * torch.empty_like(pooled).uniform_(1 - self.jitter_eps, 1 + self.jitter_eps)
        log_probabilities = [self._dropped(scores).log_softmax(1) for scores in self._grid_scores(pooled)]
        mixture, choice = self._mix(log_probabilities, ((input, *args), kwargs))
        if not isinstance(mixture, torch.Tensor) or mixture.shape != input.shape:
            raise TypeError("a Switch layer's experts must return one tensor of their first input's shape")
        if self.training and choice.is_found.any():
            self.grid_utilization.lerp_(self._utilization(choice), 1 - self.utilization_alpha)
        used = torch.split(self.grid_utilization.clone(), list(self.beam_search.grid_size))
        means = [p.exp().sum(0) / max(len(p), 1) for p in log_probabilities]  # An empty batch has no loss.
        losses = [len(u) ** 2 * (p * u).mean() for p, u in zip(means, used, strict=True)]
        return input + mixture, torch.stack(losses).sum()

    def compute_expert_scores(
        self, grid_probs: Sequence[torch.Tensor], batch_experts: Sequence[Sequence[RemoteExpert]]
    ) -> torch.Tensor:
        """The product of the probabilities of each expert's coordinates. Minus infinity pads the shorter rows."""
        probabilities, is_given = self._coordinate_scores(grid_probs, batch_experts)
        return probabilities.prod(0).masked_fill(~is_given, -math.inf)

    def _weights(self, scores: torch.Tensor, is_found: torch.Tensor, has_answered: torch.Tensor) -> torch.Tensor:
        """Those that answered share the probability of all that were chosen."""
        total = scores.masked_fill(~is_found, -math.inf).exp().sum(1, keepdim=True)
        return super()._weights(scores, is_found, has_answered) * total

    def _dropped(self, scores: torch.Tensor) -> torch.Tensor:
        if not self.training or self.grid_dropout == 1:
            return scores
        lots = torch.rand(scores.shape[1], device=scores.device)
        return scores.masked_fill((lots >= self.grid_dropout) & (lots > lots.min()), -math.inf)  # One always stays.

    def _utilization(self, choice: Choice) -> torch.Tensor:
        chosen, sizes = choice.coordinates[choice.is_found], self.beam_search.grid_size
        counts = [own.bincount(minlength=size) for own, size in zip(chosen.T, sizes, strict=True)]
        shares = torch.cat(counts).to(self.grid_utilization.dtype) / len(chosen)
        return to_device(shares, self.grid_utilization.device)
