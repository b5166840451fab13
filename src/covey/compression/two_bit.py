"""Two bits for each value: its sign, and which of its block's two magnitudes is nearer."""

import torch

from covey.compression.spans import SpanCodec

BLOCK = 256

_REFINEMENTS = 3
_SHIFTS = (0, 2, 4, 6)


class TwoBitQuantization(SpanCodec):
    """MuLoCo's codec. It is too coarse without error feedback, so it is neither exported nor registered.

    Encoding what it has decoded loses nothing more, also in parts that begin at multiples of `BLOCK`.
    """

    compression_type = 9

    def _header_floats(self, count: int) -> int:
        return 2 * -(-count // BLOCK)

    def _code_bytes(self, count: int) -> int:
        return -(-count // len(_SHIFTS))

    def _pack_span(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        count = values.shape[-1]
        whole, rest = values.abs().split_with_sizes([count - count % BLOCK, count % BLOCK], -1)
        blocks = [
            torch.unflatten(whole, -1, (-1, BLOCK)),
            rest.unsqueeze(-2),
        ]  # Padding would pull the last block's levels.
        fits = [two_levels(part) for part in blocks if part.numel()]
        levels, is_large = (torch.cat([part.flatten(-2) for part in parts], -1) for parts in zip(*fits, strict=True))
        codes = is_large.to(torch.int8).add_(values < 0, alpha=2)
        # A byte holds a value from each quarter of the span, since neighbours would need slow strided access.
        quarters = torch.nn.functional.pad(codes, (0, -count % len(_SHIFTS))).chunk(len(_SHIFTS), -1)
        packed = torch.zeros_like(quarters[0])
        for quarter, shift in zip(quarters, _SHIFTS, strict=True):
            packed |= quarter << shift
        return levels, packed

    def _unpack_span(self, header: torch.Tensor, codes: torch.Tensor, count: int) -> torch.Tensor:
        codes = torch.cat([codes >> shift for shift in _SHIFTS], -1)[..., :count]
        small, large = (header[..., which::2].repeat_interleave(BLOCK, -1)[..., :count] for which in (0, 1))
        return torch.where((codes & 1).bool(), large, small).mul_(1 - (codes & 2))


def two_levels(magnitudes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Lloyd's algorithm along the last axis. Return the small and the large level, and which values take the large."""
    is_large = magnitudes > magnitudes.mean(-1, keepdim=True)
    for _ in range(_REFINEMENTS):
        is_large = magnitudes > _means(magnitudes, is_large).mean(-1, keepdim=True)
    return _means(magnitudes, is_large), is_large


def _means(magnitudes: torch.Tensor, is_large: torch.Tensor) -> torch.Tensor:
    """The mean of each half. An empty half takes the other's."""
    halves = torch.stack([~is_large, is_large], -2)
    means = (magnitudes.unsqueeze(-2) * halves).sum(-1) / halves.sum(-1).clamp(min=1)
    return torch.where(halves.any(-1), means, means.flip(-1))
