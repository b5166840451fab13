"""The weights and buffers that the peers last agreed on, out of the program's reach."""

import threading
from collections.abc import Iterable, Mapping, Sequence

import torch

from covey.averaging.state.snapshots import CopiedState
from covey.compression.raw import hash_bytes, hash_tensors, to_bytes
from covey.optim.training import schedule_free
from covey.optim.training.drift import Projections, projections_of
from covey.optim.training.state import TrainingState
from covey.tensors.copies import wide_copy
from covey.tensors.devices import accelerators_of, fork_side_streams, on_side_streams
from covey.tensors.norms import is_finite
from covey.tensors.transfer import Mirror, copy_all, fetch
from covey.utils.concurrency.futures import on_worker

_WORTH_A_WORKER_BYTES = 4 << 20


class AgreedState:
    """Joiners, exports and the run's end get these, whatever the program has since done to its model.

    If the shared weights are the model's own, `weights` are a copy on the CPU, and otherwise those very tensors.
    A device fills that copy while training goes on, and a worker hashes a large one. Whoever asks sooner waits.
    """

    def __init__(self, state: TrainingState, earlier: "AgreedState | None" = None) -> None:
        """An `earlier` one, for other weights, hands on its buffers."""
        self._state, shared = state, state.shared_weights
        self.is_copy = shared is state.parameters
        self._mirror = Mirror(list(shared.values()) if self.is_copy else [])
        self._weights = dict(zip(shared, self._mirror.get(), strict=True)) if self.is_copy else shared
        self._bytes = list(map(to_bytes, self._weights.values())) if self.is_copy else None
        self._devices = accelerators_of(shared.values())
        self._lock = threading.Lock()
        self._is_settled, self._wants_projections = True, False
        self._fingerprint = self.buffer_digest = b""
        self._projections: Projections | None = None
        # Masks of -inf and the like are constants, and could not be told from broken values.
        buffers = zip(state.buffers, fetch(state.buffers.values()), strict=True)
        self.buffers = {name: wide_copy(b) for name, b in buffers if is_finite(b) and not b.is_complex()}
        self.is_tentative = True  # The program may yet load its weights, so joiners get the model's own.
        if earlier:
            self.buffers, self.buffer_digest, self.is_tentative = earlier.buffers, earlier.buffer_digest, False

    @property
    def is_settled(self) -> bool:
        """Whether the next three can be read without waiting."""
        return self._is_settled

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        self._settle()
        return self._weights

    @property
    def fingerprint(self) -> bytes:
        self._settle()
        return self._fingerprint

    @property
    def projections(self) -> Projections | None:
        self._settle()
        return self._projections

    def take_weights(self, *, projects: bool = False, spare: Sequence[torch.Tensor] = ()) -> None:
        """`spare` are tensors like the weights, which nothing will use before it has joined the side streams."""
        with self._lock:
            self._is_settled, self._wants_projections = False, projects
            if self.is_copy:
                self._copy_weights(spare)
        if self._devices or (self._bytes and sum(map(len, self._bytes)) > _WORTH_A_WORKER_BYTES):
            on_worker(self._settle)
        else:
            self._settle()

    def _copy_weights(self, spare: Sequence[torch.Tensor]) -> None:
        weights = list(self._state.shared_weights.values())
        if not (self._devices and [(t.device, t.dtype) for t in spare] == [(t.device, t.dtype) for t in weights]):
            self._mirror.start(weights)
            return
        # The program may edit its weights at once, so only a copy of them can travel beside its next kernels.
        copy_all(spare, weights)
        fork_side_streams(self._devices)
        with on_side_streams(self._devices):
            self._mirror.start(spare)

    def _settle(self) -> None:
        if self._is_settled:
            return
        with self._lock:
            if not self._is_settled:
                self._mirror.get()
                self._fingerprint = hash_bytes(self._bytes or map(to_bytes, self._weights.values()))
                self._projections = projections_of(self._weights.values()) if self._wants_projections else None
                self._is_settled = True

    def take_buffers(self, buffers: Mapping[str, torch.Tensor]) -> None:
        for name, copy in self.buffers.items():
            copy.copy_(buffers[name].detach())
        self.buffer_digest = hash_tensors(self.buffers.values())

    def digest_of(self, weights: Iterable[torch.Tensor], buffers: Mapping[str, torch.Tensor]) -> bytes:
        """What `fingerprint` and `buffer_digest` would be for these."""
        return hash_tensors(weights) + hash_tensors(buffers[name] for name in self.buffers if name in buffers)

    def restore_weights(self) -> None:
        if self.is_copy:
            copy_all(self._state.shared_weights.values(), self.weights.values())

    def restore_buffers(self) -> None:
        live = self._state.buffers
        copy_all([live[name] for name in self.buffers], self.buffers.values())

    def model_buffers(self) -> dict[str, torch.Tensor]:
        """All the model's, with the agreed values."""
        return {name: self.buffers.get(name, own).to(own.dtype) for name, own in self._state.buffers.items()}

    def evaluation_weights(self, weights: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        """Those to use outside training, for these shared ones."""
        if not (state := self._state).is_schedule_free:
            return weights
        offsets = state.iterates.offsets if state.iterates else None
        return schedule_free.evaluation_weights(state.optimizer, state.trained, weights, offsets)

    def ema_weights(self) -> Mapping[str, torch.Tensor]:
        if self._state.ema is None:
            raise ValueError("this run keeps no moving average; pass ema_decay to the Optimizer")
        return self._state.ema.weights(self.weights)

    def export(self) -> CopiedState:
        """A copy for a joiner, with the digest by which it can check what it gets."""
        state = self._state
        if self.is_tentative:
            weights = {name: state.parameters[name].detach().to(weight.dtype) for name, weight in self.weights.items()}
            copied = state.export(weights, self.buffers)
            copied.metadata["digest"] = self.digest_of(copied.tensors[: len(weights)], self.buffers)
        else:
            copied = state.export(self.weights, self.buffers)
            copied.metadata["digest"] = self.fingerprint + self.buffer_digest
        return copied
