"""Puts averaged weights into the model for an evaluation, and takes them out whenever the run needs its own."""

import contextlib
import enum
from collections.abc import Iterator, Mapping

import torch

from covey.averaging.state.snapshots import spooled_copies
from covey.optim.training import schedule_free
from covey.optim.training.learner import TorchLearner
from covey.tensors.transfer import copy_all


class Average(enum.Enum):
    EMA = enum.auto()
    SCHEDULE_FREE = enum.auto()


class Display:
    def __init__(self, learner: TorchLearner) -> None:
        self.average: Average | None = None  # The one that the program has asked for.
        self._learner, self._state = learner, learner.state
        self._own: list[torch.Tensor] | None = None  # The model's values, while it holds others.

    def show(self, average: Average | None) -> None:
        """It takes effect at the end of `suspended`."""
        if average is Average.EMA:
            self._learner.agreed.ema_weights()  # Raises if there are none.
        self.average = average

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Around any call that reads or changes the state. Only the outermost does anything."""
        is_nested = self.average is not None and self._own is None
        if self._own is not None:
            copy_all(self._state.parameters.values(), self._own)
            self._own = None
            self._learner.note_model()
        try:
            yield
        finally:
            if self.average and not is_nested:
                self._learner.collect()
                with self._learner.locked():
                    weights, parameters = self._weights(), self._state.parameters
                    self._own = spooled_copies(list(parameters.values()))
                    copy_all(parameters.values(), [weights[name] for name in parameters])
                self._learner.note_model()

    def _weights(self) -> Mapping[str, torch.Tensor]:
        learner, state = self._learner, self._state
        if self.average is Average.EMA:
            return learner.agreed.ema_weights()
        return schedule_free.evaluation_weights(state.optimizer, state.trained, state.trained)
