"""How a run is found, asked about and stopped from outside, and how the DHT remembers its end. No torch here."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec

from covey.averaging.directory import read_listings
from covey.averaging.member import Member
from covey.averaging.roster import Roster
from covey.dht import DHTNode
from covey.errors import PeerError, UnknownRunError
from covey.net import Method, PeerID
from covey.net.frames import Count, Message
from covey.optim.progress import Progress, Stamp
from covey.utils.tasks import Tasks, first_result

logger = logging.getLogger(__name__)

_RECORD_SECONDS = 365 * 86400.0
_REREAD_SECONDS = 60.0
_ANSWER_SECONDS = 10.0
_ASKED_AT_ONCE = 8


class Milestone(NamedTuple):
    """The latest of which the DHT knows: the end of a generation at an epoch, or with -1 its start."""

    generation: int
    epoch: int

    @property
    def is_end(self) -> bool:
        return self.epoch >= 0


class Overview(Message):
    """A run as one of its peers sees it, itself included."""

    peers: list[tuple[Member, Progress]]
    max_epochs: Count | None

    def furthest_first(self) -> list[tuple[Member, Progress]]:
        return sorted(self.peers, key=lambda peer: peer[1].stamp.rank, reverse=True)


def _describe(run_id: str, member: Member) -> Method[None, Overview]:
    return Method(f"{run_id}/describe/{member.index}", type(None), Overview)


def _end(run_id: str, member: Member) -> Method[int, None]:
    return Method(f"{run_id}/end/{member.index}", Annotated[int, msgspec.Meta(ge=0)], type(None))  # type: ignore[arg-type]


class FrontDesk:
    """One peer's. Make it on the loop. `hear` gets each generation that has ended."""

    def __init__(
        self, node: DHTNode, roster: Roster[Progress], run_id: str, max_epochs: int | None, hear: Callable[[int], None]
    ) -> None:
        self.milestone = Milestone(0, -1)
        self._node, self._roster, self._run_id, self._max_epochs, self._hear = node, roster, run_id, max_epochs, hear
        self._tasks = Tasks()
        node.host.serve(_describe(run_id, roster.me), self._describe)
        node.host.serve(_end(run_id, roster.me), self._end)
        self._tasks.spawn(self._keep_reading())

    async def aclose(self) -> None:
        for method in (_describe, _end):
            self._node.host.stop_serving(method(self._run_id, self._roster.me))
        await self._tasks.aclose()

    async def read(self) -> Milestone:
        self.milestone = max(self.milestone, await read_milestone(self._node, self._run_id))
        if self.milestone.is_end:
            self._hear(self.milestone.generation)
        return self.milestone

    async def announce(self, stamp: Stamp) -> None:
        """The end, if the stamp is final; or else the start of its generation."""
        milestone = Milestone(stamp.generation, stamp.epoch if stamp.is_final else -1)
        self.milestone = max(self.milestone, milestone)
        members = [entry.member for entry in self._roster.members.values()] if stamp.is_final else []
        await proclaim(self._node, self._run_id, self.milestone, members)

    async def _describe(self, request: None, caller: PeerID) -> Overview:
        roster = self._roster
        others = [(entry.member, entry.status) for entry in roster.members.values()]
        return Overview([(roster.me, roster.status), *others], self._max_epochs)

    async def _end(self, generation: int, caller: PeerID) -> None:
        self._hear(generation)

    async def _keep_reading(self) -> None:
        """We may have been cut off when the others were told."""
        while True:
            await asyncio.sleep(_REREAD_SECONDS)
            await self.read()


async def read_milestone(node: DHTNode, run_id: str) -> Milestone:
    found = await node.get(f"{run_id}.milestones", latest=True)
    subkeys = found.value if found and isinstance(found.value, dict) else ()
    pairs = [key for key in subkeys if isinstance(key, tuple) and list(map(type, key)) == [int, int]]
    return Milestone(*max([(0, -1), *pairs]))


async def proclaim(node: DHTNode, run_id: str, milestone: Milestone, members: list[Member]) -> None:
    """Every node that we know gets the record, since any of them may be the last. `members` are told of an end."""

    async def tell(member: Member) -> None:
        with contextlib.suppress(PeerError):
            await (await member.connect(node.host)).call(_end(run_id, member), milestone.generation)

    expiration = node.wall_clock() + _RECORD_SECONDS
    storing = node.store(f"{run_id}.milestones", None, expiration, subkey=tuple(milestone), everywhere=True)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            await asyncio.gather(storing, *map(tell, members if milestone.is_end else ()))


async def look_up(node: DHTNode, run_id: str) -> tuple[Overview | None, Milestone]:
    """Ask whichever peer answers first. Raise `UnknownRunError` if none does, and the DHT knows of no end."""

    async def ask(member: Member) -> Overview:
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await (await member.connect(node.host)).call(_describe(run_id, member), None)

    listings, milestone = await asyncio.gather(read_listings(node, f"{run_id}_progress"), read_milestone(node, run_id))
    members = [listing.member for listing, _ in sorted(listings, key=lambda listed: -listed[1])]
    for start in range(0, len(members), _ASKED_AT_ONCE):
        with contextlib.suppress(PeerError, TimeoutError):
            return await first_result(map(ask, members[start : start + _ASKED_AT_ONCE]), discard=bool), milestone
    if not milestone.is_end:
        gone = f"none of its {len(members)} listed peers answers" if members else "check run_id and initial_peers"
        raise UnknownRunError(f"this swarm has no live run named '{run_id}': {gone}")
    return None, milestone
