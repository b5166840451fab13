"""Bytes that a member has signed, with the proof that it is one. Anyone may pass them on, and need not be trusted."""

import contextlib
from typing import Annotated, Self

import msgspec

from covey.errors import AddressError, ProtocolError
from covey.net.frames import Token, encode
from covey.net.identity import Identity, PeerID
from covey.net.links.admission import Gate


class Attestation(msgspec.Struct, array_like=True, frozen=True):
    """The `purpose` is not sent. It keeps what was signed for one use from passing for another."""

    body: bytes
    signer: Token
    certificate: Annotated[bytes, msgspec.Meta(max_length=1 << 12)]
    signature: Token

    @classmethod
    def of(cls, body: bytes, purpose: str, identity: Identity, gate: Gate | None) -> Self:
        certificate = gate.certificate(identity.peer_id) if gate else b""
        return cls(body, identity.peer_id.to_bytes(), certificate, identity.sign(_statement(body, purpose)))

    def checked(self, purpose: str, gate: Gate | None, *, may_have_expired: bool = False) -> bytes:
        """Return the body, or raise `ProtocolError`. What was decided once may outlast its signer's token."""
        with contextlib.suppress(AddressError):
            if (signer := PeerID(self.signer)).has_signed(_statement(self.body, purpose), self.signature):
                if gate and not gate.certifies(signer, self.certificate, may_have_expired=may_have_expired):
                    raise ProtocolError(f"it is signed by peer {signer}, which has no right to")
                return self.body
        raise ProtocolError("its signature is wrong")


def _statement(body: bytes, purpose: str) -> bytes:
    return b"covey.attestation" + encode([purpose, body])
