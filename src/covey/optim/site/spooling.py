"""Puts the whole tensors of a sharded site's leader into temporary files, whichever code makes them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from covey.compression.raw import from_bytes
from covey.utils.spool import Spool

_LEAST_BYTES = 4096  # A smaller tensor is not worth a page.

_EMPTY = {torch.empty, torch.empty_like, torch.Tensor.new_empty}
_CREATING = {
    *_EMPTY,
    *(torch.zeros, torch.zeros_like, torch.Tensor.new_zeros),
    *(torch.ones, torch.ones_like, torch.Tensor.new_ones),
    *(torch.full, torch.full_like, torch.Tensor.new_full),
    *(torch.clone, torch.Tensor.clone, torch.Tensor.to),
}


class Spooling(TorchFunctionMode):
    """In its block, the CPU tensors that this thread creates or clones go to a spool. Results of arithmetic do not.

    Optimizers and strategies make their state themselves. Moving it afterwards would need memory for all of it at
    once, and would part it from its views. If the model's `weights` are few, nothing goes to disk.
    """

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._spool = Spool(sum(weight.numel() * weight.itemsize for weight in weights))

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        if torch.compiler.is_compiling() or not (self._spool.uses_disk and function in _CREATING):
            return result
        is_new = all(result is not argument for argument in (*args, *kwargs.values()))
        if not is_new or kwargs.get("pin_memory") or not _can_spool(result):
            return result
        spooled = from_bytes(self._spool.allocate(result.nbytes), result.dtype, result.numel()).view(result.shape)
        return (spooled if function in _EMPTY else spooled.copy_(result)).detach()


def _can_spool(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
    return is_plain and tensor.is_contiguous() and not tensor.requires_grad and tensor.nbytes >= _LEAST_BYTES
