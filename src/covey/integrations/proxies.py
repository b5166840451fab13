"""What a program gets in place of its optimizers and schedulers, which only the `covey.Optimizer` may step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, SupportsFloat

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from covey.optim import Optimizer
from covey.optim.training.chain import members_of, places_of


class JointStep:
    """A program steps each of its `optimizers`. The swarm takes one step for all, when the last has been called."""

    def __init__(self, swarm: Optimizer, step: Callable[..., Any]) -> None:
        self.swarm, self.step = swarm, step
        self.optimizers = [SwarmOptimizer(self, number) for number in range(len(members_of(swarm.opt)))]
        self.waiting: dict[int, bool] = {}  # Those that have been called, and whether to clear their gradients after.

    @contextlib.contextmanager
    def arriving(self, number: int) -> Iterator[bool]:
        """Yield whether the block is to take the step."""
        if number in self.waiting:
            self.check_none_waits()
        self.waiting[number] = False
        if len(self.waiting) < len(self.optimizers):
            yield False
            return
        waiting, self.waiting = self.waiting, {}
        yield True
        for optimizer in self.optimizers:
            if waiting[optimizer.number]:
                optimizer.zero_grad()

    def check_none_waits(self) -> None:
        if self.waiting:
            raise RuntimeError(
                f"optimizer {min(self.waiting)} was stepped without the others. A run steps all its optimizers at "
                "once, so compute all gradients first and then step each; they cannot take turns, as a GAN's do"
            )


class SwarmOptimizer(torch.optim.Optimizer):
    """Stands for one of the program's optimizers. What it lacks, it takes from the `covey.Optimizer`."""

    def __init__(self, joint: JointStep, number: int) -> None:
        self._joint, self._swarm, self.number = joint, joint.swarm, number

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [self._swarm.param_groups[place] for place in places_of(self._inner, self._swarm.opt)]

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self._inner.defaults

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self._inner.state

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with self._joint.arriving(self.number) as is_last:
            if is_last:
                self._joint.step(**options)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.number in self._joint.waiting:
            self._joint.waiting[self.number] = True
        else:
            super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any], **options: Any) -> None:
        self._swarm.add_param_group(param_group, optimizer=self.number, **options)

    def state_dict(self) -> dict[str, Any]:
        """The first optimizer's has the state of all."""
        return {} if self.number else self._swarm.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self.number:
            self._swarm.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_swarm"], name)

    @property
    def _inner(self) -> torch.optim.Optimizer:
        return members_of(self._swarm.opt)[self.number]


class SwarmScheduler:
    def __init__(self, scheduler: Any, optimizer: Any) -> None:
        self._scheduler, self.optimizer = scheduler, optimizer

    def step(self, *args: Any, **kwargs: Any) -> None:
        """The swarm's step does this."""

    def get_last_lr(self) -> list[Any]:
        """The scheduler knows nothing of a rate that was changed during the run."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict()  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The Optimizer moves the schedule to the step that it loads."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)


class SwarmPlateau(SwarmScheduler, ReduceLROnPlateau):
    """Frameworks tell by its class that it needs a metric."""

    def step(self, metrics: SupportsFloat, epoch: int | None = None) -> None:  # type: ignore[override]
        if self.optimizer.is_alive() and not self.optimizer.finished:
            self.optimizer.report_metric(metrics)


def proxy_of(scheduler: Any, optimizer: Optimizer | SwarmOptimizer) -> SwarmScheduler:
    return (SwarmPlateau if isinstance(scheduler, ReduceLROnPlateau) else SwarmScheduler)(scheduler, optimizer)
