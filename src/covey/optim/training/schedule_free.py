"""Schedule-free optimizers (Defazio et al., 2024), which train on one set of weights and evaluate on another.

Their `eval()` and `train()` turn one set into the other in place, with the help of a third, `z`, in their state.
A run's weights are always the training ones.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from covey.optim.training.chain import members_of


def members_in(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [member for member in members_of(optimizer) if "train_mode" in member.defaults and hasattr(member, "eval")]


def train(optimizer: torch.optim.Optimizer) -> None:
    for member in members_in(optimizer):
        member.train()


def evaluating(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [member for member in members_in(optimizer) if not member.param_groups[0]["train_mode"]]


@contextlib.contextmanager
def training(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """For the block, undo any `eval()` that the program has called on the optimizer itself."""
    members = evaluating(optimizer)
    try:
        for member in members:
            member.train()
        yield
    finally:
        for member in members:
            member.eval()


@torch.no_grad()
def evaluation_weights(
    optimizer: torch.optim.Optimizer, trained: Mapping[str, torch.Tensor], weights: Mapping[str, torch.Tensor]
) -> Mapping[str, torch.Tensor]:
    """What `eval()` would make of `weights`, if they stood in place of the `trained` ones. It changes neither."""
    names, result = {id(weight): name for name, weight in trained.items()}, dict(weights)
    for member in members_in(optimizer):
        for group in member.param_groups:
            for weight in filter(member.state.get, group["params"]):
                name, twin = names[id(weight)], copy.copy(member)
                result[name] = values = weights[name].detach().to("cpu", copy=True)
                twin.param_groups = [group | {"params": [values], "train_mode": True}]
                twin.state = {values: member.state[weight]}
                twin.eval()
    return result


def restart(optimizer: torch.optim.Optimizer) -> None:
    """The weights have been set by a round. Left as it is, `z` would pull them back to where they were."""
    for member in members_in(optimizer):
        for weight, own in member.state.items():
            if "z" in own:
                own["z"].copy_(weight.detach())
