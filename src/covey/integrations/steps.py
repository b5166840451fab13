"""A framework's steps and batches, in the swarm's terms."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from covey.integrations.ranks import Ranks
from covey.optim import Optimizer
from covey.tensors.kinds import is_sharded, local_part


def current_step(swarm: Optimizer) -> int:
    """The scheduler's position at the last epoch, so that `max_steps` and a schedule's length have one unit."""
    return swarm.local_epoch * (swarm.strategy.inner_steps or 1)


def last_step(swarm: Optimizer) -> int | None:
    """The run's end, which any peer may move."""
    last = swarm.config.max_epochs
    return None if last is None else last * (swarm.strategy.inner_steps or 1)


def take_step(swarm: Optimizer, ranks: Ranks, total: int, scaler: Any) -> bool:
    """Give the swarm the mean gradient of `total` items from all ranks. Return False if the scaler has skipped it."""
    if scaler is not None:
        steps = []  # Asking the scaler whether it has skipped the step would wait for the device.
        with swarm.register_step_post_hook(lambda *_: steps.append(True)):
            scaler.step(swarm, batch_size=ranks.share_of(total))
        scaler.update()
        # A scaler skips every batch of broken weights. We can tell the swarm at once, and so lose no more of them.
        if steps or has_finite_weights(swarm, ranks):
            return bool(steps)
    swarm.step(batch_size=ranks.share_of(total))
    return scaler is None


def has_finite_weights(swarm: Optimizer, ranks: Ranks) -> bool:
    """It waits for the device once. With shards it is collective."""
    weights = parameters_of(swarm)
    verdicts = [local_part(weight).isfinite().all() for weight in weights]
    is_finite = bool(torch.stack([verdict.to(verdicts[0].device) for verdict in verdicts]).all())
    return not ranks.add_up([not is_finite])[0] if any(map(is_sharded, weights)) else is_finite


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def passes_over(loader: Any, seed: int) -> Iterator[None]:
    """Samplers and streams shuffle by their seed plus the pass's number, so each peer counts from another one.

    A sampler that shows its seed gets ours instead, since TRL's replays all the passes before the one that is set.
    """
    sampler = loader
    while (inner := getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))) is not None:
        sampler = inner
    if sampler is not loader and isinstance(getattr(sampler, "seed", None), int):
        sampler.seed, seed = seed, 0
    for number in itertools.count(seed):
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(number)
        yield


class Window:
    """The batches since the last step.

    A framework divides each loss by the number of batches, as if they were equal. So we scale each by its size over the
    first one's, and correct the sum once the total is known. With equal batches, both factors are 1.
    """

    def __init__(self) -> None:
        self.size = self._first_size = 0

    def add(self, size: int) -> float:
        """Count a batch, and return the factor for its loss."""
        self._first_size = self._first_size if self.size else size
        self.size += size
        return size / self._first_size if size else 0.0

    def correction(self, divisor: int) -> float:
        """The factor that makes `.grad` the weighted mean. `divisor` is what each loss was divided by."""
        return divisor * self._first_size / self.size if self.size else 1.0

    def make_mean(self, optimizer: torch.optim.Optimizer, divisor: int) -> None:
        if (factor := self.correction(divisor)) != 1:
            for parameter in parameters_of(optimizer):
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

    def close(self) -> int:
        size, self.size = self.size, 0
        return size
