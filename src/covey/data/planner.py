"""Chooses one peer's next samples, ahead of their use, in partitions that no other peer has claimed."""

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
    """Peers tell each other their partitions. A claim ends with its peer."""

    def claim_partitions(self, partitions: Collection[int]) -> None: ...

    def claimed_partitions(self) -> tuple[set[int], set[int]]:
        """Those of all other peers, and those of the peers to whom we give way."""


class Span(NamedTuple):
    partition: int
    cursor: int
    length: int


class Plan(NamedTuple):
    """One batch."""

    serial: int
    spans: list[Span]


class BatchPlanner:
    """`lengths` are the partitions', or None where only reading tells. Batches take turns among `tracks` partitions."""

    def __init__(
        self, position: Position, lengths: Sequence[int] | None, batch_size: int, tracks: int, claims: Claims
    ) -> None:
        self._position, self._lengths, self._batch_size, self._claims = position, lengths, batch_size, claims
        self._rng = random.Random()  # Peers that seed the global one alike must not choose alike.
        self._tracks: list[int | None] = [None] * tracks
        self._serials = itertools.count()
        self._plans = collections.deque[Plan]()  # Those not yet delivered.
        self._drawn: dict[int, int] = {}  # For each of our partitions: the cursor after its plans,
        self._delivered: dict[int, int] = {}  # and the one before them.
        self._empty_partitions: set[int] = set()
        self._has_warned = False

    def plan(self, ahead: int) -> tuple[int, list[Plan]]:
        """Return the serial of the batch to deliver now, and new plans, so that `ahead` more follow it."""
        if self._is_outdated():
            self.forget()
        planned = [self._new_plan() for _ in range(1 + ahead - len(self._plans))]
        in_use = {span.partition for plan in self._plans for span in plan.spans} | set(self._tracks)
        for partition in self._drawn.keys() - in_use:
            del self._drawn[partition], self._delivered[partition]
        self._claims.claim_partitions({*self._drawn, *self._position.unsettled()})
        return self._plans[0].serial, planned

    def deliver(self, samples: int) -> None:
        """A batch that is short has met the end of its partition."""
        for span in self._plans.popleft().spans:
            cursor = self._after(span)
            if samples < self._batch_size:
                cursor = self._end_partition(span, is_empty=not samples and not span.cursor % PASS)
            self._delivered[span.partition] = max(self._delivered[span.partition], cursor)
            self._position.deliver(span.partition, cursor)

    def forget(self) -> None:
        for collection in (self._plans, self._drawn, self._delivered):
            collection.clear()
        self._tracks = [None] * len(self._tracks)

    def _is_outdated(self) -> bool:
        """Batches of ours were dropped, another peer has read our partition, or two have claimed it at once."""
        known, (taken, contested) = self._position.known(), self._claims.claimed_partitions()
        has_moved = any(known[partition] != cursor for partition, cursor in self._delivered.items())
        return has_moved or (not contested.isdisjoint(self._drawn) and not taken.issuperset(range(len(known))))

    def _new_plan(self) -> Plan:
        plan, wanted = Plan(next(self._serials), []), self._batch_size
        track = plan.serial % len(self._tracks)
        while wanted:
            if (partition := self._tracks[track]) is None:
                partition = self._tracks[track] = self._choose_partition()
            cursor = self._drawn[partition]
            span = Span(
                partition, cursor, min(wanted, self._lengths[partition] - cursor % PASS) if self._lengths else wanted
            )
            plan.spans.append(span)
            self._drawn[partition], wanted = self._after(span), wanted - span.length
            if not self._drawn[partition] % PASS:
                self._tracks[track] = None
        self._plans.append(plan)
        return plan

    def _choose_partition(self) -> int:
        """At random among the free ones of the earliest pass, so that peers who choose at once seldom collide."""
        cursors, (taken, _) = self._position.known(), self._claims.claimed_partitions()
        cursors[list(self._drawn)] = list(self._drawn.values())
        partitions = np.arange(len(cursors))
        is_taken, is_ours = (np.isin(partitions, [n for n in some if n is not None]) for some in (taken, self._tracks))
        ranks = is_taken * PASS + cursors // PASS * 2 + is_ours
        partition = int(self._rng.choice(np.flatnonzero(ranks == ranks.min()).tolist()))
        if is_taken[partition] and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Other peers are reading all %d parts of the data, so some samples will repeat", len(partitions)
            )
        self._drawn[partition] = int(cursors[partition])
        self._delivered.setdefault(partition, int(cursors[partition]))
        return partition

    def _after(self, span: Span) -> int:
        cursor = span.cursor + span.length
        return _next_pass(cursor) if self._lengths and cursor % PASS == self._lengths[span.partition] else cursor

    def _end_partition(self, span: Span, *, is_empty: bool) -> int:
        if is_empty:
            self._empty_partitions.add(span.partition)
            if len(self._empty_partitions) == len(self._position.shared):
                raise ValueError("every shard of the data is empty")
        if self._drawn[span.partition] < (cursor := _next_pass(span.cursor)):
            self._drawn[span.partition] = cursor
            self._tracks = [None if partition == span.partition else partition for partition in self._tracks]
        return cursor


def _next_pass(cursor: int) -> int:
    return (cursor // PASS + 1) * PASS
