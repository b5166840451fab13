"""Moves Lightning's clipping from one peer's gradient to the swarm's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from covey.integrations.steps import parameters_of


@contextlib.contextmanager
def swarm_clipping(trainer: Trainer, max_grad_norm: float | None) -> Iterator[float | None]:
    """During the block, Lightning's clipping applies to the swarm's gradient. Yield the Optimizer's `max_grad_norm`."""
    limit, by_value = trainer.gradient_clip_val, trainer.gradient_clip_algorithm == "value"
    if limit and max_grad_norm is not None:
        raise ValueError("the Trainer's gradient_clip_val conflicts with max_grad_norm: each sets the clipping")
    limit, by_value = (limit, by_value) if limit else (max_grad_norm, False)

    def clip_values(optimizer: Optimizer, *_: object) -> None:
        torch.nn.utils.clip_grad_value_(parameters_of(optimizer), limit)  # type: ignore[arg-type]

    def leave_to_the_swarm(optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm") -> None:
        if clip_val > 0 and (clip_val, gradient_clip_algorithm == "value") != (limit, by_value):
            raise ValueError(
                "clip_gradients would clip one peer's batch, not the swarm's gradient; "
                f"clip by norm, and pass max_grad_norm={clip_val} to SwarmStrategy"
            )

    with contextlib.ExitStack() as stack:
        for optimizer in trainer.optimizers if by_value else ():
            for group in optimizer.param_groups:  # Only for peers to compare; nothing reads it.
                group["gradient_clip_val"] = limit
            stack.enter_context(optimizer.register_step_pre_hook(clip_values))
        # The Trainer's clipping and a module's own `clip_gradients` both end in this method.
        plugin: Any = trainer.precision_plugin
        plugin.clip_gradients = leave_to_the_swarm
        stack.callback(delattr, plugin, "clip_gradients")
        yield None if by_value else limit
