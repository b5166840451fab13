"""Codecs that send floating-point values as they are, or rounded."""

import math

import torch

from covey.compression.base import CompressionBase, CompressionInfo, CompressionType, SerializedTensor
from covey.compression.device import DeviceCodec
from covey.compression.raw import from_bytes, to_bytes


class NoCompression(CompressionBase):
    """Exact, for every dtype."""

    def compress(self, tensor: torch.Tensor, info: CompressionInfo, allow_inplace: bool = False) -> SerializedTensor:
        buffer = to_bytes(tensor) if allow_inplace else bytes(to_bytes(tensor))
        return SerializedTensor(buffer, tuple(tensor.shape), tensor.dtype, tensor.requires_grad, self.compression_type)

    def extract(self, serialized_tensor: SerializedTensor) -> torch.Tensor:
        values = from_bytes(serialized_tensor.buffer, serialized_tensor.dtype, serialized_tensor.numel())
        return values.view(serialized_tensor.size).requires_grad_(serialized_tensor.requires_grad)

    def estimate_compression_ratio(self, info: CompressionInfo) -> float:
        return 1.0

    def is_verbatim(self, info: CompressionInfo) -> bool:
        return type(self) is NoCompression  # A subclass expects its methods to be called.


class _Rounding(DeviceCodec):
    """A cast to a narrower dtype, clamped to its range."""

    _wire_dtype: torch.dtype

    def packed_bytes(self, size: tuple[int, ...], dtype: torch.dtype) -> int:
        return math.prod(size) * self._wire_dtype.itemsize

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        limit = torch.finfo(self._wire_dtype).max
        rounded = tensor.to(self._wire_dtype, memory_format=torch.contiguous_format)
        return rounded.clamp_(-limit, limit).view(-1).view(torch.uint8)

    def unpack(self, packed: torch.Tensor, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return packed.view(self._wire_dtype).to(dtype)


class Float16Compression(_Rounding):
    """Half precision, clamped to its range. Tensors of 16 bits or fewer travel exactly, as they are."""

    compression_type = CompressionType.FLOAT16
    _wire_dtype = torch.float16


class BFloat16Compression(_Rounding):
    """The range of single precision with 8 significant bits. Tensors of 16 bits or fewer travel exactly."""

    compression_type = CompressionType.BFLOAT16
    _wire_dtype = torch.bfloat16
