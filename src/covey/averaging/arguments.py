"""Checks of what callers give an averager."""

from collections.abc import Iterable, Sequence

import torch

from covey.averaging.overlaps import find_overlap
from covey.compression import CompressionBase, CompressionInfo, NoCompression
from covey.compression.registry import check_is_codec


def is_expanded(tensor: torch.Tensor) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and step == 0 for size, step in steps)


def check_tensors(tensors: torch.Tensor | Iterable[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    tensors = (tensors,) if isinstance(tensors, torch.Tensor) else tuple(tensors)
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"tensor {index} is a {type(tensor).__name__}, not a torch.Tensor")
        if not tensor.is_floating_point():
            raise ValueError(f"tensor {index} is {tensor.dtype}, but only floating-point tensors can hold a mean")
        if str(tensor.dtype).endswith("_x2"):
            raise ValueError(f"tensor {index} is {tensor.dtype}, a packed type on which torch does no arithmetic")
        if tensor.layout != torch.strided or tensor.is_meta:
            raise ValueError(f"tensor {index} is sparse or on the meta device, but a round needs dense values")
        if is_expanded(tensor):
            raise ValueError(f"tensor {index} is an expanded view, which cannot be written in place; pass a clone")
    return tensors


def check_alpha(alpha: float, tensors: Sequence[torch.Tensor]) -> float:
    if not 0 < alpha <= 1:
        raise ValueError(f"averaging_alpha must be above 0 and at most 1, not {alpha!r}")
    if alpha < 1 and (overlap := find_overlap(tensors)):
        first, second = overlap
        if first == second:
            raise ValueError(f"tensor {first} overlaps itself, which averaging_alpha would move twice; pass a clone")
        raise ValueError(
            f"tensors {first} and {second} share memory, which averaging_alpha would move twice; pass each value once"
        )
    return float(alpha)


def check_infos(infos: Sequence[CompressionInfo] | None, tensors: Sequence[torch.Tensor]) -> list[CompressionInfo]:
    if infos is None:
        return [CompressionInfo.from_tensor(tensor, key) for key, tensor in enumerate(tensors)]
    infos = list(infos)
    if [(info.descriptor.size, info.descriptor.dtype) for info in infos] != [(t.shape, t.dtype) for t in tensors]:
        raise ValueError("tensor_infos must give the shape and dtype of each tensor, in order")
    return infos


def check_codec(name: str, codec: CompressionBase | None) -> CompressionBase:
    return NoCompression() if codec is None else check_is_codec(name, codec)
