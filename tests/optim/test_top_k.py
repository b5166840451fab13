"""The bytes of a sparse update."""

import types

import pytest
import torch

from covey.compression import top_k
from covey.optim import SparseLoCo
from covey.optim.strategies.base import Result
from tests.optim.references import two_bit_top_k


@pytest.mark.parametrize(("k", "nbytes"), [(3, 10), (128, 148), (361, 339), (top_k.BLOCK, 2052)])
def test_each_block_keeps_its_largest_values(k, nbytes):
    blocks = torch.randn(3, top_k.BLOCK, generator=torch.Generator().manual_seed(k)) * torch.tensor([[1e-20], [1], [9]])
    message = top_k.encode(blocks, k)
    assert (message.dtype, message.numel()) == (torch.uint8, 3 * nbytes)
    expected = torch.stack([two_bit_top_k(block, k) for block in blocks])
    assert torch.equal(top_k.add_to(torch.zeros_like(blocks), message.flatten(), k, -2.0), -2 * expected)


def test_the_layout_of_a_block():
    codes, low, unary = 0b11_10_01_00, 0x001 | 0x102 << 10 | 0x003 << 20 | 0x3FF << 30, 0b01_010_011
    message = torch.tensor([[0x80, 0x3F, 0x00, 0x40, codes, *low.to_bytes(5, "little"), unary]]).byte()
    expected = torch.zeros(1, top_k.BLOCK)
    expected[0, [0x001, 0x102, 0x803, 0xFFF]] = torch.tensor([1.0, 2.0, -1.0, -2.0])
    assert torch.equal(top_k.add_to(torch.zeros_like(expected), message, 4, 1.0), expected)


@pytest.mark.parametrize("values", [[], [3.0], [-3.0] * 4])
def test_zeros_and_equal_magnitudes_are_exact(values):
    block = torch.zeros(1, top_k.BLOCK)
    block[0, : len(values)] = torch.tensor(values)
    assert torch.equal(top_k.add_to(torch.zeros_like(block), top_k.encode(block, 4), 4, 1.0), block)


@pytest.mark.parametrize("k", [0, 0.5, top_k.BLOCK + 1])
def test_a_count_outside_the_block_is_refused(k):
    with pytest.raises(ValueError, match="top_k"):
        SparseLoCo(top_k=k)


@pytest.mark.parametrize("is_ours", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_message_that_is_not_finite_counts_as_zeros(poison, is_ours):
    sound = torch.randn(2, top_k.BLOCK, generator=torch.Generator().manual_seed(0))
    broken = sound.clone()
    broken[1, 5] = poison
    weight, restarts, strategy = torch.zeros_like(sound), [], SparseLoCo(top_k=8, head_start=0.5)
    replica = types.SimpleNamespace(
        shared_weights={"weight": weight},
        displacements=lambda _: [broken if is_ours else sound],
        restart=lambda _, offset: restarts.append(offset),
    )
    strategy.start(replica)
    strategy.contribute(0)
    strategy.update(0, Result(True, [0.75, 0.25], [top_k.encode(blocks, 8).flatten() for blocks in (broken, sound)]))
    sent = torch.stack([two_bit_top_k(block, 8) for block in sound])
    assert torch.equal(weight, -0.25 * sent)
    assert torch.equal(*restarts, torch.zeros_like(sound) if is_ours else 0.5 * (sound - sent))
