"""A peer's own order of the data, and how much each batch counts."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset
from transformers import PreTrainedModel, Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import find_batch_size

logger = logging.getLogger(__name__)

Batch = Mapping[str, Any]

_IGNORED = -100


def endless(loader: Iterable[Batch], seed: int) -> Iterator[Batch]:
    """Samplers and streams shuffle by their seed plus the pass's number, so each peer counts from another one."""
    for number in itertools.count(seed):
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(number)
        batches = iter(loader)
        if (first := next(batches, None)) is None:
            raise ValueError("the training data gives no batch; it must be readable again for each pass")
        yield first
        yield from batches


def warn_of_a_fixed_order(trainer: Trainer) -> None:
    is_sequential = getattr(trainer.args, "train_sampling_strategy", None) == "sequential"
    if is_sequential or isinstance(trainer.train_dataset, IterableDataset):
        logger.warning(
            "The Trainer does not shuffle this data. Give each peer its own part, or a stream that shuffles by "
            "set_epoch(), such as dataset.shuffle(); otherwise all peers train on the same batches"
        )


class Counter:
    """Counts what a batch's loss is the mean over. Without a `unit`, the first batch decides."""

    def __init__(self, model: torch.nn.Module, unit: str | None) -> None:
        # PEFT and torch.compile wrap the model that computes the loss.
        core = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
        self._is_causal, self._has_sequence_loss = _is_causal(core), type(core).__name__.endswith("ForCTC")
        self.unit = unit

    def __call__(self, batch: Batch) -> int:
        labels = batch.get("shift_labels", batch.get("labels"))
        if self.unit is None:
            has_tokens = isinstance(labels, torch.Tensor) and labels.ndim == 2 and not labels.is_floating_point()
            self.unit = "tokens" if has_tokens and not self._has_sequence_loss else "samples"
            logger.info("Batches, and target_batch_size, are counted in %s", self.unit)
        if self.unit == "samples":
            if (samples := find_batch_size(dict(batch))) is None:  # type: ignore[no-untyped-call]
                raise ValueError("a batch has no tensor to tell its size; override SwarmTrainer.count_items")
            return int(samples)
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
