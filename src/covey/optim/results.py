"""The results of recent rounds, kept so that a peer close behind can apply them in place of a download."""

from collections.abc import Collection

import msgspec

from covey.averaging.group import Group
from covey.averaging.messages import View
from covey.averaging.sharing import Snapshot
from covey.averaging.workload import Outcome
from covey.net.frames import Amount, decode, encode
from covey.optim.progress import Activity, Progress
from covey.utils.runtime import in_worker

# While someone joins, keep a few large results or many small ones.
_FEW_RESULTS, _FEW_RESULTS_BYTES = 8, 4 << 30
_MANY_RESULTS, _MANY_RESULTS_BYTES = 1024, 256 << 20

_QUICK_HASH_BYTES = 16 << 20


class _Header(msgspec.Struct, array_like=True):
    group: Group
    view: View
    weights: tuple[Amount, ...]

    def __post_init__(self) -> None:
        if len(self.view) != len(self.weights) or max(self.view, default=0) >= len(self.group.seats):
            raise ValueError("the view is not part of the group")


class ResultLog:
    """Outcomes, each under the key of the state that it follows."""

    def __init__(self, rounds_per_epoch: int) -> None:
        self._rounds_per_epoch = rounds_per_epoch
        self._outcomes: dict[bytes, Outcome] = {}

    def add(self, key: bytes, outcome: Outcome) -> None:
        self._outcomes[key] = outcome

    def get(self, key: bytes) -> Outcome | None:
        return self._outcomes.get(key)

    def trim(self, others: Collection[Progress]) -> None:
        """Drop what nobody will ask for, so that the next result can reuse the memory."""
        if not self._outcomes:
            return
        last = next(reversed(self._outcomes))
        if any(other.activity in (Activity.DOWNLOADING, Activity.CATCHING_UP) for other in others):
            nbytes = max(sum(map(len, self._outcomes[last].chunks)), 1)
            few = min(_FEW_RESULTS, _FEW_RESULTS_BYTES // nbytes)
            keep = max(self._rounds_per_epoch, few, min(_MANY_RESULTS, _MANY_RESULTS_BYTES // nbytes))
        else:
            last_epoch = list(self._outcomes)[-self._rounds_per_epoch :]
            keep = len(last_epoch) if any(other.stamp.key in last_epoch for other in others) else 0
        while len(self._outcomes) > keep:
            del self._outcomes[next(iter(self._outcomes))]


async def snapshot_of(outcome: Outcome) -> Snapshot:
    header = encode(_Header(outcome.group, outcome.view, outcome.weights))
    if sum(map(len, outcome.chunks)) <= _QUICK_HASH_BYTES:
        return Snapshot.of(header, outcome.chunks)
    return await in_worker(Snapshot.of, header, outcome.chunks)


def outcome_from(snapshot: Snapshot) -> Outcome:
    header: _Header = decode(snapshot.header, _Header)
    return Outcome(header.group, header.view, header.weights, snapshot.chunks)
