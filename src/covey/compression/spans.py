"""Codecs that encode a tensor one span at a time, each as a header of floats and then the codes."""

import abc
import math

import torch

from covey.compression.batched import BatchedCodec, read_header, working_dtype

# Temporaries of this many values stay in the cache and in the allocator. Larger ones cost more in page faults
# than in arithmetic.
SPAN = 1 << 19


class SpanCodec(BatchedCodec):
    @abc.abstractmethod
    def _header_floats(self, count: int) -> int: ...

    def _code_bytes(self, count: int) -> int:
        return count

    @abc.abstractmethod
    def _pack_span(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Turn the last axis into a header and int8 codes. `values` have the working dtype, and must not change."""

    @abc.abstractmethod
    def _unpack_span(self, header: torch.Tensor, codes: torch.Tensor, count: int) -> torch.Tensor: ...

    def packed_bytes(self, size: tuple[int, ...], dtype: torch.dtype) -> int:
        if (count := math.prod(size)) <= SPAN:
            return sum(self._lengths(count, dtype))
        whole, rest = divmod(count, SPAN)
        return whole * sum(self._lengths(SPAN, dtype)) + (sum(self._lengths(rest, dtype)) if rest else 0)

    def _pack(self, values: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
        dtype, parts = working_dtype(values.dtype), []
        for span in torch.split(values, SPAN, -1) if values.shape[-1] > SPAN else [values]:
            header, codes = self._pack_span(span if span.dtype == dtype else span.to(dtype))
            parts += [header.view(torch.int8), codes]
        return torch.cat(parts, -1).view(torch.uint8)

    def _unpack(self, packed: torch.Tensor, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(size)
        if count <= SPAN:
            header, codes = packed.view(torch.int8).split_with_sizes(self._lengths(count, dtype), -1)
            return self._unpack_span(read_header(header, dtype), codes, count)
        values = packed.new_empty((*packed.shape[:-1], count), dtype=dtype)
        parts = torch.split(packed, sum(self._lengths(SPAN, dtype)), -1)
        for span, part in zip(torch.split(values, SPAN, -1), parts, strict=True):
            span.copy_(self._unpack(part, span.shape[-1:], dtype))
        return values

    def _lengths(self, count: int, dtype: torch.dtype) -> tuple[int, int]:
        return self._header_floats(count) * working_dtype(dtype).itemsize, self._code_bytes(count)
