"""The weights and buffers that the peers last agreed on, out of the program's reach."""

from collections.abc import Iterable, Mapping

import torch
import xxhash

from covey.averaging.state.snapshots import copy_to_cpu
from covey.averaging.tensors.reduction import is_finite
from covey.compression.raw import to_bytes
from covey.optim.inner_optimizer import wide_copy


def hash_tensors(tensors: Iterable[torch.Tensor]) -> bytes:
    return _hash(map(to_bytes, tensors))


def _hash(parts: Iterable[memoryview]) -> bytes:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.digest()


class Agreed:
    """Joiners, exports and the run's end get these, whatever the program has since done to its model.

    If the `shared` weights are the model's own, `weights` are a copy on the CPU, and otherwise those very tensors.
    """

    def __init__(
        self, shared: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor], *, are_exposed: bool
    ) -> None:
        self._shared, self.is_copy = shared, are_exposed
        self.weights = {name: copy_to_cpu(weight) for name, weight in shared.items()} if are_exposed else shared
        # Masks of -inf and the like are constants, and could not be told from poison.
        self.buffers = {name: wide_copy(b) for name, b in buffers.items() if is_finite(b) and not b.is_complex()}
        self._bytes = list(map(to_bytes, self.weights.values())) if are_exposed else None
        self.fingerprint = self.buffer_digest = b""
        self.is_tentative = True  # The program may yet load its weights, so joiners get the model's own.

    def take_weights(self) -> None:
        if self.is_copy:
            self._copy_weights()
        self.fingerprint = _hash(self._bytes or map(to_bytes, self.weights.values()))

    @torch.no_grad()
    def _copy_weights(self) -> None:
        for name, copy in self.weights.items():
            copy.copy_(self._shared[name])

    def take_buffers(self, buffers: Mapping[str, torch.Tensor]) -> None:
        for name, copy in self.buffers.items():
            copy.copy_(buffers[name].detach())
        self.buffer_digest = hash_tensors(self.buffers.values())

    def digest_of(self, weights: Iterable[torch.Tensor], buffers: Mapping[str, torch.Tensor]) -> bytes:
        """What `fingerprint` and `buffer_digest` would be for these."""
        return hash_tensors(weights) + hash_tensors(buffers[name] for name in self.buffers if name in buffers)

    def restore_weights(self) -> None:
        for name, copy in self.weights.items() if self.is_copy else ():
            self._shared[name].detach().copy_(copy)
