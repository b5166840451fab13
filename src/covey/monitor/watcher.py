"""Finds a run's peers, and asks each for its report, again and again."""

import asyncio
import dataclasses
import math
import secrets
from collections.abc import Callable

from covey.averaging.membership.directory import read_listings
from covey.averaging.membership.member import Member
from covey.dht import DHTNode
from covey.errors import PeerError, ProtocolError, RemoteError
from covey.monitor.history import RunHistory
from covey.net import PeerID
from covey.run.background.control import Overview, read_milestones, read_saves
from covey.run.background.discovery import other_runs, roster_key
from covey.run.background.telemetry import StatusReport, StatusRequest, request_status
from covey.run.progress import Progress
from covey.utils.concurrency.tasks import Tasks
from covey.utils.text import describe

_ANSWER_SECONDS, _SILENT_SECONDS = 15.0, 4.0
_REREAD_SECONDS, _DETOUR_SECONDS = 5.0, 1.5
_MISSES = 2  # The first gives the others time to say whether it took its leave.


@dataclasses.dataclass
class _Source:
    member: Member
    via: Member
    serial: int | None = None
    misses: int = 0
    asking: asyncio.Task[None] | None = None
    owes_since: float | None = None  # An answer.
    asked_at: float = 0.0
    hearsay: Progress | None = None


class Watcher:
    """`keeps` says whether peers should await this monitor at the run's end."""

    def __init__(self, node: DHTNode, run_id: str, history: RunHistory, keeps: Callable[[], bool]) -> None:
        self._node, self._run_id, self._history, self._keeps = node, run_id, history, keeps
        self._now = asyncio.get_running_loop().time
        self._sources: dict[PeerID, _Source] = {}
        self._versions: dict[PeerID, float] = {}  # Of the listings. A peer that is gone stays listed for a while.
        self._unreached: set[PeerID] = set()
        self._tasks, self._read_at = Tasks(), -math.inf
        self._reading: asyncio.Task[None] | None = None

    async def aclose(self) -> None:
        await self._tasks.aclose()

    def member(self, id_: str) -> Member | None:
        return next((source.member for key, source in self._sources.items() if str(key) == id_), None)

    async def poll_all(self, overview: Overview | None) -> None:
        """For one look at a run: until all have answered, or count as silent. The second turn is for clients."""
        for member, progress in overview.peers if overview else ():
            if not member.is_client:
                self._meet(member, member)
                self._sources[member.id].hearsay = progress
        await self._read_the_dht()
        for _ in range(2):
            unasked = [source for source in self._sources.values() if source.asking is None]
            await self._ask_all(unasked, _SILENT_SECONDS)

    async def poll(self, patience: float) -> None:
        """Whoever takes longer than `patience` answers in the background, and holds up nobody."""
        is_due = self._now() >= self._read_at + _REREAD_SECONDS or not self._sources
        if is_due and (self._reading is None or self._reading.done()):
            is_first, self._reading = self._reading is None, self._tasks.spawn(self._read_the_dht())
            await asyncio.wait([self._reading], timeout=_ANSWER_SECONDS if is_first else patience / 2)
        idle = [source for source in self._sources.values() if source.asking is None or source.asking.done()]
        await self._ask_all(idle, patience / 2)

    async def _ask_all(self, sources: list[_Source], patience: float) -> None:
        for source in sources:
            self._begin_asking(source)
        if asking := [source.asking for source in sources if source.asking]:
            await asyncio.wait(asking, timeout=patience)
        for id_, source in self._sources.items():
            if source.owes_since is not None and self._now() - source.owes_since >= _SILENT_SECONDS:
                self._history.miss(str(id_), StatusReport.by_hearsay(source.hearsay) if source.hearsay else None)

    def _begin_asking(self, source: _Source) -> None:
        source.asked_at = self._now()
        source.owes_since = source.asked_at if source.owes_since is None else source.owes_since
        source.asking = self._tasks.spawn(self._ask(source))

    async def _read_the_dht(self) -> None:
        self._read_at, node = self._now(), self._node
        listings = (await read_listings(node, roster_key(self._run_id)))[: node.host.limits.members]
        for listing, version in listings:
            if version != self._versions.get(listing.member.id) and not listing.member.is_client:
                self._meet(listing.member, listing.member)
        if node.initial_peers and not node.protocol.table:
            self._history.note("warning", "No node of the swarm answers. Waiting for one to come back")
        self._versions = {listing.member.id: version for listing, version in listings}
        self._unreached &= self._versions.keys()
        self._history.reach(milestones := await read_milestones(node, self._run_id))
        for save in await read_saves(node, self._run_id) if milestones.finals or milestones.declared.is_end else ():
            self._history.saves.add(save, None)
        self._history.other_runs = await other_runs(node, self._run_id)

    def _meet(self, member: Member, via: Member) -> None:
        if source := self._sources.get(member.id):
            source.member, source.via = member, via
            is_overdue = self._now() > source.asked_at + _DETOUR_SECONDS
            if member.is_client and is_overdue and source.asking and source.asking.cancel():
                self._begin_asking(source)  # The peer that was to pass the question on may be the frozen one.
        elif len(self._sources) < self._node.host.limits.members:
            self._sources[member.id] = _Source(member, via)

    async def _ask(self, source: _Source) -> None:
        member, id_ = source.member, str(source.member.id)
        request = StatusRequest(member, secrets.token_bytes(16), source.serial, self._keeps() and not member.is_client)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                report = await request_status(self._node.host, self._run_id, request, source.via)
        except ProtocolError as error:
            self._history.note("warning", f"Ignored a malformed report of {self._history.name_of(id_)}: {error}")
            source.serial = source.owes_since = None
        except (PeerError, TimeoutError) as error:
            await self._miss(source, error)
        else:
            source.misses, source.owes_since = 0, None
            source.serial = report.entries[-1].serial if report.entries else source.serial or 0
            link = self._node.host.link_to(member.contact.peer_id)
            self._history.hear(id_, report, link.route.far_end.host if link and link.route.far_end else "")
            self._unreached.discard(member.id)
            if report.progress.population > len(self._sources):
                self._read_at = -math.inf
            for client in report.clients if not member.is_client else ():
                if client.is_client:
                    self._meet(client, member)

    async def _miss(self, source: _Source, error: PeerError | TimeoutError) -> None:
        source.misses, source.serial, id_ = source.misses + 1, None, source.member.id
        if source.misses < _MISSES:
            return
        self._history.reach(await read_milestones(self._node, self._run_id))
        del self._sources[id_]
        is_in_swarm, history = isinstance(error, RemoteError), self._history
        history.lose(str(id_), "it is no longer in the run" if is_in_swarm else "it does not answer")
        if id_ in self._unreached and not is_in_swarm:  # It has renewed its listing since, so it lives.
            history.note("warning", f"This monitor cannot reach {history.name_of(str(id_))}. {describe(error)}")
        self._unreached.add(id_)
