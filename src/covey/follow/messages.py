"""What trainers and followers say to each other about weights.

A trainer *publishes* a *release*: the bytes of one agreed version, cut into *blocks*, under a manifest that it signs.
The manifest has each block's hash, so a block may come from anyone. A pipeline's release has a *part* for each stage.
"""

import functools
import hashlib
from typing import Annotated, NamedTuple

import msgspec

from covey.averaging.membership.member import Member
from covey.net import Method
from covey.net.auth.attestation import Attestation
from covey.net.frames import AddressList, Amount, Count, Message, Name, Token, encode
from covey.run.progress import MAX_STAGES
from covey.run.version import Version
from covey.run.vitals import Label

DIGEST_BYTES = 16
MOST_BLOCK_BYTES = 4 << 20
MOST_PATCHES = 64  # In one chain.

Stamp = Annotated[tuple[tuple[Token, Count], ...], msgspec.Meta(max_length=MAX_STAGES)]
"""Names a release: for each part, the series of its trainer, and its serial in that."""

Bits = Annotated[bytes, msgspec.Meta(max_length=1 << 16)]  # A set of blocks.


class Edition(msgspec.Struct, array_like=True, frozen=True):
    """The form in which a follower wants the weights. Only those with one edition can feed each other."""

    dtype: Name | None = None  # To which wider floating-point tensors are rounded.
    exceptions: tuple[tuple[Name, Name], ...] = ()  # The tensors that have another.
    frozen: bool = False
    ema: bool = False

    def purpose(self, run_id: str) -> str:
        return f"{run_id}/weights/{hashlib.sha256(encode(self)).hexdigest()}"


class Manifest(msgspec.Struct, array_like=True, frozen=True):
    series: Token
    serial: Count
    part: Count
    parts: Annotated[int, msgspec.Meta(ge=1, le=MAX_STAGES)]
    version: Version
    description: bytes  # Of the tensors, which the protocol leaves to `layout.py`.
    nbytes: Count
    block_bytes: Annotated[int, msgspec.Meta(ge=2, le=MOST_BLOCK_BYTES, multiple_of=2)]
    digests: bytes

    def __post_init__(self) -> None:
        if self.nbytes % 2 or len(self.digests) != DIGEST_BYTES * -(-self.nbytes // self.block_bytes):
            raise ValueError("its hashes do not match its size")


class Part(NamedTuple):
    manifest: Manifest
    signed: Attestation


class Release:
    """As a follower knows it. Its parts have been checked, and are of one version."""

    number = 0  # In the order in which the follower has learnt of them.
    is_told = False  # A trainer has named it, so this follower is among those who spread it.

    def __init__(self, parts: list[Part]) -> None:
        self.parts, self.manifests = parts, [part.manifest for part in parts]
        self.version = max((manifest.version for manifest in self.manifests), key=lambda version: version.is_final)
        self.stamp: Stamp = tuple((manifest.series, manifest.serial) for manifest in self.manifests)

    @staticmethod
    def is_whole(parts: list[Part]) -> bool:
        manifests = [part.manifest for part in parts]
        states = {(each.version.generation, each.version.epoch, each.version.history) for each in manifests}
        return len(states) == 1 and all((each.part, each.parts) == (n, len(parts)) for n, each in enumerate(manifests))

    @functools.cached_property
    def blocks(self) -> list[tuple[int, int, bytes]]:
        """Each one's part, index and hash. Sets of blocks count in this order."""
        return [
            (manifest.part, index, manifest.digests[start : start + DIGEST_BYTES])
            for manifest in self.manifests
            for index, start in enumerate(range(0, len(manifest.digests), DIGEST_BYTES))
        ]


def is_of_series(stamp: Stamp, other: Stamp) -> bool:
    """Only such stamps can be compared. Which of two trainers is right, a follower learns from the trainers."""
    return [series for series, _ in stamp] == [series for series, _ in other]


def follows(stamp: Stamp, other: Stamp) -> bool:
    return stamp != other and is_of_series(stamp, other) and all(a >= b for a, b in zip(stamp, other, strict=True))


class Door(msgspec.Struct, array_like=True, frozen=True):
    """Where a follower can be called."""

    peer: Token
    nonce: Token  # Several may share a DHT.
    addresses: AddressList


class Wish(msgspec.Struct, array_like=True, frozen=True):
    """For a release from `least_epoch` on, other than the `known` one. The run's end fulfils any wish for an epoch."""

    least_epoch: Count | None = 0
    known: Stamp = ()
    patience: Amount = 0.0


class Ask(Message):
    edition: Edition
    nonce: Token
    name: Label | None
    wish: Wish
    epoch: Count | None  # Of the release that it holds.
    final: Token | None  # Its history, if the run ended with it. A run may be extended, and end again.
    fetching: Stamp  # The trainer is to keep this one,
    told: Stamp  # and any later than this that it has named, whose news is still on its way.
    insists: bool = False  # It cannot use a better source.
    leaves: bool = False


class Answer(Message):
    manifest: Attestation | None = None
    better: Member | None = None  # Ask that trainer instead.
    refusal: str | None = None
    has_waited: bool = False  # Only a few may. The others hear of releases from them.
    period: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 0.0  # Within which to ask again.
    doors: Annotated[tuple[Door, ...], msgspec.Meta(max_length=64)] = ()


class Want(Message):
    series: Token
    part: Count
    index: Count
    digest: Token
    base: Token  # The hash of what the asker has there.
    is_urgent: bool = False  # No other follower seems to have it.


class Piece(Message):
    """The patches that lead from the asker's block to the wanted one, or else that block whole."""

    patches: Annotated[tuple[bytes, ...], msgspec.Meta(max_length=MOST_PATCHES)] = ()
    whole: bytes = b""


class Refusal(Message):
    taken: Bits | None = None  # The blocks that a trainer has given to others. None if this one is gone.


class Has(Message):
    """A follower's news for its neighbours."""

    nonce: Token
    prefetches: bool
    stamp: Stamp = ()
    blocks: Bits = b""
    has_patches: bool = False  # It had a whole release before this one.


def ask_method(run_id: str, member: Member) -> Method[Ask, Answer]:
    return Method(f"{run_id}/follow/{member.index}", Ask, Answer, is_open=True)


def piece_method(owner: str) -> Method[Want, Piece | Refusal]:
    return Method(f"{owner}/piece", Want, Piece | Refusal, bulk=True, is_open=True)  # type: ignore[arg-type]


def manifests_method(nonce: bytes) -> Method[None, list[Attestation]]:
    return Method(f"{name_of(nonce)}/manifests", type(None), list[Attestation], is_open=True)


def name_of(nonce: bytes) -> str:
    """Of a follower, in those of the methods that it serves."""
    return f"covey.follower/{nonce.hex()}"


def to_bits(blocks: int) -> bytes:
    return blocks.to_bytes(-(-blocks.bit_length() // 8))
