"""The epoch's mean gradient as it will be, read while its last backward pass is still under way."""

import bisect
import threading
from collections.abc import Collection, Mapping, Sequence

import torch

from covey.averaging.tensors.layout import Chunk, views_of
from covey.compression.raw import to_bytes
from covey.optim.training.gradients import Gradients
from covey.tensors import transfer
from covey.tensors.checksums import are_equal, checksum, checksum_of_bytes
from covey.tensors.devices import CPU, Events, accelerators_of, join_side_streams

PART_BYTES = 1 << 20  # Gradients are released in parts of at least this size.


def is_worth_drafting(gradients: Gradients) -> bool:
    """A model that is a single part, or a single bucket of its device, could not leave before the pass has ended."""
    least = transfer.BUCKET_BYTES if accelerators_of(gradients.parameters) else PART_BYTES
    return sum(mean.nbytes for mean in gradients.means) > least


class GradientDraft:
    """It guesses that the program will pass on each `.grad` as it is when a chunk is read, and changes nothing.

    `order` lists the parameters' indices as the round carries them. Those that are `unused` are not waited for.
    """

    def __init__(
        self, gradients: Gradients, order: Sequence[int], batch_size: int, loss_scale: float, unused: Collection[int]
    ) -> None:
        self.ready = 0
        self.samples = gradients.samples + batch_size
        self._parameters, self._order, self._unused = gradients.parameters, order, unused
        self._batch_size, self._loss_scale, self._earlier = batch_size, loss_scale, gradients.so_far()
        self._gradients: dict[int, torch.Tensor] = {}
        self._arrived, self._arrived_bytes = 0, 0  # In order. The bytes are those beyond `ready`.
        self._parts: list[tuple[int, Events]] = []  # Each with the count that it brings `ready` to.
        self._is_spoilt = False
        self._lock = threading.Lock()
        self._readings: list[tuple[Chunk, torch.Tensor]] = []  # With a checksum of what `.grad` held.
        self._is_final = False  # The program is inside `step`, and edits nothing.

    def add(self, index: int) -> bool:
        """A parameter has its gradient. Return whether more is `ready`."""
        gradient = self._parameters[index].grad
        if self._is_spoilt or gradient is None or index in self._gradients or index in self._unused:
            self._is_spoilt, self._gradients = True, {}
            return False
        self._gradients[index] = gradient
        while self._arrived < len(self._order) and self._has(index := self._order[self._arrived]):
            self._arrived += 1
            self._arrived_bytes += self._parameters[index].nbytes
        if self._arrived == self.ready or (self._arrived_bytes < PART_BYTES and self._arrived < len(self._order)):
            return False
        devices = accelerators_of(self._parameters[index] for index in self._order[self.ready : self._arrived])
        self._parts.append((self._arrived, Events(devices)))
        self.ready, self._arrived_bytes = self._arrived, 0
        return True

    def is_right(self, batch_size: int, loss_scale: float) -> bool:
        """Whether every reading is what this batch gives. The gradients must then stay until the last one has ended."""
        if self._is_spoilt or (batch_size, loss_scale) != (self._batch_size, self._loss_scale):
            return False
        if any(self._parameters[index].grad is not self._gradients.get(index) for index in self._order[: self.ready]):
            return False
        devices = accelerators_of(self._parameters)
        # A device may be far behind. The round goes on following its pass, and the program's edits have yet to run.
        Events(devices).synchronize()
        with self._lock:
            self._is_final = True
        join_side_streams(devices)
        memory = {index: to_bytes(each) for index, each in self._gradients.items() if _is_plain(each)}
        again = [self._checksum_now(chunk, memory) for chunk, _ in self._readings]
        return are_equal([first for _, first in self._readings], again)

    def values(self, chunk: Chunk) -> torch.Tensor:
        """A copy. On any thread, and on a device's side stream."""
        first, last = (bisect.bisect(self._parts, chunk.pieces[i].tensor, key=lambda part: part[0]) for i in (0, -1))
        with self._lock:
            for _, events in self._parts[first : last + 1]:
                events.wait()
            values = self._gradients_in(chunk)
            if not self._is_final:
                self._readings.append((chunk, checksum(values)))
        if self._loss_scale != 1:
            values /= self._loss_scale
        if self._batch_size == self.samples:
            return values
        earlier = _joined(chunk, [self._earlier[self._order[piece.tensor]] for piece in chunk.pieces])
        return earlier.lerp_(values, self._batch_size / self.samples)

    def _checksum_now(self, chunk: Chunk, memory: Mapping[int, memoryview]) -> torch.Tensor:
        """Without a copy, where the gradients' `memory` has the chunk's very bytes."""
        size, pieces = chunk.dtype.itemsize, [(self._order[piece.tensor], piece) for piece in chunk.pieces]
        if all(index in memory and self._gradients[index].dtype == chunk.dtype for index, _ in pieces):
            return checksum_of_bytes(memory[index][piece.start * size : piece.stop * size] for index, piece in pieces)
        return checksum(self._gradients_in(chunk))

    def _has(self, index: int) -> bool:
        return index in self._unused or (index in self._gradients and not self._gradients[index].is_sparse)

    def _gradients_in(self, chunk: Chunk) -> torch.Tensor:
        return _joined(chunk, [self._gradients.get(self._order[piece.tensor]) for piece in chunk.pieces])


def _is_plain(gradient: torch.Tensor) -> bool:
    """Autograd may hand out zeros that have no memory."""
    return gradient.is_cpu and not gradient.is_sparse and gradient.is_contiguous() and gradient.data_ptr() != 0


def _joined(chunk: Chunk, tensors: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """A copy of the chunk's part of these, one for each of its pieces."""
    device, views = chunk.accelerator or CPU, []
    for piece, tensor in zip(chunk.pieces, tensors, strict=True):
        if tensor is None:
            views.append(torch.zeros(piece.stop - piece.start, dtype=chunk.dtype, device=device))
        else:
            parts = views_of(tensor.detach(), piece.start, piece.stop)
            views += [transfer.to_device(part, device).reshape(-1) for part in parts]
    return torch.cat(views, out=torch.empty(chunk.count, dtype=chunk.dtype, device=device))
