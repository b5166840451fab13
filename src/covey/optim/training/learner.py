"""A torch model, its optimizer and a strategy, as the `Learner` of a run."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping

import msgspec
import torch

from covey.averaging.arguments import check_tensors
from covey.averaging.membership.terms import Terms
from covey.averaging.state.snapshots import encode_state, spooled_copies
from covey.averaging.state.transfer import Snapshot
from covey.averaging.tensors.source import TensorSource
from covey.compression import NoCompression
from covey.compression.raw import hash_tensors
from covey.data.position import Position
from covey.errors import StateError
from covey.optim.config import Config
from covey.optim.strategies import AverageGradients, Result
from covey.optim.training import schedule_free
from covey.optim.training.agreed import AgreedState
from covey.optim.training.amender import Amender
from covey.optim.training.change_checks import check_change
from covey.optim.training.drift import Drift
from covey.optim.training.early_step import EarlyStep
from covey.optim.training.exchanges import Exchanges
from covey.optim.training.gradients import Gradients
from covey.optim.training.payload import SharedCopies, Statistics
from covey.optim.training.prediction import Prediction
from covey.optim.training.recovery import Recovery
from covey.optim.training.snapshots import Donation, copy_for_joiner
from covey.optim.training.state import ModelSpec, TrainingState
from covey.run.changes import Amendments, Change, Layout
from covey.run.learner import Update
from covey.run.progress import Fault
from covey.run.screening import (
    PLAUSIBLE_BUFFERS,
    PLAUSIBLE_DISTANCE,
    PLAUSIBLE_GRADIENT,
    Measures,
    Sketch,
    changes_in,
    floored,
)
from covey.run.version import Version
from covey.tensors.devices import Events, accelerators_of, is_out_of_memory, join_side_streams, on_side_streams
from covey.tensors.norms import Norm, norm_of
from covey.tensors.transfer import copy_all


class TorchLearner:
    """`covey.run.learner` says what the run expects of each method."""

    def __init__(self, config: Config, spec: ModelSpec, position: Position | None = None) -> None:
        self.state = state = TrainingState(spec, offload=bool(config.offload_optimizer))
        state.check_not_sharded()
        state.inner_steps, state.position = config.mode.inner_steps, position
        self._lock, self._devices = threading.RLock(), accelerators_of(check_tensors(state.trained.values()))
        self._unlocked_at = Events(self._devices)
        self.version = Version()
        self.loss_scale = 1.0  # The factor that is still in the model's gradients.
        self.is_torn = False  # The state has begun to change, and the run has not yet named the result.
        self.on_new_layout: Callable[[], None] = lambda: None
        self._measures, self._gradient_norm = Measures(0.0), 0.0  # Of what is set aside.
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []  # Local values, while the shared ones are shown.
        self.amender = Amender(config, state, self.take_layout)

        averages_exactly = type(config.state_averaging_compression) is NoCompression
        self._drift = Drift({}, averages_exactly=averages_exactly)
        self._build(None)
        self._agree_on_own_state()

    def _build(self, earlier: AgreedState | None) -> None:
        """All that depends on the layout."""
        config, state = self.config, self.state
        state.edits.looks_at_every_step = config.mode.takes_local_steps or config.mode.overlaps
        state.set_shared_weights_apart(config.mode.takes_local_steps)
        self.gradients = None if config.mode.takes_local_steps else self._make_gradients()
        self.agreed = AgreedState(state, earlier)
        self._recovery = self._make_recovery()
        predicts = config.predict_weights and config.mode.overlaps
        self._prediction = Prediction(state, self.agreed, self.gradients) if predicts and self.gradients else None
        self._drift.watch(state.shared_weights)
        self._exchanges = self._make_exchanges()
        self.strategy = self._exchanges.strategy
        self._early_step = self._make_early_step()

    def _make_gradients(self) -> Gradients:
        config, state = self.config, self.state
        is_plain = type(config.strategy) is AverageGradients and not (
            config.offload_optimizer or config.mode.delays_round
        )
        return Gradients(
            state.parameters.values(),
            [torch.zeros_like(weight) for weight in state.trained.values()] if config.offload_optimizer else [],
            reuse_buffers=config.reuse_grad_buffers,
            device=config.accumulate_grads_on,
            in_place=is_plain and not config.reuse_grad_buffers,
            sparse=[index for index, name in enumerate(state.parameters) if name in state.sparse],
        )

    def _make_early_step(self) -> EarlyStep | None:
        is_plain = type(self.strategy) is AverageGradients and not self.config.mode.overlaps
        source = self._exchanges.sources[0]
        is_on_host = not (self._devices or accelerators_of(source.segments[0].tensors))
        return EarlyStep(self.state, source) if is_plain and is_on_host else None

    def _make_recovery(self) -> Recovery:
        return Recovery(self.config.mode, self.state, self.agreed, self.locked)

    def _make_exchanges(self) -> Exchanges:
        return Exchanges(self.config, self.state, self.agreed, self.gradients, self._step_on_the_mean)

    @property
    def config(self) -> Config:
        return self.amender.config

    @property
    def amendments(self) -> Amendments:
        return self.state.amendments

    @property
    def fingerprint(self) -> bytes:
        return self.agreed.fingerprint

    @property
    def comparable_fingerprint(self) -> bytes:
        return self.agreed.fingerprint if self.agreed.is_settled and not self._drift.is_recurrent else b""

    @property
    def had_odd_weights(self) -> bool:
        return self._drift.was_ours

    @property
    def hides_own_weights(self) -> bool:
        return bool(self._hidden)

    def terms(self) -> Terms:
        unshared = len(self.state.buffers) - len(self.agreed.buffers)
        return [*self.state.terms(), ("the number of buffers that start out non-finite", str(unshared))]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the shared state still. Workers copy it for joiners, and with `delays_update` they change it."""
        with self._lock:
            self._unlocked_at.wait()  # Its last holder may have had other streams.
            try:
                yield
            finally:
                self._unlocked_at = Events(self._devices)

    def release(self) -> None:
        """Free the rounds' buffers."""
        for source in self._exchanges.sources:
            source.release()
        if self._early_step:
            self._early_step.release()
        # torch would reuse our tensors' memory without regard to those streams.
        with on_side_streams(self._devices, restores_device=False):
            Events(self._devices).synchronize()

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Around the run's part of a step, during which the program cannot touch its model."""
        return self._early_step.allowed() if self._early_step else contextlib.nullcontext()

    # One epoch, in the order in which the run calls these.

    def accumulate(self, batch_size: int) -> None:
        self._take_batch(batch_size)
        if self.state.position:
            self.state.position.count()

    def discard(self) -> None:
        if self.gradients:
            self.gradients.clear()
        if self.state.position:
            self.state.position.discard()

    @torch.no_grad()
    def set_aside(self) -> None:
        buffers, projections = self._exchanges.extras.start_reading(), self.agreed.projections
        finish_sketch = projections and self._drift.start_sketch()
        self._set_gradients_aside()
        norm = Norm(self._exchanges.replica.gradients.values())
        edit = self.state.edits.take()  # This waits for the device, and so for all of the above.
        self._recovery.offered_edit = edit = max(edit, self._recovery.offered_edit)
        self._exchanges.extras.read(buffers)
        if self.state.position:
            self.state.position.set_aside()
        self._gradient_norm = norm.get()
        self._measures = Measures(
            floored(self._gradient_norm, PLAUSIBLE_GRADIENT),
            floored(norm_of(self._exchanges.extras.buffers.values()), PLAUSIBLE_BUFFERS),
            edit,
            finish_sketch(projections) if finish_sketch and projections else None,
        )

    @torch.no_grad()
    def contribute(self, version: Version, *, is_alone: bool) -> Measures:
        self.state.finish_delayed_step()
        exchanges, turn = self._exchanges, self._exchanges.turn(version)
        exchanges.contribute(turn)
        self._predict()
        exchanges.sources[turn].follow_caller()
        is_known_finite = type(self.strategy) is AverageGradients and math.isfinite(self._measures.update)
        exchanges.sources[turn].skips_lone_means = is_alone and is_known_finite
        if self._early_step and not is_alone:
            self._early_step.begin()
        if not self.strategy.takes_local_steps:
            return self._measures
        is_empty = not exchanges.exchanges[turn].tensors
        plausible = 0.0 if is_empty else PLAUSIBLE_DISTANCE * norm_of(self.agreed.weights.values())
        return msgspec.structs.replace(self._measures, update=floored(exchanges.distance(turn), plausible))

    def _predict(self) -> None:
        if self._prediction and self.agreed.is_copy and self._recovery.offered_edit:
            self._prediction.give_way_to_edits()
        elif self._prediction and math.isfinite(self._gradient_norm):
            scale = min((self.config.max_grad_norm or math.inf) / (self._gradient_norm + 1e-6), 1)
            self.change_prediction(lambda prediction: prediction.make(scale))

    def withdraw_prediction(self) -> None:
        self.change_prediction(Prediction.withdraw)

    def change_prediction(self, change: Callable[[Prediction], bool]) -> None:
        """`change` returns whether it has changed the model."""
        if self._prediction:
            with self.locked():
                if change(self._prediction):
                    self.note_model()

    def expect_result(self, version: Version) -> None:
        source = self._exchanges.sources[self._exchanges.turn(version)]
        source.skips_lone_means = False
        source.follow_caller()

    def has_unshared_epochs(self, version: Version) -> bool:
        last = self._exchanges.exchanges[self._exchanges.turn(version) - 1]
        return self.strategy.takes_local_steps and version.samples > 0 and not last.tensors

    def source(self, version: Version) -> TensorSource:
        return self._exchanges.sources[self._exchanges.turn(version)]

    def update(self, update: Update) -> None:
        outcome, before, after, fault, is_replayed, groups = update
        self.state.finish_delayed_step()
        turn, total = self._exchanges.turn(before), math.fsum(outcome.weights)
        gathered = self.source(before).gathered
        shares = [weight / total for _, weight in outcome.contributions]
        is_ours = not (is_replayed or fault)
        early = self._early_step
        if early and early.has_begun and (not is_ours or changes_in(outcome) or self._recovery.has_unjudged_edits()):
            early.discard()
        with self.locked(), torch.no_grad():
            join_side_streams(self.source(before).accelerators)
            if fault:
                self._recovery.undo(fault)
            else:
                self._recovery.undo_unjudged_edits(is_ours=is_ours, is_alone=len(shares) == 1)
            if self.strategy.takes_local_steps and (self.strategy.overlaps or not is_ours):
                is_ours &= not self._recovery.drop_spoilt_steps()
            result = Result(is_ours, shares, gathered.get("gradient", ()))
            self.is_torn = True
            if self.agreed.is_copy:
                self.state.edits.note_own_change()
            if not after.phase:
                self.amender.agree(changes_in(outcome), groups)
            self._exchanges.update(turn, result)
            if not after.phase:
                self._drift.note_round(gathered["fingerprint"], self.agreed.fingerprint, outcome)
            if self._exchanges.exchanges[turn].changes_weights:
                spare = self.gradients.means if self.gradients and not after.phase else ()
                self.agreed.take_weights(projects=self._drift.is_suspected, spare=spare)
            if fault and self.strategy.takes_local_steps:  # A strategy may keep a distance from the new weights.
                self.state.restart_from_shared_weights()
            if not after.phase:
                self._end_epoch(is_ours=is_ours)
            self.version = after

    def _end_epoch(self, *, is_ours: bool) -> None:
        state = self.state
        state.advance()
        if state.ema:
            state.ema.update(self.agreed.weights)
        if state.position:
            state.position.take_result()
        self.agreed.take_buffers(self._exchanges.extras.buffers)
        self._drift.note_update()
        if is_ours:
            state.edits.note_epoch(self._recovery.offered_edit)
        self._recovery.offered_edit = 0.0

    def refresh_model(self) -> bool:
        with self.locked(), torch.no_grad():
            self.state.update_model()
            if self._prediction:
                self._prediction.note_overwritten()
            self.agreed.restore_buffers()
            self.amender.apply_due()
        self._exchanges.statistics.check()
        return self._drift.was_found

    def set_version(self, version: Version) -> None:
        self.version, self.is_torn = version, False
        if self.state.position and not version.phase:
            self.state.position.settle()

    # Changes to the run.

    def check_change(self, change: Change) -> Change:
        with self._lock:
            return check_change(self.state, change)

    def take_layout(self, layout: Layout) -> None:
        """No round may be using our tensors. The strategy's state goes on, as far as it fits."""
        state, before = self.state, self.amendments.layout
        if layout == before:
            return
        state.finish_delayed_step()
        with self.locked(), torch.no_grad():
            state.set_unfreezings(layout.unfreezings)
            if (layout := Layout(state.unfreezings, layout.choice)) == before:
                return
            self.amender.amend(layout=layout)
            earlier, shared_state = self._exchanges, state.strategy_state
            self.discard()
            self.release()
            self.__dict__.pop("_copies", None)
            self._devices = accelerators_of(check_tensors(state.trained.values()))
            self._build(self.agreed)
            self._agree_on_weights()
            self._exchanges.take_over(earlier, shared_state)
        self.on_new_layout()

    @contextlib.contextmanager
    def laid_out_as(self, layout: Layout) -> Iterator[None]:
        """Around loading a state. If that fails we take our own layout back, but what it had lost stays lost."""
        before = self.amendments.layout
        with self.locked(), contextlib.ExitStack() as on_failure:
            self.take_layout(layout)
            on_failure.callback(self.take_layout, before)
            self.is_torn |= layout != before
            yield
            on_failure.pop_all()

    # When the peers' weights differ, or something has gone wrong.

    @torch.no_grad()
    def offer_weights(self) -> tuple[TensorSource, Sketch]:
        self._copies.read()
        return self._copies.source, self._drift.sketch_for_averaging(self._copies.weights.values())

    def take_weights(self) -> None:
        self.state.finish_delayed_step()
        with self.locked(), torch.no_grad():
            self._copies.write()
            self.state.update_model()
            self._agree_on_weights()

    def recover(self) -> bool:
        self.state.finish_delayed_step()
        return self._recovery.drop_non_finite_work()

    def reject(self, fault: Fault) -> None:
        self._recovery.undo(fault)
        self._recovery.offered_edit = 0.0

    # Downloads.

    def snapshot_bytes(self) -> int:
        return self.state.nbytes

    def snapshot(self) -> Snapshot:
        with self.locked():
            copied, codec = copy_for_joiner(self.agreed, self.version, self.config.download_codec)
        return encode_state(copied, codec)

    def load(self, snapshot: Snapshot, instead_of: Version, max_bytes: int) -> Version | None:
        self.state.finish_delayed_step()
        donation = Donation.of(snapshot, self.config.download_codec, max_bytes)
        if not donation.version.may_replace(instead_of):  # The donor may have changed its state since we chose it.
            return None
        with self.laid_out_as(donation.layout(self.state)):
            is_intact = donation.check_intact(self.state, self.agreed)
            was_torn, self.is_torn = self.is_torn, True
            try:
                self.state.load(donation.metadata, donation.tensors)
            except StateError:  # It has changed nothing.
                self.is_torn = was_torn
                raise
            self.version = donation.version
            self._agree_on_own_state()
            self.agreed.take_buffers(donation.buffers(self.state))  # The model may hold them in fewer bits.
            self.agreed.is_tentative = False
            for tensor in self.strategy.private_state().values():
                tensor.zero_()
            self._drift.note_download(is_exact=is_intact)
            self.amender.note_loaded()
        return donation.version

    # Saving, evaluating and ending.

    def collect(self) -> None:
        """Bring the local steps so far into the state, before it is saved or replaced."""
        self.withdraw_prediction()
        self.state.finish_delayed_step()

    def start_over(self) -> None:
        """The state has been set from outside."""
        self._agree_on_own_state()

    @torch.no_grad()
    def undo_edits(self) -> None:
        """Before a last save, which must not hold weights that were swapped in for an evaluation."""
        self._recovery.undo_edits()

    def finished_weights(self) -> Mapping[str, torch.Tensor]:
        """The agreed ones, with the clamping or masking that the program does after every step."""
        return self.state.parameters if self._recovery.keeps_edits() else self.agreed.weights

    def note_model(self) -> None:
        """Other weights have been put into the model, and not into the state."""
        self.state.edits.note_own_change()

    @torch.no_grad()
    def show_shared_weights(self) -> None:
        state = self.state
        self.collect()
        own = [*state.buffers.values(), *(state.trained.values() if self.strategy.takes_local_steps else ())]
        own += schedule_free.iterates(state.optimizer, state.trained).values() if state.iterates else ()
        self._hidden = list(zip(own, spooled_copies(own), strict=True))
        self._recovery.return_to_shared_state()

    @torch.no_grad()
    def hide_shared_weights(self) -> None:
        with self.locked():
            copy_all([tensor for tensor, _ in self._hidden], [own for _, own in self._hidden])
            self.state.update_model()
        self._hidden = []

    def conclude(self) -> bytes:
        self.collect()
        if self._recovery.keeps_edits():
            with self.locked():
                self.agreed.take_weights()
        self._recovery.drop_local_work()
        # The strategy's state differs if a peer has ended between two rounds of an epoch.
        return self.agreed.fingerprint + self.agreed.buffer_digest + hash_tensors(self.state.strategy_state.values())

    def _take_batch(self, batch_size: int) -> None:
        if self.gradients:
            self.gradients.accumulate(batch_size, self.loss_scale)
            return
        self.state.finish_delayed_step()
        self.state.take_model_gradients(self.loss_scale)
        if self.config.delays_local_step:
            self.state.start_delayed_step(self._step_locally)
        else:
            self._step_locally()
            self.state.update_model()

    def _step_locally(self) -> None:
        with self.locked():
            self.state.step(self.config.max_grad_norm)

    def _step_on_the_mean(self) -> None:
        if self.gradients is None:
            raise RuntimeError("a strategy that takes local steps has no gradients to step on")
        try:
            with self.gradients.installed(list(self.state.trained.values())):
                (self._early_step or self.state).step(self.config.max_grad_norm)
        except RuntimeError as error:
            if is_out_of_memory(error):  # Some weights may have taken the step, and others not.
                self.agreed.restore_weights()
            raise

    def _set_gradients_aside(self) -> None:
        if self.gradients:
            self.gradients.set_aside()

    @torch.no_grad()
    def _agree_on_own_state(self) -> None:
        with self.locked():
            self._agree_on_weights()
            self._exchanges.extras.read(self._exchanges.extras.start_reading())
            self.agreed.take_buffers(self._exchanges.extras.buffers)
        self.state.edits.forget()
        self._recovery.offered_edit = 0.0

    def _agree_on_weights(self) -> None:
        self.agreed.take_weights(projects=self._drift.is_suspected)
        self._drift.note_agreement()

    @functools.cached_property  # It takes no memory until the weights first differ.
    def _copies(self) -> SharedCopies:
        statistics = Statistics(self.state, ()) if self.strategy.takes_local_steps else self._exchanges.statistics
        return SharedCopies(self.state, statistics, self.config.state_averaging_compression)
