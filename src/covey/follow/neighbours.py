"""The few other followers with which one exchanges news and blocks. A lost or slow one is replaced."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from covey.errors import AddressError, PeerError
from covey.follow.messages import Door, Has, Stamp, name_of, piece_method
from covey.follow.suppliers import Supplier
from covey.net import Host, Method, PeerID, Stream
from covey.net.links.link import Link
from covey.utils.concurrency.tasks import Signal, Tasks

logger = logging.getLogger(__name__)

_WANTED, _MOST = 4, 16
_NEWS_GAP_SECONDS = 0.01
_REMEMBERED_RELEASES, _REMEMBERED_DOORS = 2, 32


def _greeting(nonce: bytes) -> Method[Has, Has]:
    return Method(f"{name_of(nonce)}/news", Has, Has, is_open=True)


class Neighbour(Supplier):
    def __init__(self, link: Link, news: Has) -> None:
        super().__init__(link, piece_method(name_of(news.nonce)))
        self.nonce, self.is_distrusted = news.nonce, False
        self.blocks: dict[Stamp, int] = {}  # One that has moved on still has much of the release before.
        self.hear(news)

    def hear(self, news: Has) -> None:
        self.news, self.blocks[news.stamp] = news, int.from_bytes(news.blocks)
        if len(self.blocks) > _REMEMBERED_RELEASES:
            del self.blocks[next(iter(self.blocks))]


class Neighbours:
    """`describe` gives our own news, and `changed` fires on any of theirs."""

    def __init__(self, host: Host, nonce: bytes, describe: Callable[[], Has], changed: Signal) -> None:
        self.members: list[Neighbour] = []
        self._host, self._nonce, self._describe, self._changed = host, nonce, describe, changed
        self._doors: list[Door] = []
        self._dialling: set[bytes] = set()
        self._distrusted: set[PeerID] = set()
        self._own_news, self._tasks = Signal(), Tasks()
        host.serve_stream(_greeting(nonce), self._welcome)

    async def aclose(self) -> None:
        self._host.stop_serving(_greeting(self._nonce))
        self._doors.clear()
        await self._tasks.aclose()

    @property
    def is_alone(self) -> bool:
        return not (self.members or self._dialling)

    def announce(self) -> None:
        self._own_news.notify()

    def learn(self, doors: list[Door]) -> None:
        """The best first."""
        self._doors = list(dict.fromkeys([*(door for door in doors if door.addresses), *self._doors]))
        del self._doors[_REMEMBERED_DOORS:]
        self._top_up()

    def distrust(self, neighbour: Neighbour, error: Exception) -> None:
        logger.warning("This follower takes nothing more from peer %s, since %s", neighbour.link.peer_id, error)
        self._distrusted.add(neighbour.link.peer_id)
        neighbour.is_distrusted = True
        self._remove(neighbour)

    def _top_up(self) -> None:
        ours = self._describe().stamp
        useful = sum(not each.is_slow and (each.news.prefetches or each.news.stamp == ours) for each in self.members)
        while self._doors and len(self._dialling) < min(_WANTED - useful, _MOST - len(self.members)):
            door = self._doors.pop(0)
            if door.nonce not in {self._nonce, *self._dialling, *(each.nonce for each in self.members)}:
                self._dialling.add(door.nonce)
                self._tasks.spawn(self._visit(door))

    async def _visit(self, door: Door) -> None:
        try:
            with contextlib.suppress(PeerError, AddressError):
                link = await self._host.connect(PeerID(door.peer), door.addresses)
                async with link.stream(_greeting(door.nonce)) as stream:
                    await self._talk(stream)
        finally:
            self._dialling.discard(door.nonce)
            self._top_up()
            self._changed.notify()

    async def _welcome(self, stream: Stream[Has, Has]) -> None:
        if len(self.members) < _MOST:
            talk = self._tasks.spawn(self._talk(stream))
            try:
                await asyncio.wait([talk])
            finally:
                talk.cancel()

    async def _talk(self, stream: Stream[Has, Has]) -> None:
        if stream.peer_id in self._distrusted:
            return
        with contextlib.suppress(PeerError), contextlib.ExitStack() as at_the_end:
            at_the_end.callback(self._tasks.spawn(self._keep_telling(stream)).cancel)
            self.members.append(neighbour := Neighbour(Link.of(stream), await stream.receive()))
            at_the_end.callback(self._remove, neighbour)
            self._dialling.discard(neighbour.nonce)
            self._changed.notify()
            async for news in stream:
                if neighbour.is_distrusted:
                    return
                neighbour.hear(news)
                self._changed.notify()

    async def _keep_telling(self, stream: Stream[Has, Has]) -> None:
        with contextlib.suppress(PeerError):
            while True:
                await stream.send(told := self._describe())
                await asyncio.sleep(_NEWS_GAP_SECONDS)
                while self._describe() == told:
                    await self._own_news.wait()

    def _remove(self, neighbour: Neighbour) -> None:
        if neighbour in self.members:
            self.members.remove(neighbour)
            self._top_up()
            self._changed.notify()
