"""Copies of tensors on the CPU."""

from collections.abc import Callable, Iterable

import torch

from covey.tensors.kinds import wide_dtype


def copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def wide_copy(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().to("cpu", wide_dtype(weight), memory_format=torch.contiguous_format, copy=True)


class Copies:
    """For a round to average, while training goes on with the originals. Those are looked up anew each time.

    With `keeps_progress`, whatever the originals have moved since `read` is added to the round's result.
    """

    def __init__(self, originals: Callable[[], Iterable[torch.Tensor]], *, keeps_progress: bool) -> None:
        self._originals = originals
        self.tensors = list(map(copy_to_cpu, originals()))
        self._sent = list(map(copy_to_cpu, self.tensors)) if keeps_progress else []

    def read(self) -> None:
        for copy, original in zip(self.tensors, self._originals(), strict=True):
            copy.copy_(original.detach())
        for sent, copy in zip(self._sent, self.tensors, strict=False):
            sent.copy_(copy)

    @torch.no_grad()
    def write(self) -> None:
        for index, (original, result) in enumerate(zip(self._originals(), self.tensors, strict=True)):
            if not self._sent:
                original.copy_(result)
            elif original.is_floating_point():  # In this order, a tensor that has not moved takes the mean exactly.
                original.copy_(result + (original.cpu() - self._sent[index]))
            else:
                original.copy_(torch.maximum(result, original.cpu()))
