"""Kademlia's iterative search, free of I/O."""

import bisect
import math
from collections.abc import Iterable

from covey.dht.storage import Record


class Lookup:
    """Closes in on the `width` live nodes nearest to a target, asking `parallelism` of them at a time.

    It stops early at a record whose version is at least `sufficient`.
    """

    def __init__(
        self, target: int, start: Iterable[int], *, width: int, parallelism: int, sufficient: float = math.inf
    ) -> None:
        self.target = target
        self.records: list[Record] = []
        self.lacking: list[int] = []  # The nodes that answered without a record.
        self._width, self._parallelism, self._sufficient = width, parallelism, sufficient
        self._has_enough = False
        self._seen = set(start)
        self._distances = sorted(node ^ target for node in self._seen)
        self.answered: set[int] = set()
        self._pending: set[int] = set()

    @property
    def nearest(self) -> list[int]:
        return [distance ^ self.target for distance in self._distances[: self._width]]

    @property
    def done(self) -> bool:
        return self._has_enough or self.answered.issuperset(self.nearest)

    def take_queries(self) -> list[int]:
        """Return the nodes to ask now."""
        nearest = self.nearest
        # Once the very nearest has answered, the list will hardly change, so the rest are asked together.
        limit = self._width if nearest and nearest[0] in self.answered else self._parallelism
        unasked = [node for node in nearest if node not in self.answered and node not in self._pending]
        queries = unasked[: max(limit - len(self._pending.intersection(nearest)), 0)]
        self._pending.update(queries)
        return queries

    def on_answer(self, node: int, records: list[Record], neighbours: Iterable[int]) -> None:
        self._pending.discard(node)
        self.answered.add(node)
        if records:
            self.records += records
            self._has_enough |= any(record.version >= self._sufficient for record in records)
        else:
            self.lacking.append(node)
        for neighbour in neighbours:
            if neighbour not in self._seen:
                self._seen.add(neighbour)
                bisect.insort(self._distances, neighbour ^ self.target)

    def on_failure(self, node: int) -> None:
        self._pending.discard(node)
        self._distances.remove(node ^ self.target)

    def on_deferral(self, node: int) -> None:
        """The node had no room in its reply, and must be asked again."""
        self._pending.discard(node)
