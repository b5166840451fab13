"""The latest rounds, each pieced together from its members' notes, and who held it up."""

import collections
import dataclasses
from collections.abc import Callable

from covey.monitor.view import RoundView
from covey.run.metrics import RoundSummary

MOST_ROUNDS = 120


@dataclasses.dataclass
class _Round:
    time: float
    longest_wait: RoundSummary  # Of the member that spent the most time in grouping.
    transfer_seconds: float = 0.0
    failed: bool = False
    notes: int = 0
    slowest: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    charged: dict[str, float] = dataclasses.field(default_factory=dict)

    def delays(self) -> dict[str, float]:
        """Every member waits most for someone, so a link counts as slow only if nearly all others name it."""
        delays = dict.fromkeys(self.longest_wait.late, self.longest_wait.grouping_seconds)
        for id_, votes in self.slowest.most_common(1):
            if votes >= max(0.75 * (self.notes - 1), 2):
                delays[id_] = delays.get(id_, 0.0) + self.transfer_seconds
        return delays


class RoundLog:
    """`charge` gets a peer's ID, and each change in the seconds by which it has held rounds up.

    It returns whether it knows that peer.
    """

    def __init__(self, charge: Callable[[str, float], bool]) -> None:
        self._charge = charge
        self._rounds: dict[tuple[int, int, int, bool], _Round] = {}

    def add(self, time: float, note: RoundSummary) -> None:
        version = note.version
        key = version.generation, version.epoch, version.phase, note.error is None
        known = self._rounds.setdefault(key, _Round(time, note))
        known.longest_wait = max(known.longest_wait, note, key=lambda own: own.grouping_seconds)
        known.transfer_seconds = max(known.transfer_seconds, note.transfer_seconds)
        known.failed |= bool(note.error or note.lost)
        known.notes += 1
        known.slowest.update([note.slowest] if note.slowest else [])
        for id_, seconds in known.charged.items():
            self._charge(id_, -seconds)
        known.charged = {id_: seconds for id_, seconds in known.delays().items() if self._charge(id_, seconds)}
        if len(self._rounds) > MOST_ROUNDS:
            del self._rounds[min(self._rounds)]

    def views(self, name_of: Callable[[str], str]) -> list[RoundView]:
        return [
            RoundView(
                known.time,
                epoch + 1,
                known.longest_wait.members,
                known.longest_wait.grouping_seconds,
                known.transfer_seconds,
                list(map(name_of, known.delays())),
                known.failed,
            )
            for (_, epoch, *_), known in sorted(self._rounds.items())
        ]
