"""Loss scaling that knows when the swarm's step is."""

from collections.abc import Iterable
from typing import Any

import torch

from covey.tensors.devices import default_device
from covey.tensors.kinds import is_sharded, local_part
from covey.tensors.norms import FiniteCheck


class ScaledOptimizer(torch.optim.Optimizer):
    """An optimizer whose `step` takes `grad_scaler=`, and does the unscaling itself."""

    reuse_grad_buffers: bool


class GradScaler(torch.amp.GradScaler):
    """Use it like torch's. Unlike that one, it also works with `reuse_grad_buffers` and with fp16 parameters.

    While scaled gradients add up in `.grad`, the scale does not grow. An overflow drops them, and lowers it.
    """

    def __init__(self, device: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(device or default_device().type, *args, **kwargs)
        self._known_scale: float | None = None
        self._unscaled: set[int] = set()
        self._has_overflowed: bool | None = None  # Since the last `update`. None if no swarm optimizer has stepped.
        self._other_checks: list[FiniteCheck] = []  # Of plain optimizers that share this scaler.
        self._may_grow = True
        self._clean_steps = 0

    def get_scale(self) -> float:
        """It waits for the device only if torch's own rule, which runs there, may have changed the scale."""
        if self._known_scale is None:
            self._known_scale = super().get_scale()
        return self._known_scale

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """With `reuse_grad_buffers` this does nothing, since `.grad` goes on adding up; clip with `max_grad_norm`."""
        if not isinstance(optimizer, ScaledOptimizer):
            super().unscale_(optimizer)
        elif self.is_enabled() and not optimizer.reuse_grad_buffers:
            if id(optimizer) in self._unscaled:
                raise RuntimeError("unscale_() has already been called on this optimizer since the last update()")
            self._unscaled.add(id(optimizer))
            scale = self.get_scale()
            for gradient in _gradients(optimizer):
                gradient.div_(scale)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if isinstance(optimizer, ScaledOptimizer):
            return optimizer.step(*args, **{**kwargs, "grad_scaler": self})
        if self.is_enabled():  # Started first, so that it is ready once torch has waited for its own check.
            self._other_checks.append(_check_gradients(optimizer))
        return super().step(optimizer, *args, **kwargs)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        has_overflowed, self._has_overflowed = self._has_overflowed, None
        others, self._other_checks = self._other_checks, []
        self._unscaled.clear()
        if has_overflowed is not None and new_scale is None:
            has_overflowed, new_scale = has_overflowed or not all(check.get() for check in others), self.get_scale()
            self._clean_steps = 0 if has_overflowed else self._clean_steps + 1
            if has_overflowed:
                new_scale *= self.get_backoff_factor()
            elif self._may_grow and self._clean_steps >= self.get_growth_interval():
                self._clean_steps, grown = 0, new_scale * self.get_growth_factor()
                new_scale = grown if grown < torch.finfo(torch.float32).max else new_scale
        super().update(new_scale)
        is_known = self.is_enabled() and isinstance(new_scale, float)
        self._known_scale = torch.tensor(new_scale, dtype=torch.float32, device="cpu").item() if is_known else None

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "clean_steps": self._clean_steps} if self.is_enabled() else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._clean_steps, self._known_scale = state_dict.get("clean_steps", 0), None

    def backward_scale(self, optimizer: ScaledOptimizer) -> float | None:
        """For the optimizer: the factor that the backward pass left in its gradients, unless it has been undone."""
        return None if id(optimizer) in self._unscaled else self.get_scale()

    def admit_gradients(self, optimizer: ScaledOptimizer) -> float | None:
        """For the optimizer: return the factor that is still in its gradients, or None if they have overflowed."""
        if not self.is_enabled():
            return 1.0
        # In fp16, unscaling would flush the very gradients that scaling has saved, so it waits for the fp32 copy.
        if id(optimizer) not in self._unscaled and all(g.dtype != torch.float16 for g in _gradients(optimizer)):
            self.unscale_(optimizer)
        if not _check_gradients(optimizer).get():
            return None
        return self.backward_scale(optimizer) or 1.0

    def conclude_step(self, has_overflowed: bool, holds_scale: bool) -> None:
        """For the optimizer: say whether any rank overflowed, and whether scaled gradients are still in `.grad`."""
        if self.is_enabled():
            self._has_overflowed = bool(self._has_overflowed or has_overflowed)
        self._may_grow = not holds_scale


def _check_gradients(optimizer: torch.optim.Optimizer) -> FiniteCheck:
    return FiniteCheck(g.coalesce().values() if g.is_sparse else g for g in _gradients(optimizer))


def _gradients(optimizer: torch.optim.Optimizer) -> Iterable[torch.Tensor]:
    gradients = {id(p): p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
    return [local_part(gradient) if is_sharded(gradient) else gradient for gradient in gradients.values()]
