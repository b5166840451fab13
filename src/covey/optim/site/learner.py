"""The leader's learner, which keeps the ranks and its whole state in agreement."""

import contextlib
import functools
import math

from covey.averaging.state.transfer import Snapshot
from covey.data.position import Position
from covey.optim.config import Config
from covey.optim.site.coordinator import Coordinator
from covey.optim.site.digest import are_unequal, mismatch
from covey.optim.site.rank import Hyperparameters, Part
from covey.optim.site.spooling import Spooling
from covey.optim.training.exchanges import Exchanges
from covey.optim.training.gradients import Gradients
from covey.optim.training.learner import TorchLearner
from covey.optim.training.payload import SharedCopies
from covey.optim.training.recovery import Recovery
from covey.optim.training.state import ModelSpec
from covey.run.changes import Layout
from covey.run.config import Mode
from covey.run.learner import Update
from covey.run.progress import Fault
from covey.run.screening import Measures
from covey.run.version import Version

_NOTHING = Part(0)
_STATE = Part.WEIGHTS | Part.BUFFERS | Part.OPTIMIZER


class SiteLearner(TorchLearner):
    """For replicas. What changes here is sent only when the ranks need it, so many replays cost one transfer."""

    def __init__(self, coordinator: Coordinator, config: Config, spec: ModelSpec, position: Position | None) -> None:
        super().__init__(config, spec, position)
        self._coordinator, self._changed = coordinator, _STATE
        moves_statistics = config.average_opt_statistics or self.state.is_schedule_free
        self._changed_by_rounds = Part.WEIGHTS | Part.OPTIMIZER if moves_statistics else Part.WEIGHTS
        self._knows_edits = True
        self.state.edits.update_from_others = self.ask_for_edits

    def begin_call(self) -> None:
        """The user has had the model."""
        self._knows_edits = False

    def ask_for_edits(self) -> None:
        """What the program has done to any rank's weights counts as done to the site's. Each waits for its device."""
        if not self._knows_edits and self._coordinator.is_leading:
            self._knows_edits = True
            size = self._coordinator.broadcast("report_edits")
            self.state.edits.add(size)
            self.state.edits.are_spoilt |= math.isinf(size)

    def loading(self) -> contextlib.AbstractContextManager[object]:
        """Around reading a whole state, whose tensors the optimizer may keep."""
        return contextlib.nullcontext()

    def mark_changed(self, parts: Part) -> None:
        self._changed |= parts

    def send_changes(self) -> None:
        changed, self._changed = self._changed, _NOTHING
        if changed:
            self._coordinator.broadcast("take", changed)

    def take_layout(self, layout: Layout) -> None:
        before = self.amendments.layout
        if layout != before:
            self.collect_local_steps()
        super().take_layout(layout)
        if (layout := self.amendments.layout) != before and self._coordinator.is_leading:
            self._coordinator.broadcast("take_layout", layout)
            has_refrozen = layout.unfreezings[: len(before.unfreezings)] != before.unfreezings
            self.mark_changed(_STATE | Part.FROZEN if has_refrozen else _STATE)

    def note_model(self) -> None:
        super().note_model()
        self.mark_changed(Part.MODEL)

    def set_aside(self) -> None:
        if are_unequal(self._coordinator.broadcast("report_digests")):
            raise mismatch()
        super().set_aside()

    def show_shared_weights(self) -> None:
        super().show_shared_weights()
        self.mark_changed(Part.WEIGHTS | Part.BUFFERS)

    def hide_shared_weights(self) -> None:
        self.mark_changed(Part.WEIGHTS | Part.BUFFERS)
        super().hide_shared_weights()

    def update(self, update: Update) -> None:
        if self.strategy.takes_local_steps:  # Otherwise this may be a worker thread, and the model is left alone.
            self.collect()
            self.mark_changed(self._changed_by_rounds)
        super().update(update)

    def refresh_model(self) -> bool:
        self.mark_changed(Part.WEIGHTS | Part.BUFFERS)
        return super().refresh_model()

    def contribute(self, version: Version, *, is_alone: bool) -> Measures:
        self.collect_local_steps()
        return super().contribute(version, is_alone=is_alone)

    def take_weights(self) -> None:
        self.collect_local_steps()
        self.mark_changed(self._changed_by_rounds)
        super().take_weights()

    def recover(self) -> bool:
        self.ask_for_edits()
        self.collect_local_steps()
        self.mark_changed(_STATE)
        return super().recover()

    def load(self, snapshot: Snapshot, instead_of: Version, max_bytes: int) -> Version | None:
        with self.loading():
            version = super().load(snapshot, instead_of, max_bytes)
        self.mark_changed(_STATE if version else _NOTHING)
        return version

    def start_over(self) -> None:
        self.mark_changed(_STATE)
        super().start_over()

    def _make_early_step(self) -> None:
        """A leader's state may lie in files, and asking for edits would involve its ranks."""

    def _make_recovery(self) -> Recovery:
        return _SiteRecovery(self.config.mode, self)

    def _take_batch(self, batch_size: int) -> None:
        self._step_ranks()
        super()._take_batch(batch_size)

    def _step_ranks(self) -> None:
        if self.strategy.takes_local_steps:
            self.send_changes()
            self._coordinator.broadcast("step_locally", Hyperparameters.of(self.state), self.loss_scale)

    def collect_local_steps(self) -> None:
        if self.strategy.takes_local_steps:
            self.collect()


class _SiteRecovery(Recovery):
    """The ranks must follow whatever it undoes."""

    def __init__(self, mode: Mode, learner: SiteLearner) -> None:
        super().__init__(mode, learner.state, learner.agreed, learner.locked)
        self._learner = learner

    def undo(self, fault: Fault) -> None:
        super().undo(fault)
        self._learner.mark_changed(_STATE if self._mode.takes_local_steps else _NOTHING)

    def drop_spoilt_steps(self) -> bool:
        has_dropped = super().drop_spoilt_steps()
        self._learner.mark_changed(_STATE if has_dropped else _NOTHING)
        return has_dropped

    def drop_local_work(self) -> None:
        self._learner.collect_local_steps()
        self._learner.mark_changed(_STATE if self._state.iterates else Part.WEIGHTS | Part.BUFFERS)
        super().drop_local_work()


class ShardedLearner(SiteLearner):
    """Its model is a gathered copy. That gets the ranks' gradients and local steps when it needs them.

    It holds the whole state, since it serves joiners while the ranks compute, and saves after one of them is lost.
    Only the agreed weights and a round's result are in memory. All else is used once an epoch, and lies in files.
    """

    _is_stale = False
    _samples = 0

    def loading(self) -> Spooling:
        return self._spooling()

    def begin_call(self) -> None:
        super().begin_call()
        self._is_stale = True

    def collect(self) -> None:
        self.withdraw_prediction()
        if self._is_stale and not self._changed & (Part.WEIGHTS | Part.MODEL):
            self.ask_for_edits()  # Our copy may be saved later, when the ranks cannot be asked.
            with self.locked():
                self._coordinator.broadcast("give_state")
        self._is_stale = False

    def _take_batch(self, batch_size: int) -> None:
        if self.strategy.takes_local_steps:
            self._step_ranks()
            self._is_stale = True
        else:
            self._samples += batch_size
            self._coordinator.broadcast("accumulate", batch_size / self._samples, self.loss_scale)

    def update(self, update: Update) -> None:
        with self.locked():
            self.agreed.restore_weights()  # A save may have gathered weights that the program had swapped in.
        super().update(update)

    def discard(self) -> None:
        self._samples = 0
        super().discard()

    def _set_gradients_aside(self) -> None:
        if self.gradients and self._samples:
            self._coordinator.broadcast("give_gradients")
        else:
            super()._set_gradients_aside()

    def _make_gradients(self) -> Gradients:
        """The ranks add up the batches, so one buffer will do in every mode."""
        with self._spooling():
            return Gradients(self.state.parameters.values(), reuse_buffers=False, device="cpu", in_place=True)

    def _make_exchanges(self) -> Exchanges:
        with self._spooling():
            return super()._make_exchanges()

    def _step_on_the_mean(self) -> None:
        """An optimizer makes a parameter's state when that first has a gradient."""
        stateless = (name for name, weight in self.state.trained.items() if weight not in self.state.optimizer.state)
        with self._spooling() if any(map(self._exchanges.replica.is_used, stateless)) else contextlib.nullcontext():
            super()._step_on_the_mean()

    @functools.cached_property
    def _copies(self) -> SharedCopies:
        with self._spooling():
            copies = super()._copies
        copies.source.spool_buffers()
        return copies

    def _spooling(self) -> Spooling:
        return Spooling(self.state.parameters.values())
