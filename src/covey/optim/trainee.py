"""A torch model, its optimizer and a strategy, as the epoch logic sees them."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

import torch

from covey.averaging.round.workload import Outcome
from covey.averaging.state.snapshots import decode_state, spooled_copies
from covey.averaging.state.transfer import Snapshot
from covey.averaging.step import Step
from covey.averaging.tensors.reduction import is_finite
from covey.averaging.tensors.source import TensorSource
from covey.compression import NoCompression, TensorRole
from covey.errors import StateError
from covey.net.frames import decode
from covey.optim.agreed import Agreed
from covey.optim.averagers import RunAverager, RunGradients, RunState
from covey.optim.cargo import Riders, WeightCopies, source_of
from covey.optim.damage import Sketch
from covey.optim.modes import Mode
from covey.optim.probes import Probe, norm_of
from covey.optim.progress import Fault, Stamp
from covey.optim.replica import Replica
from covey.optim.screening import LARGE_EDIT, NORM_MARGIN, Measures, amount
from covey.optim.statistics import Statistics
from covey.optim.stepper import Stepper
from covey.optim.strategies import Result

logger = logging.getLogger(__name__)

# The distances between peers' weights, relative to their norm, that rounding and a lossy codec can explain.
_LEAST_ROUNDING, _CODEC_ROUNDING = 1e-4, 0.05
# No update below these is left out: a gradient's norm, local steps relative to the weights, and the buffers' norm.
_PLAUSIBLE_GRADIENT, _PLAUSIBLE_DISTANCE, _PLAUSIBLE_BUFFERS = 100.0, 0.5, 1000.0


class TorchTrainee:
    """A `Trainee`. `rounds` also accumulates the gradients, unless the strategy takes local steps."""

    def __init__(self, mode: Mode, run_state: RunState, rounds: RunAverager) -> None:
        self._strategy, self._run_state, self._state, self._rounds = mode.strategy, run_state, run_state.state, rounds
        self._gradients = gradients = rounds if isinstance(rounds, RunGradients) else None
        state, strategy = self._state, self._strategy
        self._updates_in_background = mode.delays_update
        self.stepper = Stepper(mode, run_state, gradients)
        self.save_abandoned: Callable[[], str | None] = lambda: None
        self._has_doubtful_weights = False  # A codec has changed them on their way from our donor.
        self._has_inexact_statistics = self._has_drifted = False
        self._measures = Measures(0.0)  # Of what is set aside.
        self._contribution: Stamp | None = None  # The state for which we last made one.
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []  # Local values, while the shared ones are shown.
        self.is_torn = False  # The state has begun to change, and the epoch logic has not yet named the result.

        if strategy.takes_local_steps:
            state.keep_shared_weights_apart()
        state.edits.looks_at_every_step = strategy.takes_local_steps or mode.delays_round or mode.delays_update
        are_exposed = state.shared_weights is state.parameters
        self.agreed = run_state.agreed = Agreed(state.shared_weights, state.buffers, are_exposed=are_exposed)
        self.riders = Riders(state, self.agreed, gradients.used_flags if gradients else None)
        self._probe = Probe(self.agreed.weights.values())
        means = dict(zip(state.trained, gradients.mean_gradients, strict=True)) if gradients else {}
        self._replica = Replica(state.trained, state.shared_weights, means, self.stepper.is_used, self.stepper.step)
        with torch.no_grad():
            exchanges = mode.check_exchanges(strategy.start(self._replica))
        state.strategy_state = dict(strategy.shared_state())

        # Local steps make statistics differ all the time; shared steps only when the weights drift too.
        self._statistics = Statistics(state, mode.statistics)
        unused = Statistics(state, ())
        self._riding_statistics = self._statistics if strategy.takes_local_steps else unused
        self._copies = WeightCopies(
            state, unused if strategy.takes_local_steps else self._statistics, run_state.compression
        )
        role = TensorRole.PARAMETER if mode.uses_local_updates else TensorRole.GRADIENT
        self._sources: list[TensorSource] = []
        for number, exchange in enumerate(exchanges, 1):
            riders = [] if number % strategy.rounds_per_epoch else self.riders.segments()
            riders += [self._riding_statistics.segment()] if number == len(exchanges) else []
            self._sources.append(source_of(exchange, mode.codec, role, riders))
        self._exchanges = exchanges
        self._agree_on_own_state()

    @property
    def fingerprint(self) -> bytes:
        return self.agreed.fingerprint

    @property
    def hides_own_weights(self) -> bool:
        return bool(self._hidden)

    def collect(self) -> None:
        """Bring the local steps so far into the state, before it is saved or replaced."""
        self.stepper.finish()

    def start_over(self) -> None:
        """The state has been set from outside."""
        self._agree_on_own_state()

    @torch.no_grad()
    def _agree_on_own_state(self) -> None:
        with self._run_state.get_tensors():
            self._agree_on_weights()
            self.riders.read()
            self.agreed.take_buffers(self.riders.buffers)
        self._state.edits.forget()
        self._measures = Measures(0.0)

    def _agree_on_weights(self) -> None:
        self.agreed.take_weights()
        self._last_common = self._last_probe = self._probe.read()

    @torch.no_grad()
    def undo_edits(self) -> None:
        """Before a last save, which must not hold weights that were swapped in for an evaluation."""
        is_large = max(self._state.edits.size(), self._measures.edit) > LARGE_EDIT
        if is_large or not (self._strategy.takes_local_steps or self._keeps_edits()):
            self._drop_local_work()

    def finished_weights(self) -> Mapping[str, torch.Tensor]:
        """The agreed ones, with the clamping or masking that the program does after every step."""
        return self._state.parameters if self._keeps_edits() else self.agreed.weights

    def _keeps_edits(self) -> bool:
        edits = self._state.edits
        return self.agreed.is_copy and edits.are_habitual and max(edits.size(), self._measures.edit) <= LARGE_EDIT

    @torch.no_grad()
    def show_shared_weights(self) -> None:
        state = self._state
        self.collect()
        own = [*state.buffers.values(), *(state.trained.values() if self._strategy.takes_local_steps else ())]
        self._hidden = list(zip(own, spooled_copies(own), strict=True))
        self._return_to_shared_state()

    @torch.no_grad()
    def hide_shared_weights(self) -> None:
        with self._run_state.get_tensors():
            for tensor, copy in self._hidden:
                tensor.copy_(copy)
            self._state.update_model()
        self._hidden = []

    def conclude(self) -> bytes:
        self.collect()
        if self._keeps_edits():
            with self._run_state.get_tensors():
                self.agreed.take_weights()
        self._drop_local_work()
        return self.agreed.fingerprint + self.agreed.buffer_digest

    def _drop_local_work(self) -> None:
        """Whatever local steps, or the program itself, have done to the model."""
        with self._run_state.get_tensors():
            self.agreed.restore_weights()
            self._return_to_shared_state()
        self._state.edits.forget()

    def _return_to_shared_state(self) -> None:
        with self._run_state.get_tensors(), torch.no_grad():
            self._state.restart_from_shared_weights()
            self.riders.write()

    def release(self) -> None:
        for source in self._sources:
            source.release()

    def accumulate(self, batch_size: int) -> None:
        self._take_batch(batch_size)
        if self._state.position:
            self._state.position.count()

    def discard(self) -> None:
        if self._gradients:
            self._gradients.reset_accumulated_grads_()
        if self._state.position:
            self._state.position.discard()

    @torch.no_grad()
    def set_aside(self) -> None:
        self._set_gradients_aside()
        self.riders.read()
        if self._state.position:
            self._state.position.set_aside()
        self._measures = Measures(
            _floored(norm_of(self._replica.gradients.values()), _PLAUSIBLE_GRADIENT),
            _floored(norm_of(self.riders.buffers.values()), _PLAUSIBLE_BUFFERS),
            max(self._state.edits.take(), self._measures.edit),
        )

    @torch.no_grad()
    def contribute(self, stamp: Stamp) -> Measures:
        self.stepper.finish()
        turn = self._turn(stamp)
        self._strategy.contribute(turn)
        if turn == len(self._sources) - 1:
            self._riding_statistics.read()
        self._sources[turn].wait_for_devices()
        self._contribution = stamp
        if not self._strategy.takes_local_steps:
            return self._measures
        exchange = self._exchanges[turn]  # What is gathered may be encoded.
        update = map(self._replica.displacement, self._state.trained) if exchange.gather else exchange.tensors.values()
        plausible = _PLAUSIBLE_DISTANCE * norm_of(self.agreed.weights.values()) if exchange.tensors else 0.0
        return Measures(_floored(norm_of(update), plausible), self._measures.buffers, self._measures.edit)

    async def visit(self, buckets: Sequence[str]) -> None:
        await self._rounds.visit(buckets)

    async def exchange(self, step: Step, stamp: Stamp) -> Outcome:
        return await self._rounds.average(step, self._sources[self._turn(stamp)])

    async def adopt(self, outcome: Outcome, stamp: Stamp) -> None:
        self._contribution = None
        await self._sources[self._turn(stamp)].workload(outcome.group).apply(outcome, lambda: None)

    def update(self, outcome: Outcome, stamp: Stamp, after: Stamp, fault: Fault) -> None:
        self.stepper.finish()
        turn, total = self._turn(stamp), math.fsum(outcome.weights)
        gathered = self._sources[turn].gathered
        shares = [weight / total for _, weight in outcome.contributions]
        is_ours = self._contribution == stamp and not fault
        with self._run_state.get_tensors(), torch.no_grad():
            if fault:
                self._undo(fault)
            elif self._has_unjudged_edits(is_ours=is_ours, is_alone=len(shares) == 1):
                logger.warning("This program changed the model's weights outside step(). They have been restored")
                self._drop_local_work()
            if self._strategy.takes_local_steps and (self._strategy.overlaps or not is_ours):
                is_ours &= not self._drop_spoilt_steps()
            result = Result(is_ours, shares, gathered.get("gradient", ()))
            self.is_torn = True
            if self.agreed.is_copy:
                self._state.edits.note_own_change()
            self._strategy.update(turn, result)
            self.agreed.take_weights()
            if fault and self._strategy.takes_local_steps:  # A strategy may keep a distance from the new weights.
                self._state.restart_from_shared_weights()
            if turn == len(self._sources) - 1:
                self._riding_statistics.write()
            if not after.phase:
                self._state.advance()
                if self._state.position:
                    self._state.position.take_result()
                self._run_state.state_sharing_priority = after.epoch
                self.agreed.take_buffers(self.riders.buffers)
                first, *others = gathered["fingerprint"]
                self._has_drifted = not all(torch.equal(first, other) for other in others)
                self._last_common = self._last_common if self._has_drifted else self._last_probe
                if is_ours:
                    self._state.edits.note_epoch(self._measures.edit)
                self._last_probe, self._measures = self._probe.read(), Measures(0.0)
            self._run_state.stamp = after

    def _has_unjudged_edits(self, *, is_ours: bool, is_alone: bool) -> bool:
        """No round has seen them, and the update would make them part of the agreed weights."""
        if not self.agreed.is_copy or (is_ours and is_alone):
            return False
        edits = self._state.edits
        return edits.size() > (LARGE_EDIT if is_ours or edits.are_habitual else 0)

    def reject(self, fault: Fault) -> None:
        self._undo(fault)
        self._measures = Measures(0.0)

    @torch.no_grad()
    def _undo(self, fault: Fault) -> None:
        """On a worker, it leaves the model alone, which gets the shared weights after the update anyway."""
        if self._strategy.takes_local_steps or (fault is Fault.WEIGHTS and not self._updates_in_background):
            self._drop_local_work()
        if self._strategy.takes_local_steps and fault is Fault.UPDATE:
            self._state.forget_spoilt_statistics(all_of_them=True)

    def present(self) -> bool:
        with self._run_state.get_tensors(), torch.no_grad():
            self._state.update_model()
            self.riders.write()
        self._statistics.check()
        return self._has_drifted

    @torch.no_grad()
    def offer_weights(self) -> Sketch:
        self._copies.read()
        rounding = max(_LEAST_ROUNDING, *(2 * torch.finfo(w.dtype).eps for w in self.agreed.weights.values()))
        if self._has_inexact_statistics or type(self._run_state.compression) is not NoCompression:
            rounding = _CODEC_ROUNDING
        moved = norm_of([self._last_probe - self._last_common]) / (norm_of([self._last_common]) or 1)
        is_sound, self._has_doubtful_weights = not self._has_doubtful_weights, False
        return Sketch(self._copies.sketch(), rounding, amount(moved), is_sound)

    async def average_weights(self, step: Step) -> Outcome:
        return await self._rounds.average(step, self._copies.source)

    def take_weights(self) -> None:
        self.stepper.finish()
        with self._run_state.get_tensors(), torch.no_grad():
            self._copies.write()
            self._state.update_model()
            self._agree_on_weights()

    def recover(self) -> bool:
        state = self._state
        self.stepper.finish()
        if not all(map(is_finite, [*self.agreed.weights.values(), *state.strategy_state.values()])):
            return False
        if (
            self._strategy.takes_local_steps
            or state.edits.are_spoilt
            or not all(map(is_finite, state.parameters.values()))
        ):
            self._drop_local_work()
            self._measures = Measures(0.0)
        if self._strategy.takes_local_steps:
            with self._run_state.get_tensors():
                state.forget_spoilt_statistics()
        return True

    def restamp(self, stamp: Stamp) -> None:
        self._run_state.stamp, self.is_torn = stamp, False
        if self._state.position and not stamp.phase:
            self._state.position.settle()

    def snapshot_bytes(self) -> int:
        state = self._state
        statistics = [value for own in list(state.optimizer.state.values()) for value in list(own.values())]
        tensors = [*state.shared_weights.values(), *state.strategy_state.values(), *filter(torch.is_tensor, statistics)]
        return sum(tensor.nbytes for tensor in tensors)

    async def snapshot(self) -> Snapshot:
        return await self._run_state.snapshot()

    def load(self, snapshot: Snapshot, instead_of: Stamp) -> Stamp | None:
        self.stepper.finish()
        limit = self._run_state.dht.node.host.limits.state_bytes
        metadata, tensors = decode_state(snapshot, self._run_state.state_compression, limit)
        if not isinstance(metadata, dict) or not isinstance(metadata.get("stamp"), bytes):
            raise StateError("the donor's state does not say which run it belongs to")
        stamp: Stamp = decode(metadata["stamp"], Stamp)
        if not stamp.may_replace(instead_of):  # The donor may have changed its state since we chose it.
            return None
        names = [*self._state.shared_weights, *self._state.buffers]
        buffers = dict(list(zip(names, tensors, strict=False))[len(self._state.shared_weights) :])
        is_intact = metadata.get("digest") == self.agreed.digest_of(tensors[: len(self.agreed.weights)], buffers)
        if not is_intact and metadata.get("is_exact"):
            raise StateError("the donor's weights or buffers are not those that its peers agreed on")
        with self._run_state.get_tensors():
            self.is_torn = True
            try:
                self._state.load(metadata, tensors)
            except StateError:  # It has changed nothing.
                self.is_torn = False
                raise
            self._run_state.stamp = stamp
            self._agree_on_own_state()
            self.agreed.take_buffers(buffers)  # The model may hold them in fewer bits.
            self.agreed.is_tentative = False
        for tensor in self._strategy.private_state().values():
            tensor.zero_()
        self._run_state.state_sharing_priority = stamp.epoch
        self._has_doubtful_weights = self._has_inexact_statistics = not is_intact
        return stamp

    def _take_batch(self, batch_size: int) -> None:
        self.stepper.take_batch(batch_size)

    def _set_gradients_aside(self) -> None:
        if self._gradients:
            self._gradients.load_accumulators_into_averager_()

    def _drop_spoilt_steps(self) -> bool:
        """Nothing has checked the latest local steps, and NaN in them would stop an update halfway."""
        if all(map(is_finite, self._state.trained.values())):
            return False
        logger.warning("Dropped this peer's latest local steps, which left NaN or infinity in its weights")
        self._state.restart_from_shared_weights()
        self._state.forget_spoilt_statistics()
        return True

    def _turn(self, stamp: Stamp) -> int:
        return (stamp.epoch * self._strategy.rounds_per_epoch + stamp.phase) % len(self._sources)


def _floored(norm: float, plausible: float) -> float:
    return norm + plausible / NORM_MARGIN
