"""From a Trainer's batches to the swarm's Optimizer."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate.utils import send_to_device  # type: ignore[import-untyped]
from transformers import Trainer

from covey.integrations.ranks import Ranks
from covey.integrations.readings import Readings
from covey.integrations.steps import take_step
from covey.integrations.transformers.batches import Batch, count_input_tokens, destination, endless, main_input
from covey.integrations.transformers.private import divide_next_loss, divides_itself
from covey.optim import Optimizer

_MOST_EMPTY_DRAWS = 1000


class MeanLoss:
    """Weighted like the gradients. Batches that the swarm drops for NaN or infinity are left out."""

    def __init__(self) -> None:
        self._sum, self._weight = 0.0, 0

    def add(self, loss: float, weight: int) -> None:
        if math.isfinite(loss):
            self._sum, self._weight = self._sum + loss * weight, self._weight + weight

    def over_ranks(self, ranks: Ranks) -> float | None:
        total, weight = ranks.add_up([self._sum, self._weight])
        return total / weight if weight else None


class Feeder:
    """`count` weighs a batch. Feeding does not wait for the device."""

    def __init__(
        self,
        trainer: Trainer,
        swarm: Optimizer,
        loader: Iterable[Batch],
        seed: int,
        count: Callable[[Batch], int],
        ranks: Ranks,
    ) -> None:
        self._trainer, self._swarm, self._count, self.ranks = trainer, swarm, count, ranks
        self._batches, self._destination = endless(loader, seed), destination(loader)
        self._recent_loss, self._whole_loss, self._readings = MeanLoss(), MeanLoss(), Readings()
        self._operations_by_size: dict[int, int] = {}

    def feed(self) -> None:
        """Give the swarm the mean gradient of `gradient_accumulation_steps` batches from each rank."""
        trainer, args = self._trainer, self._trainer.args
        batches, counts, total = self._draw()
        self._swarm.train()
        self._swarm.zero_grad()
        losses = []
        for batch, count in zip(batches[:-1], counts, strict=False):
            with trainer.accelerator.no_sync(trainer.model_wrapped):
                losses.append(self._backward(batch, count, total))
            notify(trainer, "on_substep_end")
        losses.append(self._backward(batches[-1], counts[-1], total))

        notify(trainer, "on_pre_optimizer_step")
        take_step(self._swarm, self.ranks, total, trainer.accelerator.scaler)
        notify(trainer, "on_optimizer_step")

        def record(shares: list[float]) -> None:
            loss = sum(shares) * total / args.world_size / own
            self._swarm.publish_metrics(loss=loss, weight=total)
            self._recent_loss.add(loss, own)
            self._whole_loss.add(loss, own)

        if own := sum(counts):
            self._readings.read(torch.cat([loss.reshape(1) for loss in itertools.compress(losses, counts)]), record)

    def publish_losses(self) -> None:
        """Wait for those that are still on the device."""
        self._readings.deliver(wait=True)

    def take_recent_loss(self) -> float | None:
        """Collective. The mean since the last call, if any batch has counted."""
        self.publish_losses()
        recent, self._recent_loss = self._recent_loss, MeanLoss()
        return recent.over_ranks(self.ranks)

    def whole_loss(self) -> float | None:
        """Collective."""
        self.publish_losses()
        return self._whole_loss.over_ranks(self.ranks)

    def _draw(self) -> tuple[list[Batch], list[int], int]:
        """Return the next batches that have any weight, their weights, and the sum of those over all ranks."""
        trainer = self._trainer
        for _ in range(_MOST_EMPTY_DRAWS):
            batches = list(itertools.islice(self._batches, trainer.args.gradient_accumulation_steps))
            counts = [self._count(batch) for batch in batches]
            tokens = sum(count_input_tokens(trainer, batch) for batch in batches)
            total, tokens = map(int, self.ranks.add_up([sum(counts), tokens]))
            trainer.state.num_input_tokens_seen += tokens
            if total:
                return batches, counts, total
        raise ValueError(f"{_MOST_EMPTY_DRAWS} batches in a row had nothing to learn from; are all labels -100?")

    def _backward(self, batch: Any, count: int, total: int) -> torch.Tensor:
        """Add the batch's share of the mean over `total` items to the gradients. Return its share of the loss."""
        trainer, items = self._trainer, None
        per_rank = total / trainer.args.world_size  # DDP takes the mean of the ranks.
        if divides_itself(trainer):
            items = torch.tensor(total if trainer.args.average_tokens_across_devices else per_rank)
            divide_next_loss(trainer, trainer.args.gradient_accumulation_steps)  # Only such a loss itself reads it.
        else:
            # Many models accept `num_items_in_batch` and ignore it. Without it, all give their batch's mean.
            # An empty batch still runs, since the other ranks wait for it.
            divide_next_loss(trainer, per_rank / count if count else math.inf)
        trainer.current_flos += self._operations(batch)
        if self._destination:
            batch = send_to_device(batch, self._destination, non_blocking=trainer.accelerator.non_blocking)
        return trainer.training_step(trainer.model_wrapped, batch, items)

    def _operations(self, batch: Any) -> int:
        """The Trainer walks the whole model for this figure, which a small batch would feel."""
        size = 0 if (inputs := main_input(self._trainer, batch)) is None else inputs.numel()
        if size not in self._operations_by_size:
            self._operations_by_size[size] = self._trainer.floating_point_ops(batch)
        return self._operations_by_size[size]


def notify(trainer: Trainer, event: str) -> None:
    """Pass an event to the Trainer's callbacks."""
    trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)
