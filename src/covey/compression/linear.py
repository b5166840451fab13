"""8-bit codecs with evenly spaced levels.

Code `c` stands for `(c + offset) * step`, clamped to `[low, high]`; those four numbers are the header. The offset is
whole, so zero is a level, and the clamp keeps results finite and within the input's range.
"""

import math
import struct
from collections.abc import Sequence

import numpy as np
import torch

from covey.compression import scalars
from covey.compression.base import CompressionType
from covey.compression.scalars import Scalar, at_least, at_most
from covey.compression.spans import SPAN, SpanCodec

_HEADER_FLOATS = 4
_HEADERS = {torch.float32: struct.Struct("4f"), torch.float64: struct.Struct("4d")}
_ROUNDER = 1.5 * 2**23  # Around here, fp32 holds whole numbers only.
_STEP_BITS = 13  # With 11 for a level, that fills the 24 of fp32.
_DEVIATIONS = 4  # For 8 bits and normal values, this balances the errors of rounding and of clipping.
_TAIL_CODE = 127
_TAIL_START = _TAIL_CODE - 0.5


class MinMax8BitQuantization(SpanCodec):
    """256 even levels from the least value to the greatest, so that no value is off by more than half a step."""

    compression_type = CompressionType.MINMAX_8BIT

    def _header_floats(self, count: int) -> int:
        return _HEADER_FLOATS

    def _pack_span(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        step, offset, *_ = numbers = _min_max_header(values)
        return scalars.to_tensor(numbers, values), _codes(values.div(step), offset).to(torch.int8)

    def _unpack_span(self, header: torch.Tensor, codes: torch.Tensor, count: int) -> torch.Tensor:
        return _from_levels(scalars.from_tensor(header), codes.to(header.dtype))

    # A cluster's step waits for these two. They make no temporaries, and as few calls into torch as they can.

    def encode_in_place(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._is_plain_span(tensor):
            return super().encode_in_place(tensor)
        header = _HEADERS[tensor.dtype]
        packed = tensor.new_empty(header.size + tensor.numel(), dtype=torch.int8)
        numbers = _min_max_header(tensor)
        if tensor.dtype == torch.float32 and (exact := _exact_header(*numbers[2:])):
            step, offset, *_ = numbers = exact
            # Added to this number, a value is rounded, and its code is the sum's lowest byte.
            torch.add(tensor.new_tensor(_ROUNDER - offset), tensor, alpha=1 / step, out=tensor)
            codes = tensor.view(torch.int32)
        else:
            codes = _codes(tensor.div_(numbers[0]), numbers[1])
        header.pack_into(packed.numpy().data, 0, *numbers)
        packed[header.size :].copy_(codes)
        return packed.view(torch.uint8)

    def decode_into(self, packed: torch.Tensor, out: torch.Tensor) -> None:
        header = _HEADERS.get(out.dtype)
        if header and self._is_plain_span(out) and packed.is_cpu and packed.shape == (header.size + out.numel(),):
            codes = packed.numpy().view(np.int8)
            np.copyto(out.numpy(), codes[header.size :])
            step, offset, *_ = numbers = header.unpack(codes[: header.size].tobytes())
            if _is_exact(*numbers):
                torch.add(out.new_tensor(offset * step), out, alpha=step, out=out)
            else:
                _from_levels(numbers, out)
        else:
            super().decode_into(packed, out)

    def _is_plain_span(self, tensor: torch.Tensor) -> bool:
        """A subclass expects its methods to be called."""
        is_one_span = tensor.dim() == 1 and _HEADER_FLOATS * 8 < tensor.numel() <= SPAN
        return is_one_span and tensor.dtype in _HEADERS and tensor.is_cpu and type(self) is MinMax8BitQuantization


class Uniform8BitQuantization(SpanCodec):
    """Even levels within four standard deviations of the mean. Each tail beyond them decodes to its own mean."""

    compression_type = CompressionType.UNIFORM_8BIT

    def _header_floats(self, count: int) -> int:
        return _HEADER_FLOATS

    def _pack_span(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = scalars.extremes(values)
        unit = scalars.magnitude(low, high, values.dtype)
        work = values / unit
        mean = scalars.total(work) / values.shape[-1]
        work.sub_(mean)
        reach = _DEVIATIONS * (scalars.dot(work, work) / values.shape[-1]) ** 0.5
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
        return scalars.clamp_(torch.threshold_(negated, -_TAIL_START, -math.inf).sub_(offset).mul_(-step), low, high)


def _min_max_header(values: torch.Tensor) -> list[Scalar]:
    low, high = scalars.extremes(values)
    step = _usable_step(high / 255 - low / 255, scalars.magnitude(low, high, values.dtype), values.dtype)
    return [step, scalars.nearest_integer(high / step) - 127, low, high]


def _exact_header(low: float, high: float) -> list[float] | None:
    """Levels that fp32 holds exactly, at most 0.04% wider than usual. One pass then codes a value, where four would.

    The 256 cover the range with a hundredth of a step to spare, so no clamp is needed. None for an extreme range.
    """
    if not 1e-25 < high - low < 1e25:
        return None
    fraction, exponent = math.frexp((high - low) / 254.98)
    step = math.ldexp(math.ceil(math.ldexp(fraction, _STEP_BITS)), exponent - _STEP_BITS)
    offset = round((high + low) / 2 / step + 0.5)
    header = [step, offset, (offset - 128) * step, (offset + 127) * step]
    return header if _is_exact(*header) else None


def _is_exact(step: float, offset: float, low: float, high: float) -> bool:
    is_short = math.ldexp(math.frexp(step)[0], _STEP_BITS).is_integer() and abs(offset) < 1024 and step > 1e-30
    return is_short and (low, high) == ((offset - 128) * step, (offset + 127) * step)


def _codes(steps: torch.Tensor, offset: Scalar) -> torch.Tensor:
    return steps.round_().sub_(offset).clamp_(-128, 127)


def _from_levels(header: Sequence[Scalar], levels: torch.Tensor) -> torch.Tensor:
    step, offset, low, high = header
    return scalars.clamp_(levels.add_(offset).mul_(step), low, high)


def _usable_step(step: Scalar, magnitude: Scalar, dtype: torch.dtype) -> Scalar:
    """Never zero, nor so fine that the dtype could not count the steps from zero to a value."""
    limits = torch.finfo(dtype)
    return at_least(at_least(step, magnitude * (2 * limits.eps)), limits.tiny)


def _tail_means(tails: torch.Tensor, signs: torch.Tensor) -> tuple[Scalar, Scalar]:
    """The mean magnitude of the negative levels and of the positive ones. An empty tail gets its start."""
    total, total_excess = scalars.dot(tails, signs), scalars.total(tails)
    count, count_excess = scalars.dot(signs, signs), scalars.total(signs)
    lower = (total - total_excess) / at_least(count - count_excess, 1)
    upper = (total + total_excess) / at_least(count + count_excess, 1)
    return at_least(lower, _TAIL_START), at_least(upper, _TAIL_START)
