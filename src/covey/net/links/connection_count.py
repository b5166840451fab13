"""How many data connections a link should use, found by trying. Free of I/O and of clocks."""

import dataclasses
from typing import Self

MAX_DATA_CONNECTIONS = 16

_MAX_CHOSEN = 8
_WORTHWHILE_GAIN = 0.35
_PERIOD_SECONDS, _PERIOD_ROUND_TRIPS, _LONGEST_PERIOD = 0.4, 3, 3.0
_FIRST_REST, _REST_GROWTH, _LONGEST_REST = 30.0, 2, 600.0  # Each trial unsettles the links beside it.
_OPENING_SECONDS = 10.0
_STEADY, _PEAK_DECAY = 1.08, 0.95
_SLOW_START_ROUND_TRIPS = 12  # Any count would beat a connection that is still speeding up.


@dataclasses.dataclass(frozen=True)
class Flow:
    """The bytes that moved in a stretch of time."""

    seconds: float = 0.0
    on_link: float = 0.0
    from_us: float = 0.0  # To all our peers.
    to_them: float = 0.0  # From all of theirs.

    def __add__(self, other: Self) -> "Flow":
        return Flow(
            self.seconds + other.seconds,
            self.on_link + other.on_link,
            self.from_us + other.from_us,
            self.to_them + other.to_them,
        )

    def clearly_beats(self, other: Self) -> bool:
        """More connections also win by crowding out another link, so the gain must show in both machines' totals."""
        pairs = [(self.on_link, other.on_link), (self.from_us, other.from_us), (self.to_them, other.to_them)]
        gain = min(ours / self.seconds - theirs / other.seconds for ours, theirs in pairs)
        return gain > _WORTHWHILE_GAIN * other.on_link / other.seconds


class ConnectionCount:
    """Doubles or halves the count for a while, and keeps the larger one only if it clearly carries more.

    Time passes here only while data waits for the connections, since otherwise they do not limit it.
    """

    def __init__(self) -> None:
        self.wanted = 1
        self._before: tuple[int, Flow] | None = None  # During a trial: the count that it challenges.
        self._tries_more = True
        self._peak = 0.0  # This machine's best recent rate, to all its peers.
        self._flow = Flow()
        self._rest = _FIRST_REST
        self._to_skip = 0.0
        self._opening = self._age = 0.0

    def observe(self, flow: Flow, *, open_count: int, round_trip: float) -> None:
        period = min(max(_PERIOD_SECONDS, _PERIOD_ROUND_TRIPS * round_trip), _LONGEST_PERIOD)
        self._age += flow.seconds
        if self._age < min(_SLOW_START_ROUND_TRIPS * round_trip, _LONGEST_PERIOD):
            return
        if open_count < self.wanted and self._opening < _OPENING_SECONDS:
            self._opening += flow.seconds
        elif self._to_skip > 0:
            self._to_skip -= flow.seconds
        else:
            self._flow += flow
            if self._flow.seconds >= period:
                measured, self._flow = self._flow, Flow()
                if self._before or self._is_steady(measured):
                    self._opening, self._to_skip = 0.0, period  # TCP needs a while to find its pace again.
                    self._decide(measured)

    def _is_steady(self, flow: Flow) -> bool:
        """Any count would beat a transfer that is still warming up, or that has a bad moment."""
        rate, before = flow.from_us / flow.seconds, self._peak
        self._peak = max(rate, before * _PEAK_DECAY)
        return before / _STEADY < rate < before * _STEADY

    def _decide(self, flow: Flow) -> None:
        if self._before:
            count, before = self._before
            self._before = None
            has_won = flow.clearly_beats(before) if self._tries_more else not before.clearly_beats(flow)
            if not has_won or self.wanted in (1, _MAX_CHOSEN):
                self.wanted = self.wanted if has_won else count
                self._tries_more = not self._tries_more
                self._to_skip, self._rest = self._rest, min(self._rest * _REST_GROWTH, _LONGEST_REST)
                return
            self._rest = _FIRST_REST
        self._tries_more = self.wanted == 1 or (self._tries_more and self.wanted < _MAX_CHOSEN)
        self._before = self.wanted, flow
        self.wanted = self.wanted * 2 if self._tries_more else self.wanted // 2
