"""Which addresses a host announces: its own if others can dial them, and otherwise those of relays too."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from covey.errors import AddressError, PeerError
from covey.net.address import Multiaddr
from covey.net.links.link import Link
from covey.net.nat.dial_back import DIAL_BACK, DIAL_BACK_SECONDS
from covey.net.nat.local_host import LocalHost
from covey.net.nat.reservations import REVIEW_SECONDS, Reservations
from covey.utils.text import printable

logger = logging.getLogger(__name__)

_WITNESSES = 2
_OWN_ADDRESSES_BESIDE_RELAYS = 3  # A caller tries each of these first.
_VERDICT_SECONDS = 300.0
_LEAST_VERDICT_SECONDS = 10.0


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
    """`listening` gives this machine's own addresses, which may change."""

    def __init__(
        self, host: LocalHost, listening: Callable[[], Sequence[Multiaddr]], reservations: Reservations | None
    ) -> None:
        self.verdict: Verdict | None = None
        self._host, self._listening, self._reservations = host, listening, reservations
        self._own = list(listening())
        self._is_withdrawn = False
        self._lock, self._now = asyncio.Lock(), asyncio.get_running_loop().time
        if self._reservations:
            self._reservations.changed.listen(self._announce)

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
            await asyncio.sleep(REVIEW_SECONDS)
            async with self._lock:
                await self._judge()
                self._announce()
            await self._find_relays(dials=True)

    async def _judge(self) -> None:
        own, verdict = list(self._listening()), self.verdict
        if own != self._own:
            self._own = own
            self.verdict = verdict = verdict._replace(at=-math.inf) if verdict else None
        witnesses = [link for link in self._host.links if link.is_remote]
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
        if self._reservations and self.is_hidden:
            await self._reservations.top_up(dials=dials)

    def _relay_addresses(self) -> list[Multiaddr]:
        return self._reservations.addresses if self._reservations else []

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
