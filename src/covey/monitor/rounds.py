"""The latest rounds, each pieced together from its members' notes, and who held it up."""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Collection

from covey.monitor.view import RoundView
from covey.run.metrics import RoundSummary

MOST_ROUNDS = 120

_LATELY_SECONDS, _LATELY_ROUNDS = 6.0, 2
_NOTABLE_SHARE = 0.1  # Of the time between rounds. Someone is always the last.
_UNUSUAL_SECONDS = 0.5


@dataclasses.dataclass
class _Round:
    time: float
    notes: dict[str, RoundSummary] = dataclasses.field(default_factory=dict)
    delays: dict[str, float] = dataclasses.field(default_factory=dict)
    view: RoundView | None = None

    def describe(self, name_of: Callable[[str], str]) -> RoundView:
        notes = list(self.notes.values())
        return RoundView(
            self.time,
            notes[0].version.epoch + 1,
            max(note.members for note in notes),
            max(note.grouping_seconds for note in notes),
            max(note.transfer_seconds for note in notes),
            [name_of(id_) for id_ in sorted(self.delays, key=self.delays.__getitem__, reverse=True)],
            any(note.error or note.lost for note in notes),
        )

    def blame(self, earlier_members: Collection[str], thin: str | None) -> dict[str, float]:
        """The member that has waited least has made the others wait. What all have waited is an absent peer's fault."""
        notes = list(self.notes.values())
        if missed := {id_ for note in notes for id_ in (*note.lost, *note.absent)}:
            return dict.fromkeys(
                missed, max(note.grouping_seconds + note.transfer_seconds * bool(note.lost) for note in notes)
            )
        if len(notes) < notes[0].members:
            return {}
        last, *others = sorted(self.notes, key=lambda id_: self.notes[id_].grouping_seconds)
        least, delays = self.notes[last].grouping_seconds, dict[str, float]()
        if least > _UNUSUAL_SECONDS and (gone := set(earlier_members) - self.notes.keys()):
            return dict.fromkeys(gone, max(note.grouping_seconds for note in notes))
        if others:
            delays[last] = statistics.median(self.notes[id_].grouping_seconds for id_ in others) - least
        if thin and thin in self.notes:
            delays[thin] = delays.get(thin, 0.0) + statistics.median(note.transfer_seconds for note in notes)
        return {id_: seconds for id_, seconds in delays.items() if seconds > 0}


class RoundLog:
    """`totals` has the seconds by which each peer has held rounds up. `earlier` are views from before a restart."""

    def __init__(self, earlier: list[RoundView], name_of: Callable[[str], str]) -> None:
        self.totals = collections.defaultdict[str, float](float)
        self._earlier, self._rounds = earlier, dict[tuple[int, int, int, bool], _Round]()
        self._name_of = name_of
        self._changed: set[tuple[int, int, int, bool]] = set()

    def add(self, time: float, author: str, note: RoundSummary) -> None:
        version = note.version
        key = version.generation, version.epoch, version.phase, note.error is None
        self._rounds.setdefault(key, _Round(time)).notes[author] = note
        self._changed.add(key)

    def settle(self, known: Collection[str], thin: str | None) -> None:
        """After a reading of all peers. Those no longer `known` are forgotten. Transfers wait for the `thin` link."""
        before: Collection[str] = ()
        for key, round_ in sorted(self._rounds.items()):
            if key in self._changed:
                delays, old = round_.blame(before, thin), round_.delays
                for id_ in {*delays, *old}:
                    self.totals[id_] += delays.get(id_, 0.0) - old.get(id_, 0.0)
                round_.delays = delays
                round_.view = round_.describe(self._name_of)
            before = round_.notes.keys()
        self._changed.clear()
        self._rounds = dict(list(self._rounds.items())[-MOST_ROUNDS:])
        for id_ in self.totals.keys() - known:
            del self.totals[id_]

    def lately(self, now: float) -> dict[str, float]:
        """The seconds by which peers have held the latest rounds up, where that is worth a word."""
        rounds = list(self._rounds.values())
        count = max(sum(round_.time > now - _LATELY_SECONDS for round_ in rounds), _LATELY_ROUNDS)
        seconds = collections.defaultdict[str, float](float)
        for round_ in rounds[-count:]:
            for id_, delay in round_.delays.items():
                seconds[id_] += delay
        span = now - rounds[max(len(rounds) - count - 1, 0)].time if rounds else 0.0
        return {id_: own for id_, own in seconds.items() if own > _NOTABLE_SHARE * span}

    def views(self) -> list[RoundView]:
        return [*self._earlier, *(round_.view for _, round_ in sorted(self._rounds.items()) if round_.view)][
            -MOST_ROUNDS:
        ]
