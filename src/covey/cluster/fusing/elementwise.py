"""Finding out, by trial, whether an optimizer treats each value on its own."""

import collections
import copy
import inspect
from typing import Any

import torch

from covey.utils.text import describe

_SHAPES = [(3, 4), (5,), (2, 2, 2)]
_STEPS = 8


def check_elementwise(optimizer: torch.optim.Optimizer, group: dict[str, Any], device: torch.device) -> None:
    """Raise unless, with this group's settings, a few tensors step as they do when joined into one."""
    refusal = f"{type(optimizer).__name__} cannot be fused"
    if any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values()):
        raise ValueError(f"{refusal}: it wraps another optimizer")
    generator = torch.Generator().manual_seed(0)
    weights, *gradients = (
        [(torch.randn(shape, generator=generator, device="cpu") * 3**n).to(device) for n, shape in enumerate(_SHAPES)]
        for _ in range(1 + _STEPS)
    )
    try:
        together = _trial(optimizer, group, [_joined(weights)], [[_joined(step)] for step in gradients])
        apart = _trial(optimizer, group, weights, gradients)
    except Exception as error:
        raise ValueError(f"{refusal}: a trial step raised {describe(error)}") from error
    if not torch.allclose(together, apart, rtol=1e-5, atol=1e-6):
        raise ValueError(f"{refusal}: its step depends on each tensor's norm or shape")


@torch.no_grad()
def _trial(
    optimizer: torch.optim.Optimizer,
    group: dict[str, Any],
    weights: list[torch.Tensor],
    steps: list[list[torch.Tensor]],
) -> torch.Tensor:
    settings = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
    twin = object.__new__(type(optimizer))
    groups = [settings | {"params": weights, "lr": 0.1}]  # Its own rate may be zero for now.
    own = {"defaults": dict(optimizer.defaults), "state": collections.defaultdict(dict), "param_groups": groups}
    torch.optim.Optimizer.__setstate__(twin, own)  # That gives it no hooks, which a `super().step()` would run.
    vars(twin).update(vars(optimizer) | vars(twin))
    for gradients in steps:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.requires_grad_().grad = gradient
        inspect.unwrap(type(optimizer).step)(twin)  # Without the hooks.
    return _joined(weights)


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
