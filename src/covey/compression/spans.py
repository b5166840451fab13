"""Codecs that encode a tensor one span at a time, each as a header of floats and then the codes."""

import abc
import math

import torch

from covey.compression.device import DeviceCodec

# Temporaries of this many values stay in the cache and in the allocator. Larger ones cost more in page faults
# than in arithmetic.
SPAN = 1 << 19


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a codec's arithmetic, and of its header."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class SpanCodec(DeviceCodec):
    @abc.abstractmethod
    def _header_floats(self, count: int) -> int: ...

    def _code_bytes(self, count: int) -> int:
        return count

    @abc.abstractmethod
    def _pack_span(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a flat header and flat int8 codes. `values` are flat, in the working dtype, and not ours to change."""

    @abc.abstractmethod
    def _unpack_span(self, header: torch.Tensor, codes: torch.Tensor, count: int) -> torch.Tensor: ...

    def packed_bytes(self, size: tuple[int, ...], dtype: torch.dtype) -> int:
        whole, rest = divmod(math.prod(size), SPAN)
        return whole * sum(self._lengths(SPAN, dtype)) + (sum(self._lengths(rest, dtype)) if rest else 0)

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        # Even a call into torch that does nothing shows in the time of a small chunk, hence the conditions.
        flat, dtype = tensor if tensor.dim() == 1 else tensor.view(-1), working_dtype(tensor.dtype)
        parts = []
        for span in torch.split(flat, SPAN) if flat.numel() > SPAN else [flat]:
            header, codes = self._pack_span(span if span.dtype == dtype else span.to(dtype))
            parts += [header.view(torch.int8), codes]
        return torch.cat(parts).view(torch.uint8)

    def unpack(self, packed: torch.Tensor, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(size)
        if count <= SPAN:
            header, codes = packed.view(torch.int8).split_with_sizes(self._lengths(count, dtype))
            return self._unpack_span(header.view(working_dtype(dtype)), codes, count)
        values = packed.new_empty(count, dtype=dtype)
        parts = torch.split(packed, sum(self._lengths(SPAN, dtype)))
        for span, part in zip(torch.split(values, SPAN), parts, strict=True):
            span.copy_(SpanCodec.unpack(self, part, span.shape, dtype))
        return values

    def _lengths(self, count: int, dtype: torch.dtype) -> tuple[int, int]:
        return self._header_floats(count) * working_dtype(dtype).itemsize, self._code_bytes(count)
