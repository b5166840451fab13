"""Patches and blocks, against plain comparison of bytes."""

import numpy as np
import pytest

from covey.errors import ProtocolError
from covey.follow.blocks import Blocks
from covey.follow.messages import Piece
from covey.follow.patches import apply_patch, make_patch


def changed(words, share, rng, most=3):
    places, words = rng.random(len(words)) < share, words.copy()
    words[places] += rng.integers(-most, most, places.sum(), endpoint=True).astype(np.uint16)
    return words


def view(words):
    return memoryview(words).cast("B")


@pytest.mark.parametrize("seed", range(20))
def test_a_patch_gives_the_new_bits(seed):
    rng = np.random.default_rng(seed)
    old = rng.integers(0, 1 << 16, rng.choice([32, 1000, 200_000]), np.uint16)
    new = changed(old, rng.choice([1e-5, 0.01, 0.1]), rng, most=rng.choice([1, 1 << 15]))
    new[[0, -1]] += 1 << 15
    apply_patch(make_patch(view(old), view(new)), block := bytearray(old))
    assert block == bytes(new)


def test_a_patch_is_small_empty_or_absent():
    old = (rng := np.random.default_rng(0)).integers(0, 1 << 16, 1 << 17, np.uint16)
    assert len(make_patch(view(old), view(changed(old, 0.01, rng)))) < old.nbytes / 100
    assert make_patch(view(old), view(old.copy())) == b""
    assert make_patch(view(old), view(old + 1)) is None


def test_patches_chain_until_a_whole_block_is_cheaper():
    words = (rng := np.random.default_rng(0)).integers(0, 1 << 16, 1 << 15, np.uint16)
    first = blocks = Blocks.of(view(words), None)
    lengths = []
    for _ in range(12):
        words = changed(words, 0.1, rng)
        blocks, copy = Blocks.of(view(words), blocks), Blocks(memoryview(bytearray(words.nbytes)), first.block_bytes)
        copy.take(0, first.digests[0], first.piece(0, b""))
        copy.take(0, blocks.digests[0], piece := blocks.piece(0, first.digests[0]))
        assert copy.buffer == view(words)
        assert sum(map(len, piece.patches)) < words.nbytes / 2
        lengths.append(len(piece.patches))
    assert (lengths[:3], lengths[-1]) == ([1, 2, 3], 0)


def test_no_damage_to_a_piece_changes_the_block():
    old = (rng := np.random.default_rng(0)).integers(0, 1 << 16, 2000, np.uint16)
    first = Blocks.of(view(old), None)
    second = Blocks.of(view(changed(old, 0.05, rng)), first)
    (patch,), copy = second.piece(0, first.digests[0]).patches, Blocks(memoryview(bytearray(old)), first.block_bytes)
    flipped = [patch[:n] + bytes([patch[n] ^ 1]) + patch[n + 1 :] for n in range(len(patch) // 2)]
    pieces = [Piece((each,)) for each in (*flipped, patch[:20], b"", b"junk")] + [Piece(), Piece(whole=bytes(4000))]
    for piece in pieces:
        with pytest.raises(ProtocolError, match="is damaged"):
            copy.take(0, second.digests[0], piece)
    assert copy.buffer == view(old)
