"""One line that holds a private swarm's addresses and its secret."""

import dataclasses
from collections.abc import Iterable
from typing import Self

from covey.errors import AddressError, CredentialError
from covey.net.address import INVITATION_PREFIX, Multiaddr, parse_addresses
from covey.net.auth import text_form
from covey.net.auth.shared_secret import SecretGate
from covey.net.identity import PeerID

_KIND = INVITATION_PREFIX.removesuffix("-")
_MOST_ADDRESSES = 4


@dataclasses.dataclass(frozen=True)
class Invitation:
    """A private swarm's addresses and secret. `str` gives the line to pass on. `repr` leaves the secret out."""

    addresses: tuple[Multiaddr, ...]  # Of one peer, each with its ID.
    secret: str = dataclasses.field(repr=False)

    @classmethod
    def to(cls, addresses: Iterable[Multiaddr], secret: str) -> Self:
        """Loopback is left out if there is anything else, since a guest would dial its own."""
        chosen = sorted(addresses, key=lambda address: not address.is_public)
        chosen = [address for address in chosen if not address.is_local] or chosen
        if not chosen:
            raise AddressError("a peer in client mode has no address to invite others to")
        return cls(tuple(chosen[:_MOST_ADDRESSES]), secret)

    @classmethod
    def parse(cls, text: str) -> Self:
        peer, addresses, secret = text_form.unwrap(_KIND, text, tuple[bytes, list[str], str])
        return cls(tuple(Multiaddr(address).with_peer(PeerID(peer)) for address in addresses), secret)

    def for_followers(self) -> Self:
        """One that admits a peer only to follow runs, and to send them rollouts. It does not reveal this one."""
        return dataclasses.replace(self, secret=SecretGate(self.secret).secret_for_followers)

    def __str__(self) -> str:
        peer_id = self.addresses[0].peer_id
        addresses = [str(address.with_peer(None)) for address in self.addresses]
        return text_form.wrap(_KIND, [peer_id.to_bytes() if peer_id else b"", addresses, self.secret])


InitialPeers = str | Multiaddr | Invitation | Iterable[str | Multiaddr | Invitation]


def is_invitation(text: object) -> bool:
    return isinstance(text, str) and INVITATION_PREFIX in text.lower()


def read_initial_peers(initial_peers: InitialPeers | None) -> tuple[list[Multiaddr], str | None]:
    """Return the addresses, and the secret of any invitations among them."""
    if initial_peers is None:
        return [], None
    is_one = isinstance(initial_peers, str | bytes) or not isinstance(initial_peers, Iterable)
    addresses, secrets = list[Multiaddr](), set[str]()
    for item in [initial_peers] if is_one else initial_peers:  # type: ignore[union-attr]
        if is_invitation(item) or isinstance(item, Invitation):
            invitation = item if isinstance(item, Invitation) else Invitation.parse(str(item))
            addresses += invitation.addresses
            secrets.add(invitation.secret)
        else:
            addresses.append(Multiaddr(item))  # type: ignore[arg-type]
    if len(secrets) > 1:
        raise CredentialError("the invitations in initial_peers are to different swarms")
    return parse_addresses(addresses), next(iter(secrets), None)
