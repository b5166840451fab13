"""The Trainer's steps, events and intervals, by the swarm's progress."""

import contextlib
import logging
import math
import sys
from collections.abc import Callable

from transformers import IntervalStrategy, Trainer

from covey.errors import NonFiniteError
from covey.integrations.steps import current_step, has_finite_weights, last_step
from covey.integrations.transformers.feeding import Feeder, notify
from covey.optim import Left, Optimizer

logger = logging.getLogger(__name__)


class Loop:
    """A step lasts until the swarm's epoch changes, by however much.

    One of the Trainer's epochs has `steps_per_pass` steps, or without that is the whole run.
    `evaluate_and_save` does what the Trainer's `control` asks for. `roll_back` recovers from an error, or raises it.
    """

    def __init__(
        self,
        trainer: Trainer,
        swarm: Optimizer,
        feeder: Feeder,
        evaluate_and_save: Callable[[], None],
        roll_back: Callable[[NonFiniteError], None],
        steps_per_pass: int | None,
    ) -> None:
        self._trainer, self._swarm, self._evaluate_and_save = trainer, swarm, evaluate_and_save
        self._feeder, self._steps_per_pass = feeder, steps_per_pass
        self._rate, self._pass, self._is_in_a_pass = float(swarm.param_groups[0]["lr"]), 0, True
        self._roll_back, self._reported_step = roll_back, trainer.state.global_step

    def run(self) -> float | None:
        """Return the mean loss of this peer's batches, if it had any."""
        self._trainer.control.should_training_stop = False  # A checkpoint may have restored it.
        try:
            self._swarm.load_state_from_peers()
            self._follow_swarm()
            self._pass = self._passes()
            while not self._trainer.control.should_training_stop:
                try:
                    self._step()
                    self._end_pass_if_due()
                except NonFiniteError as error:
                    self._roll_back(error)
                    self._follow_swarm()
                    self._reported_step = self._trainer.state.global_step
        except Left:
            self._trainer.control.should_evaluate = False
            self._trainer.control.should_save = self._trainer.args.save_strategy != IntervalStrategy.NO
            self._report()
            raise
        if self._is_in_a_pass:
            self._end_pass()
        self._swarm.eval()
        return self._feeder.whole_loss()

    def _step(self) -> None:
        trainer, swarm = self._trainer, self._swarm
        if not self._is_in_a_pass:
            self._is_in_a_pass = True
            notify(trainer, "on_epoch_begin")
        notify(trainer, "on_step_begin")
        start, self._rate = self._place(), float(swarm.param_groups[0]["lr"])
        while not (swarm.finished or trainer.control.should_training_stop):
            self._feeder.feed()
            if self._place() != start:
                break
            notify(trainer, "on_substep_end")
        self._feeder.publish_losses()
        self._follow_swarm()
        if trainer.state.global_step >= trainer.state.max_steps and not swarm.finished:
            swarm.finish()  # The Trainer stops here, and peers must first take one state.
        self._ask_for_what_is_due()
        notify(trainer, "on_step_end")
        self._do_what_is_asked()

    def _end_pass_if_due(self) -> None:
        previous, self._pass = self._pass, self._passes()
        if self._pass > previous and not self._trainer.control.should_training_stop:
            self._end_pass()

    def _end_pass(self) -> None:
        self._is_in_a_pass = False
        notify(self._trainer, "on_epoch_end")
        self._do_what_is_asked()

    def _passes(self) -> int:
        return self._trainer.state.global_step // self._steps_per_pass if self._steps_per_pass else 0

    def _do_what_is_asked(self) -> None:
        trainer, swarm = self._trainer, self._swarm
        if trainer.control.should_log:
            loss = self._feeder.take_recent_loss()
            trainer.store_flos()
            trainer.log(({} if loss is None else {"loss": loss}) | {"learning_rate": self._rate})
        if trainer.control.should_evaluate or trainer.control.should_save:
            # One pause covers both, so that a best checkpoint has the weights that were evaluated.
            with swarm.paused() if trainer.control.should_evaluate else contextlib.nullcontext():
                swarm.wait_for_delayed_updates()
                swarm.eval()
                self._report()

    def _ask_for_what_is_due(self) -> None:
        """The Trainer's own callback sees only exact multiples, which a jump passes over."""
        args, state, control = self._trainer.args, self._trainer.state, self._trainer.control
        previous, self._reported_step = self._reported_step, state.global_step
        is_last = self._swarm.finished

        def is_due(strategy: object, every: int) -> bool:
            if strategy != IntervalStrategy.STEPS or not every:
                return False
            return is_last or state.global_step // every > previous // every

        control.should_log |= is_due(args.logging_strategy, state.logging_steps)
        control.should_log |= args.logging_first_step and not previous
        control.should_evaluate |= is_due(args.eval_strategy, state.eval_steps) and state.global_step >= args.eval_delay
        control.should_save |= is_due(args.save_strategy, state.save_steps)
        control.should_training_stop |= is_last

    def _report(self) -> None:
        control = self._trainer.control
        self._follow_swarm()
        if control.should_save and not has_finite_weights(self._swarm, self._feeder.ranks):
            logger.warning("The weights hold NaN or infinity, so step %d is not saved", self._trainer.state.global_step)
            control.should_save = False
        control.should_log = False
        self._evaluate_and_save()

    def _follow_swarm(self) -> None:
        state = self._trainer.state
        state.global_step = current_step(self._swarm)
        state.max_steps = last_step(self._swarm) or sys.maxsize
        state.epoch = state.global_step / (self._steps_per_pass or state.max_steps)
        state.num_train_epochs = math.ceil(state.max_steps / (self._steps_per_pass or state.max_steps))

    def _place(self) -> tuple[int, int]:
        return self._swarm.generation, self._swarm.local_epoch
