"""The records that one node has, and the checks at every way in."""

from collections.abc import Callable, Hashable, Iterable

import msgspec

from covey.dht.replays import ReplayMemory
from covey.dht.storage import Record, RecordStore, Verdict, merge
from covey.dht.validators.base import RecordValidatorBase
from covey.dht.validators.guard import Guard
from covey.net import Identity, Limits

Approved = set[tuple[bytes | None, bytes, float, float]]


class LocalRecords:
    """`storage` has the records for which this node is among the nearest, and `cache` has copies."""

    def __init__(self, identity: Identity, limits: Limits, cache_size: int | None) -> None:
        self.guard = Guard(identity)
        self.storage = RecordStore(limits, protects=self.guard.protects)
        self.cache = RecordStore(limits, protects=self.guard.protects, evict=True, max_keys=cache_size)
        self.on_stored: Callable[[int, bool], None] = lambda key, is_copy: None
        self._replays = ReplayMemory()
        self._limits = limits

    def add_validators(self, validators: Iterable[RecordValidatorBase], now: float) -> None:
        self.guard.add(validators)
        for store in (self.storage, self.cache):
            for key in store.keys(now):
                for record in store.get(key, now):
                    if not self.guard.accepts(key, record):
                        store.remove(key, record.subkey)
                    elif self.guard.protects(record.subkey):
                        self._replays.note(key, record, now, record.remaining)

    def get(self, key: int, now: float) -> list[Record]:
        stored, cached = self.storage.get(key, now), self.cache.get(key, now)
        records = merge(stored + cached, self.guard.protects) if cached else stored
        return self._without_replays(key, records, now)

    def put(
        self,
        store: RecordStore,
        key: int,
        record: Record,
        now: float,
        sender: Hashable = None,
        *,
        is_copy: bool = False,
    ) -> Verdict:
        if not self.guard.accepts(key, record):
            return Verdict.INVALID
        trimmed = self._replays.trim(key, record, now)
        verdict = Verdict.STALE if trimmed is None else store.put(key, trimmed, now, sender, is_copy=is_copy)
        if verdict is Verdict.STORED and self.guard.protects(record.subkey):
            # Not the remaining life: it is unsigned, so any sender could end a record here by understating it.
            self._replays.note(key, record, now, record.lifetime, sender)
        if verdict is Verdict.STORED and store is self.storage:
            self.on_stored(key, is_copy)
        return verdict

    def filter_reply(self, key: int, reply: list[Record], now: float, approved: Approved) -> list[Record]:
        """The valid records of one reply. `approved` starts empty, and spares the other replicas' checks."""
        if all(map(self.guard.ignores, reply)):
            return reply
        if not approved:
            approved.update(map(_content, self.storage.get(key, now) + self.cache.get(key, now)))
        valid = []
        for record in self._without_replays(key, reply, now):
            if (content := _content(record)) not in approved:
                if len(record.subkey or b"") > self._limits.key_bytes or not self.guard.accepts(key, record):
                    continue
                approved.add(content)
            if record.remaining > record.lifetime:
                record = msgspec.structs.replace(record, remaining=record.lifetime)
            if record.remaining > 0:
                valid.append(record)
        return valid

    def saw(self, key: int, records: Iterable[Record], now: float) -> None:
        """Remember valid records that we wrote, or that won a search."""
        for record in records:
            if self.guard.protects(record.subkey):
                self._replays.note(key, record, now, record.remaining)

    def _without_replays(self, key: int, records: list[Record], now: float) -> list[Record]:
        return [trimmed for record in records if (trimmed := self._replays.trim(key, record, now))]


def _content(record: Record) -> tuple[bytes | None, bytes, float, float]:
    return record.subkey, record.value, record.version, record.lifetime
