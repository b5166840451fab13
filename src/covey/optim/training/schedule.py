"""A learning-rate scheduler that follows the swarm's epochs, or its inner steps, and new values for hyperparameters."""

import contextlib
import copy
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from covey.averaging.membership.terms import Terms
from covey.optim.training.inner_optimizer import show
from covey.utils.checks import check_amount

SchedulerSpec = LRScheduler | Callable[[torch.optim.Optimizer], LRScheduler]
GivenOverrides = Mapping[str, Any] | Sequence[Mapping[str, Any]]  # For all groups, or for each.
Overrides = list[dict[str, Any]]

# Where a scheduler stands says nothing about the schedule.
_SCHEDULER_POSITION = frozenset({"last_epoch", "verbose", "T_cur", "T_i"})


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

    def terms(self) -> Terms:
        return list(_terms_of("the scheduler's", self.scheduler.state_dict()))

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


def _terms_of(owner: str, state_dict: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in sorted(state_dict.items()):
        if key == "_schedulers":  # SequentialLR and ChainedScheduler.
            for index, part in enumerate(value):
                yield from _terms_of(f"{owner} part {index}'s", part)
        elif key == "_milestones" or not (key.startswith("_") or key in _SCHEDULER_POSITION):
            yield f"{owner} {key.lstrip('_')}", show(value)


def check_overrides(given: GivenOverrides, groups: Sequence[Mapping[str, Any]]) -> Overrides:
    changes = [given] * len(groups) if isinstance(given, Mapping) else given
    if not (isinstance(changes, Sequence) and all(isinstance(each, Mapping) for each in changes)):
        raise TypeError(f"hyperparameters must be a dict such as {{'lr': 1e-4}}, or a list of them, not {given!r}")
    if len(changes) != len(groups):
        raise ValueError(f"hyperparameters has {len(changes)} entries, for {len(groups)} parameter groups")
    return [
        {name: _checked(name, value, group) for name, value in new.items()}
        for group, new in zip(groups, changes, strict=True)
    ]


def _checked(name: str, value: object, group: Mapping[str, Any]) -> Any:
    """As Python's own numbers, which can travel. A mistake would reach every peer, and fail in its next step."""
    if name not in group:
        raise ValueError(f"the optimizer has no hyperparameter {name!r}, only {', '.join(group)}")
    given, present = (len(each) if isinstance(each, tuple | list) else None for each in (value, group[name]))
    if given != present and group[name] is not None:
        raise ValueError(f"{name} must be like its present value, {group[name]!r}, not {value!r}")

    def plain(number: object) -> object:
        amount = number if isinstance(number, bool) else check_amount(name, number, allow_zero=name != "lr")
        if name == "betas" and amount >= 1:
            raise ValueError(f"betas must be below 1, not {value!r}")
        return int(number) if isinstance(number, Integral) and not isinstance(number, bool) else amount

    return tuple(map(plain, value)) if isinstance(value, tuple | list) else plain(value)
