"""Finding relays through which a host can be called."""

import asyncio
import contextlib
import math
from collections.abc import Sequence

from covey.errors import NotRunningError, PeerError
from covey.net.address import Multiaddr, is_direct
from covey.net.identity import PeerID
from covey.net.nat.circuits import Circuits
from covey.net.nat.local_host import LocalHost

REVIEW_SECONDS = 2.0

_RELAYS = 2
_CANDIDATES_AT_ONCE = 4
_RETRY_SECONDS = 60.0


class Reservations:
    """`changed` fires when a relay is gained or lost."""

    def __init__(self, host: LocalHost, circuits: Circuits) -> None:
        self.changed = circuits.changed
        self._host, self._circuits = host, circuits
        self._tried_at: dict[PeerID, float] = {}
        self._now = asyncio.get_running_loop().time

    @property
    def addresses(self) -> list[Multiaddr]:
        addresses = []
        for link, dialled in self._circuits.reserved.items():
            options = [dialled, *map(Multiaddr, filter(is_direct, link.addresses))]
            addresses.append(next((option for option in options if option.is_public), dialled).via(link.peer_id))
        return addresses

    async def top_up(self, *, dials: bool) -> None:
        """Ask a few peers to relay, if we have too few that do. Unless it `dials`, only peers that are linked."""
        reserved, now = self._circuits.reserved, self._now()
        # With no relay at all, nobody can call us, so even one that has just failed is worth another try.
        pause = _RETRY_SECONDS if reserved else REVIEW_SECONDS
        known = self._host.known_peers.dialable()
        self._tried_at = {peer: at for peer, at in self._tried_at.items() if peer in known}
        taken = {link.peer_id for link in reserved}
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
        await asyncio.gather(*(self._reserve(peer, known[peer]) for peer in candidates[: max(wanted, 0)]))

    async def _reserve(self, peer: PeerID, addresses: Sequence[str]) -> None:
        self._tried_at[peer] = self._now()
        with contextlib.suppress(PeerError, NotRunningError):
            link = await self._host.connect(peer, list(filter(is_direct, addresses)))
            if len(self._circuits.reserved) < _RELAYS:
                await self._circuits.reserve(link)
