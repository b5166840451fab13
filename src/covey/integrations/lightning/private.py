"""The checks that a release of Lightning still has the private members that `loop` uses."""

import types
from typing import Any

import lightning
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from covey.integrations.releases import Method, Releases

_LOOP = "lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop"
_SAVER = "lightning.pytorch.callbacks:ModelCheckpoint"

RELEASES = Releases(lightning, "SwarmStrategy", oldest="2.5", newest="2.6")
METHODS = [
    Method(f"{_LOOP}.run", ("data_fetcher",)),
    Method(f"{_LOOP}.on_advance_end", ("data_fetcher",), is_overridden=True),
    Method(f"{_LOOP}._should_check_val_fx", ("data_fetcher",), is_overridden=True),
    Method(f"{_LOOP}.on_save_checkpoint", is_overridden=True),
    Method(f"{_SAVER}._monitor_candidates", ("trainer",)),
    Method(f"{_SAVER}._save_topk_checkpoint", ("trainer", "monitor_candidates")),
    Method(f"{_SAVER}._save_last_checkpoint", ("trainer", "monitor_candidates")),
]
_COUNTERS = ("automatic_optimization.optim_progress.optimizer.step", "manual_optimization.optim_step_progress")


def check_members(trainer: Trainer) -> None:
    """Those that only objects have. Setting one that has gone would raise nothing."""
    RELEASES.check_attributes(
        trainer,
        "fit_loop._can_stop_early",
        "fit_loop._data_source.dataloader",
        "fit_loop.min_epochs",
        "fit_loop.epoch_loop.max_steps",
        "fit_loop.epoch_loop.min_steps",
        "fit_loop.epoch_loop.val_loop._data_source.dataloader",
        *(f"fit_loop.epoch_loop.{counter}.total.{name}" for counter in _COUNTERS for name in ("ready", "completed")),
    )
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint):
            RELEASES.check_attributes(saver, "_every_n_train_steps", "_last_global_step_saved")
    if not _takes_its_step_from_the_loop(trainer):
        raise RELEASES.refusal("Trainer.global_step no longer comes from the training loop")


def _takes_its_step_from_the_loop(trainer: Trainer) -> bool:
    fit_loop: Any = trainer.fit_loop
    loop, step = fit_loop.epoch_loop, trainer.global_step + 1
    fit_loop.epoch_loop = types.SimpleNamespace(**vars(loop) | {"global_step": step})
    try:
        return trainer.global_step == step
    finally:
        fit_loop.epoch_loop = loop
