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
_CELLS = 2 * _SIDE_CELLS + 1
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
        median = scalars.median(work[..., :: values.shape[-1] // _MEDIAN_SAMPLE | 1])
        reach = at_least(at_least(high / unit - median, median - low / unit), torch.finfo(values.dtype).eps)
        cells = _find_cells(work.sub_(median).mul_(_FARTHEST / reach))
        # An accelerator takes all rows at once, and for short ones the counts would dwarf the values.
        should_count = values.is_cpu or values.shape[-1] >= _CELLS
        codes, totals, sizes = (_bin_by_counting if should_count else _bin_by_sorting)(cells)
        means = totals.to(values.dtype).div_(sizes.clamp_min_(1)).mul_(reach * (_QUANTUM / _FARTHEST))
        return scalars.clamp_(means.add_(median).mul_(unit), low, high), codes.view(torch.int8)

    def _unpack_span(self, header: torch.Tensor, codes: torch.Tensor, count: int) -> torch.Tensor:
        return _look_up(header, codes.view(torch.uint8))


def _find_cells(distances: torch.Tensor) -> torch.Tensor:
    bits = distances.half().view(torch.int16)
    ordered = bits.bitwise_xor_((bits >> 15).bitwise_and_(0x7FFF))  # Sorts as the floats do, negative ones too.
    rounded = ordered.add_(1 << _DROPPED_BITS - 1).bitwise_right_shift_(_DROPPED_BITS)
    return rounded.add_(_SIDE_CELLS).clamp_(0, _CELLS - 1).long()


def _bin_by_counting(cells: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each value's bin, and each bin's total distance and size."""
    counts = _sums(_CELLS, cells, cells.new_ones(1).expand_as(cells))
    bins = _assign_bins(counts.cumsum(-1).mul_(2).sub_(counts), cells.shape[-1])
    totals = _sums(_BINS, bins, counts * _cell_distances(cells.device))
    return _look_up(bins.to(torch.uint8), cells), totals, _sums(_BINS, bins, counts)


def _bin_by_sorting(cells: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The same result."""
    ordered = cells.sort().values
    doubled_ranks = torch.searchsorted(ordered, cells) + torch.searchsorted(ordered, cells, right=True)
    bins = _assign_bins(doubled_ranks, cells.shape[-1])
    totals = _sums(_BINS, bins, _cell_distances(cells.device)[cells])
    return bins.to(torch.uint8), totals, _sums(_BINS, bins, torch.ones_like(bins))


def _sums(length: int, places: torch.Tensor, integers: torch.Tensor) -> torch.Tensor:
    """Sums of integers do not depend on the order in which a device adds them."""
    return integers.new_zeros(*places.shape[:-1], length).scatter_add_(-1, places, integers)


def _look_up(tables: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    if tables.dim() > 1:
        return tables.gather(-1, indices.long())
    return tables.index_select(0, indices.int() if indices.dtype == torch.uint8 else indices)  # This is faster.


def _cell_distances(device: torch.device) -> torch.Tensor:
    """The middle of each cell, in quanta. An accelerator keeps none, since another stream might read them too soon."""
    return _kept_distances(device) if device.type == "cpu" else _new_distances(device)


def _new_distances(device: torch.device) -> torch.Tensor:
    bits = torch.arange(_SIDE_CELLS + 1, dtype=torch.int16, device=device) << _DROPPED_BITS
    positive = bits.view(torch.float16).float().div_(_QUANTUM).long()
    return torch.cat([-positive[1:].flip(0), positive])


_kept_distances = functools.cache(_new_distances)


def _assign_bins(doubled_ranks: torch.Tensor, total: int) -> torch.Tensor:
    """Bin `b` starts at the quantile `sin(pi * b / 512) ** 2`. In equal bins the outermost would make most error."""
    ranks = doubled_ranks.float().div_(total).sub_(1).clamp_(-1, 1)
    return ranks.asin_().mul_(_BINS / math.pi).add_(_BINS / 2).long().clamp_(0, _BINS - 1)
