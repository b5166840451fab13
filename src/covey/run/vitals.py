"""How a peer has fared lately. It works that out itself, so one question tells as much as hours of watching."""

import collections
import contextlib
import enum
import itertools
import math
import statistics
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from covey.averaging.report import RoundReport
from covey.net import PeerID
from covey.net.frames import Amount, Count, Token
from covey.run.progress import Activity, Fault, Progress

MAX_METRICS, MAX_LABEL_LENGTH = 32, 64
HISTORY_BYTES = 4
UPDATE = "gradients or weights"  # Stands among the metrics that were not finite.

Label = Annotated[str, msgspec.Meta(max_length=MAX_LABEL_LENGTH)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]

_EPOCHS_SECONDS, _BATCHES_SECONDS, _GRAIN_SECONDS = 6.0, 3.0, 0.25  # The least that the two windows span.
_REMEMBERED_SECONDS, _REMEMBERED_SPEEDS, _REMEMBERED_EPOCHS = 20.0, 100, 16
_NON_FINITE_SECONDS = 600.0
_FREQUENT_REPAIRS = 3  # Among the remembered epochs. Unlike hardware needs about one in fifty.
_PROOF_ROUNDS = 4  # With identical weights, after which the same members are known to compute alike.


class Weights(enum.IntEnum):
    """What the latest rounds have shown of a peer's weights."""

    UNKNOWN = 0
    USUAL = 1
    ODD = 2  # Not those of most members, perhaps only by rounding.
    DAMAGED = 3


class Spent(msgspec.Struct, array_like=True):
    """The seconds of the last few whole epochs."""

    computing: Seconds = 0.0
    waiting: Seconds = 0.0
    sending: Seconds = 0.0
    catching_up: Seconds = 0.0
    paused: Seconds = 0.0

    @property
    def total(self) -> float:
        return math.fsum(msgspec.structs.astuple(self))


class Recent(msgspec.Struct, array_like=True):
    spent: Spent = msgspec.field(default_factory=Spent)
    samples: Count = 0  # In that time.
    epochs: Count = 0
    bytes_sent: Count = 0
    bytes_received: Count = 0
    speed: Amount = 0.0  # In samples for a second of computing, over the last few batches.
    usual_speed: Amount = 0.0  # Over some minutes.
    uptime: Seconds = 0.0
    epoch_age: Seconds = 0.0  # Since it last had a new version, pauses aside.
    epoch_seconds: Seconds = 0.0  # The longest before that.
    batch_age: Seconds = 0.0  # Of computing, since its last batch.
    batch_seconds: Seconds = 0.0
    idle_seconds: Seconds = 0.0  # All the time since then.
    fault: Fault = Fault.NONE
    weights: Weights = Weights.UNKNOWN
    non_finite: Annotated[list[Label], msgspec.Meta(max_length=MAX_METRICS + 1)] = []
    histories: Annotated[list[Token], msgspec.Meta(max_length=_REMEMBERED_EPOCHS)] = []  # Their first bytes.


class _Totals(NamedTuple):
    time: float = 0.0
    computing: float = 0.0
    blocked: float = 0.0
    catching_up: float = 0.0
    paused: float = 0.0
    grouping: float = 0.0
    transfer: float = 0.0
    samples: float = 0
    epochs: float = 0
    bytes_sent: float = 0
    bytes_received: float = 0


Mark = TypeVar("Mark", bound=Sequence[float])


class Vitals:
    """Any thread may call it. `traffic` gives the bytes that the host has sent and received."""

    def __init__(self, now: Callable[[], float], traffic: Callable[[], tuple[int, int]]) -> None:
        self._now, self._traffic, self._lock = now, traffic, threading.RLock()
        self._started = self._epoch_at = self._stepped_at = now()
        self._totals = dict.fromkeys(_Totals._fields, 0.0) | {"time": self._started}
        self._status, self._blocks, self._batch_at = Progress(), 0, 0.0
        self._epoch_marks = collections.deque([self._mark()])
        self._batch_marks = collections.deque([(0.0, 0.0)])  # The seconds of computing, and the samples.
        self._speeds, self._speed_at = collections.deque[float](maxlen=_REMEMBERED_SPEEDS), 0.0
        self._histories = collections.deque[bytes](maxlen=_REMEMBERED_EPOCHS)
        self._repairs = collections.deque[bool](maxlen=_REMEMBERED_EPOCHS)
        self._weights, self._agreements = Weights.UNKNOWN, collections.deque[frozenset[PeerID]](maxlen=_PROOF_ROUNDS)
        self._non_finite: dict[str, float] = {}  # Until when each counts as such.
        self._fault, self._odd = (Fault.NONE, 0.0), dict[Weights, float]()

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """While the program's thread waits for others."""
        with self._lock:
            self._settle()
            self._blocks += 1
        try:
            yield
        finally:
            with self._lock:
                self._settle()
                self._blocks -= 1

    def note_status(self, status: Progress) -> None:
        with self._lock:
            self._settle()
            before, self._status = self._status.version, status
            if (status.version.epoch, status.version.history) != (before.epoch, before.history):
                self._histories.append(status.version.history[:HISTORY_BYTES])
            if status.epoch != before.epoch:
                self._totals["epochs"] += status.epoch == before.epoch + 1
                self._epoch_at = self._totals["time"]
                _append(self._epoch_marks, self._mark(), _EPOCHS_SECONDS)

    def note_batch(self, samples: int) -> None:
        with self._lock:
            self._settle()
            self._totals["samples"] += samples
            self._stepped_at = self._totals["time"]
            self._batch_at = computing = self._totals["computing"]
            _append(self._batch_marks, (computing, self._totals["samples"]), _BATCHES_SECONDS)
            if computing >= self._speed_at + _BATCHES_SECONDS:
                self._speed_at = computing
                self._speeds.append(self._speed())

    def note_round(self, report: RoundReport, fault: Fault) -> None:
        with self._lock:
            self._totals["grouping"] += report.grouping_seconds
            self._totals["transfer"] += report.transfer_seconds
            if fault:
                self._fault = fault, self._now() + _REMEMBERED_SECONDS

    def note_weights(self, weights: Weights, members: frozenset[PeerID], *, differed: bool, are_repaired: bool) -> None:
        """After each round. Unlike hardware differs from the first step on, and seldom by enough for a repair."""
        with self._lock:
            self._weights, is_odd = weights, weights is Weights.ODD
            self._repairs.append(are_repaired and is_odd)
            is_frequent = self._repairs[-1] and sum(self._repairs) >= _FREQUENT_REPAIRS
            is_sudden = is_odd and self._agreements.count(members) == _PROOF_ROUNDS
            self._agreements.append(frozenset() if differed else members)
            self._odd[Weights.DAMAGED if is_frequent or is_sudden else weights] = self._now() + _REMEMBERED_SECONDS

    def note_damage(self) -> None:
        """Our weights were too far from the others' to be averaged with them."""
        with self._lock:
            self._odd[Weights.DAMAGED] = self._now() + _REMEMBERED_SECONDS

    def note_numbers(self, finite: Iterable[str], others: Iterable[str]) -> None:
        """One that was NaN or infinite counts as such until it has been finite again for a while, or is old."""
        with self._lock:
            for name in self._non_finite.keys() & finite:
                self._non_finite[name] = min(self._non_finite[name], self._now() + _REMEMBERED_SECONDS)
            self._non_finite |= dict.fromkeys(others, self._now() + _NON_FINITE_SECONDS)

    def report(self) -> Recent:
        with self._lock:
            self._settle()
            now = self._mark()
            first, last = _window(self._epoch_marks, now, _EPOCHS_SECONDS)
            own = _Totals(*(max(new - old, 0) for old, new in zip(first, last, strict=True)))
            # With delayed rounds, the program waits for only a part of each.
            sending = own.transfer * min(own.blocked / (own.grouping + own.transfer or 1), 1)
            lately = [weights for weights, until in self._odd.items() if until > now.time and self._weights]
            return Recent(
                Spent(own.computing, max(own.blocked - sending, 0), sending, own.catching_up, own.paused),
                samples=round(own.samples),
                epochs=round(own.epochs),
                bytes_sent=round(own.bytes_sent),
                bytes_received=round(own.bytes_received),
                speed=self._speed(),
                usual_speed=statistics.median(self._speeds or [0.0]),
                uptime=now.time - self._started,
                epoch_age=now.time - self._epoch_at,
                epoch_seconds=_longest_gap(self._epoch_marks),
                batch_age=now.computing - self._batch_at,
                batch_seconds=_longest_gap(self._batch_marks),
                idle_seconds=now.time - self._stepped_at,
                fault=self._status.fault or (self._fault[0] if self._fault[1] > now.time else Fault.NONE),
                weights=max([self._weights, *lately]),
                non_finite=sorted(name for name, until in self._non_finite.items() if until > now.time),
                histories=list(self._histories),
            )

    def _settle(self) -> None:
        now, activity = self._now(), self._status.activity
        if self._status.is_idle and activity is Activity.PAUSED:
            kind = "blocked"
        elif activity > Activity.AVERAGING:
            kind = "catching_up" if activity in (Activity.DOWNLOADING, Activity.CATCHING_UP) else "paused"
        else:
            kind = "blocked" if self._blocks else "computing"
        self._totals[kind] += (seconds := now - self._totals["time"])
        if kind == "paused":  # Nothing is overdue for that.
            self._epoch_at, self._stepped_at = self._epoch_at + seconds, self._stepped_at + seconds
        self._totals["time"] = now

    def _mark(self) -> _Totals:
        self._totals["bytes_sent"], self._totals["bytes_received"] = self._traffic()
        return _Totals(**self._totals)

    def _speed(self) -> float:
        first, last = _window(self._batch_marks, (self._totals["computing"], self._totals["samples"]), _BATCHES_SECONDS)
        return (last[1] - first[1]) / max(last[0] - first[0], 1e-9)


def _append(marks: collections.deque[Mark], mark: Mark, seconds: float) -> None:
    """A mark begins with its time. They stay few, and span at least these seconds."""
    if len(marks) > 1 and marks[-1][0] - marks[-2][0] < _GRAIN_SECONDS:
        marks.pop()
    marks.append(mark)
    while marks[1][0] <= mark[0] - seconds:
        marks.popleft()


def _longest_gap(marks: Iterable[Sequence[float]]) -> float:
    return max((later[0] - earlier[0] for earlier, later in itertools.pairwise(marks)), default=0.0)


def _window(marks: collections.deque[Mark], now: Mark, seconds: float) -> tuple[Mark, Mark]:
    """From mark to mark, since a part of an epoch or a batch would mislead; unless the next mark is overdue."""
    age, usual = now[0] - marks[-1][0], _longest_gap(marks)
    if age > max(seconds, 3 * usual):
        return marks[-1], now
    return marks[0], now if age > 1.5 * usual else marks[-1]
