"""Who offers state under a prefix, and how much it is worth."""

import asyncio
import contextlib
import itertools

from covey.averaging.membership.directory import Directory
from covey.averaging.membership.member import Member
from covey.dht import DHTNode
from covey.utils.concurrency.tasks import Tasks

_PERIODS_LISTED = 2.5


class DonorList:
    """Keeps our entry in the DHT fresh, and reads the others'."""

    def __init__(self, node: DHTNode, prefix: str, me: Member, *, period: float, least_gap: float) -> None:
        self._directory = Directory(node, f"{prefix}.donors", me)
        self._me, self._rng, self._period, self._least_gap = me, node.host.rng, period, least_gap
        self._priority: float | None = None
        self._changed = asyncio.Event()
        self._tasks = Tasks()

    async def start(self, priority: float | None) -> None:
        self._priority = priority
        if priority is not None:
            await self._directory.write(_PERIODS_LISTED * self._period, priority)
        self._tasks.spawn(self._keep_listed())

    def offer(self, priority: float | None) -> None:
        """Change our priority. None withdraws the offer."""
        if priority != self._priority:
            self._priority = priority
            self._changed.set()

    def close(self) -> None:
        self._tasks.cancel()

    async def others(self) -> list[list[Member]]:
        """The other donors in tiers, by descending priority, each tier shuffled."""
        offers = [
            (listing.priority, listing.member)
            for listing, _ in await self._directory.read()
            if listing.priority is not None and listing.member.id != self._me.id
        ]
        self._rng.shuffle(offers)
        offers.sort(key=lambda offer: -offer[0])
        return [[member for _, member in tier] for _, tier in itertools.groupby(offers, key=lambda offer: offer[0])]

    async def _keep_listed(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if self._priority is None else self._period):
                    await self._changed.wait()
            self._changed.clear()
            await self._directory.write(_PERIODS_LISTED * self._period, self._priority)
            await asyncio.sleep(self._least_gap)
