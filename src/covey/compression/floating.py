"""Codecs that send floating-point values as they are, or rounded."""

import math

import torch

from covey.compression.base import CompressionBase, CompressionInfo, CompressionType, SerializedTensor
from covey.compression.device import DeviceCodec
from covey.compression.raw import from_bytes, to_bytes
from covey.compression.spans import working_dtype

_ROW_FLOATS = 4
_SHORTEST_ROW = 32
_FARTHEST = 2.0**15  # The greatest power of two in half precision.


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


class ScaledFloat16Compression(DeviceCodec):
    """Half precision of each value's distance from its row's mean, scaled so that any magnitude fits."""

    compression_type = CompressionType.MEANSTD_16BIT

    def packed_bytes(self, size: tuple[int, ...], dtype: torch.dtype) -> int:
        return _ROW_FLOATS * _count_rows(size) * working_dtype(dtype).itemsize + 2 * math.prod(size)

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.to(working_dtype(tensor.dtype)).view(_count_rows(tensor.shape), -1)
        low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
        unit = _magnitudes(low, high)
        work = rows / unit
        mean = work.mean(1, keepdim=True)
        scale = _magnitudes(low / unit - mean, high / unit - mean).clamp_min_(torch.finfo(rows.dtype).eps) / _FARTHEST
        codes = work.sub_(mean).div_(scale).half()
        return torch.cat([part.view(-1).view(torch.uint8) for part in (torch.cat([low, high, mean, scale]), codes)])

    def unpack(self, packed: torch.Tensor, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        count, start = _count_rows(size), packed.numel() - 2 * math.prod(size)
        header, codes = packed[:start].view(working_dtype(dtype)), packed[start:]
        low, high, mean, scale = header.view(_ROW_FLOATS, count, 1).unbind()
        rows = codes.view(torch.float16).view(count, -1).to(header.dtype)
        return rows.mul_(scale).add_(mean).mul_(_magnitudes(low, high)).clamp_min_(low).clamp_max_(high)


def _count_rows(size: tuple[int, ...]) -> int:
    """A row is the last axis, with as many before it as make the row worth its header."""
    axes = len(size)
    while axes and math.prod(size[axes:]) < _SHORTEST_ROW:
        axes -= 1
    return math.prod(size[:axes])


def _magnitudes(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    return torch.maximum(-low, high).clamp_min_(torch.finfo(low.dtype).tiny)
