"""Joining the DHT, and staying in it through churn and partitions."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path

from covey.dht.protocol import FIND, PING, DHTProtocol
from covey.dht.routing import Contact
from covey.dht.traversal import Traversal
from covey.errors import IdentityInUseError, PeerError, UnreachableError
from covey.net import Host, Multiaddr, PeerID
from covey.net.links.link import Link
from covey.net.links.linking import DIAL_SECONDS
from covey.net.transport import most_telling
from covey.utils.concurrency.tasks import Signal, Tasks

logger = logging.getLogger(__name__)

_UPKEEP_SECONDS = 1.0
_FIRST_DIAL_GAP = 0.25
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
        self._remembered: Mapping[PeerID, Sequence[str]] = {}

    async def join(self, *, must_succeed: bool, patience: float = 0.0, peers_path: Path | None = None) -> None:
        """Enter through whichever peer answers first, within `patience` seconds, and meet our neighbours."""
        if peers_path:
            self._host.known_peers.load(peers_path)
            self._remembered = self._host.known_peers.dialable()
        errors = await self._dial_initial_peers(patience)
        await self._explore([self._protocol.node_id], self._width)
        if twin := self._protocol.twin:
            raise twin
        if errors and not self._protocol.table:
            message = "could not reach any of the initial peers: " + "; ".join(map(str, errors))
            if must_succeed:
                kind = most_telling(errors)
                advice = ". Check the addresses, and that a peer runs there; wait_for_swarm waits for one"
                raise kind(message + advice * (kind is UnreachableError))
            logger.warning("Starting alone, and trying again later: %s", message)
        await self._settle_addresses(is_final=bool(self._protocol.table))
        self._tasks.spawn(self._keep_up())
        if peers_path:
            self._tasks.spawn(self._host.known_peers.keep_in(peers_path))

    async def _dial_initial_peers(self, patience: float) -> list[PeerError]:
        if not self._initial_peers and not patience:  # Those whom we remember may be long gone.
            self._tasks.spawn(self._greet_initial_peers())
            return []
        now = asyncio.get_running_loop().time
        deadline, pause = now() + patience, _FIRST_DIAL_GAP
        while (errors := await self._greet_initial_peers()) and not self._protocol.table and now() < deadline:
            if most_telling(errors) is not UnreachableError:  # It is up, and refuses us.
                break
            if pause == _FIRST_DIAL_GAP:
                logger.info("Waiting for the swarm to come up: %s", errors[0])
            await asyncio.sleep(min(pause, deadline - now()))
            pause = min(2 * pause, _LONELY_REFRESH_SECONDS)
        return errors

    async def _settle_addresses(self, *, is_final: bool) -> None:
        if self._host.reachability:
            await self._host.reachability.settle(is_final=is_final)

    async def _greet_initial_peers(self) -> list[PeerError]:
        """Return as soon as one has answered, or all have failed."""
        errors: list[PeerError] = []
        answered: list[object] = []
        ended = Signal()

        async def greet(address: object, dial: Callable[[], Awaitable[Link]]) -> None:
            try:
                link = await dial()
                if link.peer_id != self._host.peer_id:  # Peers often share one list, themselves included.
                    await self._settle_addresses(is_final=False)  # Before the DHT passes them on.
                    async with asyncio.timeout(DIAL_SECONDS):
                        await link.call(FIND, PING)
                    self._protocol.saw(link)
                    self._protocol.reunited |= not self._initial_peers
                    answered.append(address)
            except TimeoutError:
                errors.append(PeerError(f"{address}: it does not answer DHT requests"))
            except PeerError as error:
                errors.append(error)
                if isinstance(error, IdentityInUseError):
                    self._protocol.twin = error

        host, remembered = self._host, {} if self._protocol.table else self._remembered
        dials = {address: functools.partial(host.dial, address) for address in self._initial_peers}
        connects = {peer: functools.partial(host.connect, peer, found) for peer, found in remembered.items()}
        greetings = [self._tasks.spawn(greet(*item)) for item in [*dials.items(), *connects.items()]]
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

    def _probe_linked_peers(self) -> None:
        """Whoever we talk to for another reason is a way back in."""
        contacts = [Contact(link.peer_id.to_bytes(), link.addresses) for link in self._host.links if link.addresses]
        for contact in [contact for contact in contacts if contact not in self._protocol.backoff][:_PROBES_PER_UPKEEP]:
            self._protocol.probe(contact)

    async def _keep_up(self) -> None:
        protocol, now = self._protocol, asyncio.get_running_loop().time
        if len(protocol.table) >= self._width:  # With fewer, the first lookup has met everyone.
            await self._refresh()
        refreshed_at = now()
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            for contact in protocol.backoff.take_due(now(), _PROBES_PER_UPKEEP, may_forget=bool(protocol.table)):
                protocol.probe(contact)
            if not protocol.table:
                self._probe_linked_peers()
            is_due = now() - refreshed_at > (_REFRESH_SECONDS if protocol.table else _LONELY_REFRESH_SECONDS)
            if is_due:
                self._tasks.spawn(self._greet_initial_peers())
            if is_due or protocol.reunited:
                protocol.reunited = False
                await self._explore([protocol.node_id], self._width)
                await self._refresh()
                refreshed_at = now()
