"""The k largest values of each block, each as a position, a sign, and one of the block's two magnitudes.

A block's bytes are the two magnitudes in bf16, and then three runs of bits: each value's two-bit code, the low bits of
its position, and the high bits in unary. That is Elias and Fano's code for a sorted list. It takes about
2 + log2(4096 / k) bits for a position, where a plain number takes 12.
"""

import numpy as np
import torch

from covey.compression.two_bit import two_levels

BLOCK = 4096

_LEVEL_BYTES = 4


def encode(blocks: torch.Tensor, k: int) -> torch.Tensor:
    positions = blocks.abs().topk(k, sorted=False).indices.sort().values
    values = blocks.gather(1, positions)
    levels, is_large = two_levels(values.abs().double())
    levels = levels.to(torch.bfloat16)

    low_bits, unary_bits = _widths(k)
    unary = blocks.new_zeros(len(blocks), unary_bits, dtype=torch.uint8)
    unary.scatter_(1, (positions >> low_bits) + _counting(k), 1)
    bits = torch.cat([_bits_of(2 * (values < 0) + is_large, 2), _bits_of(positions, low_bits), unary], 1)
    return torch.cat([levels.view(torch.uint8), torch.from_numpy(np.packbits(bits.numpy(), 1, "little"))], 1)


def add_to(blocks: torch.Tensor, message: torch.Tensor, k: int, factor: float) -> torch.Tensor:
    """Add a multiple of what `encode` made to `blocks`, in place."""
    rows = message.view(len(blocks), -1)
    low_bits, unary_bits = _widths(k)
    lengths = [2 * k, low_bits * k, unary_bits]
    bits = torch.from_numpy(np.unpackbits(rows[:, _LEVEL_BYTES:].numpy(), 1, sum(lengths), "little"))
    code_bits, low, unary = torch.split(bits, lengths, 1)

    ones = torch.searchsorted(unary.cumsum(1, dtype=torch.int16), _counting(k).repeat(len(rows), 1).short(), right=True)
    positions = ((ones - _counting(k)) << low_bits | _numbers_of(low, k)).clamp_(0, BLOCK - 1)
    codes = _numbers_of(code_bits, k)
    return blocks.scatter_add_(1, positions, factor * _levels_in(rows).gather(1, codes & 1) * (1 - (codes & 2)))


def is_finite(message: torch.Tensor, blocks: int) -> bool:
    return bool(_levels_in(message.view(blocks, -1)).isfinite().all())


def _levels_in(rows: torch.Tensor) -> torch.Tensor:
    return rows[:, :_LEVEL_BYTES].flatten().clone().view(torch.bfloat16).view(-1, 2).float()


def _widths(k: int) -> tuple[int, int]:
    """How many low bits a position has, and how many bits the high parts take together."""
    low_bits = (BLOCK // k).bit_length() - 1
    return low_bits, k + (BLOCK >> low_bits)


def _counting(count: int) -> torch.Tensor:
    return torch.arange(count, device="cpu")


def _bits_of(numbers: torch.Tensor, width: int) -> torch.Tensor:
    return (numbers.short().unsqueeze(2) >> _counting(width).short() & 1).byte().flatten(1)


def _numbers_of(bits: torch.Tensor, count: int) -> torch.Tensor:
    width = bits.shape[1] // count
    return (bits.reshape(len(bits), count, width) << _counting(width).short()).sum(2)
