"""Identity files that Hivemind wrote, and the peer IDs in the addresses that people have kept.

covey's keys are Ed25519. From an RSA file it derives one, always the same, so the peer has a new ID. Whoever dials
it under its old ID first has it prove, with the RSA key, that the new one is its own.
"""

import asyncio
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from covey.dht import DHTNode
from covey.errors import IdentityError, PeerError, UnreachableError
from covey.net import Host, Identity, Method, Multiaddr, PeerID
from covey.net.auth.invitation import read_initial_peers

# libp2p's key is a protobuf of two fields: a type, and bytes.
_RSA, _ED25519 = b"\x08\x00\x12", b"\x08\x01\x12"
_SHA256_MULTIHASH = b"\x12\x20"
_MOST_FILE_BYTES = 1 << 14
_CONTEXT = b"covey succeeds this libp2p identity:"
_DER = serialization.Encoding.DER
_PROOF_SECONDS = 15.0
_ADMISSION_OPTIONS = ("secret", "secret_path", "token_path", "authorizer", "proxy")

_PROVE: Method[None, tuple[bytes, bytes]] = Method("hivemind.old_identity", type(None), tuple[bytes, bytes])


class OldIdentity:
    """`identity` is covey's, and `peer_id` the one that Hivemind gave the same file."""

    def __init__(self, content: bytes) -> None:
        data, self._key = _without_length(content[len(_RSA) :]), None
        if content.startswith(_ED25519):
            self.identity = Identity(data[:32])
            self.peer_id = self.identity.peer_id
            if not data.endswith(self.peer_id.to_bytes()[-32:]):
                raise ValueError("its two keys do not belong together")
            return
        key = serialization.load_der_private_key(data, None)
        if not (content.startswith(_RSA) and isinstance(key, rsa.RSAPrivateKey)):
            raise ValueError("its key is neither RSA nor Ed25519")
        self._key = key
        self.identity = Identity(hashlib.sha256(_CONTEXT + str(key.private_numbers().d).encode()).digest())
        self._public = key.public_key().public_bytes(_DER, serialization.PublicFormat.SubjectPublicKeyInfo)
        self.peer_id = _id_of(self._public)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self | None:
        """None for any other file, or for none. The file is never changed."""
        try:
            with Path(path).expanduser().open("rb") as file:
                content = file.read(_MOST_FILE_BYTES)
        except OSError:
            return None
        try:
            return cls(content) if content.startswith(_RSA[:1]) else None
        except (ValueError, TypeError, UnsupportedAlgorithm) as error:
            raise IdentityError(f"Hivemind's identity file {path} cannot be used: {error}") from None

    def vouch_on(self, host: Host) -> None:
        if self._key:
            proof = self._public, self._key.sign(_claim(host.peer_id), padding.PKCS1v15(), hashes.SHA256())

            async def answer(request: None, caller: PeerID) -> tuple[bytes, bytes]:
                return proof

            host.serve(_PROVE, answer)


async def with_present_ids(initial_peers: Any, options: dict[str, Any]) -> Any:
    """Replace the old IDs. An address whose peer cannot be asked stays, for the DHT to report."""
    addresses, secret = read_initial_peers(initial_peers)
    if secret or not any(map(_has_old_id, addresses)):
        return initial_peers
    needed = [*_ADMISSION_OPTIONS, *(("identity", "identity_path") if options.get("token_path") else ())]
    async with await DHTNode.create(client_mode=True, **{n: options[n] for n in needed if n in options}) as scout:
        return await _ask_all(scout.host, addresses)


async def _ask_all(host: Host, addresses: Sequence[Multiaddr]) -> list[Multiaddr]:
    found = await asyncio.gather(*(_ask(host, address) for address in addresses), return_exceptions=True)
    failures = [each for each in found if isinstance(each, BaseException)]
    if unexpected := [failure for failure in failures if not isinstance(failure, PeerError | TimeoutError)]:
        raise unexpected[0]
    return [new if isinstance(new, Multiaddr) else old for old, new in zip(addresses, found, strict=True)]


async def _ask(host: Host, address: Multiaddr) -> Multiaddr:
    if not _has_old_id(address) or address.relay:
        return address
    async with asyncio.timeout(_PROOF_SECONDS):
        link = await host.dial(address.with_peer(None))
        public, signature = await link.call(_PROVE, None)
    if _id_of(public) != address.peer_id:
        raise UnreachableError(f"another peer listens at {address}")
    key: Any = serialization.load_der_public_key(public)
    try:
        key.verify(signature, _claim(link.peer_id), padding.PKCS1v15(), hashes.SHA256())
    except InvalidSignature:
        raise UnreachableError(f"the peer at {address} does not hold its key") from None
    return address.with_peer(link.peer_id)


def _has_old_id(address: Multiaddr) -> bool:
    return address.peer_id is not None and address.peer_id.to_bytes().startswith(_SHA256_MULTIHASH)


def _claim(successor: PeerID) -> bytes:
    return _CONTEXT + successor.to_bytes()


def _id_of(public_key: bytes) -> PeerID:
    """The length is a varint, of two bytes for any RSA key."""
    length = bytes([len(public_key) & 0x7F | 0x80, len(public_key) >> 7 & 0x7F])
    return PeerID(_SHA256_MULTIHASH + hashlib.sha256(_RSA + length + public_key).digest())


def _without_length(field: bytes) -> bytes:
    return field[2:] if field[:1] >= b"\x80" else field[1:]
