"""An 8-bit codec whose bins follow the distribution of the values.

Sorting, or searching the borders for each value, is slow. So values are first counted in fine cells: their distances
from the median, rounded to 8 significant bits. Each bin is then a run of cells.
"""

import functools
import math

import torch

from covey.compression import scalars
from covey.compression.base import CompressionType
from covey.compression.scalars import at_least
from covey.compression.spans import SpanCodec

_BINS = 256
_MEDIAN_SAMPLE = 128
_FARTHEST = 128.0  # Distances are scaled to this before they are rounded.
_DROPPED_BITS = 3  # Of half precision's 11.
_SIDE_CELLS = 0x5800 >> _DROPPED_BITS  # 0x5800 is 128 in half precision.
_QUANTUM = 2.0**-24  # Every half-precision value is a multiple of this.


class Quantile8BitQuantization(SpanCodec):
    """256 bins with borders at quantiles, closer together in the tails. A value decodes to the mean of its bin."""

    compression_type = CompressionType.QUANTILE_8BIT

    def _header_floats(self, count: int) -> int:
        return _BINS

    def _pack_span(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = scalars.extremes(values)
        unit = scalars.magnitude(low, high, values.dtype)
        work = values / unit
        median = scalars.scalar(work[:: values.numel() // _MEDIAN_SAMPLE | 1].median())
        reach = at_least(at_least(high / unit - median, median - low / unit), torch.finfo(values.dtype).eps)
        cells = _find_cells(work.sub_(median).mul_(_FARTHEST / reach))

        # Sums of integers do not depend on the order in which a device adds them.
        distances = _cell_distances(values.device)
        counts = torch.zeros_like(distances).scatter_add_(0, cells, cells.new_ones(1).expand_as(cells))
        bins = _assign_bins(counts, values.numel())
        totals = counts.new_zeros(_BINS).scatter_add_(0, bins, counts * distances)
        sizes = counts.new_zeros(_BINS).scatter_add_(0, bins, counts).clamp_min_(1)
        means = totals.to(values.dtype).div_(sizes).mul_(reach * (_QUANTUM / _FARTHEST))
        codebook = means.add_(median).mul_(unit).clamp_(low, high)
        return codebook, bins.to(torch.uint8).view(torch.int8).index_select(0, cells)

    def _unpack_span(self, header: torch.Tensor, codes: torch.Tensor, count: int) -> torch.Tensor:
        return header.index_select(0, codes.view(torch.uint8).int())


def _find_cells(distances: torch.Tensor) -> torch.Tensor:
    bits = distances.half().view(torch.int16)
    ordered = bits.bitwise_xor_((bits >> 15).bitwise_and_(0x7FFF))  # Sorts as the floats do, negative ones too.
    rounded = ordered.add_(1 << _DROPPED_BITS - 1).bitwise_right_shift_(_DROPPED_BITS)
    return rounded.add_(_SIDE_CELLS).clamp_(0, 2 * _SIDE_CELLS).long()


@functools.cache
def _cell_distances(device: torch.device) -> torch.Tensor:
    """The middle of each cell, in quanta."""
    bits = torch.arange(_SIDE_CELLS + 1, dtype=torch.int16, device="cpu") << _DROPPED_BITS
    positive = (bits.view(torch.float16).double() / _QUANTUM).long()
    return torch.cat([-positive[1:].flip(0), positive]).to(device)


def _assign_bins(counts: torch.Tensor, total: int) -> torch.Tensor:
    """Bin `b` starts at the quantile `sin(pi * b / 512) ** 2`. In equal bins the outermost would make most error."""
    ranks = counts.cumsum(0).mul_(2).sub_(counts).float().div_(total).sub_(1).clamp_(-1, 1)
    return ranks.asin_().mul_(_BINS / math.pi).add_(_BINS / 2).long().clamp_(0, _BINS - 1)
