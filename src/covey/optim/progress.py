"""What each peer of a run tells the others about itself."""

import enum
import hashlib
import math

import msgspec

from covey.averaging.workload import Outcome
from covey.net.frames import Amount, Count, Token, encode


class Stamp(msgspec.Struct, array_like=True, frozen=True):
    """Names a training state. Peers with the same history hold the same state, up to rounding."""

    epoch: Count = 0
    history: Token = b""  # A hash of the starting state, chained over each round and its members.
    samples: Count = 0  # All the training behind it.
    arrival: Count | None = None  # Its founder's place in the queue of those who joined. None while joining.
    revision: Count = 0  # How often the founder has replaced its weights before any training.

    @property
    def seniority(self) -> float:
        return -math.inf if self.arrival is None else -self.arrival

    def outranks(self, other: "Stamp") -> bool:
        """Whether a peer with the `other` state should take this one. Every peer orders stamps alike."""
        return self.history != other.history and self.rank > other.rank

    def after(self, outcome: Outcome) -> "Stamp":
        history = hashlib.blake2b(encode([self.history, outcome.group.round_id, outcome.view]), digest_size=16)
        return Stamp(self.epoch + 1, history.digest(), self.samples + round(sum(outcome.weights)), self.arrival)

    @property
    def rank(self) -> tuple[int, int, tuple[float, ...], bytes]:
        # Before any training, the first to come wins: its weights may be pretrained, and a joiner's random.
        return self.epoch, self.samples, () if self.epoch else (self.seniority, self.revision), self.history


class Activity(enum.IntEnum):
    TRAINING = 0
    CLOSING = 1  # It has asked for the epoch's round.
    AVERAGING = 2  # It is in that round.
    DOWNLOADING = 3  # Nobody waits for it.
    CATCHING_UP = 4  # It is close behind, and worth a window's wait.
    AWAY = 5  # It was left out for its slow link, and does not even try to keep up.


class Progress(msgspec.Struct, array_like=True, frozen=True):
    stamp: Stamp = Stamp()
    activity: Activity = Activity.TRAINING
    samples_accumulated: Count = 0
    samples_per_second: Amount = 0.0

    @property
    def epoch(self) -> int:
        return self.stamp.epoch

    def is_in_step_with(self, other: "Progress") -> bool:
        return self.stamp.epoch == other.stamp.epoch and self.stamp.history == other.stamp.history
