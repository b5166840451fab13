"""Codecs that send floating-point values as they are, or rounded."""

import math

import torch

from covey.compression.base import CompressionBase, CompressionInfo, CompressionType, SerializedTensor
from covey.compression.batched import BatchedCodec, read_header, working_dtype
from covey.compression.raw import from_bytes, to_bytes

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


class _Rounding(BatchedCodec):
    """A cast to a narrower dtype, clamped to its range."""

    _wire_dtype: torch.dtype
    _has_temporaries = False

    def packed_bytes(self, size: tuple[int, ...], dtype: torch.dtype) -> int:
        return math.prod(size) * self._wire_dtype.itemsize

    def _pack(self, values: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
        limit = torch.finfo(self._wire_dtype).max
        rounded = values.to(self._wire_dtype, memory_format=torch.contiguous_format)
        return rounded.clamp_(-limit, limit).view(torch.uint8)

    def _unpack(self, packed: torch.Tensor, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return packed.view(self._wire_dtype).to(dtype)


class Float16Compression(_Rounding):
    """Half precision, clamped to its range. Tensors of 16 bits or fewer travel exactly, as they are."""

    compression_type = CompressionType.FLOAT16
    _wire_dtype = torch.float16


class BFloat16Compression(_Rounding):
    """The range of single precision with 8 significant bits. Tensors of 16 bits or fewer travel exactly."""

    compression_type = CompressionType.BFLOAT16
    _wire_dtype = torch.bfloat16


class ScaledFloat16Compression(BatchedCodec):
    """Half precision of each value's distance from its row's mean, scaled so that any magnitude fits."""

    compression_type = CompressionType.MEANSTD_16BIT

    def packed_bytes(self, size: tuple[int, ...], dtype: torch.dtype) -> int:
        return _ROW_FLOATS * _count_rows(size) * working_dtype(dtype).itemsize + 2 * math.prod(size)

    def _pack(self, values: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
        batch = values.shape[:-1]
        rows = values.to(working_dtype(values.dtype)).view(*batch, _count_rows(size), -1)
        low, high = rows.amin(-1, keepdim=True), rows.amax(-1, keepdim=True)
        unit = _magnitudes(low, high)
        work = rows / unit
        mean = work.mean(-1, keepdim=True)
        scale = _magnitudes(low / unit - mean, high / unit - mean).clamp_min_(torch.finfo(rows.dtype).eps) / _FARTHEST
        codes = work.sub_(mean).div_(scale).half()
        header = torch.cat([low, high, mean, scale], -2)
        return torch.cat([part.view(*batch, -1).view(torch.uint8) for part in (header, codes)], -1)

    def _unpack(self, packed: torch.Tensor, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        batch, count, code_bytes = packed.shape[:-1], _count_rows(size), 2 * math.prod(size)
        header, codes = packed.split_with_sizes([packed.shape[-1] - code_bytes, code_bytes], -1)
        low, high, mean, scale = read_header(header, dtype).view(*batch, _ROW_FLOATS, count, 1).unbind(-3)
        values = codes.view(torch.float16).to(low.dtype)
        rows = values.view(*batch, count, -1)
        rows.mul_(scale).add_(mean).mul_(_magnitudes(low, high)).clamp_min_(low).clamp_max_(high)
        return values


def _count_rows(size: tuple[int, ...]) -> int:
    """A row is the last axis, with as many before it as make the row worth its header."""
    axes = len(size)
    while axes and math.prod(size[axes:]) < _SHORTEST_ROW:
        axes -= 1
    return math.prod(size[:axes])


def _magnitudes(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    return torch.maximum(-low, high).clamp_min_(torch.finfo(low.dtype).tiny)
