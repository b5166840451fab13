"""Which of two training states wins. Every fork is decided here, by `Version.rank`.

States that descend from one start heal into the side with more samples. States from different starts, or *origins*,
cannot be compared that way, since more samples of another task make no better model. One of those replaces another
only if that has next to no training. Otherwise the two are *rivals*, and the peers that came with one get an error.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import msgspec

from covey.averaging.round.workload import Outcome
from covey.net.frames import Count, Token, encode

_FRESH_EPOCHS = 2
_FEW_EPOCHS, _DWARFING = 5, 20
_KEY_BYTES, _REMEMBERED_EPOCHS = 6, 4096


class Version(msgspec.Struct, array_like=True, frozen=True):
    """Names a training state. Peers with the same history hold the same state, up to rounding.

    Rotating groups leave the history as it is, and then it only says that peers had a common start.
    """

    epoch: Count = 0
    history: Token = b""  # A hash of the starting state, chained over each round and its members.
    samples: Count = 0  # All the training behind it.
    arrival: Count | None = None  # Its founder's place in the queue of those who joined. None while joining.
    revision: Count = 0  # How often it has been set from outside since its last epoch.
    phase: Count = 0  # The rounds of this epoch that lie behind it, where an epoch has several.
    generation: Count = 0  # Each rollback starts a higher one, which outranks any amount of training.
    is_final: bool = False  # The run has ended.
    is_stopped: bool = False  # Someone asked for that end, so it holds for every side of a fork.
    origin: Token = b""  # A hash of the run's name and of the state with which it began.
    first_epoch: Count = 0  # That state's. It is above zero if the run began with another's checkpoint.

    @property
    def key(self) -> bytes:
        """Names the round that follows this state."""
        return hashlib.blake2b(encode([self.history, self.epoch, self.phase]), digest_size=16).digest()

    @property
    def seniority(self) -> float:
        return -math.inf if self.arrival is None else -self.arrival

    @property
    def is_untrained(self) -> bool:
        """Whether this run has added next to nothing to the state with which it began."""
        is_rolled_back = self.generation > 0 and not self.first_epoch  # However far, that was someone's choice.
        return self.epoch - self.first_epoch <= _FRESH_EPOCHS and not is_rolled_back

    @property
    def training(self) -> tuple[int, int, int]:
        """What decides a fork. The samples behind another run's checkpoint may be unknown, so its epoch comes first."""
        return self.generation, self.first_epoch if self.first_epoch > _FRESH_EPOCHS else 0, self.samples

    @property
    def rank(self) -> tuple[tuple[int, int, int], bool, int, bool, int, tuple[float, ...], bytes]:
        is_intact = not (self.samples and self.revision)  # A state that a program has set loses a tie.
        # Before any training, the first to come wins: its weights may be pretrained, and a joiner's random.
        precedence = () if self.epoch else (self.seniority, self.revision)
        return self.training, is_intact, self.epoch, self.is_final, self.phase, precedence, self.history

    def outranks(self, other: "Version") -> bool:
        """Whether a peer with the `other` state should take this one, unless they are rivals."""
        # Of rotating groups, one is always first to end an epoch.
        return self.rank > other.rank and (self.history != other.history or self.epoch > other.epoch + 1)

    def may_replace(self, other: "Version") -> bool:
        return self.outranks(other) and not self.is_rival_of(other)

    def is_rival_of(self, other: "Version") -> bool:
        """Whether the two share no start, and the one that would be replaced has real training."""
        if self.origin == other.origin:
            return False
        lower, higher = sorted((self, other), key=lambda version: version.rank)
        # When all peers restart, fresh ones may take a few epochs before one has loaded the run's checkpoint.
        is_dwarfed = lower.epoch <= _FEW_EPOCHS and not lower.generation and _DWARFING * lower.samples <= higher.samples
        return not (lower.is_untrained or (is_dwarfed and not higher.is_untrained))

    def after(self, outcome: Outcome, samples: int, rounds_per_epoch: int, *, is_chained: bool) -> "Version":
        """`samples` are those behind the state once this epoch is over."""
        link = hashlib.blake2b(encode([self.history, outcome.group.round_id, outcome.view]), digest_size=16)
        history = link.digest() if is_chained else self.history
        if self.phase + 1 < rounds_per_epoch:
            return msgspec.structs.replace(self, history=history, phase=self.phase + 1)
        return msgspec.structs.replace(
            self, epoch=self.epoch + 1, history=history, samples=samples, revision=0, phase=0
        )

    def revised(self, digest: bytes, **changes: Any) -> "Version":
        """For a state that no round has made. `digest` is of that state, so that equal ones have one history."""
        fresh = {"revision": self.revision + 1, "phase": 0, "is_final": False, "is_stopped": False}
        version = msgspec.structs.replace(self, **fresh | changes)
        history = hashlib.blake2b(encode([digest, version.origin, version.generation]), digest_size=16).digest()
        return msgspec.structs.replace(version, history=history)

    def ended(self, digest: bytes, *, is_stopped: bool) -> "Version":
        """`digest` is of the state, so that equal final states have one history, whatever led to them."""
        history = hashlib.blake2b(encode([digest, self.epoch, self.generation]), digest_size=16).digest()
        return msgspec.structs.replace(self, history=history, phase=0, is_final=True, is_stopped=is_stopped)


def new_origin(run_id: str, digest: bytes) -> bytes:
    """`digest` is of the state with which the run begins."""
    return hashlib.blake2b(encode([run_id, digest]), digest_size=6).digest()


def holds_against(end: Version, live: Iterable[Version]) -> bool:
    """Whether a state at the run's last epoch is the end for peers with these states too."""
    return not any(
        version.training > end.training or version.is_rival_of(end)
        for version in live
        if not version.is_final or version.generation > end.generation
    )


class Ancestry:
    """The versions that led to ours, by which a peer tells a mere lag from the losing side of a fork.

    `keys` names the state at each of the latest epochs, oldest first. A download brings the donor's.
    """

    def __init__(self) -> None:
        self.keys = b""

    def begin(self, version: Version) -> None:
        """At a state that nothing would be lost with: a fresh one, or one that is in a checkpoint."""
        self.keys = version.key[:_KEY_BYTES]

    def extend(self, version: Version) -> None:
        self.keys = self.keys[-_KEY_BYTES * _REMEMBERED_EPOCHS :] + version.key[:_KEY_BYTES]

    def adopt(self, keys: bytes, version: Version) -> None:
        """After a download. A donor whose update runs in the background has yet to list its newest state."""
        self.keys = keys
        if not (version.phase or version.is_final or version.revision or version.key[:_KEY_BYTES] in _split(keys)):
            self.extend(version)

    def has_training_beyond(self, others: bytes) -> bool:
        """Whether two or more of our epochs did not lead to the state with these keys.

        A single epoch is what any cut link can cost, and is not worth a file.
        """
        ours, theirs = _split(self.keys[-3 * _KEY_BYTES :]), _split(others)
        return len(ours) == 3 and not any(key in theirs for key in ours[1:])


def _split(keys: bytes) -> list[bytes]:
    return [keys[start : start + _KEY_BYTES] for start in range(0, len(keys), _KEY_BYTES)]
