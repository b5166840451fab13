"""How a run is found, asked about and stopped from outside, and how the DHT remembers its end."""

import asyncio
import contextlib
import functools
import logging
import zlib
from collections.abc import Collection
from typing import Annotated, NamedTuple

import msgspec

from covey.averaging.membership.directory import read_listings
from covey.averaging.membership.member import Member
from covey.averaging.membership.roster import Roster
from covey.dht import DHTNode
from covey.errors import PeerError, UnknownRunError
from covey.net import Method, PeerID
from covey.net.frames import Message
from covey.run.background.discovery import explain_absence, roster_key
from covey.run.background.records import ANSWER_SECONDS, read_records, record
from covey.run.config import RunConfig
from covey.run.progress import Progress, furthest_first
from covey.run.saves import Save
from covey.run.version import Version, holds_against
from covey.utils.concurrency.tasks import Tasks, first_result

logger = logging.getLogger(__name__)

_REREAD_SECONDS = 60.0
_ASKED_AT_ONCE, _RECORDED_PLACES = 8, 16


class Milestone(NamedTuple):
    """The latest of which the DHT knows: the end of a generation at an epoch, or with -1 its start."""

    generation: int
    epoch: int

    @property
    def is_end(self) -> bool:
        return self.epoch >= 0


class Milestones(NamedTuple):
    """All that the DHT remembers of a run."""

    declared: Milestone = Milestone(0, -1)  # The latest rollback, or stop from outside.
    finals: tuple[Version, ...] = ()  # The states in which peers have ended.

    def merged(self, other: "Milestones") -> "Milestones":
        return Milestones(max(self.declared, other.declared), tuple({*self.finals, *other.finals}))

    def latest(self, live: Collection[Version]) -> Milestone:
        """An end that a small side reached alone is none, while peers with these states train on."""
        ends = [final for final in self.finals if final.is_stopped or holds_against(final, live)]
        best = max(ends, key=lambda final: final.rank, default=None)
        return max(self.declared, Milestone(best.generation, best.epoch)) if best else self.declared


class Overview(Message):
    """A run as one of its peers sees it, itself included."""

    peers: list[tuple[Member, Progress]]

    @property
    def max_epochs(self) -> int | None:
        return self.furthest_first()[0][1].max_epochs if self.peers else None

    def furthest_first(self) -> list[tuple[Member, Progress]]:
        return furthest_first(self.peers, lambda peer: peer[1])


def _describe(run_id: str, member: Member) -> Method[None, Overview]:
    return Method(f"{run_id}/describe/{member.index}", type(None), Overview, is_open=True)


def _end(run_id: str, member: Member) -> Method[int, None]:
    return Method(f"{run_id}/end/{member.index}", Annotated[int, msgspec.Meta(ge=0)], type(None))  # type: ignore[arg-type]


class ControlServer:
    """One peer's end of `look_up` and `announce`."""

    def __init__(self, node: DHTNode, roster: Roster[Progress], config: RunConfig) -> None:
        self.known = Milestones()
        self.stopped = -1  # The latest generation that someone has stopped.
        self._node, self._roster, self._run_id = node, roster, config.run_id
        self._tasks = Tasks()
        node.host.serve(_describe(self._run_id, roster.me), self._describe)
        node.host.serve(_end(self._run_id, roster.me), self._end)
        self._tasks.spawn(self._keep_reading())

    async def aclose(self) -> None:
        for method in (_describe, _end):
            self._node.host.stop_serving(method(self._run_id, self._roster.me))
        await self._tasks.aclose()

    @property
    def milestone(self) -> Milestone:
        return self.known.latest([self._roster.status.version])

    async def read(self) -> Milestone:
        found = await read_milestones(self._node, self._run_id)
        self.known = self.known.merged(found)
        if found.declared.is_end:
            self.stopped = max(self.stopped, found.declared.generation)
        return self.milestone

    async def announce(self, version: Version) -> None:
        """The end, if the version is final; or else the start of its generation."""
        start = Milestone(version.generation, -1)
        self.known = self.known.merged(Milestones(finals=(version,)) if version.is_final else Milestones(start))
        members = [entry.member for entry in self._roster.members.values()]
        await announce(self._node, self._run_id, version if version.is_final else start, members)

    async def tell_of_stop(self, generation: int) -> None:
        await _tell_of_stop(self._node, self._run_id, generation, [e.member for e in self._roster.members.values()])

    async def _describe(self, request: None, caller: PeerID) -> Overview:
        roster = self._roster
        others = [(entry.member, entry.status) for entry in roster.members.values()]
        return Overview([(roster.me, roster.status), *others])

    async def _end(self, generation: int, caller: PeerID) -> None:
        self.stopped = max(self.stopped, generation)

    async def _keep_reading(self) -> None:
        """We may have been cut off when the others were told."""
        while True:
            await asyncio.sleep(_REREAD_SECONDS)
            await self.read()


async def read_milestones(node: DHTNode, run_id: str) -> Milestones:
    return functools.reduce(
        Milestones.merged, await read_records(node, f"{run_id}.milestones", Milestones), Milestones()
    )


async def announce(node: DHTNode, run_id: str, news: Milestone | Version, members: list[Member]) -> None:
    """Record a milestone, or a final state. `members` are told of a stop."""
    subject: tuple[int, ...]
    if isinstance(news, Version):
        value, is_stop = Milestones(finals=(news,)), news.is_stopped
        subject = news.generation, news.samples, is_stop
    else:
        value, is_stop, subject = Milestones(news), news.is_end, news
    telling = _tell_of_stop(node, run_id, news.generation, members if is_stop else [])
    await asyncio.gather(record(node, f"{run_id}.milestones", subject, value), telling)


async def record_save(node: DHTNode, run_id: str, save: Save) -> None:
    """Of the final state. A few places are enough, so peers share the subjects."""
    subject = save.generation, save.is_export, zlib.crc32(save.place.encode()) % _RECORDED_PLACES
    await record(node, f"{run_id}.saves", subject, save)


async def read_saves(node: DHTNode, run_id: str) -> list[Save]:
    return await read_records(node, f"{run_id}.saves", Save)


async def _tell_of_stop(node: DHTNode, run_id: str, generation: int, members: list[Member]) -> None:
    async def tell(member: Member) -> None:
        with contextlib.suppress(PeerError, TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                await (await member.connect(node.host)).call(_end(run_id, member), generation)

    await asyncio.gather(*map(tell, members))


async def look_up(node: DHTNode, run_id: str) -> tuple[Overview | None, Milestone]:
    """Ask whichever peer answers first. Raise `UnknownRunError` if none does, and the DHT knows of no end."""

    async def ask(member: Member) -> Overview:
        async with asyncio.timeout(ANSWER_SECONDS):
            return await (await member.connect(node.host)).call(_describe(run_id, member), None)

    listings, known = await asyncio.gather(read_listings(node, roster_key(run_id)), read_milestones(node, run_id))
    members = [listing.member for listing, _ in sorted(listings, key=lambda listed: -listed[1])]
    for start in range(0, len(members), _ASKED_AT_ONCE):
        with contextlib.suppress(PeerError, TimeoutError):
            overview = await first_result(map(ask, members[start : start + _ASKED_AT_ONCE]), discard=bool)
            return overview, known.latest([own.version for _, own in overview.furthest_first()[:1]])
    if not (milestone := known.latest([])).is_end:
        raise UnknownRunError(await explain_absence(node, run_id, len(members)))
    return None, milestone
