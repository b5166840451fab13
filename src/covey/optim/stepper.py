"""From a batch's gradient to the inner optimizer's step."""

from covey.optim.averagers import RunGradients, RunState
from covey.optim.modes import Mode
from covey.utils.concurrency.futures import Future


class Stepper:
    """With `gradients` it accumulates, and a strategy calls `step`. Without, it steps after every batch."""

    def __init__(self, mode: Mode, run_state: RunState, gradients: RunGradients | None) -> None:
        self._mode, self._run_state, self._state, self._gradients = mode, run_state, run_state.state, gradients
        self._positions = {name: position for position, name in enumerate(self._state.trained)}
        self._local_step: Future[None] | None = None
        self.loss_scale = 1.0  # The factor that is still in the model's gradients.

    def take_batch(self, batch_size: int) -> None:
        if self._gradients:
            self._gradients.loss_scale = self.loss_scale
            self._gradients.accumulate_grads_(batch_size)
            return
        self.finish()
        self._state.take_model_gradients(self.loss_scale)
        if self._mode.delays_local_step:
            self._local_step = self._run_state.in_background(self._step_locally)
        else:
            self._step_locally()
            self._state.update_model()

    def finish(self) -> None:
        """Wait for a local step that runs in the background, and give the model its result."""
        if self._local_step:
            self._local_step.exception()  # If Ctrl-C interrupts this wait, the step is still ours to finish.
            step, self._local_step = self._local_step, None
            step.result()
            self._state.update_model()

    def is_used(self, name: str) -> bool:
        return self._gradients is None or bool(self._gradients.used_flags[self._positions[name]])

    def step(self) -> None:
        if self._gradients is None:
            raise RuntimeError("a strategy that takes local steps has no gradients to step on")
        with self._gradients.use_averaged_gradients(list(self._state.trained.values())):
            self._state.step(self._mode.max_grad_norm)

    def _step_locally(self) -> None:
        with self._run_state.get_tensors():
            self._state.step(self._mode.max_grad_norm)
