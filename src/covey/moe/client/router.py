"""What one node's clients know of the servers: where experts are, who is down, and who is fast."""

import asyncio
import contextlib
import math
import weakref
from collections.abc import Collection, Sequence

from covey.dht import DHTNode
from covey.errors import NotRunningError, PeerError
from covey.moe.discovery import Branch, Offer, read_branches, servers_in
from covey.moe.uids import split_uid
from covey.net import PeerID
from covey.utils.concurrency.tasks import Tasks

_CACHE_SECONDS = 300.0
_PROBE_SECONDS = 2.0
_FORGET_SECONDS = 600.0
_PACE_SECONDS = 30.0  # After this, a slower replica gets another chance.
_PACE_SMOOTHING = 0.3
_ROWS_OF_OVERHEAD = 32
_MOST_REMEMBERED = 1 << 16

_routers: "weakref.WeakKeyDictionary[DHTNode, Router]" = weakref.WeakKeyDictionary()


class Router:
    """Use it on the loop. A server that is down stays out of choices until a probe in the background reaches it."""

    def __init__(self, node: DHTNode) -> None:
        self.node: DHTNode = weakref.proxy(node)
        self._branches: dict[str, tuple[Branch, float]] = {}  # With when it was read.
        self._down: dict[PeerID, float] = {}  # When it is due for a probe.
        self._paces: dict[tuple[PeerID, str], tuple[float, float]] = {}  # Seconds a row, and when they were measured.
        self._tasks, self._now = Tasks(), asyncio.get_running_loop().time

    @classmethod
    def of(cls, node: DHTNode) -> "Router":
        if node not in _routers:
            _routers[node] = cls(node)
        return _routers[node]

    async def branches(
        self, prefixes: Collection[str], *, max_age: float = _CACHE_SECONDS, caches_absence: bool = False
    ) -> dict[str, Branch]:
        now, found = self._now(), {}
        for prefix in prefixes:
            branch, read_at = self._branches.get(prefix, (None, 0.0))
            if branch and now - read_at < min(branch.seconds, max_age) and (branch.offers or caches_absence):
                found[prefix] = branch
        if missing := [prefix for prefix in prefixes if prefix not in found]:
            fresh = await read_branches(self.node, missing)
            if len(self._branches) > _MOST_REMEMBERED:
                self._branches.clear()
            self._branches |= {prefix: (branch, now) for prefix, branch in fresh.items()}
            found |= fresh
        return found

    def live_offers(self, branch: Branch) -> list[Offer]:
        """If all are down, they may as well be tried."""
        live = [offer for server, offer in branch.offers.items() if not self._is_down(server)]
        return live or list(branch.offers.values())

    async def servers_of(self, uids: Collection[str], *, is_fresh: bool = False) -> dict[str, list[PeerID]]:
        prefixes = {uid: split_uid(uid)[0] for uid in uids}
        branches = await self.branches(set(prefixes.values()), max_age=0 if is_fresh else _CACHE_SECONDS)
        return {uid: servers_in(branches[prefix], uid) for uid, prefix in prefixes.items()}

    def best(self, uid: str, servers: Sequence[PeerID], favourite: PeerID | None = None) -> PeerID | None:
        """Of those that are up: the favourite, or else one that has not been timed, or else the fastest."""

        def rank(server: PeerID) -> tuple[bool, bool, float]:
            pace, measured_at = self._paces.get((server, uid), (0.0, -math.inf))
            return self._is_down(server), server != favourite, pace if self._now() - measured_at < _PACE_SECONDS else 0

        return min(servers, key=rank, default=None)

    def note_pace(self, server: PeerID, uid: str, rows: int, seconds: float) -> None:
        pace = seconds / (rows + _ROWS_OF_OVERHEAD)
        earlier, measured_at = self._paces.get((server, uid), (pace, -math.inf))
        if self._now() - measured_at < _PACE_SECONDS:
            pace = earlier + _PACE_SMOOTHING * (pace - earlier)
        if len(self._paces) > _MOST_REMEMBERED:
            self._paces.clear()
        self._paces[server, uid] = pace, self._now()

    def note_up(self, server: PeerID) -> None:
        self._down.pop(server, None)

    def note_down(self, server: PeerID) -> None:
        now = self._now()
        self._down = {other: due for other, due in self._down.items() if now - due < _FORGET_SECONDS}
        self._down[server] = now + _PROBE_SECONDS

    def _is_down(self, server: PeerID) -> bool:
        if self._down.get(server, math.inf) <= self._now():
            self._down[server] = math.inf
            self._tasks.spawn(self._probe(server))
        return server in self._down

    async def _probe(self, server: PeerID) -> None:
        with contextlib.suppress(PeerError, NotRunningError, ReferenceError):
            if await (await self.node.host.connect(server)).answers(_PROBE_SECONDS):
                self.note_up(server)
        if server in self._down:
            self.note_down(server)
