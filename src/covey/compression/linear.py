"""8-bit codecs with evenly spaced levels.

Code `c` stands for `(c + offset) * step`, clamped to `[low, high]`; those four numbers are the header. The offset is
whole, so zero is a level, and the clamp keeps results finite and within the input's range.
"""

import math

import torch

from covey.compression import scalars
from covey.compression.base import CompressionType
from covey.compression.scalars import Scalar, at_least, at_most
from covey.compression.spans import SPAN, SpanCodec, working_dtype

_HEADER_FLOATS = 4
_DEVIATIONS = 4  # For 8 bits and normal values, this balances the errors of rounding and of clipping.
_TAIL_CODE = 127
_TAIL_START = _TAIL_CODE - 0.5


class MinMax8BitQuantization(SpanCodec):
    """256 even levels from the least value to the greatest, so that no value is off by more than half a step."""

    compression_type = CompressionType.MINMAX_8BIT

    def _header_floats(self, count: int) -> int:
        return _HEADER_FLOATS

    def _pack_span(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = scalars.extremes(values)
        step = _usable_step(high / 255 - low / 255, scalars.magnitude(low, high, values.dtype), values.dtype)
        offset = scalars.nearest_integer(high / step) - 127
        codes = values.div(step).round_().sub_(offset).clamp_(-128, 127).to(torch.int8)
        return scalars.to_tensor([step, offset, low, high], values), codes

    def _unpack_span(self, header: torch.Tensor, codes: torch.Tensor, count: int) -> torch.Tensor:
        return _from_levels(header, codes.to(header.dtype))

    def decode_into(self, packed: torch.Tensor, out: torch.Tensor) -> None:
        header_bytes = _HEADER_FLOATS * out.itemsize
        is_one_span = (
            out.dim() == 1 and _HEADER_FLOATS * 8 < len(out) <= SPAN and len(packed) == header_bytes + len(out)
        )
        if not (is_one_span and out.dtype == working_dtype(out.dtype) and type(self) is MinMax8BitQuantization):
            super().decode_into(packed, out)
            return
        header, codes = packed.view(torch.int8).split_with_sizes([header_bytes, len(out)])
        _from_levels(header.clone().view(out.dtype), out.copy_(codes))


class Uniform8BitQuantization(SpanCodec):
    """Even levels within four standard deviations of the mean. Each tail beyond them decodes to its own mean."""

    compression_type = CompressionType.UNIFORM_8BIT

    def _header_floats(self, count: int) -> int:
        return _HEADER_FLOATS

    def _pack_span(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = scalars.extremes(values)
        unit = scalars.magnitude(low, high, values.dtype)
        work = values / unit
        mean = scalars.scalar(work.sum()) / values.numel()
        work.sub_(mean)
        reach = _DEVIATIONS * (scalars.scalar(work.dot(work)) / values.numel()) ** 0.5
        start, stop = at_least(mean - reach, low / unit), at_most(mean + reach, high / unit)
        step = _usable_step((stop - start) / (2 * _TAIL_CODE - 2) * unit, unit, values.dtype)
        offset = scalars.nearest_integer((start + stop) / 2 * unit / step)

        levels = torch.div(values, step, out=work).sub_(offset)
        tails = torch.nn.functional.hardshrink(levels, _TAIL_START)
        codes = levels.clamp_(-_TAIL_CODE, _TAIL_CODE).round_().to(torch.int8)
        lower, upper = _tail_means(tails, torch.sign(tails, out=work))
        bounds = [at_least((offset - lower) * step, low), at_most((offset + upper) * step, high)]
        return scalars.to_tensor([step, offset, *bounds], values), codes

    def _unpack_span(self, header: torch.Tensor, codes: torch.Tensor, count: int) -> torch.Tensor:
        step, offset, low, high = scalars.from_tensor(header)
        # The tails go to infinity, and the clamp brings them back to their means: faster than a lookup table.
        negated = torch.threshold_(codes.to(header.dtype), -_TAIL_START, -math.inf).neg_()
        return torch.threshold_(negated, -_TAIL_START, -math.inf).sub_(offset).mul_(-step).clamp_(low, high)


def _from_levels(header: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    step, offset, low, high = scalars.from_tensor(header)
    return levels.add_(offset).mul_(step).clamp_(low, high)


def _usable_step(step: Scalar, magnitude: Scalar, dtype: torch.dtype) -> Scalar:
    """Never zero, nor so fine that the dtype could not count the steps from zero to a value."""
    limits = torch.finfo(dtype)
    return at_least(at_least(step, magnitude * (2 * limits.eps)), limits.tiny)


def _tail_means(tails: torch.Tensor, signs: torch.Tensor) -> tuple[Scalar, Scalar]:
    """The mean magnitude of the negative levels and of the positive ones. An empty tail gets its start."""
    total, total_excess = scalars.scalar(tails.dot(signs)), scalars.scalar(tails.sum())
    count, count_excess = scalars.scalar(signs.dot(signs)), scalars.scalar(signs.sum())
    lower = (total - total_excess) / at_least(count - count_excess, 1)
    upper = (total + total_excess) / at_least(count + count_excess, 1)
    return at_least(lower, _TAIL_START), at_least(upper, _TAIL_START)
