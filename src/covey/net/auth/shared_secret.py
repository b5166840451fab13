"""Admission by a secret that all members know, or by a lesser one that is derived from it for followers."""

import functools
import hashlib
import hmac
from typing import NamedTuple

from covey.errors import AddressError, CredentialError
from covey.net.auth import text_form
from covey.net.identity import Identity, PeerID
from covey.net.links.admission import Gate

LEAST_SECRET_LENGTH = 16

_FOR_FOLLOWERS = "covey-follower-secret"
_HASH_BYTES = 32


class _Keys(NamedTuple):
    admission: bytes
    members: PeerID  # The public half of a key that only members have.
    signer: Identity | None


class SecretGate(Gate):
    """Only a keyed hash of the connection crosses the wire. A listener answers with its own only to a correct one.

    A member adds a signature, which followers can check but not make.
    """

    scheme = "secret"

    def __init__(self, secret: str) -> None:
        if len(secret) < LEAST_SECRET_LENGTH:
            raise CredentialError(
                f"a secret needs at least {LEAST_SECRET_LENGTH} characters, or it could be guessed; "
                "`covey dht` makes a good one"
            )
        self.secret, self._keys = secret, _keys_of(secret)
        self.only_follows = self._keys.signer is None

    @property
    def secret_for_followers(self) -> str:
        return text_form.wrap(_FOR_FOLLOWERS, [self._keys.admission, self._keys.members.to_bytes()])

    def prove(self, binding: bytes) -> bytes:
        return hmac.digest(self._keys.admission, binding, "sha256") + self._sign(b"link:" + binding)

    def objection(self, peer_id: PeerID, proof: bytes, binding: bytes) -> str | None:
        digest, signature = proof[:_HASH_BYTES], proof[_HASH_BYTES:]
        is_admitted = hmac.compare_digest(digest, hmac.digest(self._keys.admission, binding, "sha256"))
        if is_admitted and (not signature or self._keys.members.has_signed(b"link:" + binding, signature)):
            return None
        return "the two secrets differ; ask for the swarm's present invitation"

    def is_a_followers(self, proof: bytes) -> bool:
        return len(proof) == _HASH_BYTES

    def certificate(self, peer_id: PeerID) -> bytes:
        return self._sign(b"member:" + peer_id.to_bytes())

    def certifies(self, peer_id: PeerID, certificate: bytes, *, may_have_expired: bool) -> bool:
        return self._keys.members.has_signed(b"member:" + peer_id.to_bytes(), certificate)

    def _sign(self, message: bytes) -> bytes:
        return self._keys.signer.sign(message) if self._keys.signer else b""


@functools.lru_cache(maxsize=4)
def _keys_of(secret: str) -> _Keys:
    """Whoever answers at an address that we dial gets one proof, and could test guesses against it."""
    if secret.lower().startswith(_FOR_FOLLOWERS):
        admission, members = text_form.unwrap(_FOR_FOLLOWERS, secret, tuple[bytes, bytes])
        try:
            return _Keys(admission, PeerID(members), None)
        except AddressError:
            raise CredentialError("the follower's secret is damaged") from None
    stretched = hashlib.scrypt(secret.encode(), salt=b"covey admission", n=1 << 13, r=8, p=2, dklen=64)
    signer = Identity(stretched[_HASH_BYTES:])
    return _Keys(stretched[:_HASH_BYTES], signer.peer_id, signer)
