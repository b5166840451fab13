"""Stepping many small tensors as one."""

import collections
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from covey.cluster.fusing.elementwise import check_elementwise
from covey.cluster.fusing.packs import Pack, Run

T = TypeVar("T", bound=torch.optim.Optimizer)


def fuse_optimizer(optimizer: T, do_flatten: bool = True, check_flatten: bool = True) -> T:
    """Give the optimizer a method `fuse_step(closure=None, grad_scaler=None)`, and return the optimizer.

    `fuse_step` updates a group's parameters of one dtype as one tensor, with the results of `step`. With a
    `grad_scaler`, it takes the place of `grad_scaler.step(optimizer)`. The optimizer's state becomes views of a few
    buffers, so it exists only once, and gradients are copied for the length of the step. A parameter without a gradient
    splits the fused tensor in two. Scalars, non-contiguous parameters and tensor subclasses take the plain step.
    So does an optimizer that counts its steps on an accelerator, as torch's do with `fused` or `capturable`.

    A trial on a few small tensors shows whether the optimizer treats each value on its own, and one that does not is
    refused. The trial takes 8 steps, so it would miss a norm that comes into play only later.

    Args:
        optimizer: Any optimizer that treats each value on its own.
        do_flatten: Whether the parameters become views of a few buffers too. Otherwise they are copied at each step.
        check_flatten: Has no effect, since the views are always checked.
    """
    if hasattr(optimizer, "fuse_step"):
        raise RuntimeError("this optimizer is already fused")
    vars(optimizer)["fuse_step"] = Fuser(optimizer, do_flatten).step
    return optimizer


class Fuser:
    """For the length of a step, it puts runs of parameters in their place in the optimizer's groups."""

    def __init__(self, optimizer: torch.optim.Optimizer, moves_weights: bool) -> None:
        self._optimizer, self._moves_weights = optimizer, moves_weights
        self._packs: list[list[Pack]] = []  # By group.
        self._packed: list[list[int]] = []  # The ids of each group's parameters.
        self._is_fusing = False
        self._depth = 0  # A subclass's `super().step()` may run the hooks again.
        self._originals: list[list[torch.Tensor]] = []
        self._runs: list[tuple[Pack, Run]] = []
        self._pack()
        # As hooks, these run after a loss scaler has unscaled the gradients and decided to step.
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        """Return the closure's loss. With a `grad_scaler`, call this in place of `grad_scaler.step(optimizer)`."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._is_fusing = True
        try:
            grad_scaler.step(self._optimizer) if grad_scaler else self._optimizer.step()
        finally:
            self._is_fusing, self._depth = False, 0
            self._swap_out()
        return loss

    def _before_step(self, *_: object) -> None:
        if self._is_fusing:
            self._depth += 1
            if self._depth == 1:
                self._swap_in()

    def _after_step(self, *_: object) -> None:
        if self._is_fusing:
            self._depth -= 1
            if self._depth == 0:
                self._swap_out()

    def _pack(self) -> None:
        """Anew, if groups have been added or the model has moved."""
        groups = self._optimizer.param_groups
        present = [list(map(id, group["params"])) for group in groups]
        if present == self._packed and all(pack.gather_weights() for packs in self._packs for pack in packs):
            return
        for group in filter(operator.itemgetter("params"), groups):
            check_elementwise(self._optimizer, group, group["params"][0].device)
        self._packs = [[Pack(kind, self._moves_weights) for kind in _by_kind(group["params"])] for group in groups]
        self._packed = present

    @torch.no_grad()
    def _swap_in(self) -> None:
        self._pack()
        state = self._optimizer.state
        for group, packs in zip(self._optimizer.param_groups, self._packs, strict=True):
            runs = [(pack, run) for pack in packs for run in pack.runs(state)]
            self._originals.append(group["params"])
            self._runs += runs
            group["params"] = [*(run.weights for _, run in runs), *_left_over(group["params"], runs)]
            state.update({run.weights: run.state for _, run in runs})

    @torch.no_grad()
    def _swap_out(self) -> None:
        state = self._optimizer.state
        for group, original in zip(self._optimizer.param_groups, self._originals, strict=False):
            group["params"] = original
        for pack, run in self._runs:
            pack.distribute(run._replace(state=state.pop(run.weights)), state)
        self._originals, self._runs = [], []


def _left_over(parameters: list[torch.Tensor], runs: list[tuple[Pack, Run]]) -> list[torch.Tensor]:
    if sum(len(run.members) for _, run in runs) == len(parameters):
        return []
    fused = {id(pack.parameters[index]) for pack, run in runs for index in run.members}
    return [parameter for parameter in parameters if id(parameter) not in fused]


def _by_kind(parameters: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Scalars, other layouts and tensor subclasses are left to the plain step."""
    kinds = collections.defaultdict(list)
    for parameter in parameters:
        if type(parameter) in (nn.Parameter, torch.Tensor) and parameter.is_contiguous() and parameter.dim():
            kinds[parameter.dtype, parameter.device].append(parameter)
    return list(kinds.values())
