"""A trainer's end of the queue of rollouts."""

import asyncio
import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Self

import msgspec

from covey.averaging.membership.directory import Directory
from covey.averaging.membership.member import discharge, enlist
from covey.dht import DHTNode
from covey.errors import PeerError, ProtocolError
from covey.follow.rollouts import (
    Borrow,
    Item,
    Stock,
    borrow_method,
    claim_method,
    most_item_bytes,
    queues_key,
    stock_method,
)
from covey.net import PeerID, Stream
from covey.net.links.link import Link
from covey.run.audience import QueueStatus
from covey.run.membership import Membership
from covey.run.service import Waiter
from covey.run.version import Version
from covey.utils.concurrency.tasks import Signal, Tasks

_LISTING_SECONDS = 30.0
_TAKEN_FOR_EACH_EARLY_CLAIM = 8


@dataclasses.dataclass(eq=False)
class _Worker:
    link: Link
    stock: Stock
    borrowing: int = 0
    exhausted_at: int = -1  # The number of the news as of which it had nothing for us.

    def hear(self, stock: Stock) -> None:
        self.stock = max(self.stock, stock, key=lambda each: each.number)


@dataclasses.dataclass(eq=False)
class _Copy:
    item: Item
    worker: _Worker
    is_claimed: bool = False
    is_ours: bool = False


class Inbox:
    """It holds at most `capacity` items. `counts` has those that were taken or dropped."""

    @classmethod
    async def start(cls, service: Waiter, max_age: int, capacity: int) -> Self:
        if service.node.host.client_mode:
            raise ValueError("workers must dial a trainer to send it rollouts, so its DHT cannot be in client mode")
        if service.telemetry.report_queue():
            raise RuntimeError("this trainer already has a queue of rollouts")
        inbox = cls(service.node, service.membership, max_age, capacity)
        service.resources.push_async_callback(inbox.aclose)
        service.telemetry.report_queue = inbox.report
        inbox._tasks.spawn(inbox.keep_listed())
        return inbox

    def __init__(self, node: DHTNode, membership: Membership, max_age: int, capacity: int) -> None:
        self.counts = QueueStatus()
        self._host, self._membership, self._max_age, self._capacity = node.host, membership, max_age, capacity
        self._key = queues_key(membership.config.run_id)
        self._me = enlist(node.host, self._key, client_mode=None)
        self._directory, self._method = (
            Directory(node, self._key, self._me),
            stock_method(membership.config.run_id, self._me),
        )
        self._workers: list[_Worker] = []  # In the order of their turns.
        self._copies: list[_Copy] = []
        self._changed, self._tasks, self._now = Signal(), Tasks(), asyncio.get_running_loop().time
        self._takers = self._streak = 0
        self._taken_at = -math.inf
        node.host.serve_stream(self._method, self._welcome)

    async def aclose(self) -> None:
        self._host.stop_serving(self._method)
        self._workers, self._copies, self._capacity = [], [], 0
        await self._tasks.aclose()
        self._changed.notify()
        discharge(self._host, self._key, self._me)

    def report(self) -> QueueStatus:
        waiting = sum(each.stock.waiting + each.stock.lent for each in self._workers)
        ours = sum(copy.is_ours for copy in self._copies)
        return msgspec.structs.replace(self.counts, workers=len(self._workers), at_workers=waiting, claimed=ours)

    @property
    def is_empty(self) -> bool:
        """Whether no item is here, or on its way."""
        return not (self._copies or any(each.borrowing for each in self._workers))

    def is_fresh(self, item: Item) -> bool:
        """One from beyond all trainers, as after their restart from an older checkpoint, would not age."""

        def has_reached(version: Version) -> bool:
            return (item.generation, item.epoch - 1) <= (version.generation, version.epoch)

        is_known = has_reached(self._membership.version) or any(map(has_reached, self._membership.versions()))
        return is_known and (item.generation, item.epoch) >= self._least()

    async def count_stale(self, count: int) -> None:
        self.counts.stale += count

    async def take(self, timeout: float, unless: Callable[[], bool] = bool) -> tuple[Item, PeerID] | None:
        """It waits no longer once news from a worker or a trainer has made `unless` hold."""
        self._streak = self._streak + 1 if self._now() - self._taken_at < self._round_trip() else 0
        self._takers += 1
        try:
            self._advance()
            with self._membership.roster.changed.listening(self._changed.notify):
                await self._changed.until(lambda: self._ready() or unless(), timeout)
            if not (copy := self._ready()):
                return None
            self._copies.remove(copy)
            self._taken_at = self._now()
            return copy.item, copy.worker.link.peer_id
        finally:
            self._takers -= 1
            self._advance()

    def _ready(self) -> _Copy | None:
        return next((copy for copy in self._copies if copy.is_ours and self.is_fresh(copy.item)), None)

    def _least(self) -> tuple[int, int]:
        version = self._membership.version
        return version.generation, max(version.epoch - self._max_age, 0)

    def _round_trip(self) -> float:
        return max((copy.worker.link.liveness.round_trip for copy in self._copies[:1]), default=0.0)

    def _advance(self) -> None:
        """Claim what is about to be taken, and borrow while there is room."""
        stale = [copy for copy in self._copies if not self.is_fresh(copy.item)]
        self._copies = [copy for copy in self._copies if not (copy.is_ours and copy in stale)]
        self.counts.stale += sum(copy.is_ours for copy in stale)
        fresh = sorted((copy for copy in self._copies if copy not in stale), key=lambda copy: not copy.is_claimed)
        # What we have claimed dies with us. So only a program that would wait for each claim has some made early.
        early = min(self._streak // _TAKEN_FOR_EACH_EARLY_CLAIM, int(1000 * self._round_trip()), self._capacity // 2)
        leaving = [copy for copy in fresh if copy.worker.stock.is_leaving]
        for copy in [*stale, *fresh[: self._takers + early], *leaving]:
            if not copy.is_claimed:
                copy.is_claimed = True
                self._tasks.spawn(self._claim(copy))
        while (borrowing := sum(each.borrowing for each in self._workers)) + len(self._copies) < self._capacity:
            is_hungry = self._takers > len(fresh) + borrowing
            if not (worker := next((each for each in self._workers if _has_any(each, is_hungry)), None)):
                break
            worker.borrowing += 1
            self._workers.remove(worker)
            self._workers.append(worker)
            self._tasks.spawn(self._borrow(worker, is_hungry))
        self._changed.notify()

    async def _borrow(self, worker: _Worker, is_hungry: bool) -> None:
        try:
            request = Borrow(self._me.id.to_bytes(), *self._least(), most_item_bytes(self._host.limits), is_hungry)
            loan = await worker.link.call(borrow_method(worker.stock.nonce), request)
            worker.hear(loan.stock)
            self.counts.stale += loan.stale
            self.counts.malformed += loan.oversized
            if loan.item and worker in self._workers:
                self._copies.append(_Copy(loan.item, worker))
            elif not loan.item:
                worker.exhausted_at = loan.stock.number
        except PeerError as error:
            self.counts.malformed += isinstance(error, ProtocolError)
            worker.exhausted_at = worker.stock.number
        worker.borrowing -= 1
        self._advance()

    async def _claim(self, copy: _Copy) -> None:
        with contextlib.suppress(PeerError):
            copy.is_ours = await copy.worker.link.call(claim_method(copy.worker.stock.nonce), copy.item.serial)
        if not copy.is_ours and copy in self._copies:
            self._copies.remove(copy)
        self._advance()

    async def _welcome(self, stream: Stream[Stock, None]) -> None:
        listening = self._tasks.spawn(self._listen(stream))
        try:
            await asyncio.wait([listening])
        finally:
            listening.cancel()

    async def _listen(self, stream: Stream[Stock, None]) -> None:
        with contextlib.suppress(PeerError):
            self._workers.append(worker := _Worker(Link.of(stream), await stream.receive()))
            try:
                self._advance()
                async for stock in stream:
                    worker.hear(stock)
                    self._advance()
            finally:
                self._workers = [each for each in self._workers if each is not worker]
                self._copies = [copy for copy in self._copies if copy.worker is not worker or copy.is_claimed]
                self._advance()

    async def keep_listed(self) -> None:
        while True:
            await self._directory.write(_LISTING_SECONDS)
            await asyncio.sleep(_LISTING_SECONDS / 3)


def _has_any(worker: _Worker, is_hungry: bool) -> bool:
    stock = worker.stock
    return stock.number > worker.exhausted_at and stock.waiting + is_hungry * stock.lent > worker.borrowing
