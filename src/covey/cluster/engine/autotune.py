"""Tuning during training. The first rank times its steps and decides; all ranks switch on the same step."""

import json
import logging
import math
import statistics
import time
from collections.abc import Callable, Generator, Hashable, Sequence

import torch

from covey.cluster.comm.communicator import Communicator
from covey.cluster.engine.search import Plan, search
from covey.cluster.options import Autotune
from covey.tensors.devices import is_accelerator

logger = logging.getLogger(__name__)


class Autotuner:
    """`plan` is in force, with tensors in `order`. On the first rank, `trials` lists each plan with its step time."""

    def __init__(
        self,
        settings: Autotune,
        comm: Communicator,
        device: torch.device,
        first: Plan,
        total_bytes: int,
        may_choose_hierarchy: bool,
        layout_of: Callable[[int], Hashable],
    ) -> None:
        self.plan, self.is_done = first, False
        self.order: list[str] = []
        self.trials: list[tuple[Plan, float]] = []
        self._settings, self._comm, self._device = settings, comm, device
        self._search: Generator[Plan, float, Plan] = search(
            first,
            total_bytes,
            may_choose_hierarchy,
            settings.max_samples,
            lambda plan: (layout_of(plan.bucket_bytes), plan.hierarchical),
        )
        self._is_warm, self._steps_wanted, self._began = False, settings.warmup_steps, 0.0
        self._seconds: list[float] = []

    @property
    def is_due(self) -> bool:
        return not self.is_done and len(self._seconds) >= self._steps_wanted

    def advance(self, observed_order: Sequence[str]) -> None:
        """Collective. Call it between steps when it is due, and then make the buckets anew."""
        decision = json.dumps(self._decide(observed_order)).encode() if self._comm.rank() == 0 else b""
        plan, self.order, self._steps_wanted, self.is_done = json.loads(self._comm.broadcast_bytes(decision, 0))
        self.plan, self._seconds = Plan(*plan), []

    def begin_step(self) -> None:
        if not self.is_done:
            self._began = self._now()

    def end_step(self) -> None:
        if not self.is_done:
            self._seconds.append(self._now() - self._began)

    def _decide(self, observed_order: Sequence[str]) -> list[object]:
        seconds = statistics.median(self._seconds[1:] or self._seconds)  # The first step paid for the switch.
        try:
            if self._is_warm:
                self.trials.append((self.plan, seconds))
                logger.debug("Autotune: %.2f ms a step with %s", 1e3 * seconds, self.plan)
                plan = self._search.send(seconds)
            else:
                self._is_warm, self.order = True, list(observed_order)
                plan = next(self._search)
        except StopIteration as end:
            plan, self.is_done = end.value, True
            logger.info("Autotune chose %s after %d trials", plan, len(self.trials))
        steps = 1 + max(self._settings.sample_steps, math.ceil(self._settings.sample_seconds / seconds))
        return [[plan.bucket_bytes, plan.hierarchical], self.order, steps, self.is_done]

    def _now(self) -> float:
        if is_accelerator(self._device):
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()
