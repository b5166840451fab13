"""What a peer has lately measured: its program's metrics, and its rounds."""

import collections
import itertools
import math
import threading
from collections.abc import Collection, Mapping
from typing import Annotated, SupportsFloat

import msgspec

from covey.averaging.report import RoundReport
from covey.errors import LimitError
from covey.net import PeerID
from covey.net.frames import Amount, Count
from covey.run.progress import Fault
from covey.run.version import Version
from covey.run.vitals import MAX_LABEL_LENGTH, MAX_METRICS, Label, Seconds, Vitals

MAX_ENTRIES = 64

_MAX_VALUE, _MAX_WEIGHT = 1e300, 1e30
_MAX_REASON_LENGTH, _MOST_NAMED = 200, 16

Reason = Annotated[str, msgspec.Meta(max_length=_MAX_REASON_LENGTH)]


class Mean(msgspec.Struct, array_like=True, frozen=True):
    value: Annotated[float, msgspec.Meta(ge=-_MAX_VALUE, le=_MAX_VALUE)]
    weight: Amount

    def __add__(self, other: "Mean") -> "Mean":
        total = self.weight + other.weight
        share = other.weight / total if total else 0.5
        return Mean(self.value * (1 - share) + other.value * share, min(total, _MAX_VALUE))


def add_means(totals: dict[str, Mean], more: Mapping[str, Mean]) -> None:
    for name, mean in more.items():
        totals[name] = totals[name] + mean if name in totals else mean


class RoundSummary(msgspec.Struct, array_like=True):
    """One member's view of the round that followed `version`. Peers are named by their IDs."""

    version: Version
    members: Count
    grouping_seconds: Seconds
    transfer_seconds: Seconds
    absent: Annotated[list[Label], msgspec.Meta(max_length=_MOST_NAMED)]  # For whom grouping waited in vain.
    lost: Annotated[dict[Label, Reason], msgspec.Meta(max_length=_MOST_NAMED)]
    error: Reason | None
    fault: Fault = Fault.NONE  # Why it left this member's own update out.


class LogEntry(msgspec.Struct, array_like=True):
    serial: Count
    metrics: Annotated[dict[Label, Mean], msgspec.Meta(max_length=MAX_METRICS)]
    non_finite: Annotated[list[Label], msgspec.Meta(max_length=MAX_METRICS)]
    round: RoundSummary | None


class MetricsLog:
    """An entry ends with each round, and whenever someone reads."""

    def __init__(self, vitals: Vitals) -> None:
        self.vitals = vitals
        self._last_batch_size = 1
        self._entries = collections.deque[LogEntry](maxlen=MAX_ENTRIES)
        self._serials, self._lock = itertools.count(1), threading.Lock()
        self._names: set[str] = set()
        self._metrics: dict[str, Mean] = {}
        self._non_finite: set[str] = set()

    def count(self, batch_size: int) -> None:
        self.vitals.note_batch(batch_size)
        self._last_batch_size = batch_size

    def add_metrics(self, metrics: Mapping[str, SupportsFloat], weight: float | None) -> None:
        values = {name: _as_number(name, value) for name, value in metrics.items()}
        weight = self._last_batch_size if weight is None else _as_number("weight", weight)
        if not 0 < weight <= _MAX_WEIGHT:
            raise ValueError(f"weight must be a positive number, not {weight}")
        means = {name: Mean(value, weight) for name, value in values.items() if abs(value) <= _MAX_VALUE}
        with self._lock:
            if len(names := self._names | values.keys()) > MAX_METRICS:
                raise LimitError(f"a peer can publish at most {MAX_METRICS} metrics")
            self._names = names
            self._non_finite |= values.keys() - means.keys()
            add_means(self._metrics, means)
        self.vitals.note_numbers(means, values.keys() - means.keys())

    def add_round(self, version: Version, report: RoundReport, absent: Collection[PeerID], fault: Fault) -> None:
        self.vitals.note_round(report, fault)
        lost = [(str(id_), member.loss[:_MAX_REASON_LENGTH]) for id_, member in report.members.items() if member.loss]
        summary = RoundSummary(
            version,
            sum(member.weight is not None for member in report.members.values()),
            report.grouping_seconds,
            report.transfer_seconds,
            list(map(str, list(absent)[:_MOST_NAMED])),
            dict(lost[:_MOST_NAMED]),
            report.error and report.error[:_MAX_REASON_LENGTH],
            fault,
        )
        with self._lock:
            self._end_entry(summary)

    def read(self, after: int | None) -> list[LogEntry]:
        """The entries after a serial. A new reader gets the last one, as does one who knew us before a restart."""
        with self._lock:
            if self._metrics or self._non_finite:
                self._end_entry(None)
            if after is None or (self._entries and after > self._entries[-1].serial):
                return list(self._entries)[-1:]
            return [entry for entry in self._entries if entry.serial > after]

    def _end_entry(self, summary: RoundSummary | None) -> None:
        self._entries.append(LogEntry(next(self._serials), self._metrics, sorted(self._non_finite), summary))
        self._metrics, self._non_finite = {}, set()


def check_label(what: str, label: object) -> str:
    # Surrogates, as from a file name in another encoding, cannot be sent.
    if not (isinstance(label, str) and 0 < len(label) <= MAX_LABEL_LENGTH) or any(
        "\ud800" <= char <= "\udfff" for char in label
    ):
        raise ValueError(f"{what} must be text of 1 to {MAX_LABEL_LENGTH} characters, not {label!r}")
    return label


def _as_number(name: str, value: object) -> float:
    check_label("a metric's name", name)
    try:
        number = value.item() if hasattr(value, "item") else value
        if hasattr(number, "__float__"):
            return float(number)
    except OverflowError:
        return math.inf
    except (RuntimeError, ValueError):  # It has several elements.
        pass
    raise TypeError(f"{name} must be one number, not this {type(value).__name__}")
