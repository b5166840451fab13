"""Owned records: a subkey names a public key, and the value ends with that key's signature."""

import abc
import base64
import functools
import hashlib
import struct
import sys
from collections.abc import Callable, Hashable
from typing import ClassVar

from covey.dht.validators.base import DHTRecord, RecordValidatorBase
from covey.net.identity import Identity, PeerID
from covey.utils.crypto import RSAPrivateKey, RSAPublicKey
from covey.utils.serialization import pack

_PURPOSE = b"covey.dht.record"  # The same keys sign other things, which must never pass for a record.
_MOST_VERIFIED = 1 << 15

# Digests of good signatures. They hold for any node, so the nodes of a process share them.
_verified: set[bytes] = set()


class _SignatureValidator(RecordValidatorBase):
    _OWNER: ClassVar[bytes]
    _SIGNATURE: ClassVar[bytes]

    def __init__(self, public_key: bytes, sign: Callable[[bytes], bytes]) -> None:
        self.local_public_key = self._OWNER + public_key + b"]"
        self._signers = {public_key: sign}

    @staticmethod
    @abc.abstractmethod
    def _verify(owner: bytes, message: bytes, signature: bytes) -> bool:
        """May raise `ValueError` if `owner` is no key. The signature is in base64."""

    @classmethod
    def owner_in(cls, subkey: bytes) -> bytes | None:
        """The public key that a packed subkey names, unless it names none or several."""
        if subkey.count(cls._OWNER) != 1:
            return None
        owner, closed, _ = subkey.partition(cls._OWNER)[2].partition(b"]")
        return owner if closed else None

    def protects(self, subkey: bytes) -> bool:
        return self._OWNER in subkey

    def validate(self, record: DHTRecord) -> bool:
        if not self.protects(record.subkey):
            return True
        owner = self.owner_in(record.subkey)
        value, opened, tail = record.value.rpartition(self._SIGNATURE)
        if owner is None or not opened or not tail.endswith(b"]"):
            return False
        message, signature = self._message(record, value), tail[:-1]
        if _digest(message, signature) in _verified:
            return True
        try:
            # Decoding skips junk, with which anyone could make a second form of a signed record.
            is_good = base64.b64encode(base64.b64decode(signature)) == signature
            is_good = is_good and self._verify(owner, message, signature)
        except ValueError:
            return False
        if is_good:
            _remember(message, signature)
        return is_good

    def sign_value(self, record: DHTRecord) -> bytes:
        sign = self._signers.get(self.owner_in(record.subkey) or b"")
        if sign is None:
            return record.value
        message = self._message(record, record.value)
        signature = sign(message)
        _remember(message, signature)
        return record.value + self._SIGNATURE + signature + b"]"

    def strip_value(self, record: DHTRecord) -> bytes:
        end = record.value.rfind(self._SIGNATURE) if self.protects(record.subkey) else -1
        return record.value if end < 0 else record.value[:end]

    def merge_with(self, other: RecordValidatorBase) -> bool:
        if type(other) is not type(self):
            return False
        self._signers |= other._signers
        return True

    def _message(self, record: DHTRecord, value: bytes) -> bytes:
        head = struct.pack(">ddQQ", record.expiration_time, record.lifetime, len(record.key), len(record.subkey))
        return _PURPOSE + self._OWNER + hashlib.sha256(head + record.key + record.subkey + value).digest()


class RSASignatureValidator(_SignatureValidator):
    """Lets only the holder of an RSA key write under a subkey that contains its `local_public_key`.

    The nodes that write, hold and read such a record all need this validator. The default key is one that the whole
    process shares.
    """

    _OWNER, _SIGNATURE = b"[owner:", b"[signature:"

    def __init__(self, private_key: RSAPrivateKey | None = None) -> None:
        private_key = private_key or RSAPrivateKey.process_wide()
        super().__init__(private_key.get_public_key().to_bytes(), private_key.sign)

    @property
    def priority(self) -> int:
        return 10

    @staticmethod
    def _verify(owner: bytes, message: bytes, signature: bytes) -> bool:
        return RSAPublicKey.from_bytes(owner).verify(message, signature)


class Ed25519SignatureValidator(_SignatureValidator):
    """Only a peer can write under a subkey that contains its `subkey_of`. Every node has one for its own identity."""

    _OWNER, _SIGNATURE = b"[owner-id:", b"[id-signature:"

    def __init__(self, identity: Identity) -> None:
        super().__init__(str(identity.peer_id).encode(), lambda message: base64.b64encode(identity.sign(message)))

    @property
    def priority(self) -> int:
        return sys.maxsize  # Outermost, so that a node without the writer's other validators can check it.

    @staticmethod
    def _verify(owner: bytes, message: bytes, signature: bytes) -> bool:
        return _peer_named(owner).has_signed(message, base64.b64decode(signature))


@functools.lru_cache(maxsize=1 << 14)
def subkey_of(peer_id: PeerID) -> bytes:
    """A subkey under which only this peer can write. So is any subkey that contains it."""
    return Ed25519SignatureValidator._OWNER + str(peer_id).encode() + b"]"


def owner_of(subkey: Hashable) -> PeerID | None:
    """The peer that signed the entry which `get` returned under this subkey, or None if no peer owns it."""
    try:
        return _peer_named(Ed25519SignatureValidator.owner_in(pack(subkey)) or b"")
    except ValueError:
        return None


def names_an_owner(subkey: bytes) -> bool:
    return any(kind.owner_in(subkey) for kind in (RSASignatureValidator, Ed25519SignatureValidator))


@functools.lru_cache(maxsize=1 << 14)
def _peer_named(owner: bytes) -> PeerID:
    peer_id = PeerID.from_base58(owner.decode())
    if str(peer_id).encode() != owner:
        raise ValueError("a peer ID has only one spelling")
    return peer_id


def _digest(message: bytes, signature: bytes) -> bytes:
    return hashlib.sha256(message + signature).digest()


def _remember(message: bytes, signature: bytes) -> None:
    if len(_verified) >= _MOST_VERIFIED:
        _verified.clear()  # Unlike an eviction order, this needs no lock between threads.
    _verified.add(_digest(message, signature))
