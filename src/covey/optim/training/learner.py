"""A torch model, its optimizer and a strategy, as the `Learner` of a run."""

import contextlib
import copy
import functools
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import torch

from covey.averaging.arguments import check_tensors
from covey.averaging.membership.terms import Terms
from covey.averaging.state.snapshots import decode_state, encode_state, spooled_copies
from covey.averaging.state.transfer import Snapshot
from covey.averaging.tensors.source import TensorSource
from covey.compression import NoCompression, TensorRole
from covey.compression.raw import hash_tensors
from covey.data.position import Position
from covey.errors import StateError
from covey.net.frames import decode, encode
from covey.optim import automatic
from covey.optim.config import Config
from covey.optim.strategies import AverageGradients, Exchange, LocalUpdates, Replica, Result
from covey.optim.training import schedule_free
from covey.optim.training.agreed import AgreedState
from covey.optim.training.amending import apply_change, check_change, differences, explain
from covey.optim.training.drift import Drift
from covey.optim.training.ema import MovingAverage
from covey.optim.training.gradients import Gradients
from covey.optim.training.payload import EpochExtras, SharedCopies, Statistics, exchange_segment
from covey.optim.training.prediction import Prediction
from covey.optim.training.recovery import Recovery
from covey.optim.training.state import ModelSpec, RunPart, TrainingState
from covey.run.changes import RUN_SETTINGS, Amendments, Change, Choice, Layout
from covey.run.learner import Update
from covey.run.progress import Fault
from covey.run.screening import NORM_MARGIN, Measures, Sketch, changes_in
from covey.run.version import Version
from covey.tensors.devices import Events, accelerators_of, is_out_of_memory, join_side_streams, on_side_streams
from covey.tensors.norms import Norm, norm_of
from covey.tensors.transfer import copy_all
from covey.utils.text import printable

logger = logging.getLogger(__name__)

# No update below these is left out: a gradient's norm, local steps relative to the weights, and the buffers' norm.
_PLAUSIBLE_GRADIENT, _PLAUSIBLE_DISTANCE, _PLAUSIBLE_BUFFERS = 100.0, 0.5, 1000.0


class TorchLearner:
    """`covey.run.learner` says what the run expects of each method."""

    def __init__(self, config: Config, spec: ModelSpec, position: Position | None = None) -> None:
        self._arguments = self._config = config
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
        self._said = ""

        averages_exactly = type(config.state_averaging_compression) is NoCompression
        self._drift = Drift({}, averages_exactly=averages_exactly)
        self._build(None)
        self._agree_on_own_state()

    def _build(self, earlier: AgreedState | None) -> None:
        """All that depends on the layout."""
        config, state = self._config, self.state
        self.strategy = copy.copy(config.strategy)
        state.edits.looks_at_every_step = config.mode.takes_local_steps or config.mode.overlaps
        state.set_shared_weights_apart(config.mode.takes_local_steps)
        self.gradients = None if config.mode.takes_local_steps else self._make_gradients()
        self.agreed = AgreedState(state, earlier)
        self._recovery = self._make_recovery()
        predicts = config.predict_weights and config.mode.overlaps
        self._prediction = Prediction(state, self.agreed, self.gradients) if predicts and self.gradients else None
        self._drift.watch(state.shared_weights)
        self._start_strategy()

    def _make_gradients(self) -> Gradients:
        config, state = self._config, self.state
        is_plain = type(self.strategy) is AverageGradients and not (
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

    def _make_recovery(self) -> Recovery:
        return Recovery(self._config.mode, self.state, self.agreed, self.locked)

    def _start_strategy(self) -> None:
        """Make a source for each of its exchanges."""
        config, state, strategy, gradients = self._config, self.state, self.strategy, self.gradients
        positions = {name: position for position, name in enumerate(state.trained)}
        self._replica = Replica(
            state.trained,
            state.shared_weights,
            dict(zip(state.trained, gradients.means, strict=True)) if gradients else {},
            is_used=lambda name: gradients is None or bool(gradients.used_flags[positions[name]]),
            step=self._step_on_the_mean,
        )
        with torch.no_grad():
            self._exchanges = config.check_exchanges(strategy.start(self._replica))
        self.ema = None if config.ema_decay is None else MovingAverage(config.ema_decay, state.shared_weights)
        state.iterates = iterates = self._make_iterates()
        offsets = {schedule_free.OFFSET + name: t for name, t in iterates.offsets.items()} if iterates else {}
        state.strategy_state = {**strategy.shared_state(), **offsets, **(self.ema.tensors if self.ema else {})}
        changing = [turn for turn, exchange in enumerate(self._exchanges) if exchange.changes_weights]
        self._main_turn = max(changing, default=len(self._exchanges) - 1)  # It carries the optimizer's statistics too.
        self._extras = EpochExtras(state, self.agreed, gradients)
        # Local steps make statistics differ all the time; shared steps only when the weights drift too.
        self._statistics = Statistics(state, config.average_opt_statistics)
        self._sent_statistics = self._statistics if strategy.takes_local_steps else Statistics(state, ())
        role = TensorRole.PARAMETER if isinstance(strategy, LocalUpdates) else TensorRole.GRADIENT
        self._sources: list[TensorSource] = []
        for number, exchange in enumerate(self._exchanges, 1):
            if type(strategy) is AverageGradients:
                exchange = Exchange({name: exchange.tensors[name] for name in state.backward_order})
            segments = [exchange_segment(exchange, config.round_codec, role)]
            segments += [] if number % strategy.rounds_per_epoch else self._extras.segments()
            if number - 1 == self._main_turn:
                segments.append(self._sent_statistics.segment())
                if iterates:
                    own = Exchange(iterates.exchanged, exchange.codec)
                    segments.append(exchange_segment(own, config.round_codec, role, "iterate"))
            self._sources.append(TensorSource(segments, synchronizes=False))

    def _make_iterates(self) -> schedule_free.SharedIterates | None:
        state, strategy = self.state, self.strategy
        if not (state.is_schedule_free and strategy.takes_local_steps):
            return None
        if strategy.overlaps or any(exchange.gather for exchange in self._exchanges):
            raise ValueError(
                f"a schedule-free optimizer cannot take the local steps of {strategy!r}: its second set of weights "
                "must be averaged whole, while training waits. Use DiLoCo, or LocalUpdates without a delay"
            )
        return schedule_free.SharedIterates(state.optimizer, state.trained, state.shared_weights)

    @property
    def config(self) -> Config:
        return self._config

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
        for source in self._sources:
            source.release()
        # torch would reuse our tensors' memory without regard to those streams.
        with on_side_streams(self._devices, restores_device=False):
            Events(self._devices).synchronize()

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
        buffers, projections = self._extras.start_reading(), self.agreed.projections
        finish_sketch = projections and self._drift.start_sketch()
        self._set_gradients_aside()
        norm = Norm(self._replica.gradients.values())
        edit = self.state.edits.take()  # This waits for the device, and so for all of the above.
        self._recovery.offered_edit = edit = max(edit, self._recovery.offered_edit)
        self._extras.read(buffers)
        if self.state.position:
            self.state.position.set_aside()
        self._gradient_norm = norm.get()
        self._measures = Measures(
            _floored(self._gradient_norm, _PLAUSIBLE_GRADIENT),
            _floored(norm_of(self._extras.buffers.values()), _PLAUSIBLE_BUFFERS),
            edit,
            finish_sketch(projections) if finish_sketch and projections else None,
        )

    @torch.no_grad()
    def contribute(self, version: Version, *, is_alone: bool) -> Measures:
        self.state.finish_delayed_step()
        turn = self._turn(version)
        self._replica.distances.clear()
        self.strategy.contribute(turn)
        if turn == self._main_turn:
            self._sent_statistics.read()
            if self.state.iterates:
                self.state.iterates.read()
        if self._prediction and not (self.agreed.is_copy and self._recovery.offered_edit):  # It would undo the edits.
            limit = self._config.max_grad_norm or math.inf
            with self.locked():
                self._prediction.make(min(limit / (self._gradient_norm + 1e-6), 1))
            self.note_model()
        self._sources[turn].follow_caller()
        is_known_finite = type(self.strategy) is AverageGradients and math.isfinite(self._measures.update)
        self._sources[turn].skips_lone_means = is_alone and is_known_finite
        if not self.strategy.takes_local_steps:
            return self._measures
        exchange = self._exchanges[turn]  # What is gathered may be encoded.
        distance = self._distance() if exchange.gather else norm_of(exchange.tensors.values())
        plausible = _PLAUSIBLE_DISTANCE * norm_of(self.agreed.weights.values()) if exchange.tensors else 0.0
        return msgspec.structs.replace(self._measures, update=_floored(distance, plausible))

    def withdraw_prediction(self) -> None:
        if self._prediction:
            with self.locked():
                if self._prediction.withdraw():
                    self.note_model()

    def expect_result(self, version: Version) -> None:
        source = self._sources[self._turn(version)]
        source.skips_lone_means = False
        source.follow_caller()

    def source(self, version: Version) -> TensorSource:
        return self._sources[self._turn(version)]

    def update(self, update: Update) -> None:
        outcome, before, after, fault, is_replayed, groups = update
        self.state.finish_delayed_step()
        turn, total = self._turn(before), math.fsum(outcome.weights)
        gathered = self._sources[turn].gathered
        shares = [weight / total for _, weight in outcome.contributions]
        is_ours = not (is_replayed or fault)
        with self.locked(), torch.no_grad():
            join_side_streams(self._sources[turn].accelerators)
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
            if not after.phase and (changes := changes_in(outcome)):
                has_stepped = self.strategy.takes_local_steps
                log = self.amendments.log.with_changes(changes, before.epoch, groups, has_stepped=has_stepped)
                self.state.amendments = msgspec.structs.replace(self.amendments, log=log)
                self.apply_changes()  # Only hyperparameters can be due before the step.
            iterates = self.state.iterates if turn == self._main_turn else None
            with iterates.updating() if iterates else contextlib.nullcontext():
                self.strategy.update(turn, result)
            if not after.phase:
                self._drift.note_round(gathered["fingerprint"], outcome)
            if self._exchanges[turn].changes_weights:
                spare = self.gradients.means if self.gradients and not after.phase else ()
                self.agreed.take_weights(projects=self._drift.is_suspected, spare=spare)
            if fault and self.strategy.takes_local_steps:  # A strategy may keep a distance from the new weights.
                self.state.restart_from_shared_weights()
            if turn == self._main_turn:
                self._sent_statistics.write()
            if not after.phase:
                self.state.advance()
                if self.ema:
                    self.ema.update(self.agreed.weights)
                if self.state.position:
                    self.state.position.take_result()
                self.agreed.take_buffers(self._extras.buffers)
                self._drift.note_update()
                if is_ours:
                    self.state.edits.note_epoch(self._recovery.offered_edit)
                self._recovery.offered_edit = 0.0
            self.version = after

    def refresh_model(self) -> bool:
        with self.locked(), torch.no_grad():
            self.state.update_model()
            if self._prediction:
                self._prediction.note_overwritten()
            self.agreed.restore_buffers()
            self.apply_changes()
        self._statistics.check()
        return self._drift.was_found

    def set_version(self, version: Version) -> None:
        self.version, self.is_torn = version, False
        if self.state.position and not version.phase:
            self.state.position.settle()

    # Changes to the run.

    def check_change(self, change: Change) -> Change:
        with self._lock:
            return check_change(self.state, change)

    def apply_changes(self) -> None:
        """Those that are due. The caller holds the state."""
        for change in self.amendments.log.due(self.state.epoch):
            layout = apply_change(self.state, change)
            if change.choice:
                last = self._arguments.amended(self.amendments).max_epochs
                layout = Layout(layout.unfreezings, Choice(change.choice.ratio, self.state.epoch, last))
            self.take_layout(layout)
            self.note_settings()

    def note_settings(self) -> None:
        self._config = self._arguments.amended(self.amendments)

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
            state.amendments = msgspec.structs.replace(self.amendments, layout=layout)
            took_local_steps = self.strategy.takes_local_steps
            self.note_settings()
            kept, ema = [state.strategy_state, self.strategy.private_state()], self.ema
            self.discard()
            self.release()
            self.__dict__.pop("_copies", None)
            self._devices = accelerators_of(check_tensors(state.trained.values()))
            self._build(self.agreed)
            self._agree_on_weights()
            for old, new in zip(kept, [state.strategy_state, self.strategy.private_state()], strict=True):
                _copy_what_fits(old, new)
            if self.ema and ema:
                self.ema.begin_new(ema, self.agreed.weights)
            if state.iterates and not took_local_steps:
                state.iterates.begin()
        if layout.choice and layout.choice != before.choice:
            logger.warning("%s", automatic.explain(layout.choice))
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

    def note_loaded(self) -> None:
        """The state has come from elsewhere, with the run's own settings."""
        with self.locked():
            self.note_settings()
            self.apply_changes()
        found = differences(self.state, {name: getattr(self._arguments, name) for name in RUN_SETTINGS})
        if found and (text := explain(found)) != self._said:
            self._said = text
            logger.warning("%s", text)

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
        state = self.state
        statistics = [value for own in list(state.optimizer.state.values()) for value in list(own.values())]
        tensors = [*state.shared_weights.values(), *state.strategy_state.values(), *filter(torch.is_tensor, statistics)]
        return sum(tensor.nbytes for tensor in tensors)

    def snapshot(self) -> Snapshot:
        with self.locked():
            # No later round would even out what a codec does to the final weights.
            codec = NoCompression() if self.version.is_final else self._config.download_codec
            copied = self.agreed.export()
            copied.metadata.update(version=encode(self.version), is_exact=type(codec) is NoCompression)
        return encode_state(copied, codec)

    def load(self, snapshot: Snapshot, instead_of: Version, max_bytes: int) -> Version | None:
        self.state.finish_delayed_step()
        metadata, tensors = decode_state(snapshot, self._config.download_codec, max_bytes)
        if not isinstance(metadata, dict) or not isinstance(metadata.get("version"), bytes):
            raise StateError("the donor's state does not say which run it belongs to")
        version: Version = decode(metadata["version"], Version)
        if not version.may_replace(instead_of):  # The donor may have changed its state since we chose it.
            return None
        try:
            layout = RunPart.of(metadata.get("run", {})).amendments.layout
            self.state.names_in(*layout.unfreezings)
        except ValueError as error:
            raise StateError(f"the donor's state does not fit this model: {printable(str(error), 300)}") from error
        with self.laid_out_as(layout):
            self._load(metadata, tensors, version)
        self.note_loaded()
        return version

    def _load(self, metadata: dict[str, Any], tensors: list[torch.Tensor], version: Version) -> None:
        names = [*self.state.shared_weights, *self.state.buffers]
        buffers = dict(list(zip(names, tensors, strict=False))[len(self.state.shared_weights) :])
        is_intact = metadata.get("digest") == self.agreed.digest_of(tensors[: len(self.agreed.weights)], buffers)
        if not is_intact and metadata.get("is_exact"):
            raise StateError("the donor's weights or buffers are not those that its peers agreed on")
        was_torn, self.is_torn = self.is_torn, True
        try:
            self.state.load(metadata, tensors)
        except StateError:  # It has changed nothing.
            self.is_torn = was_torn
            raise
        self.version = version
        self._agree_on_own_state()
        self.agreed.take_buffers(buffers)  # The model may hold them in fewer bits.
        self.agreed.is_tentative = False
        for tensor in self.strategy.private_state().values():
            tensor.zero_()
        self._drift.note_download(is_exact=is_intact)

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

    def evaluation_weights(self, weights: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        """Those to use outside training, for these shared ones. The caller holds the state."""
        if not (state := self.state).is_schedule_free:
            return weights
        offsets = state.iterates.offsets if state.iterates else None
        return schedule_free.evaluation_weights(state.optimizer, state.trained, weights, offsets)

    def ema_weights(self) -> Mapping[str, torch.Tensor]:
        if self.ema is None:
            raise ValueError("this run keeps no moving average; pass ema_decay to the Optimizer")
        return self.ema.weights(self.agreed.weights)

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
        if self._config.delays_local_step:
            self.state.start_delayed_step(self._step_locally)
        else:
            self._step_locally()
            self.state.update_model()

    def _step_locally(self) -> None:
        with self.locked():
            self.state.step(self._config.max_grad_norm)

    def _step_on_the_mean(self) -> None:
        if self.gradients is None:
            raise RuntimeError("a strategy that takes local steps has no gradients to step on")
        try:
            with self.gradients.installed(list(self.state.trained.values())):
                self.state.step(self._config.max_grad_norm)
        except RuntimeError as error:
            if is_out_of_memory(error):  # Some weights may have taken the step, and others not.
                self.agreed.restore_weights()
            raise

    def _distance(self) -> float:
        """Of the local weights from the shared ones. What the strategy has read of them need not travel again."""
        replica = self._replica
        unread = replica.displacements([name for name in replica.weights if name not in replica.distances])
        return math.hypot(*list(replica.distances.values()), norm_of(unread))

    def _set_gradients_aside(self) -> None:
        if self.gradients:
            self.gradients.set_aside()

    @torch.no_grad()
    def _agree_on_own_state(self) -> None:
        with self.locked():
            self._agree_on_weights()
            self._extras.read(self._extras.start_reading())
            self.agreed.take_buffers(self._extras.buffers)
        self.state.edits.forget()
        self._recovery.offered_edit = 0.0

    def _agree_on_weights(self) -> None:
        self.agreed.take_weights(projects=self._drift.is_suspected)
        self._drift.note_agreement()

    @functools.cached_property  # It takes no memory until the weights first differ.
    def _copies(self) -> SharedCopies:
        statistics = Statistics(self.state, ()) if self.strategy.takes_local_steps else self._statistics
        return SharedCopies(self.state, statistics, self._config.state_averaging_compression)

    def _turn(self, version: Version) -> int:
        return (version.epoch * self.strategy.rounds_per_epoch + version.phase) % len(self._sources)


def _copy_what_fits(old: Mapping[str, torch.Tensor], new: Mapping[str, torch.Tensor]) -> None:
    """New weights come last, so a tensor that holds all of them end to end keeps its beginning."""
    for name in old.keys() & new.keys():
        count = min(old[name].numel(), new[name].numel())
        new[name].view(-1)[:count].copy_(old[name].reshape(-1)[:count])


def _floored(norm: float, plausible: float) -> float:
    return norm + plausible / NORM_MARGIN
