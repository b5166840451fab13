"""A torch model, its optimizer and a strategy, as the epoch logic sees them."""

import logging
import math
from collections.abc import Sequence

import torch

from covey.averaging.reduction import is_finite
from covey.averaging.sharing import Snapshot
from covey.averaging.snapshots import decode_state, spooled_copies
from covey.averaging.step import Step
from covey.averaging.tensors import TensorSource
from covey.averaging.workload import Outcome
from covey.compression import TensorRole
from covey.errors import StateError
from covey.net.frames import decode
from covey.optim.averagers import RunAverager, RunGradients, RunState
from covey.optim.cargo import Riders, WeightCopies, source_of
from covey.optim.modes import Mode
from covey.optim.progress import Stamp
from covey.optim.replica import Replica
from covey.optim.statistics import Statistics
from covey.optim.stepper import Stepper
from covey.optim.strategies import Result
from covey.optim.training_state import hash_tensors

logger = logging.getLogger(__name__)


class TorchTrainee:
    """A `Trainee`. `rounds` also accumulates the gradients, unless the strategy takes local steps."""

    def __init__(self, mode: Mode, run_state: RunState, rounds: RunAverager) -> None:
        self._strategy, self._run_state, self._state, self._rounds = mode.strategy, run_state, run_state.state, rounds
        self._gradients = gradients = rounds if isinstance(rounds, RunGradients) else None
        state, strategy = self._state, self._strategy
        self.stepper = Stepper(mode, run_state, gradients)
        self.riders = Riders(state, gradients.used_flags if gradients else None)
        # Our donor had changed its weights since its last step, or a codec has changed them on the way.
        self._has_doubtful_weights = self._has_drifted = False
        self._contribution: Stamp | None = None  # The state for which we last made one.
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []  # Local values, while the shared ones are shown.
        self.is_torn = False  # The state has begun to change, and the epoch logic has not yet named the result.

        if strategy.takes_local_steps:
            state.keep_shared_weights_apart()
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
        self.refresh_fingerprint()

    @property
    def fingerprint(self) -> bytes:
        return self._run_state.fingerprint

    @property
    def hides_own_weights(self) -> bool:
        return bool(self._hidden)

    def refresh_fingerprint(self) -> None:
        self._run_state.fingerprint = self._state.fingerprint()

    def collect(self) -> None:
        """Bring the local steps so far into the state, before it is saved or replaced."""
        self.stepper.finish()

    def start_over(self) -> None:
        """The state has been set from outside."""
        self.refresh_fingerprint()
        self.riders.read(self.fingerprint)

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
        self._return_to_shared_state()
        return hash_tensors([*self._state.shared_weights.values(), *self.riders.buffers.values()])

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
        self.riders.read(self.fingerprint)
        if self._state.position:
            self._state.position.set_aside()

    @torch.no_grad()
    def contribute(self, stamp: Stamp) -> None:
        self.stepper.finish()
        turn = self._turn(stamp)
        self._strategy.contribute(turn)
        if turn == len(self._sources) - 1:
            self._riding_statistics.read()
        self._sources[turn].wait_for_devices()
        self._contribution = stamp

    async def visit(self, buckets: Sequence[str]) -> None:
        await self._rounds.visit(buckets)

    async def exchange(self, step: Step, stamp: Stamp) -> Outcome:
        return await self._rounds.average(step, self._sources[self._turn(stamp)])

    async def adopt(self, outcome: Outcome, stamp: Stamp) -> None:
        self._contribution = None
        await self._sources[self._turn(stamp)].workload(outcome.group).apply(outcome, lambda: None)

    def update(self, outcome: Outcome, stamp: Stamp, after: Stamp) -> None:
        self.stepper.finish()
        turn, total = self._turn(stamp), math.fsum(outcome.weights)
        gathered = self._sources[turn].gathered
        shares = [
            weight / total for seat, weight in zip(outcome.seats, outcome.weights, strict=True) if not seat.auxiliary
        ]
        is_ours = self._contribution == stamp
        with self._run_state.get_tensors(), torch.no_grad():
            if self._strategy.takes_local_steps and (self._strategy.overlaps or not is_ours):
                is_ours &= not self._drop_spoilt_steps()
            result = Result(is_ours, shares, gathered.get("gradient", ()))
            self.is_torn = True
            self._strategy.update(turn, result)
            if turn == len(self._sources) - 1:
                self._riding_statistics.write()
            if not after.phase:
                self._state.advance()
                if self._state.position:
                    self._state.position.take_result()
                self._run_state.state_sharing_priority = after.epoch
                self.refresh_fingerprint()
                first, *others = gathered["fingerprint"]
                self._has_drifted = not all(torch.equal(first, other) for other in others)
            self._run_state.stamp = after

    def present(self) -> bool:
        with self._run_state.get_tensors(), torch.no_grad():
            self._state.update_model()
            self.riders.write()
        self._statistics.check()
        return self._has_drifted

    @torch.no_grad()
    def offer_weights(self) -> None:
        self._copies.read()

    async def average_weights(self, step: Step) -> None:
        if self._has_doubtful_weights:
            step.weight, self._has_doubtful_weights = 0.0, False
        await self._rounds.average(step, self._copies.source)

    def take_weights(self) -> None:
        self.stepper.finish()
        with self._run_state.get_tensors(), torch.no_grad():
            self._copies.write()
            self._state.update_model()
            self.refresh_fingerprint()

    def recover(self) -> bool:
        state = self._state
        self.stepper.finish()
        if not all(map(is_finite, [*state.shared_weights.values(), *state.strategy_state.values()])):
            return False
        if self._strategy.takes_local_steps:
            with self._run_state.get_tensors(), torch.no_grad():
                state.restart_from_shared_weights()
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
        if not stamp.outranks(instead_of):
            return None
        with self._run_state.get_tensors():
            self.is_torn = True
            try:
                self._state.load(metadata, tensors)
            except StateError:  # It has changed nothing.
                self.is_torn = False
                raise
            self._run_state.stamp = stamp
        for tensor in self._strategy.private_state().values():
            tensor.zero_()
        self._run_state.state_sharing_priority = stamp.epoch
        self.refresh_fingerprint()
        self.riders.read(self.fingerprint)
        self._has_doubtful_weights = self.fingerprint != metadata.get("fingerprint")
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
