"""One part's bytes, with each block's hash and the patches that have lately led to it."""

import hashlib
from typing import NamedTuple, Self

from covey.errors import ProtocolError
from covey.follow.messages import DIGEST_BYTES, MOST_BLOCK_BYTES, MOST_PATCHES, Piece
from covey.follow.patches import apply_patch, make_patch

# Followers pass a block on once they have all of it, so small ones spread sooner. Many make a long manifest.
LEAST_BLOCK_BYTES, _USUAL_BLOCKS = 128 << 10, 1024

# Older patches are kept up to this share of their block. A follower has little memory to spare.
_TRAINERS_SHARE, _FOLLOWERS_SHARE = 1 / 2, 1 / 32


class _Step(NamedTuple):
    base: bytes  # The hash of the block to which these apply.
    patches: tuple[bytes, ...]


class Blocks:
    def __init__(self, buffer: memoryview, block_bytes: int) -> None:
        self.buffer, self.block_bytes = buffer, block_bytes
        self.digests = [b""] * -(-len(buffer) // block_bytes)
        self._steps: list[tuple[_Step, ...]] = [()] * len(self.digests)

    @classmethod
    def of(cls, buffer: memoryview, previous: "Blocks | None") -> Self:
        """A trainer's. It takes a pass over the bytes, so call it on a worker."""
        size = 1 << (max(len(buffer) - 1, 0) // _USUAL_BLOCKS).bit_length()
        blocks = cls(buffer, min(max(size, LEAST_BLOCK_BYTES), MOST_BLOCK_BYTES))
        previous = previous if previous and len(previous.buffer) == len(buffer) else None
        for index in range(len(blocks.digests)):
            patch = make_patch(previous.view(index), blocks.view(index)) if previous else None
            if previous and patch is not None:
                blocks.digests[index], blocks._steps[index] = previous.digests[index], previous._steps[index]
            if patch != b"":
                blocks._advance(index, _digest(blocks.view(index)), (patch,) if patch else (), _TRAINERS_SHARE)
        return blocks

    def view(self, index: int) -> memoryview:
        return self.buffer[index * self.block_bytes : (index + 1) * self.block_bytes]

    def has(self, index: int, digest: bytes) -> bool:
        return bool(digest) and index < len(self.digests) and self.digests[index] == digest

    def patches_from(self, index: int, base: bytes) -> tuple[bytes, ...]:
        steps = self._steps[index]
        first = next((number for number in reversed(range(len(steps))) if steps[number].base == base), len(steps))
        return tuple(patch for step in steps[first:] for patch in step.patches)

    def piece(self, index: int, base: bytes) -> Piece:
        patches = self.patches_from(index, base)
        return Piece(patches) if patches else Piece(whole=bytes(self.view(index)))

    def take(self, index: int, digest: bytes, piece: Piece) -> None:
        """Raise `ProtocolError`, and change nothing, unless it makes the block one with this hash."""
        block: bytes | bytearray = piece.whole
        if piece.patches:
            block = bytearray(self.view(index))
            for patch in piece.patches:
                apply_patch(patch, block)
        if _digest(block) != digest or len(block) != len(self.view(index)):
            raise ProtocolError(f"its {'patch' if piece.patches else 'block'} is damaged")
        self.view(index)[:] = block
        self._advance(index, digest, piece.patches, _FOLLOWERS_SHARE)

    def _advance(self, index: int, digest: bytes, patches: tuple[bytes, ...], share: float) -> None:
        steps = (*self._steps[index], _Step(self.digests[index], patches)) if patches else ()
        while len(steps) > 1 and _is_too_long(steps, share * len(self.view(index))):
            steps = steps[1:]
        self.digests[index], self._steps[index] = digest, steps


def _is_too_long(steps: tuple[_Step, ...], most_bytes: float) -> bool:
    patches = [patch for step in steps for patch in step.patches]
    return len(patches) > MOST_PATCHES or sum(map(len, patches)) > most_bytes


def _digest(block: bytes | bytearray | memoryview) -> bytes:
    """Blocks come from peers that nobody trusts, so a faster hash, which they could fool, will not do."""
    return hashlib.sha256(block).digest()[:DIGEST_BYTES]
