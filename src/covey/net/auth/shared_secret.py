"""Admission by a secret that all members know."""

import functools
import hashlib
import hmac

from covey.errors import CredentialError
from covey.net.identity import PeerID
from covey.net.links.admission import Gate

LEAST_SECRET_LENGTH = 16


class SecretGate(Gate):
    """Only a keyed hash of the connection crosses the wire. A listener answers with its own only to a correct one."""

    scheme = "secret"

    def __init__(self, secret: str) -> None:
        if len(secret) < LEAST_SECRET_LENGTH:
            raise CredentialError(
                f"a secret needs at least {LEAST_SECRET_LENGTH} characters, or it could be guessed; "
                "`covey dht` makes a good one"
            )
        self.secret, self._key = secret, _stretched(secret)

    def prove(self, binding: bytes) -> bytes:
        return hmac.digest(self._key, binding, "sha256")

    def objection(self, peer_id: PeerID, proof: bytes, binding: bytes) -> str | None:
        if hmac.compare_digest(proof, self.prove(binding)):
            return None
        return "the two secrets differ; ask for the swarm's present invitation"


@functools.lru_cache(maxsize=4)
def _stretched(secret: str) -> bytes:
    """Whoever answers at an address that we dial gets one proof, and could test guesses against it."""
    return hashlib.scrypt(secret.encode(), salt=b"covey admission", n=1 << 13, r=8, p=2, dklen=32)
