"""What a node remembers of owned entries, since a signature stays good after its record has expired."""

import collections
from collections.abc import Hashable
from typing import NamedTuple

import msgspec

from covey.dht.storage import Record

REMEMBERED_SECONDS = 3600.0


class _Sighting(NamedTuple):
    version: float
    deadline: float
    sender: Hashable


class ReplayMemory:
    """The greatest version seen of each entry, and when it ends. Neither it nor a lesser one lives after that."""

    def __init__(self, capacity: int = 1 << 16) -> None:
        self._capacity = capacity
        self._seen: dict[tuple[int, bytes | None], _Sighting] = {}

    def trim(self, key: int, record: Record, now: float) -> Record | None:
        """The record with no more life than it can have left, or None if it is a replay."""
        seen = self._seen.get((key, record.subkey))
        if seen is None or record.version > seen.version or now > seen.deadline + REMEMBERED_SECONDS:
            return record
        if record.version < seen.version or now >= seen.deadline:
            return None
        left = seen.deadline - now
        return record if record.remaining <= left else msgspec.structs.replace(record, remaining=left)

    def note(self, key: int, record: Record, now: float, life: float, sender: Hashable = None) -> None:
        """Remember that a version ends within `life` seconds, unless it was seen before."""
        seen = self._seen.get((key, record.subkey))
        if seen is not None and now <= seen.deadline + REMEMBERED_SECONDS:
            if record.version <= seen.version:
                return
            sender = seen.sender  # Or a flooder could adopt an entry, and have it forgotten with its own.
        self._seen[key, record.subkey] = _Sighting(record.version, now + life, sender)
        if len(self._seen) > self._capacity:
            self._make_room(now)

    def _make_room(self, now: float) -> None:
        """Forget an eighth, from the senders that brought the most: a flood pushes out only itself."""
        counts = collections.Counter[Hashable]()
        ranked = []
        for entry, seen in sorted(self._seen.items(), key=lambda item: -item[1].deadline):
            if now <= seen.deadline + REMEMBERED_SECONDS:
                counts[seen.sender] += 1
                ranked.append((counts[seen.sender], entry))
        ranked.sort(key=lambda item: item[0])
        self._seen = {entry: self._seen[entry] for _, entry in ranked[: self._capacity * 7 // 8]}
