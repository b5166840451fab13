"""A learning-rate scheduler that follows the swarm's epochs, or its inner steps."""

import contextlib
import copy
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

SchedulerSpec = LRScheduler | Callable[[torch.optim.Optimizer], LRScheduler]
Overrides = list[dict[str, Any]]


class Schedule:
    """A scheduler's state is a function of its position, so it is replayed here and never sent.

    An `lr` among a group's `overrides` scales its whole schedule. The scheduler itself never sees that.
    """

    def __init__(self, spec: SchedulerSpec, optimizer: torch.optim.Optimizer) -> None:
        self.scheduler = spec if isinstance(spec, LRScheduler) else spec(optimizer)
        if isinstance(self.scheduler, ReduceLROnPlateau):
            raise ValueError("ReduceLROnPlateau needs a metric that peers agree on; use a schedule that follows epochs")
        if getattr(self.scheduler, "optimizer", optimizer) is not optimizer:
            raise ValueError(
                "the scheduler belongs to another optimizer; pass a factory: lambda opt: Scheduler(opt, ...)"
            )
        if getattr(self.scheduler, "last_epoch", 0) > 0:
            raise ValueError(
                "the scheduler has already taken steps, so a joiner's would not match it; pass a fresh one, "
                "which load_state_dict() moves to a checkpoint's epoch"
            )
        self.position = 0
        self.overrides: Overrides = []
        self._optimizer = optimizer
        self._first_state = copy.deepcopy(self.scheduler.state_dict())
        self._first_groups = [
            copy.deepcopy({key: value for key, value in group.items() if key != "params"})
            for group in optimizer.param_groups
        ]
        self._lock = threading.Lock()  # A delayed update steps it on a worker.
        self._left_at = self._mark()

    def check_untouched(self) -> None:
        with self._lock:
            if self._mark() == self._left_at:
                return
        self.jump_to(self.position)
        raise RuntimeError(
            "the scheduler was stepped by hand, and the Optimizer steps it too, once for each of the run's steps; "
            "remove scheduler.step() from the training loop"
        )

    def move_to(self, position: int) -> None:
        if position < self.position:
            self.jump_to(position)
        elif position > self.position:
            with self._unscaled():
                self._replay(position - self.position)
            self.position = position

    def step(self) -> None:
        with self._unscaled(), self._moving():
            self.scheduler.step()
        self.position += 1

    def jump_to(self, position: int) -> None:
        """Replay from the start, since many schedulers build each rate on the last."""
        self.scheduler.load_state_dict(copy.deepcopy(self._first_state))
        for group, first, new in itertools.zip_longest(
            self._optimizer.param_groups, self._first_groups, self.overrides
        ):
            group.update(copy.deepcopy(first | {key: value for key, value in (new or {}).items() if key != "lr"}))
        self._replay(position)
        self._scale(1)
        self.position = position

    def _replay(self, steps: int) -> None:
        with self._moving(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*lr_scheduler\.step\(\)")
            for _ in range(steps):
                self.scheduler.step()

    def _mark(self) -> object:
        """Something that changes with each step. A ChainedScheduler keeps no count of its own."""
        if hasattr(self.scheduler, "last_epoch"):
            return self.scheduler.last_epoch
        return [part.get("last_epoch") for part in self.scheduler.state_dict().get("_schedulers", ())]

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                self._left_at = self._mark()

    @contextlib.contextmanager
    def _unscaled(self) -> Iterator[None]:
        self._scale(-1)
        yield
        self._scale(1)

    def _scale(self, power: int) -> None:
        for group, first, new in zip(self._optimizer.param_groups, self._first_groups, self.overrides, strict=False):
            if "lr" in new and (base := first.get("max_lr", first.get("initial_lr", first["lr"]))):
                group["lr"] = group["lr"] * (new["lr"] / base) ** power
