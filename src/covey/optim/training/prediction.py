"""Lets a peer that trains on during a round compute its gradients where that round is about to take the weights.

Otherwise each gradient would be a step old. The guess is a trial step on this peer's own gradient. Nothing that the
peers share depends on it.
"""

import logging
from collections.abc import Iterator, Sequence

import torch

from covey.averaging.state.snapshots import spooled_copies
from covey.optim.training.agreed import AgreedState
from covey.optim.training.chain import members_of
from covey.optim.training.gradients import Gradients
from covey.optim.training.inner_optimizer import step_twin, twin_of
from covey.optim.training.packed import copy_of
from covey.optim.training.state import TrainingState
from covey.tensors.devices import is_out_of_memory
from covey.tensors.transfer import copy_all, in_buckets
from covey.utils.text import describe

logger = logging.getLogger(__name__)

# Going further than the trial step makes up for its noise. Beyond this, SGD would be less stable than with no guess.
REACH = 1.5


class Prediction:
    """The methods that return a flag say by it whether they have changed the model."""

    def __init__(self, state: TrainingState, agreed: AgreedState, gradients: Gradients) -> None:
        self._state, self._agreed, self._gradients = state, agreed, gradients
        self._is_made, self._was_made, self._is_possible = False, False, True
        self._hidden: list[torch.Tensor] = []

    @torch.no_grad()
    def make(self, gradient_scale: float) -> bool:
        """From the gradients that are set aside, before a round replaces them."""
        state = self._state
        if self._is_made or not self._is_possible:
            return False
        self._is_made = self._was_made = True
        originals = {id(weight): state.parameters[name] for name, weight in state.trained.items()}
        try:
            with self._gradients.installed(list(state.trained.values())):
                for member in members_of(state.optimizer):
                    for weights, ahead in _trial_steps(member, set(originals), gradient_scale):
                        copy_all([originals[id(weight)] for weight in weights], ahead)
        except Exception as error:  # Such as a lack of memory. The optimizer itself has not been touched.
            self.withdraw()
            self._is_possible = is_out_of_memory(error)
            logger.warning("Gradients will be a step old, since a trial step has failed: %s", describe(error))
        return True

    def give_way_to_edits(self) -> None:
        """In place of `make`, for a program that edits its weights. Withdrawing a prediction would undo that."""
        if self._was_made:
            self._was_made = False
            logger.warning(
                "This program changed the model's weights, and if those were predicted, the change is lost. Call "
                "wait_for_delayed_updates() before such a change, or pass predict_weights=False"
            )

    def withdraw(self) -> bool:
        """Give the model the true weights."""
        is_shown = self._is_made and not self._hidden
        self.note_overwritten()
        if is_shown:
            self._show_true_weights()
        return is_shown

    def hide(self) -> bool:
        """Give the model the true weights, until `show`."""
        if is_shown := self._is_made and not self._hidden:
            self._hidden = spooled_copies(list(self._state.parameters.values()))
            self._show_true_weights()
        return is_shown

    def show(self) -> bool:
        if hidden := self._hidden:
            self._hidden = []
            copy_all(self._state.parameters.values(), hidden)
        return bool(hidden)

    def note_overwritten(self) -> None:
        self._is_made, self._hidden = False, []

    def _show_true_weights(self) -> None:
        self._agreed.restore_weights()
        self._state.update_model()


def _trial_steps(
    optimizer: torch.optim.Optimizer, trained: set[int], gradient_scale: float
) -> Iterator[tuple[Sequence[torch.Tensor], list[torch.Tensor]]]:
    """Some weights, and the guess for them. Only a bucket of them, with its statistics, is copied at a time."""
    twin = twin_of(optimizer)
    for group in optimizer.param_groups:
        used = [weight for weight in group["params"] if id(weight) in trained and weight.grad is not None]
        for weights in in_buckets(used, lambda weight: weight.nbytes):
            copies = [weight.detach().clone().requires_grad_() for weight in weights]
            states = {}
            for weight, own in zip(weights, copies, strict=True):
                own.grad = None if weight.grad is None else weight.grad * gradient_scale
                states[own] = {key: copy_of(value) for key, value in optimizer.state.get(weight, {}).items()}
            step_twin(twin, group, states)
            yield weights, [weight.lerp(own, REACH) for weight, own in zip(weights, copies, strict=True)]
