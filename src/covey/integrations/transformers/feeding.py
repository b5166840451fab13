"""From a Trainer's batches to the swarm's Optimizer."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import Trainer

from covey.integrations.transformers.batches import Batch
from covey.optim import Optimizer
from covey.tensors.norms import is_finite

_MOST_EMPTY_DRAWS = 1000


class MeanLoss:
    """Weighted like the gradients. Batches that the swarm drops for NaN or infinity are left out."""

    def __init__(self) -> None:
        self._sum, self._weight = 0.0, 0

    def add(self, loss: float, weight: int) -> None:
        if math.isfinite(loss):
            self._sum, self._weight = self._sum + loss * weight, self._weight + weight

    def over_ranks(self, trainer: Trainer) -> float | None:
        own = torch.tensor([self._sum, self._weight], device=trainer.args.device)
        total, weight = trainer.accelerator.reduce(own, "sum").tolist()
        return total / weight if weight else None


class Feeder:
    """`notify` passes an event to the Trainer's callbacks, and `count` weighs a batch."""

    def __init__(
        self,
        trainer: Trainer,
        swarm: Optimizer,
        batches: Iterator[Batch],
        count: Callable[[Batch], int],
        notify: Callable[[str], None],
    ) -> None:
        self._trainer, self._swarm, self._batches, self._count, self._notify = trainer, swarm, batches, count, notify
        self.recent_loss, self.whole_loss = MeanLoss(), MeanLoss()
        self._operations_by_size: dict[int, int] = {}
        trainer.accelerator.gradient_accumulation_steps = 1  # Under Transformers 5.3, it would divide the loss again.

    def feed(self) -> None:
        """Give the swarm the mean gradient of `gradient_accumulation_steps` batches from each rank."""
        trainer, args = self._trainer, self._trainer.args
        batches, counts, total = self._draw()
        self._swarm.zero_grad()
        losses = []
        for batch, count in zip(batches[:-1], counts, strict=False):
            with trainer.accelerator.no_sync(trainer.model_wrapped):
                losses.append(self._backward(batch, count, total))
            self._notify("on_substep_end")
        losses.append(self._backward(batches[-1], counts[-1], total))

        self._notify("on_pre_optimizer_step")
        # The Optimizer adds up the ranks' sizes, and takes each rank's gradient for an equal part.
        self._step(max((total + args.process_index) // args.world_size, 1))
        self._notify("on_optimizer_step")
        if own := sum(counts):
            loss = sum(losses) / own
            self._swarm.publish_metrics(loss=loss, weight=total)
            self.recent_loss.add(loss, own)
            self.whole_loss.add(loss, own)

    def _draw(self) -> tuple[list[Batch], list[int], int]:
        """Return the next batches that have any weight, their weights, and the sum of those over all ranks."""
        accelerator, args = self._trainer.accelerator, self._trainer.args
        for _ in range(_MOST_EMPTY_DRAWS):
            batches = list(itertools.islice(self._batches, args.gradient_accumulation_steps))
            counts = [self._count(batch) for batch in batches]
            total = sum(counts)
            if args.world_size > 1:
                total = int(accelerator.reduce(torch.tensor(total, device=args.device), "sum"))
            if total:
                return batches, counts, total
        raise ValueError(f"{_MOST_EMPTY_DRAWS} batches in a row had nothing to learn from; are all labels -100?")

    def _backward(self, batch: Any, count: int, total: int) -> float:
        """Add the batch's share of the mean over `total` items to the gradients. Return its summed loss."""
        trainer = self._trainer
        per_rank = total / trainer.args.world_size  # DDP takes the mean of the ranks.
        divides_itself = getattr(trainer, "loss_is_scaled_for_ga", None)
        if divides_itself is None:
            divides_itself = trainer.compute_loss_func is not None
        items = None
        if divides_itself:
            items = torch.tensor(total if trainer.args.average_tokens_across_devices else per_rank)
        # Many models accept `num_items_in_batch` and ignore it. Without it, all give their batch's mean, which
        # `training_step` divides by this number. An empty batch still runs, since the other ranks wait for it.
        trainer.current_gradient_accumulation_steps = per_rank / count if count else math.inf  # type: ignore[assignment]
        trainer.current_flos += self._operations(batch)
        loss = trainer.training_step(trainer.model_wrapped, batch, items)
        return loss.item() * per_rank if count else 0.0

    def _operations(self, batch: Any) -> int:
        """The Trainer walks the whole model for this figure, which a small batch would feel."""
        inputs = batch.get(getattr(self._trainer.model, "main_input_name", "input_ids"))
        size = inputs.numel() if isinstance(inputs, torch.Tensor) else 0
        if size not in self._operations_by_size:
            self._operations_by_size[size] = self._trainer.floating_point_ops(batch)
        return self._operations_by_size[size]

    def _step(self, batch_size: int) -> None:
        scaler = self._trainer.accelerator.scaler
        if scaler is not None:
            scale = scaler.get_scale()
            scaler.step(self._swarm, batch_size=batch_size)
            scaler.update()
            # A scaler skips every batch of broken weights. We can tell the swarm at once, and so lose no more of them.
            if scaler.get_scale() >= scale or has_finite_weights(self._swarm):
                return
        self._swarm.step(batch_size=batch_size)


def has_finite_weights(swarm: Optimizer) -> bool:
    return all(is_finite(weight.detach()) for group in swarm.param_groups for weight in group["params"])
