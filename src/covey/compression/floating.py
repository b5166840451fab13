"""Codecs that send floating-point values as they are, or rounded."""

import torch

from covey.compression.base import CompressionBase, CompressionInfo, CompressionType, SerializedTensor
from covey.compression.raw import from_bytes, to_bytes

_FLOAT16_MAX = torch.finfo(torch.float16).max


class NoCompression(CompressionBase):
    """Exact, for every dtype."""

    def compress(self, tensor: torch.Tensor, info: CompressionInfo, allow_inplace: bool = False) -> SerializedTensor:
        buffer = to_bytes(tensor) if allow_inplace else bytes(to_bytes(tensor))
        return SerializedTensor(buffer, tuple(tensor.shape), tensor.dtype, tensor.requires_grad, self.compression_type)

    def extract(self, serialized_tensor: SerializedTensor) -> torch.Tensor:
        return _restore(serialized_tensor, serialized_tensor.dtype)

    def estimate_compression_ratio(self, info: CompressionInfo) -> float:
        return 1.0

    def is_verbatim(self, info: CompressionInfo) -> bool:
        return type(self) is NoCompression  # A subclass expects its methods to be called.


class Float16Compression(CompressionBase):
    """Half precision, clamped to its range. Tensors of 16 bits or fewer travel exactly, as they are."""

    compression_type = CompressionType.FLOAT16

    def compress(self, tensor: torch.Tensor, info: CompressionInfo, allow_inplace: bool = False) -> SerializedTensor:
        values = tensor.detach()
        if _wire_dtype(tensor.dtype) == tensor.dtype:
            values = values.clone()
        else:
            values = values.clamp(-_FLOAT16_MAX, _FLOAT16_MAX).to(torch.float16)
        return SerializedTensor(
            to_bytes(values), tuple(tensor.shape), tensor.dtype, tensor.requires_grad, self.compression_type
        )

    def extract(self, serialized_tensor: SerializedTensor) -> torch.Tensor:
        return _restore(serialized_tensor, _wire_dtype(serialized_tensor.dtype))

    def estimate_compression_ratio(self, info: CompressionInfo) -> float:
        return _wire_dtype(info.descriptor.dtype).itemsize / info.descriptor.dtype.itemsize

    def is_verbatim(self, info: CompressionInfo) -> bool:
        return type(self) is Float16Compression and info.descriptor.dtype.itemsize <= 2


def _wire_dtype(dtype: torch.dtype) -> torch.dtype:
    if not dtype.is_floating_point:
        raise ValueError(f"Float16Compression is lossy, so it refuses a tensor of {dtype}")
    return dtype if dtype.itemsize <= 2 else torch.float16


def _restore(message: SerializedTensor, wire_dtype: torch.dtype) -> torch.Tensor:
    values = from_bytes(message.buffer, wire_dtype, message.numel())
    return values.to(message.dtype).view(message.size).requires_grad_(message.requires_grad)
