"""Records, and the rules by which they replace each other and expire.

A record's version is its writer's expiration time, but here it is only compared. How long the record
lives is a duration, counted on this node's monotonic clock, so peers' wall clocks need not agree.
"""

import collections
import enum
import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Annotated

import msgspec

from covey.net.frames import Amount
from covey.net.limits import Limits

Version = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]
Protects = Callable[[bytes | None], bool]  # Whether a subkey has an owner.

REPLY_OVERHEAD = 2 << 20  # More than the addresses of the most neighbours that come with a key's records.
_RECORD_COST = 400  # What Python spends on a record, beyond its bytes.
_EXPIRED_VERSIONS = 1 << 16
_EXPIRED_SECONDS = 600.0
_ROOM_FOR_COPIES = 0.75  # The rest is kept for writes, which repairs must not crowd out.


class Record(msgspec.Struct, array_like=True, frozen=True):
    subkey: bytes | None
    value: bytes
    version: Version
    lifetime: Amount  # As the writer set it.
    remaining: Amount  # As of sending.

    @property
    def nbytes(self) -> int:
        return len(self.value) + len(self.subkey or b"") + _RECORD_COST

    def aged(self, seconds: float) -> "Record":
        return msgspec.structs.replace(self, remaining=max(self.remaining - seconds, 0.0))


class Verdict(enum.IntEnum):
    STORED = 0
    KNOWN = 1
    STALE = 2
    TOO_LARGE = 3
    TOO_MANY_SUBKEYS = 4
    FULL = 5
    INVALID = 6


def _nothing(subkey: bytes | None) -> bool:
    return False


def merge(records: Iterable[Record], protects: Protects = _nothing) -> list[Record]:
    """Combine replicas of one key: the result is one plain record, or one for each subkey, the latest first."""
    merged: dict[bytes | None, Record] = {}
    ranked = sorted(records, key=lambda record: (record.version, record.value, record.remaining), reverse=True)
    if ranked and ranked[0].subkey is None and not any(protects(record.subkey) for record in ranked):
        return ranked[:1]
    for record in ranked:
        if record.subkey is not None:
            merged.setdefault(record.subkey, record)
    return list(merged.values())


class RecordStore:
    """The records that one node holds. With `evict`, it is a cache that makes room by dropping the oldest keys."""

    def __init__(
        self, limits: Limits, *, protects: Protects = _nothing, evict: bool = False, max_keys: int | None = None
    ) -> None:
        self.nbytes = 0
        self._limits, self._protects, self._evict, self._max_keys = limits, protects, evict, max_keys
        self._most_key_bytes = max(limits.message_bytes * 3 // 4, limits.message_bytes - REPLY_OVERHEAD)
        self._keys = collections.OrderedDict[int, dict[bytes | None, tuple[Record, float, Hashable]]]()
        self._sender_bytes = collections.Counter[Hashable]()
        self._key_bytes: dict[int, int] = {}
        self._count = 0
        self._deadlines: list[tuple[float, int, int, bytes | None]] = []
        self._order = itertools.count()
        # Each hop adds its delay to a record's life, so a late copy could otherwise revive it.
        self._expired: collections.OrderedDict[int, float] = collections.OrderedDict()
        # The version of each entry that last expired or was displaced, and when. An old holder may have missed it.
        self._ended: collections.OrderedDict[int, tuple[float, float]] = collections.OrderedDict()

    def keys(self, now: float) -> list[int]:
        self._expire(now)
        return list(self._keys)

    def get(self, key: int, now: float) -> list[Record]:
        self._expire(now)
        held = self._keys.get(key)
        if not held:
            return []
        return [msgspec.structs.replace(record, remaining=deadline - now) for record, deadline, _ in held.values()]

    def entry(self, key: int, subkey: bytes | None, now: float) -> Record | None:
        self._expire(now)
        held = self._keys.get(key, {}).get(subkey)
        return None if held is None else msgspec.structs.replace(held[0], remaining=held[1] - now)

    def put(self, key: int, record: Record, now: float, sender: Hashable = None, *, is_copy: bool = False) -> Verdict:
        """Take a record if it wins and fits. No one `sender` gets more than half of the room.

        `is_copy` says that it comes from another holder, and not from its writer.
        """
        self._expire(now)
        if len(record.value) > self._limits.value_bytes or len(record.subkey or b"") > self._limits.key_bytes:
            return Verdict.TOO_LARGE
        remaining = min(record.remaining, record.lifetime)
        if remaining <= 0 or hash((key, record.subkey, record.version)) in self._expired:
            return Verdict.STALE
        written_at = now + remaining - record.lifetime
        if is_copy and self._was_superseded(key, record, written_at):
            return Verdict.STALE

        held = self._keys.get(key, {})
        # A plain value and a dictionary displace each other whole, but an owned entry always beats a plain value.
        if record.subkey is None and any(map(self._protects, held)):
            return Verdict.STALE
        contested = held if record.subkey is None or None in held else [record.subkey]
        rivals = [held[subkey][0] for subkey in contested if subkey in held]
        for rival in rivals:
            if rival.version >= record.version and not (rival.subkey is None and self._protects(record.subkey)):
                is_same = (rival.subkey, rival.version, rival.value) == (record.subkey, record.version, record.value)
                return Verdict.KNOWN if is_same else Verdict.STALE

        growth = record.nbytes - sum(rival.nbytes for rival in rivals)
        if len(held) - len(rivals) >= self._limits.subkeys:
            return Verdict.TOO_MANY_SUBKEYS
        if self._key_bytes.get(key, 0) + growth > self._most_key_bytes:  # One reply must hold it.
            return Verdict.TOO_LARGE
        if not self._evict:
            freed = sum(rival.nbytes for rival in rivals if held[rival.subkey][2] == sender)
            share = 0 if sender is None else self._sender_bytes[sender] + record.nbytes - freed
            room = self._limits.stored_bytes * (_ROOM_FOR_COPIES if is_copy and growth > 0 else 1)
            if max(self.nbytes + growth, 2 * share) > room:
                return Verdict.FULL
        for rival in rivals:
            self.remove(key, rival.subkey)
            if rival.subkey != record.subkey:
                self._end(key, rival, written_at)
        self._insert(key, record, now + remaining, sender)
        return Verdict.STORED

    def discard(self, key: int) -> None:
        for subkey in list(self._keys.get(key, ())):
            self.remove(key, subkey)

    def remove(self, key: int, subkey: bytes | None) -> Record:
        record, _, sender = self._keys[key].pop(subkey)
        self._sender_bytes[sender] -= record.nbytes
        if not self._sender_bytes[sender]:
            del self._sender_bytes[sender]
        self._key_bytes[key] -= record.nbytes
        self.nbytes -= record.nbytes
        self._count -= 1
        if not self._keys[key]:
            del self._keys[key], self._key_bytes[key]
        return record

    def _insert(self, key: int, record: Record, deadline: float, sender: Hashable) -> None:
        self._keys.setdefault(key, {})[record.subkey] = (record, deadline, sender)
        self._sender_bytes[sender] += record.nbytes
        self._key_bytes[key] = self._key_bytes.get(key, 0) + record.nbytes
        self.nbytes += record.nbytes
        self._count += 1
        heapq.heappush(self._deadlines, (deadline, next(self._order), key, record.subkey))
        while self.nbytes > self._limits.stored_bytes or (
            self._max_keys is not None and len(self._keys) > self._max_keys
        ):
            self.discard(next(iter(self._keys)))
        if len(self._deadlines) > 2 * self._count + 1024:  # Overwritten records leave entries behind.
            self._deadlines = [
                (entry[1], next(self._order), held_key, subkey)
                for held_key, held in self._keys.items()
                for subkey, entry in held.items()
            ]
            heapq.heapify(self._deadlines)

    def _end(self, key: int, record: Record, when: float) -> None:
        if not self._evict:
            self._ended[entry := hash((key, record.subkey))] = record.version, when
            self._ended.move_to_end(entry)

    def _was_superseded(self, key: int, record: Record, written_at: float) -> bool:
        """A lesser version that was written after the greater had ended is good: its writer's clock is behind."""
        rivals = {record.subkey} if self._protects(record.subkey) else {record.subkey, None}
        endings = [ending for subkey in rivals if (ending := self._ended.get(hash((key, subkey))))]
        return any(record.version <= version and written_at < when for version, when in endings)

    def _is_current(self, deadline: float, key: int, subkey: bytes | None) -> bool:
        held = self._keys.get(key, {}).get(subkey)
        return held is not None and held[1] == deadline

    def _expire(self, now: float) -> None:
        while self._deadlines and self._deadlines[0][0] <= now:
            deadline, _, key, subkey = heapq.heappop(self._deadlines)
            if self._is_current(deadline, key, subkey):
                record = self.remove(key, subkey)
                self._expired[hash((key, subkey, record.version))] = deadline + _EXPIRED_SECONDS
                self._end(key, record, deadline)
        while len(self._ended) > _EXPIRED_VERSIONS:
            self._ended.popitem(last=False)
        while self._expired:
            oldest, forget_at = next(iter(self._expired.items()))
            if forget_at > now and len(self._expired) <= _EXPIRED_VERSIONS:
                break
            del self._expired[oldest]
