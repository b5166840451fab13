"""The weights and buffers that the peers last agreed on, out of the program's reach."""

from collections.abc import Iterable, Mapping

import torch

from covey.averaging.state.snapshots import CopiedState
from covey.averaging.tensors.reduction import is_finite
from covey.compression.raw import hash_bytes, hash_tensors, to_bytes
from covey.optim.training.state import TrainingState
from covey.tensors.copies import copy_to_cpu, wide_copy


class AgreedState:
    """Joiners, exports and the run's end get these, whatever the program has since done to its model.

    If the shared weights are the model's own, `weights` are a copy on the CPU, and otherwise those very tensors.
    """

    def __init__(self, state: TrainingState) -> None:
        self._state, shared = state, state.shared_weights
        self.is_copy = shared is state.parameters
        self.weights = {name: copy_to_cpu(weight) for name, weight in shared.items()} if self.is_copy else shared
        # Masks of -inf and the like are constants, and could not be told from broken values.
        self.buffers = {name: wide_copy(b) for name, b in state.buffers.items() if is_finite(b) and not b.is_complex()}
        self._bytes = list(map(to_bytes, self.weights.values())) if self.is_copy else None
        self.fingerprint = self.buffer_digest = b""
        self.is_tentative = True  # The program may yet load its weights, so joiners get the model's own.

    def take_weights(self) -> None:
        if self.is_copy:
            self._copy_weights()
        self.fingerprint = hash_bytes(self._bytes or map(to_bytes, self.weights.values()))

    @torch.no_grad()
    def _copy_weights(self) -> None:
        for name, copy in self.weights.items():
            copy.copy_(self._state.shared_weights[name])

    def take_buffers(self, buffers: Mapping[str, torch.Tensor]) -> None:
        for name, copy in self.buffers.items():
            copy.copy_(buffers[name].detach())
        self.buffer_digest = hash_tensors(self.buffers.values())

    def digest_of(self, weights: Iterable[torch.Tensor], buffers: Mapping[str, torch.Tensor]) -> bytes:
        """What `fingerprint` and `buffer_digest` would be for these."""
        return hash_tensors(weights) + hash_tensors(buffers[name] for name in self.buffers if name in buffers)

    def restore_weights(self) -> None:
        for name, copy in self.weights.items() if self.is_copy else ():
            self._state.shared_weights[name].detach().copy_(copy)

    def restore_buffers(self) -> None:
        for name, buffer in self._state.buffers.items():
            if name in self.buffers:
                buffer.copy_(self.buffers[name])

    def model_buffers(self) -> dict[str, torch.Tensor]:
        """All the model's, with the agreed values."""
        return {name: self.buffers.get(name, own).to(own.dtype) for name, own in self._state.buffers.items()}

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
