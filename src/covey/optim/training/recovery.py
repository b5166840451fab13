"""Takes a peer back to the agreed state, when its local steps or its program's edits have gone wrong."""

import contextlib
import logging
from collections.abc import Callable

import torch

from covey.optim.training.agreed import AgreedState
from covey.optim.training.state import TrainingState
from covey.run.config import Mode
from covey.run.progress import Fault
from covey.run.screening import LARGE_EDIT
from covey.tensors.norms import all_finite

logger = logging.getLogger(__name__)


class Recovery:
    """`locked` holds the shared state still."""

    def __init__(
        self,
        mode: Mode,
        state: TrainingState,
        agreed: AgreedState,
        locked: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.offered_edit = 0.0  # The size of the edits behind the batches that are set aside.
        self._mode, self._state, self._agreed, self._locked = mode, state, agreed, locked

    def keeps_edits(self) -> bool:
        """Whether they are part of the training, as clamping or masking after every step is."""
        return self._agreed.is_copy and self._state.edits.are_habitual and self._largest_edit() <= LARGE_EDIT

    def undo_edits(self) -> None:
        if self._largest_edit() > LARGE_EDIT or not (self._mode.takes_local_steps or self.keeps_edits()):
            self.drop_local_work()

    def has_unjudged_edits(self) -> bool:
        return self._agreed.is_copy and self._state.edits.size() > 0

    def undo_unjudged_edits(self, *, is_ours: bool, is_alone: bool) -> None:
        """No round has seen them, and the update would make them part of the agreed weights."""
        if self._agreed.is_copy and self._state.is_schedule_free and self._largest_edit() <= self._rounding():
            # Its own eval() and train() do not quite undo each other, in too few values to be sure to notice.
            self._agreed.restore_weights()
            self._state.edits.forget()
            self.offered_edit = 0.0
        if not self._agreed.is_copy or (is_ours and is_alone):
            return
        edits = self._state.edits
        if edits.size() > (LARGE_EDIT if is_ours or edits.are_habitual else 0):
            logger.warning("This program changed the model's weights outside step(). They have been restored")
            self.drop_local_work()

    @torch.no_grad()
    def undo(self, fault: Fault) -> None:
        """On a worker, it leaves the model alone, which gets the shared weights after the update anyway."""
        if self._mode.takes_local_steps or (fault is Fault.WEIGHTS and not self._mode.delays_update):
            self.drop_local_work()
        if self._mode.takes_local_steps and fault is Fault.UPDATE:
            self._state.forget_spoilt_statistics(all_of_them=True)

    def drop_non_finite_work(self) -> bool:
        """Return whether the shared weights are sound. If they are not, nothing here can help."""
        state = self._state
        if not all_finite([*self._agreed.weights.values(), *state.strategy_state.values()]):
            return False
        if self._mode.takes_local_steps or state.edits.are_spoilt or not all_finite(state.parameters.values()):
            self.drop_local_work()
            self.offered_edit = 0.0
        if self._mode.takes_local_steps:
            with self._locked():
                state.forget_spoilt_statistics()
        return True

    def drop_spoilt_steps(self) -> bool:
        """Nothing has checked the latest local steps, and NaN in them would stop an update halfway."""
        if all_finite(self._state.trained.values()):
            return False
        logger.warning("Dropped this peer's latest local steps, which left NaN or infinity in its weights")
        self._state.restart_from_shared_weights()
        self._state.forget_spoilt_statistics()
        return True

    def drop_local_work(self) -> None:
        """Whatever local steps, or the program itself, have done to the model."""
        with self._locked():
            self._agreed.restore_weights()
            self.return_to_shared_state()
        self._state.edits.forget()

    def return_to_shared_state(self) -> None:
        with self._locked(), torch.no_grad():
            self._state.restart_from_shared_weights()
            self._agreed.restore_buffers()

    def _rounding(self) -> float:
        return 16 * max(torch.finfo(weight.dtype).eps for weight in self._state.parameters.values())

    def _largest_edit(self) -> float:
        return max(self._state.edits.size(), self.offered_edit)
