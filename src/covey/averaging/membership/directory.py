"""Members' entries under one DHT key."""

import logging
import math
from typing import Annotated

import msgspec

from covey.averaging.membership.member import Member
from covey.dht import DHTID, DHTNode, subkey_of
from covey.dht.storage import Record, Verdict
from covey.errors import ProtocolError
from covey.net.frames import decode, encode
from covey.utils.serialization import pack

logger = logging.getLogger(__name__)

# An earlier process with our identity may have left a greater version. Once expired it cannot be read, yet nodes
# remember it, so we try versions further and further ahead of our clock.
_LEAPS = (0.0, 1e2, 1e4, 1e6, 1e8, 1e10)


class Listing(msgspec.Struct, array_like=True):
    member: Member
    priority: Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)] | None  # None withdraws the entry.
    status: msgspec.Raw  # As of writing, for observers; members hear it first-hand.


class Directory:
    """Each entry is signed by its one writer, whose versions keep rising even if its wall clock is set back."""

    def __init__(self, node: DHTNode, key: str, me: Member) -> None:
        self._node, self._name, self._key, self.me = node, key, int(DHTID.generate(key)), me
        self._version = -math.inf

    async def write(self, lifetime: float, priority: float | None = 0.0, status: object = None) -> None:
        entry = encode(Listing(self.me.moved_with(self._node.host), priority, msgspec.Raw(encode(status))))
        for leap in _LEAPS:
            self._version = max(self._node.wall_clock() + lifetime + leap, math.nextafter(self._version, math.inf))
            record = Record(_subkey(self.me), entry, self._version, lifetime, lifetime)
            if Verdict.STALE not in (await self._node.offer_records([(self._key, record)]))[0]:
                return

    async def read(self) -> list[tuple[Listing, float]]:
        return await read_listings(self._node, self._name)


async def read_listings(node: DHTNode, key: str) -> list[tuple[Listing, float]]:
    """Return every entry that its member signed, with its version."""
    listings = []
    for record in (await node.get_records([int(DHTID.generate(key))], latest=True))[0]:
        try:
            listing = decode(record.value, Listing)
            if record.subkey != _subkey(listing.member):
                raise ProtocolError("it is not under its member's own subkey")
            listings.append((listing, record.version))
        except ProtocolError as error:
            logger.debug("Ignored an entry in the DHT: %s", error)
    return listings


def _subkey(member: Member) -> bytes:
    return pack(subkey_of(member.contact.peer_id) + b"%d" % member.index)
