"""The ways that a link's data connections take: the direct one, and those through either end's gateways."""

import logging
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from covey.errors import ProtocolError
from covey.net.address import Multiaddr
from covey.net.frames import MAX_GATEWAYS, Entrance, Entrances
from covey.net.links.link import Link
from covey.net.tcp import gateway
from covey.net.tcp.sockets import explain, far_end, hang_up
from covey.utils.concurrency.tasks import Tasks

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Detour(NamedTuple):
    """Connect to `address`, send the `preface`, and then shake hands."""

    address: Multiaddr
    preface: bytes


class _Claimed(NamedTuple):
    offer: gateway.Offer
    address: Multiaddr
    can_call_us: bool


class Paths:
    """The gateways of one host."""

    def __init__(self, links: Callable[[], Sequence[Link]], tasks: Tasks) -> None:
        self._links, self._tasks = links, tasks
        self._claimed: dict[socket.socket, _Claimed] = {}

    async def add(self, offer: gateway.Offer, listening: Sequence[Multiaddr]) -> Callable[[], object]:
        """Return the function that lets go of it. One that we cannot reach is left out."""
        if len(self._claimed) >= MAX_GATEWAYS or not offer.addresses:
            return lambda: None
        try:
            sock, can_call_us = await gateway.claim(offer, listening)
        except (OSError, ProtocolError) as error:
            logger.warning("The link of the machine at %s stays unused: %s", offer.addresses[0], explain(error))
            return lambda: None
        self._claimed[sock] = _Claimed(offer, far_end(sock), can_call_us)
        self._announce()
        watcher = self._tasks.spawn(gateway.until_closed(sock))
        watcher.add_done_callback(lambda _: self._remove(sock))
        return watcher.cancel

    def welcome(self, link: Link) -> None:
        if self._claimed:
            self._tell(link)

    def detours(self, link: Link, number: int) -> list[list[Detour]]:
        """For the data connection of this number. Those in one list are equally good, and the best come first."""
        if not (link.is_remote and link.route.far_end):
            return []
        ours, theirs = _nth(list(self._claimed.values()), number), _nth(link.entrances, number)

        def to(target: Multiaddr, key: bytes = b"") -> Detour:
            if ours is None:
                return Detour(target, key)
            return Detour(ours.address, gateway.outward_request(ours.offer, target) + key)

        addresses = [Multiaddr(address) for address in theirs.addresses] if theirs else []
        both = [to(address, theirs.key) for address in addresses if theirs and not (address.is_name or address.relay)]
        return [each for each in (both, [to(link.route.far_end)] if ours else []) if each]

    def _remove(self, sock: socket.socket) -> None:
        hang_up(sock)
        del self._claimed[sock]
        self._announce()

    def _announce(self) -> None:
        for link in self._links():
            self._tell(link)

    def _tell(self, link: Link) -> None:
        if link.is_remote and not link.only_follows:
            entrances = [
                Entrance(each.offer.addresses if each.can_call_us else (), each.offer.inward_key)
                for each in self._claimed.values()
            ]
            link.send(Entrances(tuple(entrances)))
            link.data_connections.own_gateways = len(entrances)


def _nth(gateways: Sequence[T], number: int) -> T | None:
    """The host's own link takes its turn first."""
    return [None, *gateways][number % (len(gateways) + 1)]
