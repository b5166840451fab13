"""Joining the DHT, and staying in it through churn and partitions."""

import asyncio
import logging
from collections.abc import Sequence

from covey.dht.protocol import FIND, PING, DHTProtocol
from covey.dht.traversal import Traversal
from covey.errors import IdentityInUseError, PeerError
from covey.net import Host, Multiaddr
from covey.net.linking import DIAL_SECONDS, most_telling
from covey.utils.tasks import Signal, Tasks

logger = logging.getLogger(__name__)

_UPKEEP_SECONDS = 1.0
_PROBES_PER_UPKEEP = 4
_REFRESH_SECONDS = 60.0
_LONELY_REFRESH_SECONDS = 5.0


class Membership:
    """Keeps a node's routing table full and fresh."""

    def __init__(
        self,
        host: Host,
        protocol: DHTProtocol,
        tasks: Tasks,
        initial_peers: Sequence[Multiaddr],
        *,
        width: int,
        parallelism: int,
    ) -> None:
        self._host, self._protocol, self._tasks = host, protocol, tasks
        self._initial_peers, self._width, self._parallelism = initial_peers, width, parallelism

    async def join(self, *, must_succeed: bool) -> None:
        """Enter through whichever initial peer answers first, and meet our neighbours."""
        errors = await self._greet_initial_peers()
        await self._explore([self._protocol.node_id], self._width)
        if twin := self._protocol.twin:
            raise twin
        if errors and not self._protocol.table:
            message = "could not reach any of the initial peers: " + "; ".join(map(str, errors))
            if must_succeed:
                raise most_telling(errors)(f"{message}. Check the addresses, and that a peer runs there")
            logger.warning("Starting alone, and trying again later: %s", message)
        self._tasks.spawn(self._keep_up())

    async def _greet_initial_peers(self) -> list[PeerError]:
        """Return as soon as one has answered, or all have failed."""
        errors: list[PeerError] = []
        answered: list[Multiaddr] = []
        ended = Signal()

        async def greet(address: Multiaddr) -> None:
            try:
                link = await self._host.dial(address)
                if link.peer_id != self._host.peer_id:  # Peers often share one list, themselves included.
                    async with asyncio.timeout(DIAL_SECONDS):
                        await link.call(FIND, PING)
                    self._protocol.saw(link)
                    answered.append(address)
            except TimeoutError:
                errors.append(PeerError(f"{address}: it does not answer DHT requests"))
            except PeerError as error:
                errors.append(error)
                if isinstance(error, IdentityInUseError):
                    self._protocol.twin = error

        greetings = [self._tasks.spawn(greet(address)) for address in self._initial_peers]
        for greeting in greetings:
            greeting.add_done_callback(lambda _: ended.notify())
        await ended.until(lambda: answered or all(greeting.done() for greeting in greetings))
        return errors

    async def _explore(self, targets: list[int], width: int) -> None:
        await Traversal(self._protocol, targets, width=width, parallelism=self._parallelism).run(self._tasks)

    async def _refresh(self) -> None:
        """Look up a random point in each bucket that has room."""
        own_id, rng = self._protocol.node_id, self._host.rng
        points = [own_id ^ rng.randrange(1 << bit - 1, 1 << bit) for bit in self._protocol.table.sparse_bits()]
        await self._explore(points, self._parallelism)  # A few nodes in a far bucket are enough to route through.

    async def _keep_up(self) -> None:
        protocol, now = self._protocol, asyncio.get_running_loop().time
        if len(protocol.table) >= self._width:  # With fewer, the first lookup has met everyone.
            await self._refresh()
        refreshed_at = now()
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            for contact in protocol.backoff.take_due(now(), _PROBES_PER_UPKEEP, may_forget=bool(protocol.table)):
                protocol.probe(contact)
            is_due = now() - refreshed_at > (_REFRESH_SECONDS if protocol.table else _LONELY_REFRESH_SECONDS)
            if is_due:
                self._tasks.spawn(self._greet_initial_peers())
            if is_due or protocol.reunited:
                protocol.reunited = False
                await self._explore([protocol.node_id], self._width)
                await self._refresh()
                refreshed_at = now()
