"""Copies of a training state's tensors, which a round can average while training goes on."""

import dataclasses
from collections.abc import Sequence

import torch

from covey.averaging.state.snapshots import copy_to_cpu
from covey.averaging.tensors.layout import Segment
from covey.averaging.tensors.source import TensorSource


class SegmentCopy:
    """With `keeps_progress`, whatever the originals have moved since `read` is added to the round's result."""

    def __init__(self, original: Segment, *, keeps_progress: bool) -> None:
        self._originals = [tensor.detach() for tensor in original.tensors]
        self.segment = dataclasses.replace(original, tensors=[copy_to_cpu(tensor) for tensor in self._originals])
        self._sent = [copy_to_cpu(tensor) for tensor in self._originals] if keeps_progress else []

    def read(self) -> None:
        for copies in filter(None, (self.segment.tensors, self._sent)):
            for copy, original in zip(copies, self._originals, strict=True):
                copy.copy_(original)

    def write(self) -> None:
        for index, (original, result) in enumerate(zip(self._originals, self.segment.tensors, strict=True)):
            if not self._sent:
                original.copy_(result)
            elif original.is_floating_point():  # In this order, a tensor that has not moved takes the mean exactly.
                original.copy_(result + (original.cpu() - self._sent[index]))
            else:
                original.copy_(torch.maximum(result, original.cpu()))


class StateCopies:
    """`statistics` are copies already. The reads are apart, since weights may be ready only after a delayed step."""

    def __init__(
        self, weights: Segment, extras: Sequence[Segment], statistics: Sequence[Segment], *, keeps_progress: bool
    ) -> None:
        self._parts = [SegmentCopy(segment, keeps_progress=keeps_progress) for segment in (weights, *extras)]
        self.source = TensorSource([*(part.segment for part in self._parts), *statistics])

    def read_weights(self) -> None:
        with self.source.lock.held():
            self._parts[0].read()

    def read_extras(self) -> None:
        with self.source.lock.held():
            for part in self._parts[1:]:
                part.read()

    def write(self) -> None:
        for part in self._parts:
            part.write()
