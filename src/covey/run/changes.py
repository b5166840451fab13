"""Changes to a live run, and how all its peers come to apply them at the same epoch.

A peer *requests* a change, and puts it into its claim until a round has carried it. A round's claims are part of its
result, so every member, and whoever applies that result later, adds the same changes to the *log*. That log is part of
the shared state. Changes of one epoch are applied in a fixed order, so of two that conflict, the same wins everywhere.

Rotating groups have different results. There a change is due some epochs later, and members pass it on until then.
"""

import hashlib
import statistics
import threading
import zlib
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, Self

import msgspec

from covey.errors import LimitError
from covey.net.frames import Count, Token, encode
from covey.run.metrics import Mean
from covey.run.vitals import Label
from covey.utils.text import printable

RUN_SETTINGS = ("target_batch_size", "max_epochs")

_CLAIM_BYTES = 3072  # For the changes in one claim.
_REMEMBERED, _MOST_PENDING = 64, 256
_LEAST_RATIOS = 2
_EPOCHS_OF_PASSING_ON = 8  # After a change was due, for a member of rotating groups that has missed it.

Value = bool | int | float | str | tuple[float, ...] | None
Ratio = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Setting(msgspec.Struct, array_like=True, frozen=True):
    name: Label
    value: Value
    group: Count | None = None  # A hyperparameter's, or None for all the groups that have it.

    def __str__(self) -> str:
        return f"{self.name}{'' if self.group is None else f'.{self.group}'}={self.value!r}"


class Unfreezing(msgspec.Struct, array_like=True, frozen=True):
    """Parameters that begin to train, by their places among those that were frozen when the run began."""

    places: tuple[Count, ...]
    optimizer: Count | None = None  # It gets a new group for them. None if they are in a group already.
    options: tuple[Setting, ...] = ()  # Of that group.
    digest: Token = b""  # Of their frozen values, to which a rollback returns them.


class Choice(msgspec.Struct, array_like=True, frozen=True):
    """The mode that an automatic run has taken, since its peers waited `ratio` times as long as they computed."""

    ratio: Ratio
    epoch: Count = 0  # When it was taken.
    max_epochs: Count | None = None  # As of then.
    fragments: Count = 0  # Into which the model could then be cut for streaming. Zero if it could not.


class Layout(msgspec.Struct, array_like=True, frozen=True):
    """The changes so far that decide which tensors a round carries."""

    unfreezings: tuple[Unfreezing, ...] = ()
    choice: Choice | None = None

    @property
    def name(self) -> int:
        return zlib.crc32(encode(self)) if self.unfreezings or self.choice else 0


class Change(msgspec.Struct, array_like=True, frozen=True):
    settings: tuple[Setting, ...] = ()
    unfreezing: Unfreezing | None = None
    choice: Choice | None = None
    metric: float | None = None  # For a plateau scheduler.
    epoch: Count = 0  # The first that trains with it. Until it is agreed, this is only the earliest that it may be.
    is_agreed: bool = False
    order: tuple[Count, Count] = (0, 0)  # When it was requested: the epoch, and how many were before it.
    id: Token = b""

    def __str__(self) -> str:
        parts = list(map(str, self.settings))
        if self.unfreezing:
            parts.append(f"{len(self.unfreezing.places)} more trained tensors")
        return printable(", ".join(parts), 300)

    @property
    def changes_layout(self) -> bool:
        """Whether rounds carry other tensors afterwards."""
        return bool(self.unfreezing or self.choice)

    @property
    def rank(self) -> tuple[object, ...]:
        """A new group comes last, so that it keeps its own values."""
        return self.epoch, self.changes_layout, self.order, self.id, encode(self)

    def named(self, order: tuple[int, int], revision: int) -> Self:
        """Peers whose programs make the same request give it the same name, so that it counts once."""
        # One for a given epoch is the same whenever it is made, as by a program that has restarted.
        id_ = hashlib.blake2b(encode([self, revision if self.epoch else order]), digest_size=8).digest()
        return msgspec.structs.replace(self, order=order, id=id_)


class Reading(msgspec.Struct, array_like=True, frozen=True):
    """One peer's value of the metric that a plateau scheduler follows, for the weights of an epoch."""

    epoch: Count
    mean: Mean


class ChangeLog(msgspec.Struct, frozen=True, omit_defaults=True):
    pending: tuple[Change, ...] = ()  # In the order in which they are to be applied.
    applied: tuple[Change, ...] = ()  # The latest, without metrics.
    measured: int = -1  # The last epoch whose metric was taken.

    def find(self, id_: bytes) -> Change | None:
        return next((change for change in (*self.pending, *self.applied) if change.id == id_), None)

    def may_have(self, request: Change) -> bool:
        """Whether it has this one, or would have forgotten it."""
        is_old = len(self.applied) == _REMEMBERED and 0 < request.epoch <= self.applied[0].epoch
        return is_old or self.find(request.id) is not None

    def with_changes(self, changes: Iterable[Change], epoch: int, groups: int, *, has_stepped: bool) -> "ChangeLog":
        """Those that the last round of an epoch carried, in one of this many groups.

        Unless the optimizer `has_stepped` in that epoch, new hyperparameters hold for it already.
        """
        pending, done = {change.id: change for change in self.pending}, {change.id for change in self.applied}
        measured = self.measured
        for change in changes:
            is_stale = change.metric is not None and change.order[0] <= self.measured and change.id not in pending
            is_full = len(pending) >= _MOST_PENDING and change.epoch > epoch + 1
            if change.id in done or is_stale or is_full or (change.changes_layout and groups > 1):
                continue
            if not change.is_agreed:
                is_late = has_stepped or change.changes_layout or any(s.name in RUN_SETTINGS for s in change.settings)
                earliest = epoch + (is_late if groups == 1 else 4 + 2 * groups.bit_length())
                change = msgspec.structs.replace(change, epoch=max(change.epoch, earliest), is_agreed=True)
            pending[change.id] = min(change, pending.get(change.id, change), key=lambda each: each.rank)
            measured = max(measured, change.order[0]) if change.metric is not None else measured
        return ChangeLog(tuple(sorted(pending.values(), key=lambda change: change.rank)), self.applied, measured)

    def due(self, epoch: int) -> list[Change]:
        return [change for change in self.pending if change.epoch <= epoch]

    def with_applied(self, change: Change) -> "ChangeLog":
        applied = self.applied if change.metric is not None else (*self.applied, change)[-_REMEMBERED:]
        return ChangeLog(tuple(other for other in self.pending if other.id != change.id), applied, self.measured)

    def news(self, epoch: int) -> list[Change]:
        """What the members of other rotating groups may lack."""
        return [*self.pending, *(change for change in self.applied if change.epoch + _EPOCHS_OF_PASSING_ON > epoch)]


class Amendments(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a state knows of its run's changes, but for the optimizer's own hyperparameters."""

    log: ChangeLog = ChangeLog()
    settings: dict[Literal["target_batch_size", "max_epochs"], Annotated[int, msgspec.Meta(ge=1)] | None] = {}
    layout: Layout = Layout()


class Proposals(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True):
    """The part of a member's claim that may change the run."""

    changes: tuple[Change, ...] = ()
    reading: Reading | None = None
    ratio: Ratio | None = None  # For a `Choice`, while an automatic run has none.


def changes_from(proposals: Sequence[Proposals]) -> list[Change]:
    """Of one round's members. Their readings of the newest epoch are averaged, and of ratios the median counts."""
    changes = [change for own in proposals for change in own.changes]
    if readings := [own.reading for own in proposals if own.reading]:
        epoch = max(reading.epoch for reading in readings)
        first, *others = [reading.mean for reading in readings if reading.epoch == epoch]
        changes.append(Change(metric=sum(others, first).value, order=(epoch, 0), id=b"m" + epoch.to_bytes(8)))
    if len(ratios := [own.ratio for own in proposals if own.ratio is not None]) >= _LEAST_RATIOS:
        changes.append(Change(choice=Choice(statistics.median(ratios)), id=b"choice"))
    return changes


class Requests:
    """What this peer wants of the run. Any thread may add to it.

    A request stays for a while after it is in the log, since that state may yet lose a fork.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changes: dict[bytes, Change] = {}
        self._agreed_in: dict[bytes, int] = {}  # The generation in whose log each was seen.
        self._reading: tuple[int, Reading] | None = None  # With its generation.
        self._last_order = 0, -1
        self._plans: dict[tuple[int, str], tuple[list[Setting], int]] = {}  # By epoch and name, with their revisions.

    def name(self, change: Change, epoch: int) -> Change:
        with self._lock:
            last_epoch, serial = self._last_order
            self._last_order = epoch, serial + 1 if epoch == last_epoch else 0
            names = {setting.name for setting in change.settings} if change.epoch else ()
            return change.named(self._last_order, sum(self._revise_plan(change, name) for name in names))

    def _revise_plan(self, change: Change, name: str) -> int:
        """A plan that returns to an earlier value must not pass for a repetition of that request."""
        settings, revision = [each for each in change.settings if each.name == name], 0
        if earlier := self._plans.get((change.epoch, name)):
            is_contradicted = any(a != b and a.group == b.group for a in earlier[0] for b in settings)
            revision = earlier[1] + is_contradicted
        self._plans[change.epoch, name] = settings, revision
        return revision

    def has(self, id_: bytes) -> bool:
        return id_ in self._changes

    def add(self, change: Change) -> None:
        if len(encode(change)) > _CLAIM_BYTES - 16:
            raise LimitError("this change is too large for one round; make it in several parts")
        with self._lock:
            if len(self._changes) >= _MOST_PENDING:
                raise LimitError(f"this peer has {_MOST_PENDING} changes that no round has carried yet")
            self._changes[change.id] = change
            self._agreed_in.pop(change.id, None)  # It may be asked for again after a rollback.

    def report(self, reading: Reading, generation: int) -> None:
        if self._reading and (self._reading[0], self._reading[1].epoch) == (generation, reading.epoch):
            reading = Reading(reading.epoch, self._reading[1].mean + reading.mean)
        self._reading = generation, reading

    def reading(self, log: ChangeLog, generation: int) -> Reading | None:
        if self._reading and self._reading[0] == generation and self._reading[1].epoch > log.measured:
            return self._reading[1]
        return None

    def open(self, log: ChangeLog, generation: int) -> list[Change]:
        """Those that the log lacks. One that a rollback has undone is dropped."""
        if not self._changes:
            return []
        old = {change.id for change in log.applied[: -_REMEMBERED // 2]}
        with self._lock:
            for id_ in list(self._changes):
                if id_ in old or self._agreed_in.get(id_, generation) != generation:
                    del self._changes[id_]
                    self._agreed_in.pop(id_, None)
                elif log.find(id_):
                    self._agreed_in[id_] = generation
                elif log.may_have(self._changes[id_]):
                    del self._changes[id_]
            return [change for change in self._changes.values() if not log.find(change.id)]


def fitting_a_claim(changes: Iterable[Change]) -> tuple[Change, ...]:
    """The first of them. The rest wait for a later round."""
    taken, room = [], _CLAIM_BYTES
    for change in changes:
        if (room := room - len(encode(change))) < 0:
            break
        taken.append(change)
    return tuple(taken)
