"""A member is a peer and a local index, since several averagers may share one DHT."""

import functools
import itertools
import weakref
from typing import Annotated

import msgspec

from covey.dht.routing import Contact
from covey.errors import LimitError, UnreachableError
from covey.net import Host, Multiaddr, PeerID
from covey.net.address import heard_from
from covey.net.links.link import Link
from covey.net.links.linking import DIAL_SECONDS
from covey.utils.text import printable

MAX_PREFIX_LENGTH = 200
MAX_MEMBERS_PER_PEER = 256

Index = Annotated[int, msgspec.Meta(ge=0, lt=MAX_MEMBERS_PER_PEER)]

_indices_in_use: weakref.WeakKeyDictionary[Host, dict[tuple[str, int], None]] = weakref.WeakKeyDictionary()


class Member(msgspec.Struct, array_like=True, frozen=True):
    contact: Contact
    index: Index

    @property
    def id(self) -> PeerID:
        return _member_id(self.contact.peer, self.index)

    @property
    def is_client(self) -> bool:
        return not self.contact.addresses

    async def connect(self, host: Host, first_hand: tuple[str, ...] = ()) -> Link:
        """Dial this member, or wait for it to dial us if it is a client. Its own link has told us `first_hand`."""
        if self.is_client:
            return await host.accept_from(self.contact.peer_id, DIAL_SECONDS)
        # Anyone may have written these. Loopback ones count only from the DHT, which hears them first-hand.
        addresses = heard_from(False, self.contact.addresses) or first_hand
        if not addresses and not host.link_to(self.contact.peer_id):
            # The DHT has no contact for a client, but it has one for each relay.
            for relay in dict.fromkeys(Multiaddr(text).relay for text in heard_from(True, self.contact.addresses)):
                addresses += tuple(await host.through(relay) if relay else ())
        try:
            return await host.connect(self.contact.peer_id, addresses)
        except UnreachableError as error:
            if not addresses:
                listed = printable(", ".join(self.contact.addresses), 200)
                raise type(error)(f"{error}. It lists only {listed}, which others cannot dial") from None
            raise

    def moved_with(self, host: Host) -> "Member":
        """This host's member, at its present addresses."""
        return self if self.is_client or host.client_mode else self.at(host.addresses)

    def at(self, addresses: tuple[str, ...]) -> "Member":
        return Member(Contact(self.contact.peer, addresses), self.index)


@functools.lru_cache(maxsize=1 << 14)
def _member_id(peer: bytes, index: int) -> PeerID:
    return PeerID(peer).derive(index)


def enlist(host: Host, prefix: str, *, client_mode: bool | None, index: int | None = None) -> Member:
    """On the loop: become a member under `prefix`, at `index` or else at the lowest that is free on this host."""
    host.check_is_member("train or average")
    if client_mode is False and host.client_mode:
        raise ValueError("client_mode=False needs a DHT that others can reach, but this DHT is in client mode")
    in_use = _indices_in_use.setdefault(host, {})
    if index is None:
        index = next(index for index in itertools.count() if (prefix, index) not in in_use)
    elif (prefix, index) in in_use:
        raise ValueError(f"something else on this DHT already uses the prefix {prefix!r}")
    if index >= MAX_MEMBERS_PER_PEER:
        raise LimitError(f"at most {MAX_MEMBERS_PER_PEER} members of one prefix may share a DHT")
    in_use[prefix, index] = None
    return Member(Contact(host.peer_id.to_bytes(), () if client_mode else host.addresses), index)


def discharge(host: Host, prefix: str, member: Member) -> None:
    del _indices_in_use[host][prefix, member.index]


def check_prefix(name: str, prefix: object, spare: int = 0) -> str:
    longest = MAX_PREFIX_LENGTH - spare
    if not isinstance(prefix, str) or not 0 < len(prefix) <= longest or "." in prefix:
        raise ValueError(f"{name} must be a string of 1 to {longest} characters without dots, not {prefix!r}")
    return prefix
