"""Telling tensors apart: narrow floats, and shards."""

from typing import Any

import numpy as np
import torch

NUMPY_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}


def wide_dtype(tensor: torch.Tensor) -> torch.dtype:
    """fp32 for narrower floats, in which small updates would vanish."""
    return torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.dtype


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor. Importing that class would slow every peer's start."""
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> torch.Tensor:
    """A view of the values that this process holds."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()  # type: ignore[no-any-return]
