"""What peers tell each other between two attempts at an epoch, and the record of an epoch that they commit."""

import hashlib
from typing import Annotated, Self

import msgspec

from covey.net.frames import Amount, Count, Token, encode
from covey.run.changes import Change
from covey.run.progress import MAX_STAGES
from covey.run.screening import Claim
from covey.run.version import Version

MAX_SAVED = 512

_DIGEST_RANGE, _REMEMBERED_SOURCES = 1 << 62, 1024

StageIndex = Annotated[int, msgspec.Meta(ge=0, lt=MAX_STAGES)]
Shares = tuple[tuple[Token, Count], ...]  # The samples of each peer, by its ID.


class Tally(msgspec.Struct, array_like=True, frozen=True):
    """Names a set of an attempt's microbatches. Tallies add up in any order, and one that counts twice shows."""

    digest: Count = 0
    samples: Count = 0

    @classmethod
    def of(cls, index: int, samples: int) -> Self:
        digest = hashlib.blake2b(encode([index, samples]), digest_size=8).digest()
        return cls(int.from_bytes(digest) % _DIGEST_RANGE, samples)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally((self.digest + other.digest) % _DIGEST_RANGE, self.samples + other.samples)


class Work(msgspec.Struct, array_like=True, frozen=True):
    """The microbatches in one replica's gradient. It goes with that into a round."""

    stage: StageIndex
    tally: Tally = Tally()
    loss: float = 0.0  # Summed over the samples.
    claim: Claim | None = None  # Once the gradient is set aside.


class Staged(msgspec.Struct, array_like=True, frozen=True):
    """A stage's mean gradient, which a replica holds and has not applied."""

    attempt: Token
    tally: Tally
    squared_norm: Amount
    loss: float
    shares: Shares


class Commit(msgspec.Struct, array_like=True, frozen=True):
    """All stages have staged the same microbatches. Whoever holds a gradient of that attempt steps on it."""

    before: Version
    attempt: Token
    tally: Tally
    norm: Amount
    loss: float
    shares: Shares  # Of the first stage's replicas.
    changes: tuple[Change, ...]

    @property
    def after(self) -> Version:
        """Two sides of a partition that commit one attempt arrive at one version."""
        before = self.before
        link = encode([before.history, before.generation, self.attempt, self.tally, self.norm, self.changes])
        history, samples = hashlib.blake2b(link, digest_size=16).digest(), before.samples + self.tally.samples
        return Version(before.epoch + 1, history, samples, generation=before.generation, origin=before.origin)


class Counted(msgspec.Struct, array_like=True, frozen=True):
    """The last attempt in which each source's batches counted, the latest source last. It is part of a stage's state.

    A source makes no other attempt until it has heard of that commit. So one that has missed any number of epochs
    learns from this which of its batches it must send again.
    """

    attempts: Annotated[tuple[tuple[Token, Token], ...], msgspec.Meta(max_length=_REMEMBERED_SOURCES)] = ()

    def after(self, commit: Commit) -> "Counted":
        new = {source: commit.attempt for source, samples in commit.shares if samples}
        older = [pair for pair in self.attempts if pair[0] not in new]
        return Counted((*older, *new.items())[-_REMEMBERED_SOURCES:])

    def holds(self, source: bytes, attempt: bytes) -> bool:
        """If the source may have been forgotten, a skipped batch is better than one that counts twice."""
        last = dict(self.attempts).get(source)
        return last == attempt if last else len(self.attempts) == _REMEMBERED_SOURCES


class Saved(msgspec.Struct, array_like=True, frozen=True):
    """A version of which a peer's folder holds some stages."""

    version: Version
    stages: tuple[StageIndex, ...]


class Report(msgspec.Struct, array_like=True, frozen=True):
    stage: StageIndex
    version: Version  # Without a history if this peer's state is unusable.
    terms: Token  # A digest of what its stage's replicas must have in common.
    fingerprint: Token = b""  # Of its weights, in the epochs in which replicas compare them.
    tied: dict[Count, Token] = {}  # The same for each tied parameter, by the tie's number.
    staged: Staged | None = None
    commit: Commit | None = None  # That led to its version.
    saved: Annotated[tuple[Saved, ...], msgspec.Meta(max_length=MAX_SAVED)] = ()
    is_spoilt: bool = False  # Its last attempt's gradient held NaN or infinity.
    strikes: Count = 0  # If that gradient was absurd: in how many attempts in a row.
    speed: Amount = 0.0  # In samples for a second of computing. Zero until it is known.
    wants_a_trial: bool = False  # It has long had no microbatch, and its speed may have changed.
    batch_size: Amount = 0.0  # Of the batches that it can give the first stage.
    has_batches: bool = False  # Or may have, if it is in another stage.
    is_exhausted: bool = False  # It has had batches, and they have run out.
    evaluations: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)] = 0  # The batches that it wants evaluated.
    rollback: Version | None = None
    changes: tuple[Change, ...] = ()
    may_move: bool = False
    is_leaving: bool = False
    is_at_the_end: bool = False  # By its state's `max_epochs`.
    stopped: int = -1  # The latest generation that someone has stopped, as far as it knows.
    serial: Count = 0  # Among this peer's reports.

    def stages_saved_of(self, history: bytes) -> set[int]:
        return {stage for saved in self.saved if saved.version.history == history for stage in saved.stages}
