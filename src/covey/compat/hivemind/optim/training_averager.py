"""The averager of 1.0 that works on copies of an optimizer's tensors."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import torch

from covey.averaging import StepControl
from covey.compat.hivemind.averaging import DecentralizedAverager
from covey.compat.notices import without
from covey.optim.training.payload import Statistics
from covey.optim.training.state import ModelSpec, TrainingState
from covey.tensors.copies import Copies
from covey.utils.concurrency.futures import block_on
from covey.utils.concurrency.runtime import in_worker

logger = logging.getLogger(__name__)

Lock = contextlib.AbstractContextManager[Any]

_NEEDLESS = {"it needs no such hint": "initialize_optimizer parameter_names"}


class TrainingAverager(DecentralizedAverager):
    """What parameters, gradients and extra tensors have moved during a round is added to its result."""

    def __init__(
        self,
        opt: torch.optim.Optimizer,
        *,
        average_parameters: bool,
        average_gradients: bool,
        average_opt_statistics: Sequence[str] = (),
        extra_tensors: Sequence[torch.Tensor] = (),
        **options: Any,
    ) -> None:
        self.opt, self.extra_tensors = opt, list(extra_tensors)
        self.average_parameters, self.average_gradients = average_parameters, average_gradients
        self._state = TrainingState(ModelSpec(opt, extra_tensors=self.extra_tensors))
        self._statistics = Statistics(self._state, average_opt_statistics)
        self._data_lock: Lock = contextlib.nullcontext()
        self._copies = Copies(self.local_tensors, keeps_progress=True)
        copies = [*self._copies.tensors, *self._statistics.copies.values()]
        if not copies:
            raise ValueError("there is nothing to average: choose parameters, gradients, statistics or extra tensors")
        super().__init__(copies, **without(options, _NEEDLESS))

    @property
    def local_step(self) -> int:
        return self._state.epoch

    @local_step.setter
    def local_step(self, step: int) -> None:
        self._state.epoch = self.state_sharing_priority = step

    def local_tensors(self) -> list[torch.Tensor]:
        parameters = list(self._state.parameters.values())
        for parameter in parameters if self.average_gradients else ():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradients = [p.grad for p in parameters if self.average_gradients and p.grad is not None]
        return [t.detach() for t in [*parameters * self.average_parameters, *gradients, *self.extra_tensors]]

    def step(self, data_lock: Lock | None = None, wait: bool = True, **options: Any) -> Any:  # type: ignore[override]
        """Average, write back, and count a step. Hold `data_lock` while you change the tensors meanwhile."""
        if not wait:
            return self._submit(lambda: in_worker(lambda: self.step(data_lock, **options)))
        self._data_lock = lock = data_lock or contextlib.nullcontext()
        with lock:
            begun = self.begin_round(**options)
        block_on(begun)
        with lock:
            return self.finish_round(begun)

    def begin_round(self, **options: Any) -> StepControl:
        with self.get_tensors():
            self._statistics.read()
            self._copies.read()
        return super().step(wait=False, **options)

    def finish_round(self, begun: StepControl) -> Any:
        if (group := begun.result()) is not None:
            with self.get_tensors():
                self._statistics.write()
                self._copies.write()
            self.local_step += 1
        return group

    def guard_with(self, lock: Lock) -> None:
        """Others' downloads wait for this lock."""
        self._data_lock = lock

    def get_current_state(self) -> Sequence[Any]:
        with self._data_lock:
            return self._state.export()

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Apply the state, if a peer has one."""
        return self._load_and_apply(self._take_state, wait, timeout)

    def _take_state(self, metadata: Any, tensors: Sequence[torch.Tensor]) -> bool:
        step = self.local_step
        self._state.load(metadata, tensors)
        self.local_step = max(step, self.local_step)
        return True
