"""Which addresses a host announces: its own if others can dial them, and otherwise those of relays too."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from covey.errors import AddressError, NotRunningError, PeerError
from covey.net.address import Multiaddr, is_direct
from covey.net.circuits import Circuits
from covey.net.dial_back import DIAL_BACK, DIAL_BACK_SECONDS
from covey.net.identity import PeerID
from covey.net.link import Link
from covey.net.transport import Way
from covey.utils.text import printable

if TYPE_CHECKING:
    from covey.net.host import Host

logger = logging.getLogger(__name__)

_RELAYS = 2
_WITNESSES = 2
_OWN_ADDRESSES_BESIDE_RELAYS = 3  # A caller tries each of these first.
_CANDIDATES_AT_ONCE = 4
_REVIEW_SECONDS = 2.0
_VERDICT_SECONDS = 300.0
_LEAST_VERDICT_SECONDS = 10.0
_RETRY_SECONDS = 60.0


class Verdict(NamedTuple):
    address: Multiaddr  # Ours, from outside.
    failure: str | None
    witness: Link
    at: float


async def ask_for_dial_back(link: Link, port: int) -> Verdict:
    """Raise `PeerError` if that peer gives no verdict."""
    try:
        async with asyncio.timeout(2 * DIAL_BACK_SECONDS + 6 * link.liveness.round_trip):
            sighting = await link.call(DIAL_BACK, port)
        address = Multiaddr(sighting.address)
    except (TimeoutError, AddressError):
        raise PeerError(f"peer {link.peer_id} did not say whether it can dial us") from None
    failure = sighting.failure and printable(sighting.failure, 200)
    return Verdict(address, failure, link, asyncio.get_running_loop().time())


class Reachability:
    """`listening` gives this machine's own addresses, which may change. Without `circuits`, no relay is used."""

    def __init__(self, host: "Host", listening: Callable[[], Sequence[Multiaddr]], circuits: Circuits | None) -> None:
        self.verdict: Verdict | None = None
        self._host, self._listening, self._circuits = host, listening, circuits
        self._own = list(listening())
        self._is_withdrawn = False
        self._tried_at: dict[PeerID, float] = {}
        self._lock, self._now = asyncio.Lock(), asyncio.get_running_loop().time
        if circuits:
            circuits.changed.listen(self._announce)

    @property
    def is_hidden(self) -> bool:
        return self.verdict is not None and self.verdict.failure is not None

    async def settle(self, *, is_final: bool) -> None:
        """While joining. Only then may the host become a client, since nothing relies on its addresses yet."""
        async with self._lock:
            await self._judge()
            await self._find_relays(dials=False)
            if is_final and self.verdict and self.is_hidden:
                self._is_withdrawn = not self._relay_addresses()
                logger.info(
                    "Other peers cannot dial this one at %s (%s), so it %s",
                    self.verdict.address.host,
                    self.verdict.failure,
                    "works in client mode" if self._is_withdrawn else "is called through a relay",
                )
            self._announce()

    async def keep_up(self) -> None:
        while not self._is_withdrawn:
            await asyncio.sleep(_REVIEW_SECONDS)
            async with self._lock:
                await self._judge()
                self._announce()
            await self._find_relays(dials=True)

    async def _judge(self) -> None:
        own, verdict = list(self._listening()), self.verdict
        if own != self._own:
            self._own = own
            self.verdict = verdict = verdict._replace(at=-math.inf) if verdict else None
        witnesses = [link for link in self._host.links if link.route.way is Way.DIRECT and not link.route.is_local]
        # A neighbour on our own network says nothing about the rest of the world.
        is_public = verdict is not None and _is_public(verdict.witness)
        witnesses = list(filter(_is_public, witnesses)) or ([] if is_public else witnesses)
        if verdict and witnesses and _is_public(witnesses[0]) == is_public:
            lifetime = _LEAST_VERDICT_SECONDS if verdict.witness.error else _VERDICT_SECONDS
            if self._now() - verdict.at < lifetime:
                return
        port = next((address.port for address in own if not address.is_local), 0)
        asked = [ask_for_dial_back(link, port) for link in witnesses[:_WITNESSES]]
        verdicts = [v for v in await asyncio.gather(*asked, return_exceptions=True) if isinstance(v, Verdict)]
        self.verdict = min(verdicts, key=lambda verdict: verdict.failure is not None, default=verdict)

    async def _find_relays(self, *, dials: bool) -> None:
        circuits, now = self._circuits, self._now()
        if circuits is None or not self.is_hidden:
            return
        # With no relay at all, nobody can call us, so even one that has just failed is worth another try.
        pause = _RETRY_SECONDS if circuits.reserved else _REVIEW_SECONDS
        known = self._host.known_peers.dialable()
        self._tried_at = {peer: at for peer, at in self._tried_at.items() if peer in known}
        taken = {link.peer_id for link in circuits.reserved}
        candidates = [
            peer
            for peer in known
            if peer not in taken
            and now - self._tried_at.get(peer, -math.inf) > pause
            and (dials or self._host.link_to(peer))
        ]
        candidates.sort(key=lambda peer: (not self._host.link_to(peer), self._tried_at.get(peer, -math.inf)))
        if any(Multiaddr(address).is_public for peer in known for address in known[peer]):
            candidates = [peer for peer in candidates if any(Multiaddr(a).is_public for a in known[peer])]
        wanted = _RELAYS - len(taken) if taken or not dials else _CANDIDATES_AT_ONCE
        await asyncio.gather(*(self._reserve(circuits, peer, known[peer]) for peer in candidates[: max(wanted, 0)]))

    async def _reserve(self, circuits: Circuits, peer: PeerID, addresses: Sequence[str]) -> None:
        self._tried_at[peer] = self._now()
        with contextlib.suppress(PeerError, NotRunningError):
            link = await self._host.connect(peer, list(filter(is_direct, addresses)))
            if len(circuits.reserved) < _RELAYS:
                await circuits.reserve(link)

    def _relay_addresses(self) -> list[Multiaddr]:
        addresses = []
        for link, dialled in self._circuits.reserved.items() if self._circuits else ():
            options = [dialled, *map(Multiaddr, filter(is_direct, link.addresses))]
            addresses.append(next((option for option in options if option.is_public), dialled).via(link.peer_id))
        return addresses

    def _announce(self) -> None:
        addresses, relays = self._own, self._relay_addresses()
        if self._is_withdrawn:
            addresses = []
        elif self.verdict and not self.is_hidden and not self.verdict.address.is_local:
            addresses = [self.verdict.address, *addresses]
        elif relays:
            addresses = [*[own for own in addresses if not own.is_local][:_OWN_ADDRESSES_BESIDE_RELAYS], *relays]
        self._host.announce(list(dict.fromkeys(addresses)))


def _is_public(link: Link) -> bool:
    return link.route.far_end is not None and link.route.far_end.is_public
