"""All that covey uses of the Trainer beyond its documented hooks, and the checks that a release still has it."""

import copy
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from accelerate.utils import save_fsdp_model  # type: ignore[import-untyped]

from covey.integrations.releases import Method, Releases

RELEASES = Releases(transformers, "SwarmTrainer", oldest="5.3", newest="5.27")
METHODS = [
    Method(
        "transformers:Trainer._run_epoch",
        ("train_dataloader", "resume_from_checkpoint", "ignore_keys_for_eval", "start_time"),
        by_keyword=True,
        is_overridden=True,
    ),
    Method("transformers:Trainer._save_optimizer_and_scheduler", ("output_dir",), is_overridden=True),
    Method("transformers:Trainer.set_initial_training_values", ("args", "dataloader"), is_overridden=True),
    Method(
        "transformers:Trainer._maybe_log_save_evaluate",
        ("tr_loss", "grad_norm", "model", "trial", "epoch", "ignore_keys_for_eval", "start_time"),
    ),
    Method("transformers:Trainer.training_step", ("model", "inputs", "num_items_in_batch")),
    Method("transformers:Trainer.store_flos"),
]


class HookedTrainer(transformers.Trainer):
    """A Trainer with hooks for its inner loop and for its optimizer's files, which callbacks cannot replace."""

    _planned_steps = 0

    def _plan_steps(self, loader: Any) -> int:
        """Return how many steps the run is to have."""
        raise NotImplementedError

    def _train_on(self, loader: Iterable[Any], checkpoint: str | None, evaluate_and_save: Callable[[], None]) -> None:
        """Take all the steps. The Trainer has prepared everything, and will wind up.

        `evaluate_and_save` does what `control` asks for.
        """
        raise NotImplementedError

    def _save_training_state(self, folder: str) -> None:
        """Write what takes the place of the optimizer's and the scheduler's files."""
        raise NotImplementedError

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.add_callback(_LoopGuard)
        try:
            return super().train(*args, **kwargs)
        finally:
            self.remove_callback(_LoopGuard)

    def set_initial_training_values(self, args: transformers.TrainingArguments, dataloader: Any) -> Any:
        """The Trainer is to enter our loop once, whichever step it resumes from."""
        args = copy.copy(args)
        args.max_steps = self._planned_steps = self._plan_steps(dataloader)
        _epochs, _steps_per_epoch, *rest = super().set_initial_training_values(args, dataloader)
        return 1, sys.maxsize, *rest

    def _run_epoch(  # type: ignore[override]
        self,
        *,
        train_dataloader: Iterable[Any],
        resume_from_checkpoint: str | None,
        ignore_keys_for_eval: list[str] | None,
        start_time: float,
        **_: Any,
    ) -> None:
        def evaluate_and_save() -> None:
            model: Any = self.model_wrapped
            no_loss = torch.zeros(())  # It is read only for logging, which the caller does.
            self._maybe_log_save_evaluate(no_loss, None, model, None, 0, ignore_keys_for_eval, start_time)

        self.remove_callback(_LoopGuard)
        if (self.state.num_train_epochs, self.state.max_steps) != (1, self._planned_steps):
            raise RELEASES.refusal("Trainer.set_initial_training_values returns other values")
        RELEASES.check_attributes(self, "current_flos")
        self.accelerator.gradient_accumulation_steps = 1  # Under Transformers 5.3, it would divide the loss again.
        _check_weighting(self)
        self._train_on(train_dataloader, resume_from_checkpoint, evaluate_and_save)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.is_fsdp_enabled:  # The Trainer writes the shards here, and needs them to resume.
            plugin = self.accelerator.state.fsdp_plugin
            save_fsdp_model(plugin, self.accelerator, self.model, output_dir, adapter_only=True)
        self._save_training_state(output_dir)


class _LoopGuard(transformers.TrainerCallback):
    """A Trainer that goes round our loop would train alone, and seem to succeed."""

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        raise RELEASES.refusal(
            "its loop does not call Trainer._run_epoch, perhaps because a subclass or another package has replaced it"
        )


def divides_itself(trainer: transformers.Trainer) -> bool:
    """Whether the loss is a sum over `num_items_in_batch`, and not the batch's mean."""
    declared = getattr(trainer, "loss_is_scaled_for_ga", None)
    return trainer.compute_loss_func is not None if declared is None else bool(declared)


def divide_next_loss(trainer: transformers.Trainer, divisor: float) -> None:
    """`training_step` takes this for the number of accumulated batches."""
    trainer.current_gradient_accumulation_steps = divisor  # type: ignore[assignment]


def _check_weighting(trainer: transformers.Trainer) -> None:
    """Signatures do not show what a loss is divided by. So pass a known one through a plain Trainer's step."""
    weight = torch.ones((), device=trainer.args.device, requires_grad=True)
    plain: Any = object.__new__(transformers.Trainer)
    vars(plain).update(
        vars(trainer),
        loss_is_scaled_for_ga=getattr(trainer, "loss_is_scaled_for_ga", None),
        compute_loss=lambda *_, **__: weight.clone(),
    )
    divisor, items = (1.0, torch.tensor(8)) if divides_itself(trainer) else (4.0, None)
    divide_next_loss(plain, divisor)
    try:
        loss = transformers.Trainer.training_step(plain, torch.nn.Identity(), {"input_ids": weight.detach()}, items)
    except (AttributeError, TypeError) as error:
        raise RELEASES.refusal(f"a trial of Trainer.training_step has failed with {error!r}") from error
    scale = trainer.accelerator.scaler.get_scale() if trainer.accelerator.scaler else 1.0
    if weight.grad is None or (loss.item(), weight.grad.item()) != (1 / divisor, scale / divisor):
        raise RELEASES.refusal("Trainer.training_step scales the loss in another way, so batches would count wrongly")
