"""Copies of tensors on the CPU."""

from collections.abc import Callable, Iterable

import torch

from covey.tensors.kinds import wide_dtype
from covey.tensors.transfer import copy_all, fetch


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
        self.tensors = list(map(copy_to_cpu, fetch(originals())))
        self._sent = list(map(copy_to_cpu, self.tensors)) if keeps_progress else []

    def read(self) -> None:
        copy_all(self.tensors, self._originals())
        if self._sent:
            copy_all(self._sent, self.tensors)

    @torch.no_grad()
    def write(self) -> None:
        originals = list(self._originals())
        if not self._sent:
            copy_all(originals, self.tensors)
            return
        for original, now, sent, result in zip(originals, fetch(originals), self._sent, self.tensors, strict=True):
            # In this order, a tensor that has not moved takes the mean exactly.
            copy_all([original], [result + (now - sent) if now.is_floating_point() else torch.maximum(result, now)])
