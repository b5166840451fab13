"""Sends gradients during the backward pass that is going to close an epoch.

That is a guess. The program may yet clip them, add a second pass, or count another batch size. So `step` checks what
was sent, and only then lets the round end. After a wrong guess the group meets again, and gets the true gradients.
"""

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable

import torch

from covey.errors import NotRunningError
from covey.optim.training.draft import GradientDraft, is_worth_drafting
from covey.optim.training.gradients import Gradients
from covey.optim.training.learner import TorchLearner
from covey.run.foreground.participant import Participant
from covey.run.version import Version
from covey.tensors.devices import unless_out_of_memory

logger = logging.getLogger(__name__)

_MOST_DOUBLINGS = 8  # Of the epochs without a draft, after each wrong one.


def overlap_for(learner: TorchLearner, participant: Participant) -> "Overlap | None":
    """It needs a round that carries the gradients as they add up, beside their parameters."""
    config, gradients = learner.config, learner.gradients
    if gradients and gradients.is_in_place and config.accumulate_grads_on is None and is_worth_drafting(gradients):
        return Overlap(learner, gradients, participant)
    return None


class Overlap:
    """Its hooks are on the parameters only while a group stands, so a lone peer pays nothing for them."""

    def __init__(self, learner: TorchLearner, gradients: Gradients, participant: Participant) -> None:
        self._participant, self._epochs = participant, participant.epochs
        self._gradients, self._parameters, self._source = gradients, gradients.parameters, learner.source(Version())
        indices = {name: index for index, name in enumerate(learner.state.parameters)}
        self._order = [indices[name] for name in learner.state.backward_order]
        self._hooks: contextlib.ExitStack | None = None
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._batch: tuple[int, float] | None = None  # The last one's size and loss scale.
        self._unused: set[int] = set()
        self._is_steady = self._has_decided = False
        self._draft: GradientDraft | None = None
        self._on_progress: Callable[[], None] = lambda: None
        self._doublings = self._resumes_at = 0

    def end_batch(self, batch_size: int, loss_scale: float | None) -> None:
        """Call while the gradients are as the program left them. Afterwards, nothing reads them in the background."""
        draft, self._draft = self._draft, None
        batch = None if loss_scale is None else (batch_size, loss_scale)
        self._is_steady, self._batch = batch is not None and batch == self._batch, batch
        if self._epochs.has_standing_group or draft:
            self._unused = {index for index, parameter in enumerate(self._parameters) if parameter.grad is None}
        if draft is None:
            self._epochs.drop_draft()  # A step that raised may have left that of an earlier batch.
            return
        is_right = False
        try:
            with unless_out_of_memory():
                if batch and draft.is_right(*batch):
                    self._epochs.end_draft()
                    is_right = True
        finally:
            if not is_right:
                self._epochs.drop_draft()
            self._source.draft = None
        self._doublings = max(self._doublings - 1, 0) if is_right else min(self._doublings + 1, _MOST_DOUBLINGS)
        if not is_right:
            logger.debug("The gradients that were sent during the backward pass have changed since")
            self._resumes_at = self._participant.version.epoch + (1 << self._doublings)

    def begin_batch(self) -> None:
        """At the end of a step."""
        self._epochs.drop_draft()  # The epoch was not due after all.
        wait = self._resumes_at - self._participant.version.epoch
        is_resting = 0 < wait <= 1 << self._doublings  # A rollback ends the rest.
        self._has_decided = False
        if is_resting or not (self._is_steady and self._epochs.has_standing_group):
            self.close()
        elif self._hooks is None:
            self._hooks = contextlib.ExitStack()
            for index, parameter in enumerate(self._parameters):
                if parameter.requires_grad:  # The collector cannot see through a tensor's hooks.
                    hook = functools.partial(_on_gradient, weakref.ref(self), index)
                    self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]

    def close(self) -> None:
        if self._hooks:
            self._hooks.close()
        self._hooks = None

    def note_gradient(self, index: int) -> None:
        with self._lock:
            if not self._has_decided:
                self._has_decided = True
                self._begin_draft()
            if self._draft and self._draft.add(index):
                self._on_progress()

    def _begin_draft(self) -> None:
        if self._hooks and self._batch and self._participant.is_in_last_batch:
            self._draft = draft = GradientDraft(self._gradients, self._order, *self._batch, self._unused)
            self._source.draft = draft
            with contextlib.suppress(NotRunningError):  # The next step will say so.
                self._on_progress = self._epochs.send_draft(draft.samples)


def _on_gradient(overlap: "weakref.ref[Overlap]", index: int, parameter: torch.Tensor) -> None:
    if alive := overlap():
        alive.note_gradient(index)
