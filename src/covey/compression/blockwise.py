"""Codecs that scale each block by its largest magnitude, so that an outlier coarsens only its neighbours.

Levels crowd towards zero, where most values lie. They follow formulas, which are several times faster than tables.
"""

import torch

from covey.compression.base import CompressionType
from covey.compression.spans import SpanCodec

_BLOCK_8BIT, _TOP_8BIT = 4096, 127
_BLOCK_4BIT, _TOP_4BIT = 128, 7


class BlockwiseQuantization(SpanCodec):
    """8 bits in blocks of 4096. Code `c` stands for `c * |c| / 127**2` of the block's largest magnitude."""

    compression_type = CompressionType.BLOCKWISE_8BIT

    def _header_floats(self, count: int) -> int:
        return _count_blocks(count, _BLOCK_8BIT)

    def _pack_span(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        blocks = _to_blocks(values, _BLOCK_8BIT)
        magnitudes = blocks.abs().clamp_min_(torch.finfo(blocks.dtype).tiny)
        scales = magnitudes.amax(-1, keepdim=True)
        signed_roots = magnitudes.rsqrt_().mul_(blocks)
        codes = signed_roots.mul_(scales.rsqrt().mul_(_TOP_8BIT)).round_().to(torch.int8)
        return scales.squeeze(-1), _from_blocks(codes, values.shape[-1])

    def _unpack_span(self, header: torch.Tensor, codes: torch.Tensor, count: int) -> torch.Tensor:
        roots = _to_blocks(codes, _BLOCK_8BIT).to(torch.int16)
        fractions = roots.mul_(roots.abs()).to(header.dtype).div_(_TOP_8BIT**2)
        return _from_blocks(fractions.mul_(header.unsqueeze(-1)), count)


class Blockwise4BitQuantization(SpanCodec):
    """4 bits in blocks of 128. Code `c` stands for `c / (14 - |c|)` of the block's largest magnitude."""

    compression_type = CompressionType.BLOCKWISE_4BIT

    def _header_floats(self, count: int) -> int:
        return _count_blocks(count, _BLOCK_4BIT)

    def _code_bytes(self, count: int) -> int:
        return _count_blocks(count, 2)

    def _pack_span(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        blocks = _to_blocks(values, _BLOCK_4BIT)
        magnitudes = blocks.abs()
        scales = magnitudes.amax(-1, keepdim=True).clamp_min_(torch.finfo(blocks.dtype).tiny)
        divisors = magnitudes.div_(scales).add_(1).mul_(0.5)  # At most 1, so the next product cannot overflow.
        levels = torch.div(blocks, divisors.mul_(scales), out=divisors).mul_(_TOP_4BIT)
        codes = _from_blocks(levels.round_().to(torch.int8), 2 * _count_blocks(values.shape[-1], 2))
        # A byte pairs the two halves of the tensor, since pairing neighbours would need slow strided access.
        first, second = codes.chunk(2, -1)
        return scales.squeeze(-1), first.bitwise_and_(15).add_(second, alpha=16)

    def _unpack_span(self, header: torch.Tensor, codes: torch.Tensor, count: int) -> torch.Tensor:
        codes = _to_blocks(torch.cat([codes << 4, codes], -1).bitwise_right_shift_(4), _BLOCK_4BIT)
        fractions = codes.to(header.dtype).div_(2 * _TOP_4BIT - codes.abs())
        return _from_blocks(fractions.mul_(header.unsqueeze(-1)), count)


def _count_blocks(count: int, block: int) -> int:
    return -(-count // block)


def _to_blocks(values: torch.Tensor, block: int) -> torch.Tensor:
    """Zeros fill the last block. A lone one is filled only to an even length, or short rows would swell."""
    count = values.shape[-1]
    block = min(block, count + count % 2)
    if missing := -count % block:
        values = torch.cat([values, values.new_zeros(*values.shape[:-1], missing)], -1)
    return values.view(-1, block) if values.dim() == 1 else values.view(len(values), -1, block)


def _from_blocks(blocks: torch.Tensor, count: int) -> torch.Tensor:
    values = blocks.view(-1) if blocks.dim() == 2 else blocks.flatten(1)
    return values if values.shape[-1] == count else values[..., :count]
