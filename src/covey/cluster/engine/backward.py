"""Following a backward pass: when each gradient is whole, and when the pass is over.

torch has no public hook for the end of a pass. But of the nodes that are ready, autograd runs the newest first. So
the model's outputs are tied to a *sentinel*, a node older than all of the model's, which therefore runs last. Between
them is a *start marker*, newer than the model's nodes, which runs first and just if the sentinel will.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from covey.errors import ClusterError
from covey.tensors.nested import map_tensors


class BackwardWatcher:
    """Calls `on_gradient` once a pass for each parameter that it reaches, and then `on_end` with the others' names.

    `on_start` comes first, if the pass goes through tied outputs and so is sure to reach its end.
    With `counts_visits`, the first pass shows how often each gradient is added to, as reentrant checkpoints may do.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        on_start: Callable[[], None],
        on_gradient: Callable[[str], None],
        on_end: Callable[[list[str]], None],
        *,
        counts_visits: bool,
    ) -> None:
        self.is_active = True
        self.order: list[str] = []  # Of the last pass's gradients.
        self._parameters, self._on_start, self._on_gradient, self._on_end = parameters, on_start, on_gradient, on_end
        self._device = next(iter(parameters.values())).device
        self._expected: Mapping[str, int] | None = None if counts_visits else {}
        self._visits: collections.Counter[str] = collections.Counter()
        self._whole: dict[str, None] = {}
        self._awaits_sentinel = self._has_ended_early = False
        self._has_met_marker = False
        self._sentinels = threading.local()  # Autograd numbers the nodes of each thread apart.
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._on_visit, name))  # type: ignore[no-untyped-call]
            for name, parameter in parameters.items()
        ]
        self.before_forward()

    @property
    def is_in_a_pass(self) -> bool:
        return bool(self._visits)

    def close(self) -> None:
        self.is_active = False
        for hook in self._hooks:
            hook.remove()

    def before_forward(self) -> None:
        self._awaits_sentinel = self._has_ended_early = False
        if not hasattr(self._sentinels, "node"):
            with torch.enable_grad():
                leaf = torch.zeros((), device=self._device, requires_grad=True)
                self._sentinels.node = _Sentinel.apply(leaf, weakref.WeakMethod(self._on_sentinel))  # type: ignore[no-untyped-call]

    def tie(self, outputs: Any) -> Any:
        """Return the outputs, tied to the sentinel. A model that is frozen for the moment has no pass to follow."""
        if not any(parameter.requires_grad for parameter in self._parameters.values()):
            return outputs
        start_marker = _Sentinel.apply(self._sentinels.node, weakref.WeakMethod(self._on_start_marker))  # type: ignore[no-untyped-call]

        def tied(output: torch.Tensor) -> Any:
            return _Tie.apply(output, start_marker, self._on_output) if output.requires_grad else output  # type: ignore[no-untyped-call]

        return map_tensors(tied, outputs)

    def end(self) -> None:
        visits, whole = self._visits, self._whole
        self._visits, self._whole = collections.Counter(), {}
        if self._expected is None:
            self._expected = visits
        late = [name for name in visits if name not in whole]
        self.order = [*whole, *late]
        for name in late:
            self._on_gradient(name)
        self._on_end([name for name in self._parameters if name not in visits])

    def _on_output(self) -> None:
        self._awaits_sentinel, self._has_ended_early = True, False

    def _on_visit(self, name: str, parameter: torch.Tensor) -> None:
        if not self.is_active:
            return
        if name in self._whole or self._has_ended_early:
            raise ClusterError(
                f"the gradient of {name} grew again after it had been sent, as happens when several reentrant "
                "checkpoints share it. Checkpoint with use_reentrant=False, or wrap with static_graph=True"
            )
        self._visits[name] += 1
        if self._expected is not None and self._visits[name] >= self._expected.get(name, 1):
            self._whole[name] = None
            self._on_gradient(name)
            # `backward(inputs=...)` skips the sentinel, and some outputs cannot be tied. But if it will come, leave the
            # end to it: a rank with an unused parameter ends only there, and may need us for a collective before that.
            if len(self._whole) == len(self._parameters) and not self._has_met_marker:
                self._has_ended_early = self._awaits_sentinel
                self.end()

    def _on_start_marker(self) -> None:
        self._has_met_marker = True
        if self.is_active and not self._has_ended_early:
            self._on_start()

    def _on_sentinel(self) -> None:
        self._has_met_marker = False
        has_ended, self._awaits_sentinel, self._has_ended_early = self._has_ended_early, False, False
        if self.is_active and not has_ended:
            self.end()


class _Sentinel(torch.autograd.Function):
    """It saves no tensor, so it serves any number of passes. A cycle through a graph would never be collected."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, callback: weakref.WeakMethod[Callable[[], None]]) -> torch.Tensor:
        ctx.callback = callback
        return leaf.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        if callback := ctx.callback():
            callback()
        return gradient.detach(), None


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, sentinel: torch.Tensor, callback: Callable[[], None]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.callback, ctx.zero = callback, sentinel.detach()
        return output.detach()  # The tensor itself would become a view, which the caller could not change in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, torch.Tensor, None]:
        ctx.callback()
        return gradient, ctx.zero, None
