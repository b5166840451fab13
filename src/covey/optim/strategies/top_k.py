"""The k largest values of each block, at 14 bits each: a position, a sign, and one of the block's two magnitudes.

A block's bytes are the two magnitudes in bf16, the low byte of each position, the high nibbles in pairs, and the
two-bit codes in fours.
"""

import torch

BLOCK = 4096

_REFINEMENTS = 3


def encode(blocks: torch.Tensor, k: int) -> torch.Tensor:
    magnitudes, positions = blocks.abs().topk(k, sorted=False)
    magnitudes = magnitudes.double()  # So that the order in which `topk` returns them does not show in the means.
    is_large = magnitudes > magnitudes.mean(1, keepdim=True)
    for _ in range(_REFINEMENTS):  # Lloyd's algorithm, for two levels.
        is_large = magnitudes > _levels(magnitudes, is_large).mean(1, keepdim=True)
    levels = _levels(magnitudes, is_large).to(torch.bfloat16)
    codes = 2 * (blocks.gather(1, positions) < 0) + is_large
    parts = [levels.view(torch.uint8), _pack(positions & 255, 8), _pack(positions >> 8, 4), _pack(codes, 2)]
    return torch.cat(parts, 1)


def add_to(blocks: torch.Tensor, message: torch.Tensor, k: int, factor: float) -> torch.Tensor:
    """Add a multiple of what `encode` made to `blocks`, in place."""
    levels, low, high, codes = torch.split(message.view(len(blocks), -1), [4, k, k // 2, k // 4], 1)
    positions, codes = _unpack(low, 8) | _unpack(high, 4) << 8, _unpack(codes, 2)
    magnitudes = levels.flatten().clone().view(torch.bfloat16).view(-1, 2).float().gather(1, codes & 1)
    return blocks.scatter_add_(1, positions, factor * magnitudes * (1 - (codes & 2)))


def _levels(magnitudes: torch.Tensor, is_large: torch.Tensor) -> torch.Tensor:
    """The mean of each half. An empty half takes the other's."""
    halves = torch.stack([~is_large, is_large], 1)
    means = (magnitudes.unsqueeze(1) * halves).sum(2) / halves.sum(2).clamp(min=1)
    return torch.where(halves.any(2), means, means.flip(1))


def _pack(numbers: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = torch.arange(0, 8, bits, device=numbers.device)
    return (numbers.view(len(numbers), -1, len(shifts)) << shifts).sum(2).to(torch.uint8)


def _unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = torch.arange(0, 8, bits, device=packed.device)
    return (packed.unsqueeze(2) >> shifts).flatten(1) & ((1 << bits) - 1)
