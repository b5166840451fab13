"""A torch model and optimizer, as the epoch logic sees them."""

from collections.abc import Sequence
from typing import Any

import torch

from covey.averaging.averager import DecentralizedAverager
from covey.averaging.layout import Rule, Segment, segment_of
from covey.averaging.reduction import is_finite
from covey.averaging.sharing import Snapshot
from covey.averaging.snapshots import decode_state
from covey.averaging.step import Step
from covey.averaging.workload import Outcome
from covey.errors import StateError
from covey.net.frames import decode, encode
from covey.optim.grad_averager import GradientAverager
from covey.optim.progress import Stamp
from covey.optim.state_averager import TrainingStateAverager
from covey.optim.training_state import TrainingState


class _RunAverager(DecentralizedAverager):
    """An averager that the epoch logic steps, under the same member ID as the run's roster."""

    def start_as(self, index: int) -> None:
        self._member_index = index
        self.run_in_background()

    async def average(self, step: Step) -> Outcome:
        return await self._average(step)


class RunGradients(GradientAverager, _RunAverager):
    """The round of an epoch. Buffers ride along uncompressed, and so does each member's fingerprint."""

    def __init__(self, state: TrainingState, **options: Any) -> None:
        # Masks of -inf and the like are constants, and could not be told from poison.
        self.buffers = {
            name: b.detach().clone() for name, b in state.buffers.items() if is_finite(b) and not b.is_complex()
        }
        self.fingerprint = torch.zeros(16, dtype=torch.uint8, device="cpu")
        super().__init__(state.trained.values(), parameter_names=list(state.trained), start=False, **options)

    def _segments(self, alpha: float) -> list[Segment]:
        floats = {name: buffer for name, buffer in self.buffers.items() if buffer.is_floating_point()}
        integers = {name: buffer for name, buffer in self.buffers.items() if name not in floats}
        return [
            *super()._segments(alpha),
            segment_of("buffer", floats, keeps_agreed=True),
            segment_of("integer buffer", integers, rule=Rule.MAXIMUM),
            segment_of("fingerprint", {"weights": self.fingerprint}, rule=Rule.GATHER),
        ]

    async def adopt(self, outcome: Outcome) -> None:
        async with self._source.locked():
            await self._source.workload(outcome.group).apply(outcome, lambda: None)

    @property
    def fingerprints_differ(self) -> bool:
        first, *others = self._source.gathered["fingerprint"]
        return not all(torch.equal(first, other) for other in others)


class RunState(TrainingStateAverager, _RunAverager):
    """A training state whose snapshots say which history they belong to."""

    _least_declaration_gap = 5.0  # The run's own peers hear of each epoch first-hand; the DHT is for observers.

    def __init__(self, **options: Any) -> None:
        super().__init__(start=False, **options)
        self.state, self.stamp = self._state, Stamp()
        self.fingerprint = self.state.fingerprint()

    async def snapshot(self) -> Snapshot:
        return await self._take_snapshot()

    def get_current_state(self) -> Sequence[Any]:
        with self.get_tensors():
            state = super().get_current_state()
            state[0].update(stamp=encode(self.stamp), fingerprint=self.fingerprint)
            return state


class TorchTrainee:
    """A `Trainee`."""

    def __init__(self, gradients: RunGradients, run_state: RunState) -> None:
        self._gradients, self._run_state, self._state = gradients, run_state, run_state.state
        # Our donor had changed its weights since its last step, to evaluate a moving average, say.
        self._has_doubtful_weights = False
        self.is_torn = False  # The state has begun to change, and the epoch logic has not yet named the result.
        self.accumulate = gradients.accumulate_grads_
        self.discard = gradients.reset_accumulated_grads_
        self.average_gradients = gradients.average
        self.adopt_gradients = gradients.adopt
        self.snapshot = run_state.snapshot

    @property
    def fingerprint(self) -> bytes:
        return self._run_state.fingerprint

    @torch.no_grad()
    def offer_gradients(self) -> None:
        with self._gradients.get_tensors():
            self._gradients.load_accumulators_into_averager_()
            self._gradients.fingerprint.copy_(torch.frombuffer(bytearray(self.fingerprint), dtype=torch.uint8))
            live = self._state.buffers
            for name, shared in self._gradients.buffers.items():
                if live[name].shape != shared.shape:
                    raise ValueError(
                        f"buffer {name} has changed shape; register it with persistent=False if it is a cache"
                    )
                if is_finite(live[name]):  # Otherwise the last agreed value stands in, and so repairs it.
                    shared.copy_(live[name])

    def update(self, stamp: Stamp) -> bool:
        with self._run_state.get_tensors(), self._gradients.use_averaged_gradients():
            self.is_torn = True
            self._run_state.step(optimizer_step=True, increment_epoch=True)
            self._run_state.stamp = stamp
            with torch.no_grad():
                for name, buffer in self._state.buffers.items():
                    if name in self._gradients.buffers:
                        buffer.copy_(self._gradients.buffers[name])
        self.refresh_fingerprint()
        return self._gradients.fingerprints_differ

    async def average_weights(self, step: Step) -> None:
        if self._has_doubtful_weights:
            step.weight, self._has_doubtful_weights = 0.0, False
        await self._run_state.average(step)

    def refresh_fingerprint(self) -> None:
        self._run_state.fingerprint = self._state.fingerprint()

    def has_finite_weights(self) -> bool:
        return all(map(is_finite, self._state.trained.values()))

    def restamp(self, stamp: Stamp) -> None:
        self._run_state.stamp, self.is_torn = stamp, False

    def load(self, snapshot: Snapshot, instead_of: Stamp) -> Stamp | None:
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
        self._run_state.state_sharing_priority = stamp.epoch
        self.refresh_fingerprint()
        self._has_doubtful_weights = self.fingerprint != metadata.get("fingerprint")
        return stamp
