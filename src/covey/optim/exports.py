"""The agreed weights in the forms that others ask for: as an export, as a checkpoint, or as a followers' release."""

from collections.abc import Mapping

import torch

from covey.averaging.state.transfer import Snapshot
from covey.checkpoint import export
from covey.errors import CheckpointError
from covey.follow.layout import write_out
from covey.follow.messages import Edition
from covey.follow.series import Copy
from covey.optim.checkpoint_content import Saver
from covey.optim.training.learner import TorchLearner
from covey.tensors.names import plain_name


class Exports:
    """Any thread may ask."""

    def __init__(self, learner: TorchLearner, saver: Saver) -> None:
        self._learner, self._saver = learner, saver

    def of(self, shared: Mapping[str, torch.Tensor], *, frozen: bool, ema: bool) -> export.Export:
        """It may have the state's own tensors, so the caller holds the learner's lock."""
        agreed = self._learner.agreed
        return self._saver.export(agreed.ema_weights() if ema else agreed.evaluation_weights(shared), frozen=frozen)

    def snapshot(self, subject: bytes) -> Snapshot:
        with self._learner.locked():
            if subject == export.CHECKPOINT:
                return export.snapshot_of(self._saver.shared_content())
            return export.snapshot_of(self._agreed(export.WITH_FROZEN in subject, export.WITH_EMA in subject).plain())

    def for_followers(self, edition: Edition) -> Copy:
        with self._learner.locked():
            state, agreed = self._learner.state, self._agreed(edition.frozen, edition.ema)
            frozen = {plain_name(name): weight for name, weight in state.frozen.items()}
            # After a rollback to before their unfreezing, followers still have the trained values of these.
            refrozen = {plain_name(name): own for name, own in state.frozen.items() if name in state.ever_unfrozen}
            weights = agreed._replace(weights={**agreed.weights, **refrozen})
            return Copy(self._learner.version, *write_out(weights, frozen, edition))

    def _agreed(self, frozen: bool, ema: bool) -> export.Export:
        if ema and not self._learner.state.ema:
            raise CheckpointError(export.NO_EMA)
        return self.of(self._learner.agreed.weights, frozen=frozen, ema=ema)
