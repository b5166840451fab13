"""Members' entries under one DHT key."""

import logging
import math
from typing import Annotated

import msgspec

from covey.averaging.member import Member
from covey.dht import DHTID, DHTNode
from covey.dht.storage import Record
from covey.errors import ProtocolError
from covey.net.frames import decode, encode

logger = logging.getLogger(__name__)


class Listing(msgspec.Struct, array_like=True):
    member: Member
    priority: Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)] | None  # None withdraws the entry.
    status: msgspec.Raw  # As of writing, for observers; members hear it first-hand.


class Directory:
    """Each entry has one writer, whose versions keep rising even if its wall clock is set back."""

    def __init__(self, node: DHTNode, key: str, me: Member) -> None:
        self._node, self._key, self._me = node, int(DHTID.generate(key)), me
        self._version = -math.inf

    async def write(self, lifetime: float, priority: float | None = 0.0, status: object = None) -> None:
        self._version = max(self._node.wall_clock() + lifetime, math.nextafter(self._version, math.inf))
        entry = encode(Listing(self._me, priority, msgspec.Raw(encode(status))))
        record = Record(encode(self._me.id.to_bytes()), entry, self._version, lifetime, lifetime)
        if not (await self._node.store_records([(self._key, record)]))[0]:
            # An earlier process with our identity may have left a greater version.
            for listing, version in await self.read():
                if listing.member.id == self._me.id and version > self._version:
                    self._version = version
                    await self.write(lifetime, priority, status)

    async def read(self) -> list[tuple[Listing, float]]:
        """Return every entry, with its version."""
        listings = []
        for record in (await self._node.get_records([self._key], latest=True))[0]:
            try:
                listings.append((decode(record.value, Listing), record.version))
            except ProtocolError as error:
                logger.debug("Ignored an entry in the DHT: %s", error)
        return listings
