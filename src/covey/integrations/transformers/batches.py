"""A peer's own order of the data, and how much each batch counts."""

import contextlib
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard  # type: ignore[import-untyped]
from torch.utils.data import IterableDataset
from transformers import PreTrainedModel, Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import find_batch_size

from covey.integrations.steps import passes_over

logger = logging.getLogger(__name__)

Batch = Mapping[str, Any]

_IGNORED = -100
_TRAINERS_OF_PAIRS = {"DPOTrainer", "RewardTrainer"}  # TRL's, whose batches have a chosen and a rejected row for each.


def endless(loader: Iterable[Batch], seed: int) -> Iterator[Batch]:
    for _ in passes_over(loader, seed):
        batches = _on_the_host(loader)
        if (first := next(batches, None)) is None:
            raise ValueError("the training data gives no batch; it must be readable again for each pass")
        yield first
        yield from batches


def destination(loader: Iterable[Batch]) -> torch.device | None:
    """Where the loader would have moved the batches that `endless` leaves on the host."""
    return loader.device if isinstance(loader, DataLoaderShard) else None


def _on_the_host(loader: Iterable[Batch]) -> Iterator[Batch]:
    """Counting a batch's tokens on the device would wait for the device."""
    batches = iter(loader)
    while True:
        with contextlib.ExitStack() as stack:
            if device := destination(loader):  # Only for our own reads, since callbacks have the loader too.
                stack.callback(setattr, loader, "device", device)
                loader.device = None  # type: ignore[attr-defined]
            if (batch := next(batches, None)) is None:
                return
        yield batch


def count_input_tokens(trainer: Trainer, batch: Batch) -> int:
    """What the batch adds to `num_input_tokens_seen`."""
    kind = trainer.args.include_num_input_tokens_seen
    if kind == "no":
        return 0
    if (inputs := main_input(trainer, batch)) is None:
        logger.warning("This batch adds nothing to num_input_tokens_seen, since it lacks the model's main_input_name")
        return 0
    if kind == "non_padding":
        if "attention_mask" in batch:
            return int(batch["attention_mask"].sum())
        if (padding := getattr(trainer.processing_class, "pad_token_id", None)) is not None:
            return int(inputs.ne(padding).sum())
    return inputs.numel()


def main_input(trainer: Trainer, batch: Batch) -> torch.Tensor | None:
    name = getattr(trainer.model, "main_input_name", "input_ids")
    inputs = batch.get(name) if isinstance(batch, Mapping) else None
    return inputs if isinstance(inputs, torch.Tensor) else None


def warn_of_a_fixed_order(trainer: Trainer) -> None:
    is_sequential = getattr(trainer.args, "train_sampling_strategy", None) == "sequential"
    if is_sequential or isinstance(trainer.train_dataset, IterableDataset):
        logger.warning(
            "The Trainer does not shuffle this data. Give each peer its own part, or a stream that shuffles by "
            "set_epoch(), such as dataset.shuffle(); otherwise all peers train on the same batches"
        )


class Counter:
    """Counts what a batch's loss is the mean over. Without a `unit`, the first batch decides."""

    def __init__(self, trainer: Trainer, unit: str | None) -> None:
        model: Any = trainer.model_wrapped
        self._batch_size = trainer.args.per_device_train_batch_size
        kinds = {kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")}
        self._rows_per_sample = 2 if kinds & _TRAINERS_OF_PAIRS else 1
        # PEFT and torch.compile wrap the model that computes the loss.
        core = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
        self._is_causal, self._has_sequence_loss = _is_causal(core), type(core).__name__.endswith("ForCTC")
        self.unit = unit

    def __call__(self, batch: Batch) -> int:
        if isinstance(batch, list):  # TRL draws the prompts of several batches at once, to generate their completions.
            return min(len(batch), self._batch_size)
        labels = batch.get("shift_labels", batch.get("labels"))
        if self.unit is None:
            has_tokens = isinstance(labels, torch.Tensor) and labels.ndim == 2 and not labels.is_floating_point()
            self.unit = "tokens" if has_tokens and not self._has_sequence_loss else "samples"
            logger.info("Batches, and target_batch_size, are counted in %s", self.unit)
        if self.unit == "samples":
            if (samples := find_batch_size(dict(batch))) is None:  # type: ignore[no-untyped-call]
                raise ValueError("a batch has no tensor to tell its size; override SwarmTrainer.count_items")
            return math.ceil(int(samples) / self._rows_per_sample)
        if not isinstance(labels, torch.Tensor):
            raise ValueError("a batch has no labels whose tokens could be counted; override SwarmTrainer.count_items")
        if self._is_causal and "shift_labels" not in batch:
            labels = labels[..., 1:]  # Nothing predicts the first token.
        return int(labels.ne(_IGNORED).sum())


def _is_causal(model: torch.nn.Module) -> bool:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    names = {kind.__name__ for kind in type(model).__mro__}
    has_causal_loss = getattr(model, "loss_type", None) in ("ForCausalLM", "ForConditionalGeneration")
    return has_causal_loss or not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
