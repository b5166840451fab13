"""The results of recent rounds, kept so that a peer close behind can apply them in place of a download."""

import dataclasses
from collections.abc import Callable, Collection

import msgspec

from covey.averaging.round.group import Group
from covey.averaging.round.messages import Claims, View
from covey.averaging.round.workload import Outcome
from covey.averaging.state.transfer import Snapshot
from covey.net.frames import Amount, decode, encode
from covey.optim.progress import Activity, Progress
from covey.utils.concurrency.runtime import in_worker
from covey.utils.spool import Spool

# While someone joins, keep a few large results or many small ones.
_FEW_RESULTS, _FEW_RESULTS_BYTES = 8, 4 << 30
_MANY_RESULTS, _MANY_RESULTS_BYTES = 1024, 256 << 20

_QUICK_HASH_BYTES = 16 << 20


class _Header(msgspec.Struct, array_like=True):
    group: Group
    view: View
    weights: tuple[Amount, ...]
    claims: Claims

    def __post_init__(self) -> None:
        if len(self.view) != len(self.weights) or max(self.view, default=0) >= len(self.group.seats):
            raise ValueError("the view is not part of the group")


class ResultLog:
    """Outcomes, each under the key of the state that it follows. `download_bytes` is the size of the whole state."""

    def __init__(self, rounds_per_epoch: int, download_bytes: Callable[[], int]) -> None:
        self._rounds_per_epoch, self._download_bytes = rounds_per_epoch, download_bytes
        self._outcomes: dict[bytes, Outcome] = {}
        self._unspooled: set[bytes] = set()

    def add(self, key: bytes, outcome: Outcome) -> None:
        self._outcomes[key] = outcome
        self._unspooled.add(key)

    def get(self, key: bytes) -> Outcome | None:
        return self._outcomes.get(key)

    def trim(self, others: Collection[Progress]) -> None:
        """Drop what nobody will ask for, and spool the rest, so that the next result can reuse the memory."""
        keys = list(self._outcomes)
        keep = self._worth_keeping(keys, others) if keys else 0
        for key in keys[: max(len(keys) - keep, 0)]:
            del self._outcomes[key]
        while self._unspooled:
            if outcome := self._outcomes.get(key := self._unspooled.pop()):
                chunks = list(map(Spool(sum(map(len, outcome.chunks))).keep, outcome.chunks))
                self._outcomes[key] = dataclasses.replace(outcome, chunks=chunks)

    def _worth_keeping(self, keys: list[bytes], others: Collection[Progress]) -> int:
        nbytes = max(sum(map(len, self._outcomes[keys[-1]].chunks)), 1)
        if any(other.activity in (Activity.DOWNLOADING, Activity.CATCHING_UP) for other in others):
            few = min(_FEW_RESULTS, _FEW_RESULTS_BYTES // nbytes)
            return max(self._rounds_per_epoch, few, min(_MANY_RESULTS, _MANY_RESULTS_BYTES // nbytes))
        counts = [0]
        for other in others:
            if other.stamp.key in self._outcomes:
                missed = len(keys) - keys.index(other.stamp.key)
                if missed <= self._rounds_per_epoch:
                    counts.append(self._rounds_per_epoch)
                elif other.activity is Activity.PAUSED and missed < min(
                    self._download_bytes() // nbytes, _MANY_RESULTS
                ):
                    counts.append(missed)
        return max(counts)


async def snapshot_of(outcome: Outcome) -> Snapshot:
    header = encode(_Header(outcome.group, outcome.view, outcome.weights, outcome.claims))
    if sum(map(len, outcome.chunks)) <= _QUICK_HASH_BYTES:
        return Snapshot.of(header, outcome.chunks)
    return await in_worker(Snapshot.of, header, outcome.chunks)


def outcome_from(snapshot: Snapshot) -> Outcome:
    header: _Header = decode(snapshot.header, _Header)
    return Outcome(header.group, header.view, header.weights, snapshot.chunks, header.claims)
