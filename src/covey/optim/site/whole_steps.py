"""Local steps on sharded parameters, for optimizers such as Muon and Shampoo that need each matrix whole."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from covey.optim.training.chain import members_of
from covey.optim.training.inner_optimizer import twin_of
from covey.tensors.kinds import local_part
from covey.tensors.transfer import in_buckets


class WholeSteps:
    """Every rank gathers a bucket of parameters with their statistics, steps it, and keeps its own shards."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._needing = [member for member in members_of(optimizer) if _needs_whole_matrices(member)]

    def step(self) -> None:
        for member in members_of(self._optimizer) if self._needing else [self._optimizer]:
            if member in self._needing:
                _step_in_buckets(member)
            else:
                member.step()


def _needs_whole_matrices(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it steps a matrix otherwise than its two halves."""

    def stepped(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        twin, weights = twin_of(optimizer), [torch.ones_like(each, requires_grad=True) for each in gradients]
        twin.param_groups = [{**optimizer.param_groups[0], "params": weights, "lr": 0.1}]
        for _ in range(3):  # Some begin with a plain step.
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient.clone()
            twin.step()
        return torch.cat(weights).detach()

    gradient = torch.randn(4, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    try:
        return not torch.allclose(stepped([gradient]), stepped(gradient.chunk(2)), atol=1e-5)
    except Exception:  # Then it gets the shards, on which torch gives the whole's result or raises.
        return False


@torch.no_grad()
def _step_in_buckets(optimizer: torch.optim.Optimizer) -> None:
    groups, state = optimizer.param_groups, optimizer.state
    try:
        for group in groups:
            stepped, used = group, [weight for weight in group["params"] if weight.grad is not None]
            for weights in in_buckets(used, lambda weight: weight.nbytes):
                wholes = [_whole(weight.detach()).requires_grad_() for weight in weights]
                optimizer.param_groups = [stepped := {**group, "params": wholes}]
                optimizer.state = collections.defaultdict(dict)
                for weight, whole in zip(weights, wholes, strict=True):
                    whole.grad = _whole(weight.grad)
                    optimizer.state[whole] = {key: _whole(value) for key, value in state[weight].items()}
                optimizer.step()
                for weight, whole in zip(weights, wholes, strict=True):
                    local_part(weight).copy_(local_part(_sharded_like(weight, whole.detach())))
                    state[weight] = {key: _sharded_like(weight, value) for key, value in optimizer.state[whole].items()}
            group.update(stepped | {"params": group["params"]})  # Some count their steps there.
    finally:
        optimizer.param_groups, optimizer.state = groups, state


def _whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


def _sharded_like(weight: torch.Tensor, value: Any) -> Any:
    """A statistic of another shape stays whole on every rank."""
    if not (isinstance(weight, DTensor) and isinstance(value, torch.Tensor) and value.shape == weight.shape):
        return value
    replicated = DTensor.from_local(value, weight.device_mesh, [Replicate()] * weight.device_mesh.ndim)
    return replicated.redistribute(placements=weight.placements).clone()
