"""From Lightning's batches to the swarm's gradient: what each batch weighs, and where clipping happens."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer


class Window:
    """The batches since the last step.

    Lightning divides each loss by the number of batches, as if they were equal. So we scale each by its size over the
    first one's, and correct the sum once the total is known. With equal batches, both factors are 1.
    """

    def __init__(self) -> None:
        self.size = self._first_size = 0

    def add(self, size: int) -> float:
        """Count a batch, and return the factor for its loss."""
        self._first_size = self._first_size if self.size else size
        self.size += size
        return size / self._first_size if size else 0.0

    def make_mean(self, optimizer: Optimizer, divisor: int) -> None:
        """Turn `.grad` into the weighted mean. `divisor` is what Lightning has divided each loss by."""
        if self.size and (factor := divisor * self._first_size / self.size) != 1:
            for parameter in _parameters(optimizer):
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

    def close(self) -> int:
        size, self.size = self.size, 0
        return size


@contextlib.contextmanager
def swarm_clipping(trainer: Trainer, max_grad_norm: float | None) -> Iterator[float | None]:
    """During the block, Lightning's clipping applies to the swarm's gradient. Yield the Optimizer's `max_grad_norm`."""
    limit, by_value = trainer.gradient_clip_val, trainer.gradient_clip_algorithm == "value"
    if limit and max_grad_norm is not None:
        raise ValueError("the Trainer's gradient_clip_val conflicts with max_grad_norm: each sets the clipping")
    limit, by_value = (limit, by_value) if limit else (max_grad_norm, False)

    def clip_values(optimizer: Optimizer, *_: object) -> None:
        torch.nn.utils.clip_grad_value_(_parameters(optimizer), limit)  # type: ignore[arg-type]

    def leave_to_the_swarm(optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm") -> None:
        if clip_val > 0 and (clip_val, gradient_clip_algorithm == "value") != (limit, by_value):
            raise ValueError(
                "clip_gradients would clip one peer's batch, not the swarm's gradient; "
                f"clip by norm, and pass max_grad_norm={clip_val} to SwarmStrategy"
            )

    with contextlib.ExitStack() as stack:
        if by_value:
            for group in trainer.optimizers[0].param_groups:  # Only for peers to compare; nothing reads it.
                group["gradient_clip_val"] = limit
            stack.enter_context(trainer.optimizers[0].register_step_pre_hook(clip_values))
        # The Trainer's clipping and a module's own `clip_gradients` both end in this method.
        plugin: Any = trainer.precision_plugin
        plugin.clip_gradients = leave_to_the_swarm
        stack.callback(delattr, plugin, "clip_gradients")
        yield None if by_value else limit


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
