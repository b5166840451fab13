"""One member's sense of speed: what it tells each group about its own link, and whose link it complains of."""

import logging
import math
from collections.abc import Callable

from covey.averaging.report import RoundReport
from covey.averaging.round.bandwidth import Estimate, Gauge
from covey.averaging.round.group import Group
from covey.averaging.round.speeds import slowdowns
from covey.net import PeerID

logger = logging.getLogger(__name__)

_NOTABLE_SLOWDOWN, _NOTABLE_SECONDS = 2.0, 1.0
_WARNING_GAP_SECONDS = 600.0
# A member that was left out can only show a better link by slowing another round, so that must be rare.
_LEAST_BREAK_SECONDS, _BREAK_IN_ROUNDS = 60.0, 20


class Pace:
    def __init__(self, me: PeerID, declared: float | None, now: Callable[[], float]) -> None:
        self._me, self._declared, self._now = me, declared, now
        self._estimate = Estimate()
        self._round_seconds = 0.0
        self._retry_at = math.inf
        self._warned_at: dict[PeerID, float] = {}

    def bandwidth(self) -> float | None:
        if self._now() >= self._retry_at:
            self._retry_at = math.inf
            self._estimate.forget()
        return self._estimate.speed if self._declared is None else self._declared

    def note_left_out(self) -> float:
        """Return the seconds until we doubt our estimate, and so may be let in again."""
        pause = max(_LEAST_BREAK_SECONDS, _BREAK_IN_ROUNDS * self._round_seconds)
        self._retry_at = min(self._retry_at, self._now() + pause)
        return max(self._retry_at - self._now(), 0.0)

    def note_round(self, group: Group, report: RoundReport, gauge: Gauge) -> None:
        self._estimate.learn(gauge)
        self._round_seconds, self._retry_at = report.transfer_seconds, math.inf
        if report.transfer_seconds >= _NOTABLE_SECONDS and report.attempts == 1:
            self._name_slow_members(group, report.transfer_seconds)

    def _name_slow_members(self, group: Group, seconds: float) -> None:
        now = self._now()
        self._warned_at = {
            id_: moment for id_, moment in self._warned_at.items() if now - moment < _WARNING_GAP_SECONDS
        }
        factors = slowdowns(group.seats)
        for seat, slowdown in zip(group.seats, factors, strict=True):
            id_, cost = seat.member.id, seconds * (slowdown - 1) / max(factors)
            if slowdown >= _NOTABLE_SLOWDOWN and cost >= _NOTABLE_SECONDS and id_ not in self._warned_at:
                self._warned_at[id_] = now
                logger.warning(
                    "%s holds up the group: its link of %.3g Mbit/s adds about %.1f s to a round of %.1f s. "
                    "A codec shortens rounds, and max_slowdown lets them go on without it",
                    f"This peer ({id_})" if id_ == self._me else f"Peer {id_}",
                    seat.bandwidth,
                    cost,
                    seconds,
                )
