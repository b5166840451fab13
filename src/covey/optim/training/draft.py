"""The epoch's mean gradient as it will be, read while its last backward pass is still under way."""

import bisect
from collections.abc import Collection, Sequence

import torch

from covey.averaging.tensors.layout import Chunk, views_of
from covey.optim.training.gradients import Gradients
from covey.tensors import transfer
from covey.tensors.checksums import Checksum, are_equal
from covey.tensors.devices import CPU, Events, accelerators_of

PART_BYTES = 1 << 20  # Gradients are released in parts of at least this size, each with one checksum.


def is_worth_drafting(gradients: Gradients) -> bool:
    """A model that is a single part, or a single bucket of its device, could not leave before the pass has ended."""
    least = transfer.BUCKET_BYTES if accelerators_of(gradients.parameters) else PART_BYTES
    return sum(mean.nbytes for mean in gradients.means) > least


class GradientDraft:
    """It guesses that the program will pass on each `.grad` as the backward pass leaves it, and changes nothing.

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
        self._parts: list[tuple[int, Events, Checksum]] = []  # Each with the count that it brings `ready` to.
        self._is_spoilt = False

    def add(self, index: int) -> bool:
        """A parameter has its gradient. Return whether more is `ready`."""
        gradient = self._parameters[index].grad
        if self._is_spoilt or gradient is None or index in self._gradients or index in self._unused:
            self._is_spoilt, self._gradients = True, {}
            return False
        self._gradients[index] = gradient
        while self._arrived < len(self._order) and self._has(index := self._order[self._arrived]):
            self._arrived, self._arrived_bytes = self._arrived + 1, self._arrived_bytes + self._parameters[index].nbytes
        if self._arrived == self.ready or (self._arrived_bytes < PART_BYTES and self._arrived < len(self._order)):
            return False
        part = self._between(self.ready, self._arrived)
        devices = accelerators_of(self._parameters[index] for index in self._order[self.ready : self._arrived])
        self._parts.append((self._arrived, Events(devices), Checksum(part)))
        self.ready, self._arrived_bytes = self._arrived, 0
        return True

    def is_right(self, batch_size: int, loss_scale: float) -> bool:
        """Whether all that is `ready` is what this batch will give. Ask before anything unscales the gradients."""
        if self._is_spoilt or (batch_size, loss_scale) != (self._batch_size, self._loss_scale):
            return False
        if any(self._parameters[index].grad is not self._gradients.get(index) for index in self._order[: self.ready]):
            return False
        stops = [stop for stop, *_ in self._parts]
        again = [Checksum(self._between(start, stop)) for start, stop in zip([0, *stops], stops, strict=False)]
        return are_equal([checksum for *_, checksum in self._parts], again)

    def values(self, chunk: Chunk) -> torch.Tensor:
        """On any thread, and on its current streams."""
        first, last = (
            bisect.bisect(self._parts, chunk.pieces[end].tensor, key=lambda part: part[0]) for end in (0, -1)
        )
        for _, events, _ in self._parts[first : last + 1]:
            events.wait()
        values = self._joined(chunk, [self._gradients.get(self._order[piece.tensor]) for piece in chunk.pieces])
        values = values if self._loss_scale == 1 else values / self._loss_scale
        if self._batch_size == self.samples:
            return values
        earlier = self._joined(chunk, [self._earlier[self._order[piece.tensor]] for piece in chunk.pieces])
        return torch.lerp(earlier, values, self._batch_size / self.samples)

    def _has(self, index: int) -> bool:
        return index in self._unused or (index in self._gradients and not self._gradients[index].is_sparse)

    def _between(self, start: int, stop: int) -> list[torch.Tensor]:
        return [self._gradients[index] for index in self._order[start:stop] if index not in self._unused]

    def _joined(self, chunk: Chunk, tensors: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """The chunk's part of these, one for each of its pieces. It may be a view."""
        device, views = chunk.accelerator or CPU, []
        for piece, tensor in zip(chunk.pieces, tensors, strict=True):
            if tensor is None:
                views.append(torch.zeros(piece.stop - piece.start, dtype=chunk.dtype, device=device))
            else:
                views += [
                    transfer.to_device(v, device).reshape(-1)
                    for v in views_of(tensor.detach(), piece.start, piece.stop)
                ]
        return (views[0] if len(views) == 1 else torch.cat(views)).to(chunk.dtype)
