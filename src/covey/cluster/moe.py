"""A mixture of experts that lie across the ranks. Tokens go to their experts and back by index, in two all-to-alls."""

import copy
import itertools
from typing import Any

import torch
from torch import nn

from covey.cluster.collectives import alltoall, alltoall_v
from covey.cluster.comm.calls import communicator_of
from covey.cluster.gating import TopKGate
from covey.tensors.transfer import to_device
from covey.utils.checks import check_count

__all__ = ["MoE", "is_moe_param"]


def is_moe_param(param: torch.Tensor) -> bool:
    """Whether it belongs to an expert, and so is neither broadcast nor averaged."""
    return bool(getattr(param, "expert", False))


class MoE(nn.Module):
    """A mixture of experts that are spread over all ranks. All must call it together, also in evaluation.

    With T tokens on a rank and E experts in the world, an expert has room for `ceil(k * factor * T / E)` of that rank's
    tokens. A token that finds no room gives zeros.

    With `k=1`, a token goes to its best expert, weighted by the gate's probability, and a random few get the room. With
    `k=2`, it goes to the best and to one that is sampled from the rest. First choices then get the room before second
    ones, in token order, and the weights are renormalised over the choices that fit. Evaluation draws no random
    numbers: it takes the best choices, in token order. The gate works in at least fp32.

    The balancing loss is E times the sum, over the experts, of the mean probability times the share of tokens that
    chose that expert first. Like the shared parameters, experts get the gradient of the mean of the ranks' losses. If
    any rank has a gradient that is not finite, covey's wrapper makes all gradients NaN on all ranks, so that their loss
    scalers skip the step together and keep one scale.

    Args:
        hidden_size: The size of a token.
        expert: The module that is copied to make the experts, so they start equal.
        num_local_experts: How many experts each rank holds.
        k: To how many experts a token goes, 1 or 2.
        output_dropout_prob: The rate of dropout on the output.
        capacity_factor: The factor of an expert's room in training.
        eval_capacity_factor: The factor in evaluation.
        min_capacity: With `k=1`, the least room that an expert has.
        noisy_gate_policy: `"Jitter"` scales the gate's input at random by up to 1%. With `k=1`, `"RSample"` samples the
            expert in place of taking the best.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_local_experts: int = 1,
        k: int = 1,
        output_dropout_prob: float = 0.0,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        noisy_gate_policy: str | None = None,
    ) -> None:
        super().__init__()
        comm, local = communicator_of(None), check_count("num_local_experts", num_local_experts)
        self.hidden_size, self.first_expert, self.num_experts = hidden_size, comm.rank() * local, comm.nranks() * local
        capacities = capacity_factor, eval_capacity_factor, min_capacity
        self.gate = TopKGate(hidden_size, self.num_experts, k, *capacities, noisy_gate_policy)
        self.experts = Experts(copy.deepcopy(expert) for _ in range(local))
        self.experts.mark()
        self.dropout = nn.Dropout(output_dropout_prob)

    def forward(
        self, hidden_states: torch.Tensor, used_token: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the output, the balancing loss, and how many of our tokens chose each expert first.

        Ranks may have any numbers of tokens. The output is zero for one that is unused, or for which there was no room.
        """
        if hidden_states.shape[-1] != self.hidden_size:
            raise ValueError(f"expected tokens of size {self.hidden_size}, not {hidden_states.shape[-1]}")
        tokens = hidden_states.reshape(-1, self.hidden_size)
        if used_token is not None and used_token.numel() != len(tokens):
            raise ValueError(f"used_token has {used_token.numel()} values for {len(tokens)} tokens")
        routes = self.gate(tokens, None if used_token is None else used_token.flatten())

        loads = routes.loads.view(-1, len(self.experts)).cpu()
        arrivals = torch.empty_like(loads)  # From each rank, for each of our experts.
        alltoall(loads, arrivals)
        sent, received, ranks = loads.sum(1).tolist(), arrivals.sum(1).tolist(), len(loads)
        # Experts get the gradient of the ranks' mean loss, as the shared parameters do.
        inputs = _Exchange.apply(tokens[routes.tokens], sent, received, ranks)  # type: ignore[no-untyped-call]
        answers = _Exchange.apply(self.experts(inputs, arrivals), received, sent, 1 / ranks)  # type: ignore[no-untyped-call]

        weighted = answers * routes.weights.unsqueeze(1).to(answers.dtype)
        output = answers.new_zeros(len(tokens), answers.shape[1]).index_add(0, routes.tokens, weighted)
        output = output.view(*hidden_states.shape[:-1], answers.shape[1])
        return self.dropout(output), routes.balancing_loss, routes.first_choices


class Experts(nn.ModuleList):
    def mark(self) -> None:
        for parameter in self.parameters():
            vars(parameter)["expert"] = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy of a parameter loses its attributes."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.mark()

    def forward(self, rows: torch.Tensor, arrivals: torch.Tensor) -> torch.Tensor:
        """An expert runs even on no rows, so that backward is the same on all ranks."""
        owners = torch.arange(len(self)).repeat(len(arrivals)).repeat_interleave(arrivals.flatten())
        order = to_device(owners.argsort(stable=True), rows.device)
        parts = rows[order].split_with_sizes(arrivals.sum(0).tolist())
        return torch.cat([expert(part) for expert, part in zip(self, parts, strict=True)])[order.argsort()]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], slope: float) -> torch.Tensor:
        ctx.counts, ctx.slope = (received, sent), slope
        return _exchange_rows(rows, sent, received)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _exchange_rows(gradient, *ctx.counts).mul_(ctx.slope), None, None, None


def _exchange_rows(rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
    def counts_and_offsets(row_counts: list[int]) -> tuple[list[int], list[int]]:
        counts = [count * rows.shape[1] for count in row_counts]
        return counts, [0, *itertools.accumulate(counts[:-1])]

    result = rows.new_empty(sum(received), rows.shape[1])
    alltoall_v(rows, *counts_and_offsets(sent), result, *counts_and_offsets(received))
    return result
