"""Keeps recent results, so that a peer which is close behind can apply them in place of a download."""

import dataclasses

from covey.averaging.membership.roster import Entry
from covey.averaging.round.workload import Outcome
from covey.net import PeerID
from covey.run.progress import Activity, Progress
from covey.run.service import RunService
from covey.utils.spool import Spool

# While someone joins, keep a few large results or many small ones.
_FEW_RESULTS, _FEW_RESULTS_BYTES = 8, 4 << 30
_MANY_RESULTS, _MANY_RESULTS_BYTES = 1024, 256 << 20


class KeptResults:
    def __init__(self, run: RunService) -> None:
        self._run, self._outcomes, self._rounds_per_epoch = run, run.results, run.config.mode.rounds_per_epoch
        self._unspooled: set[bytes] = set()
        self._last_seen: dict[PeerID, tuple[Entry[Progress], bytes]] = {}  # With the key of our version then.

    def add(self, key: bytes, outcome: Outcome) -> None:
        self._outcomes[key] = outcome
        self._unspooled.add(key)

    def trim(self) -> None:
        """Drop what nobody will ask for, and spool the rest, so that the next result can reuse the memory."""
        self._note_members()
        keys = list(self._outcomes)
        keep = self._worth_keeping(keys) if keys else 0
        for key in keys[: max(len(keys) - keep, 0)]:
            del self._outcomes[key]
        while self._unspooled:
            if outcome := self._outcomes.get(key := self._unspooled.pop()):
                chunks = list(map(Spool(sum(map(len, outcome.chunks))).keep, outcome.chunks))
                self._outcomes[key] = dataclasses.replace(outcome, chunks=chunks)

    def _note_members(self) -> None:
        """Of those that have gone, only the silent may come back with the state that they had."""
        seen, key = self._last_seen, self._run.membership.version.key
        self._last_seen = {
            id_: (e, at) for id_, (e, at) in seen.items() if e.watch.link.was_silent and at in self._outcomes
        }
        self._last_seen |= {id_: (entry, key) for id_, entry in self._run.membership.entries().items()}

    def _worth_keeping(self, keys: list[bytes]) -> int:
        others, download_bytes = self._run.membership.others(), self._run.learner.snapshot_bytes
        nbytes = max(sum(map(len, self._outcomes[keys[-1]].chunks)), 1)
        if any(other.activity in (Activity.DOWNLOADING, Activity.CATCHING_UP) for other in others):
            few = min(_FEW_RESULTS, _FEW_RESULTS_BYTES // nbytes)
            return max(self._rounds_per_epoch, few, min(_MANY_RESULTS, _MANY_RESULTS_BYTES // nbytes))
        counts = [0]
        places = [(other.version.key, other.activity is Activity.PAUSED) for other in others]
        places += [(key, True) for entry, key in self._last_seen.values() if entry.watch.link.was_silent]
        for key, is_absent in places:
            if key in self._outcomes:
                missed = len(keys) - keys.index(key)
                if missed <= self._rounds_per_epoch:
                    counts.append(self._rounds_per_epoch)
                elif is_absent and missed < min(download_bytes() // nbytes, _MANY_RESULTS):
                    counts.append(missed)
        return max(counts)
