"""The Trainer's own schedules, for a run whose end may move."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainingArguments, get_scheduler


def make_scheduler(args: TrainingArguments, optimizer: torch.optim.Optimizer, last_step: Callable[[], int]) -> Any:
    """As the Trainer does. But each rate is that of a schedule of `last_step()` steps, or it could stay at 0."""

    def make(optimizer: torch.optim.Optimizer, steps: int) -> Any:
        options: Any = args.lr_scheduler_kwargs
        return get_scheduler(args.lr_scheduler_type, optimizer, args.get_warmup_steps(steps), steps, options)

    @functools.cache
    def curve(steps: int) -> Any:
        return make(torch.optim.SGD([torch.zeros(())], optimizer.defaults.get("lr") or 0), steps).lr_lambdas[0]

    scheduler = make(optimizer, last_step())
    if isinstance(scheduler, LambdaLR):
        # A partial, like the Trainer's, since peers and checkpoints compare the scheduler's state.
        factor = functools.partial(lambda step: curve(last_step())(step))
        scheduler.lr_lambdas = [factor] * len(optimizer.param_groups)
    return scheduler
