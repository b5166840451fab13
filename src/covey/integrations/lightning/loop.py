"""Makes Lightning's training loop count the swarm's steps.

Lightning has no public way to say what a step is, or when to validate. All that we use of its private API is here,
and `private` checks each member.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.utilities.exceptions import SIGTERMException

from covey.integrations.steps import Window, current_step, last_step
from covey.optim import Left, Optimizer


class SwarmLoop(_TrainingEpochLoop):
    """Takes over from the Trainer's loop over one pass of the data.

    The swarm's step stays the same for many batches, and then may jump. So periodic work is due when the step has
    reached or passed a multiple of the period, where Lightning would ask whether it is one.
    """

    def __init__(self, trainer: Trainer, optimizer: Optimizer, window: Window) -> None:
        self.__dict__.update(vars(trainer.fit_loop.epoch_loop))  # It has the limits and the validation data already.
        self._optimizer, self._window, self._own_max_steps = optimizer, window, trainer.max_steps
        self.start_periods()

    @property
    def global_step(self) -> int:
        return current_step(self._optimizer)

    @property
    def max_steps(self) -> int:
        """During `fit` it is the run's, which any peer may change."""
        return (last_step(self._optimizer) or -1) if self._optimizer.is_alive() else self._own_max_steps

    @max_steps.setter
    def max_steps(self, steps: int) -> None:
        self._own_max_steps = steps

    def start_periods(self) -> None:
        """Nothing is owed for the steps so far."""
        self._checked_at = self._started_at = self.global_step
        self._offered_at: dict[ModelCheckpoint, int] = {}
        self._owes_validation = False
        self._stop_if_finished()

    def run(self, data_fetcher: Any) -> None:
        with contextlib.suppress(SIGTERMException):  # Its exit status is 0, as if the work were done.
            super().run(data_fetcher)
        if self.trainer.received_sigterm:
            raise Left

    def on_advance_end(self, data_fetcher: Any) -> None:
        self._stop_if_finished()
        self._owes_validation |= self._is_validation_due(data_fetcher)
        if self._should_check_val_fx(data_fetcher):
            self._validate(data_fetcher)
        else:
            super().on_advance_end(data_fetcher)
        # The steps that passed during a validation call for no other, or a slow one would leave no time to train.
        self._checked_at = self.global_step
        self._save_missed_checkpoints()

    def on_save_checkpoint(self) -> dict[str, Any]:
        """Any other strategy resumes from these counters."""
        automatic, manual = self.automatic_optimization, self.manual_optimization
        for steps in automatic.optim_progress.optimizer.step, manual.optim_step_progress:
            steps.total.ready = steps.total.completed = self.global_step
        return super().on_save_checkpoint()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Not between accumulated batches: catching up after the pause would leave their gradients out of date."""
        return self._owes_validation and (not self._window.size or self.trainer.should_stop)

    def _is_validation_due(self, data_fetcher: Any) -> bool:
        trainer, period = self.trainer, self.trainer.val_check_interval
        if not isinstance(period, int):  # A share of this peer's data, or a time.
            return super()._should_check_val_fx(data_fetcher)
        is_last = trainer.should_stop and trainer.fit_loop._can_stop_early
        return trainer.enable_validation and (is_last or self._has_passed(period, self._checked_at))

    def _validate(self, data_fetcher: Any) -> None:
        with self._optimizer.paused(), self._optimizer.shared_weights():
            self._optimizer.eval()
            was_final = self._optimizer.finished
            super().on_advance_end(data_fetcher)
        self._stop_if_finished()
        if self._optimizer.finished and not was_final:
            super().on_advance_end(data_fetcher)
        self._optimizer.train()
        self._owes_validation = False

    def _save_missed_checkpoints(self) -> None:
        """A ModelCheckpoint looks once a batch, and saves only if the step is a multiple at that moment."""
        trainer = self.trainer
        for saver in trainer.checkpoint_callbacks:
            if not isinstance(saver, ModelCheckpoint) or saver._every_n_train_steps < 1:
                continue
            # One that keeps only its best checkpoints does not record the steps that it has turned down.
            since = max(saver._last_global_step_saved, self._offered_at.get(saver, self._started_at))
            if self._has_passed(saver._every_n_train_steps, since):
                metrics = saver._monitor_candidates(trainer)
                if saver.monitor is None or saver.monitor in metrics:
                    self._offered_at[saver] = self.global_step
                    saver._save_topk_checkpoint(trainer, metrics)
                    saver._save_last_checkpoint(trainer, metrics)

    def _has_passed(self, period: int, since: int) -> bool:
        return self.global_step // period != since // period

    def _stop_if_finished(self) -> None:
        if self._optimizer.finished:
            self.trainer.should_stop, self.trainer.fit_loop.min_epochs, self.min_steps = True, 0, None


@contextlib.contextmanager
def around_dataloader_hooks(trainer: Trainer, context: Callable[[], Any]) -> Iterator[None]:
    """During the block, each call of `train_dataloader` or `val_dataloader` runs in a new `context()`."""
    sources: list[Any] = [trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source]
    with contextlib.ExitStack() as stack:
        for source in sources:
            source.dataloader = context()(source.dataloader)
            stack.callback(delattr, source, "dataloader")
        yield
