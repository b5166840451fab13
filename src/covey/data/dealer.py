"""Chooses one peer's next samples, ahead of their use, in lanes that no other peer has claimed."""

import collections
import itertools
import logging
import random
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from covey.data.position import PASS, Position

logger = logging.getLogger(__name__)


class Claims(Protocol):
    """Peers tell each other their lanes. A claim ends with its peer."""

    def claim_lanes(self, lanes: Collection[int]) -> None: ...

    def claimed_lanes(self) -> tuple[set[int], set[int]]:
        """Those of all other peers, and those of the peers to whom we give way."""


class Span(NamedTuple):
    lane: int
    cursor: int
    length: int


class Plan(NamedTuple):
    """One batch."""

    serial: int
    spans: list[Span]


class Dealer:
    """`lengths` are the lanes', or None where only reading tells. Batches take turns among `tracks` lanes."""

    def __init__(
        self, position: Position, lengths: Sequence[int] | None, batch_size: int, tracks: int, claims: Claims
    ) -> None:
        self._position, self._lengths, self._batch_size, self._claims = position, lengths, batch_size, claims
        self._rng = random.Random()  # Peers that seed the global one alike must not choose alike.
        self._tracks: list[int | None] = [None] * tracks
        self._serials = itertools.count()
        self._plans = collections.deque[Plan]()  # Those not yet delivered.
        self._drawn: dict[int, int] = {}  # For each of our lanes: the cursor after its plans,
        self._delivered: dict[int, int] = {}  # and the one before them.
        self._empty_lanes: set[int] = set()
        self._has_warned = False

    def plan(self, ahead: int) -> tuple[int, list[Plan]]:
        """Return the serial of the batch to deliver now, and new plans, so that `ahead` more follow it."""
        if self._is_outdated():
            self.forget()
        planned = [self._new_plan() for _ in range(1 + ahead - len(self._plans))]
        in_use = {span.lane for plan in self._plans for span in plan.spans} | set(self._tracks)
        for lane in self._drawn.keys() - in_use:
            del self._drawn[lane], self._delivered[lane]
        self._claims.claim_lanes({*self._drawn, *self._position.unsettled()})
        return self._plans[0].serial, planned

    def deliver(self, samples: int) -> None:
        """A batch that is short has met the end of its lane."""
        for span in self._plans.popleft().spans:
            cursor = self._after(span)
            if samples < self._batch_size:
                cursor = self._end_lane(span, is_empty=not samples and not span.cursor % PASS)
            self._delivered[span.lane] = max(self._delivered[span.lane], cursor)
            self._position.deliver(span.lane, cursor)

    def forget(self) -> None:
        for collection in (self._plans, self._drawn, self._delivered):
            collection.clear()
        self._tracks = [None] * len(self._tracks)

    def _is_outdated(self) -> bool:
        """Batches of ours were dropped, another peer has read our lane, or two have claimed it at the same moment."""
        known, (taken, contested) = self._position.known(), self._claims.claimed_lanes()
        has_moved = any(known[lane] != cursor for lane, cursor in self._delivered.items())
        return has_moved or (not contested.isdisjoint(self._drawn) and not taken.issuperset(range(len(known))))

    def _new_plan(self) -> Plan:
        plan, wanted = Plan(next(self._serials), []), self._batch_size
        track = plan.serial % len(self._tracks)
        while wanted:
            if (lane := self._tracks[track]) is None:
                lane = self._tracks[track] = self._choose_lane()
            cursor = self._drawn[lane]
            span = Span(lane, cursor, min(wanted, self._lengths[lane] - cursor % PASS) if self._lengths else wanted)
            plan.spans.append(span)
            self._drawn[lane], wanted = self._after(span), wanted - span.length
            if not self._drawn[lane] % PASS:
                self._tracks[track] = None
        self._plans.append(plan)
        return plan

    def _choose_lane(self) -> int:
        """At random among the free ones of the earliest pass, so that peers who choose at once seldom collide."""
        cursors, (taken, _) = self._position.known(), self._claims.claimed_lanes()
        cursors[list(self._drawn)] = list(self._drawn.values())
        lanes = np.arange(len(cursors))
        is_taken, is_ours = (np.isin(lanes, [n for n in some if n is not None]) for some in (taken, self._tracks))
        ranks = is_taken * PASS + cursors // PASS * 2 + is_ours
        lane = int(self._rng.choice(np.flatnonzero(ranks == ranks.min()).tolist()))
        if is_taken[lane] and not self._has_warned:
            self._has_warned = True
            logger.warning("Other peers are reading all %d parts of the data, so some samples will repeat", len(lanes))
        self._drawn[lane] = int(cursors[lane])
        self._delivered.setdefault(lane, int(cursors[lane]))
        return lane

    def _after(self, span: Span) -> int:
        cursor = span.cursor + span.length
        return _next_pass(cursor) if self._lengths and cursor % PASS == self._lengths[span.lane] else cursor

    def _end_lane(self, span: Span, *, is_empty: bool) -> int:
        if is_empty:
            self._empty_lanes.add(span.lane)
            if len(self._empty_lanes) == len(self._position.shared):
                raise ValueError("every shard of the data is empty")
        if self._drawn[span.lane] < (cursor := _next_pass(span.cursor)):
            self._drawn[span.lane] = cursor
            self._tracks = [None if lane == span.lane else lane for lane in self._tracks]
        return cursor


def _next_pass(cursor: int) -> int:
    return (cursor // PASS + 1) * PASS
