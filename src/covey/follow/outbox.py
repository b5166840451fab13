"""A worker's end of the queue of rollouts."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable

from covey.averaging.membership.directory import read_listings
from covey.averaging.membership.member import Member
from covey.dht import DHTNode
from covey.errors import PeerError
from covey.follow.rollouts import Borrow, Item, Loan, Stock, borrow_method, claim_method, queues_key, stock_method
from covey.net import PeerID
from covey.utils.concurrency.tasks import Signal, Tasks

logger = logging.getLogger(__name__)

_FIRST_READ_GAP, _LONGEST_READ_GAP = 0.1, 3.0
_NEWS_GAP_SECONDS, _CHECK_SECONDS, _WARNING_SECONDS = 0.002, 0.25, 30.0


class Outbox:
    def __init__(self, node: DHTNode, run_id: str, nonce: bytes, capacity: int) -> None:
        self._node, self._host, self._run_id, self._nonce, self._capacity = node, node.host, run_id, nonce, capacity
        self._items: dict[int, tuple[Item, set[PeerID]]] = {}  # Each with the queues that have a copy.
        self._queues: set[PeerID] = set()
        self._serials, self._number, self._is_leaving = itertools.count(), 0, False
        self._changed, self._tasks, self._now = Signal(), Tasks(), asyncio.get_running_loop().time
        self._host.serve(borrow_method(nonce), self._lend)
        self._host.serve(claim_method(nonce), self._grant)
        self._tasks.spawn(self._keep_finding())

    async def aclose(self, patience: float) -> None:
        """The trainers first get this long to take what is left."""
        self._is_leaving = True
        self._note_change()
        if not await self._changed.until(lambda: not self._items, patience) and patience:
            logger.warning("This worker leaves with %d rollouts that no trainer has taken", len(self._items))
        for method in (borrow_method, claim_method):
            self._host.stop_serving(method(self._nonce))
        await self._tasks.aclose()

    async def put(self, item: Item, is_wanted: Callable[[], bool]) -> bool:
        """Wait for room, and return False if it is no longer wanted by then."""
        warn_at = self._now() + _WARNING_SECONDS
        while is_wanted():
            if await self._changed.until(lambda: len(self._items) < self._capacity, _CHECK_SECONDS):
                item.serial = next(self._serials)
                self._items[item.serial] = item, set()
                self._note_change()
                return True
            if not self._queues and self._now() > warn_at:
                warn_at += 10 * _WARNING_SECONDS
                logger.warning("No trainer of run '%s' takes rollouts. Has any called opt.rollouts()?", self._run_id)
        return False

    def _note_change(self) -> None:
        self._number += 1
        self._changed.notify()

    def _stock(self) -> Stock:
        lent = sum(bool(borrowers) for _, borrowers in self._items.values())
        return Stock(self._nonce, self._number, len(self._items) - lent, lent, self._is_leaving)

    async def _lend(self, request: Borrow, caller: PeerID) -> Loan:
        least, count = (request.generation, request.least_epoch), len(self._items)
        self._items = {key: own for key, own in self._items.items() if (own[0].generation, own[0].epoch) >= least}
        stale, oversized = count - len(self._items), self._drop_larger_than(request.most_bytes, caller)
        queue, free = PeerID(request.queue), [own for own in self._items.values() if not own[1]]
        shared = [own for own in self._items.values() if request.is_hungry and queue not in own[1]]
        item, borrowers = next(iter(free + shared), (None, set()))
        borrowers.add(queue)
        self._note_change()
        return Loan(item, stale, oversized, self._stock())

    def _drop_larger_than(self, most: int, trainer: PeerID) -> int:
        """Sending one would end the link, and it would be the first to be sent again."""
        oversized = [item for item, _ in self._items.values() if item.nbytes > most]
        for item in oversized:
            del self._items[item.serial]
            logger.warning(
                "Dropped a rollout of %s bytes, since trainer %s takes at most %s (Limits.message_bytes)",
                f"{item.nbytes:,}",
                trainer,
                f"{most:,}",
            )
        return len(oversized)

    async def _grant(self, serial: int, caller: PeerID) -> bool:
        is_granted = self._items.pop(serial, None) is not None
        self._note_change()
        return is_granted

    async def _keep_finding(self) -> None:
        gap = _FIRST_READ_GAP
        while True:
            for listing, _ in await read_listings(self._node, queues_key(self._run_id)):
                if listing.priority is not None and listing.member.id not in self._queues:
                    self._queues.add(listing.member.id)
                    self._tasks.spawn(self._serve(listing.member))
            await asyncio.sleep(gap)
            gap = min(2 * gap, _LONGEST_READ_GAP)

    async def _serve(self, queue: Member) -> None:
        """When the queue goes, what it has borrowed is free again."""
        try:
            with contextlib.suppress(PeerError), contextlib.ExitStack() as at_the_end:
                async with (await queue.connect(self._host)).stream(stock_method(self._run_id, queue)) as stream:

                    async def keep_telling() -> None:
                        with contextlib.suppress(PeerError):
                            while True:
                                await stream.send(told := self._stock())
                                await asyncio.sleep(_NEWS_GAP_SECONDS)
                                while self._number == told.number:
                                    await self._changed.wait()

                    at_the_end.callback(self._tasks.spawn(keep_telling()).cancel)
                    await anext(stream, None)
        finally:
            self._queues.discard(queue.id)
            for _, borrowers in self._items.values():
                borrowers.discard(queue.id)
            self._note_change()
