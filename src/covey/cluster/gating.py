"""Choosing one or two experts for each token, after GShard (Lepikhin et al., 2020) and Switch (Fedus et al., 2021)."""

import math
from typing import NamedTuple

import torch
from torch import nn

from covey.utils.checks import check_amount, check_count

_JITTER = 0.01


class Routes(NamedTuple):
    """The choices that fit, sorted by expert."""

    tokens: torch.Tensor
    weights: torch.Tensor
    loads: torch.Tensor  # How many each expert gets.
    first_choices: torch.Tensor  # How many chose each expert first, whether they fit or not.
    balancing_loss: torch.Tensor


class TopKGate(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        experts: int,
        k: int,
        capacity_factor: float,
        eval_capacity_factor: float,
        min_capacity: int,
        noisy_gate_policy: str | None,
    ) -> None:
        super().__init__()
        if k not in (1, 2) or k > experts:
            raise ValueError(f"k must be 1 or 2, and at most the number of experts ({experts}), not {k!r}")
        if noisy_gate_policy not in (None, "Jitter", "RSample"):
            raise ValueError(f"noisy_gate_policy must be None, 'Jitter' or 'RSample', not {noisy_gate_policy!r}")
        self.k, self.noisy_gate_policy = k, noisy_gate_policy
        self.capacity_factor = check_amount("capacity_factor", capacity_factor, allow_zero=False)
        self.eval_capacity_factor = check_amount("eval_capacity_factor", eval_capacity_factor, allow_zero=False)
        self.min_capacity = check_count("min_capacity", min_capacity, minimum=0)
        self.wg = nn.Linear(hidden_size, experts, bias=False)

    def forward(self, tokens: torch.Tensor, is_used: torch.Tensor | None) -> Routes:
        """Only training draws random numbers."""
        logits = self._logits(tokens)
        (count, experts), probabilities = logits.shape, logits.softmax(1)
        used = torch.arange(count, device=tokens.device) if is_used is None else is_used.nonzero()[:, 0]
        choices = self._choose(logits.detach())[:, used]
        first_choices = _counts(choices[0], experts)
        balancing_loss = experts * (probabilities.sum(0) * first_choices).sum() / max(count, 1) ** 2

        # Earlier choices get the room: first choices before second ones, or with one expert a random few.
        owners, choices = used.repeat(self.k), choices.flatten()
        if self.k == 1 and self.training:
            shuffled = torch.randperm(len(owners), device=owners.device)
            owners, choices = owners[shuffled], choices[shuffled]
        choices, order = choices.sort(stable=True)
        places = torch.arange(len(choices), device=choices.device) - torch.searchsorted(choices, choices)
        fitting = (places < self._capacity(count, experts)).nonzero()[:, 0]
        owners, choices = owners[order[fitting]], choices[fitting]

        weights = probabilities[owners, choices]
        if self.k == 2:
            totals = weights.new_zeros(count).index_add(0, owners, weights)
            weights = weights / totals[owners].clamp(min=torch.finfo(weights.dtype).eps)
        return Routes(owners, weights, _counts(choices, experts), first_choices, balancing_loss)

    def _logits(self, tokens: torch.Tensor) -> torch.Tensor:
        values = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
        if self.training and self.noisy_gate_policy == "Jitter":
            values = values * torch.empty_like(values).uniform_(1 - _JITTER, 1 + _JITTER)
        with torch.autocast(tokens.device.type, enabled=False):
            return nn.functional.linear(values, self.wg.weight.to(values.dtype))

    def _choose(self, logits: torch.Tensor) -> torch.Tensor:
        is_sampled = self.k == 1 and self.noisy_gate_policy == "RSample"
        first = (self._with_gumbel_noise(logits) if is_sampled else logits).argmax(1)
        if self.k == 1:
            return first.unsqueeze(0)
        second = self._with_gumbel_noise(logits).scatter(1, first.unsqueeze(1), -math.inf).argmax(1)
        return torch.stack([first, second])

    def _with_gumbel_noise(self, logits: torch.Tensor) -> torch.Tensor:
        return logits - torch.empty_like(logits).exponential_().log() if self.training else logits

    def _capacity(self, tokens: int, experts: int) -> int:
        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        capacity = math.ceil(self.k * factor * tokens / experts)
        return max(capacity, self.min_capacity) if self.k == 1 else capacity


def _counts(choices: torch.Tensor, experts: int) -> torch.Tensor:
    """`bincount` would wait for the device, to learn the largest value."""
    return choices.new_zeros(experts).index_add_(0, choices, torch.ones_like(choices))
