"""What each peer of a run tells the others about itself."""

import enum
import hashlib
import math
from typing import Annotated, Any

import msgspec

from covey.averaging.round.workload import Outcome
from covey.net.frames import Amount, Count, Token, encode

_FRESH_EPOCHS = 2
_FEW_EPOCHS, _DWARFING = 5, 20


class Stamp(msgspec.Struct, array_like=True, frozen=True):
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

    def outranks(self, other: "Stamp") -> bool:
        """Whether a peer with the `other` state should take this one, unless they are rivals."""
        # Of rotating groups, one is always first to end an epoch.
        return self.rank > other.rank and (self.history != other.history or self.epoch > other.epoch + 1)

    def may_replace(self, other: "Stamp") -> bool:
        return self.outranks(other) and not self.is_rival_of(other)

    def is_rival_of(self, other: "Stamp") -> bool:
        """Whether the two share no start, and the one that would be replaced has real training."""
        if self.origin == other.origin:
            return False
        lower, higher = sorted((self, other), key=lambda stamp: stamp.rank)
        # When all peers restart, fresh ones may take a few epochs before one has loaded the run's checkpoint.
        is_dwarfed = lower.epoch <= _FEW_EPOCHS and not lower.generation and _DWARFING * lower.samples <= higher.samples
        return not (lower.is_untrained or (is_dwarfed and not higher.is_untrained))

    def after(self, outcome: Outcome, samples: int, rounds_per_epoch: int, *, is_chained: bool) -> "Stamp":
        """`samples` are those behind the state once this epoch is over."""
        link = hashlib.blake2b(encode([self.history, outcome.group.round_id, outcome.view]), digest_size=16)
        history = link.digest() if is_chained else self.history
        if self.phase + 1 < rounds_per_epoch:
            return msgspec.structs.replace(self, history=history, phase=self.phase + 1)
        return msgspec.structs.replace(
            self, epoch=self.epoch + 1, history=history, samples=samples, revision=0, phase=0
        )

    def revised(self, digest: bytes, **changes: Any) -> "Stamp":
        """For a state that no round has made. `digest` is of that state, so that equal ones have one history."""
        fresh = {"revision": self.revision + 1, "phase": 0, "is_final": False, "is_stopped": False}
        stamp = msgspec.structs.replace(self, **fresh | changes)
        history = hashlib.blake2b(encode([digest, stamp.origin, stamp.generation]), digest_size=16).digest()
        return msgspec.structs.replace(stamp, history=history)

    def ended(self, digest: bytes, *, is_stopped: bool) -> "Stamp":
        """`digest` is of the state, so that equal final states have one history, whatever led to them."""
        history = hashlib.blake2b(encode([digest, self.epoch, self.generation]), digest_size=16).digest()
        return msgspec.structs.replace(self, history=history, phase=0, is_final=True, is_stopped=is_stopped)


class Fault(enum.IntEnum):
    """Why a peer's work does not count."""

    NONE = 0
    UPDATE = 1
    BATCH_SIZE = 2
    WEIGHTS = 3
    PACE = 4
    ORIGIN = 5

    @property
    def description(self) -> str:
        return {
            Fault.UPDATE: "its update is absurdly large",
            Fault.BATCH_SIZE: "it claims an absurd batch size",
            Fault.WEIGHTS: "its program changed the weights",
            Fault.PACE: "its batches outlast the epochs",
            Fault.ORIGIN: "its state is from another run or start",
        }.get(self, "")


class Activity(enum.IntEnum):
    TRAINING = 0
    CLOSING = 1  # It has asked for the epoch's round.
    AVERAGING = 2  # It is in that round.
    DOWNLOADING = 3  # Nobody waits for it.
    CATCHING_UP = 4  # It is close behind, and worth a window's wait.
    AWAY = 5  # It was left out for its slow link, and does not even try to keep up.
    PAUSED = 6  # Nobody waits for it, or counts its samples. It will want the results that it has missed.


class Progress(msgspec.Struct, array_like=True, frozen=True):
    stamp: Stamp = Stamp()
    activity: Activity = Activity.TRAINING
    samples_accumulated: Count = 0
    samples_per_second: Amount = 0.0
    steps: Count = 0
    has_offered: bool = False  # This epoch's batches are set aside, and the counts are already for the next.
    is_auxiliary: bool = False
    population: Count = 0  # The peers that it knows to be training.
    lanes: Annotated[tuple[Count, ...], msgspec.Meta(max_length=1 << 16)] = ()  # Of the data, which it is reading.
    batch_seconds: Amount = 0.0  # Zero until its first batch.
    fault: Fault = Fault.NONE  # As of its last round.

    @property
    def epoch(self) -> int:
        return self.stamp.epoch

    @property
    def occupation(self) -> str:
        if self.is_auxiliary:
            return "auxiliary"
        if self.fault and not self.stamp.is_final:
            return "left out"
        return "finished" if self.stamp.is_final else self.activity.name.lower()

    def is_in_step_with(self, other: "Progress") -> bool:
        """Whether both count for the same round."""
        is_one_run = self.stamp.history == other.stamp.history or self.has_offered != other.has_offered
        is_one_run &= self.stamp.generation == other.stamp.generation and self.activity is not Activity.PAUSED
        return is_one_run and self.epoch + self.has_offered == other.epoch + other.has_offered
