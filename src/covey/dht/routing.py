"""Who is where in the key space."""

import functools
import hashlib
import secrets
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, SupportsIndex

import msgspec

from covey.net.frames import AddressList
from covey.net.identity import PeerID
from covey.utils.serialization import pack

ID_BYTES = 20
ID_BITS = 8 * ID_BYTES


class DHTID(int):
    """A point in the 160-bit key space, where distance is XOR."""

    HASH_NBYTES, MIN, MAX = ID_BYTES, 0, 1 << ID_BITS

    @classmethod
    def generate(cls, source: Any = None, nbits: int = 255) -> Self:
        """Hash a key, or else so many random bits."""
        return cls(_hash(secrets.randbits(nbits).to_bytes(nbits // 8 + 1) if source is None else pack(source)))

    def xor_distance(self, other: int | Iterable[int]) -> Any:
        """The distance to one point, or a list of those to several."""
        return [self ^ each for each in other] if isinstance(other, Iterable) else self ^ other

    @classmethod
    def longest_common_prefix_length(cls, *ids: int) -> int:
        """How many leading bits the points share."""
        return ID_BITS - (min(ids) ^ max(ids)).bit_length()

    def to_bytes(
        self, length: SupportsIndex = ID_BYTES, byteorder: Literal["little", "big"] = "big", *, signed: bool = False
    ) -> bytes:
        return super().to_bytes(length, byteorder, signed=signed)

    def __bytes__(self) -> bytes:
        return self.to_bytes()

    def __repr__(self) -> str:
        return f"DHTID({self:#042x})"


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=ID_BYTES).digest())


@functools.lru_cache(maxsize=1 << 14)
def node_id_of(peer: bytes) -> int:
    """A node's place follows from its public key, so it cannot claim another's."""
    return _hash(peer)


_peer_id_of = functools.lru_cache(maxsize=1 << 14)(PeerID)


class Contact(msgspec.Struct, array_like=True, frozen=True):
    """A peer, and where to dial it."""

    peer: Annotated[bytes, msgspec.Meta(max_length=64)]
    addresses: AddressList

    def __post_init__(self) -> None:
        _peer_id_of(self.peer)

    @property
    def peer_id(self) -> PeerID:
        return _peer_id_of(self.peer)

    @property
    def node_id(self) -> int:
        return node_id_of(self.peer)


class RoutingTable:
    """K-buckets: for each bit of distance, the `bucket_size` nodes that have stayed longest, and spares."""

    def __init__(self, own_id: int, bucket_size: int) -> None:
        self.contacts: dict[int, Contact] = {}
        self._own_id, self.bucket_size = own_id, bucket_size
        # Both map a bit of distance to nodes, least recently seen first.
        self._buckets: dict[int, dict[int, None]] = {}
        self._spares: dict[int, dict[int, Contact]] = {}

    def __len__(self) -> int:
        return len(self.contacts)

    def add(self, contact: Contact) -> Contact | None:
        """Note a live node. If its bucket is full, return the member that has been quiet for longest."""
        node_id = contact.node_id
        bit = (node_id ^ self._own_id).bit_length()
        bucket = self._buckets.setdefault(bit, {})
        if node_id in bucket or len(bucket) < self.bucket_size:
            bucket.pop(node_id, None)
            bucket[node_id] = None
            self.contacts[node_id] = contact
            return None
        spares = self._spares.setdefault(bit, {})
        is_new = spares.pop(node_id, None) is None
        spares[node_id] = contact
        if len(spares) > self.bucket_size:
            del spares[next(iter(spares))]
        return self.contacts[next(iter(bucket))] if is_new else None

    def remove(self, node_id: int) -> None:
        """Forget a dead node, and give its place to the freshest spare."""
        bit = (node_id ^ self._own_id).bit_length()
        spares = self._spares.get(bit, {})
        spares.pop(node_id, None)
        if self.contacts.pop(node_id, None):
            del self._buckets[bit][node_id]
            if spares:
                self.add(spares.popitem()[1])

    def nearest(self, target: int, count: int) -> list[int]:
        return sorted(self.contacts, key=target.__xor__)[:count]

    def sparse_bits(self) -> list[int]:
        """The buckets, from that of our nearest neighbour outwards, that have room for more nodes."""
        closest = min((bit for bit, bucket in self._buckets.items() if bucket), default=ID_BITS + 1)
        return [bit for bit in range(closest, ID_BITS + 1) if len(self._buckets.get(bit, ())) < self.bucket_size]
