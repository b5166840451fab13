"""The handshake and the record keys, free of I/O.

Peers run Noise XX. As in libp2p, each signs its static Noise key with its Ed25519 identity and sends the
signature inside the handshake. The protocol version is the prologue, so it cannot be changed on the path.
"""

import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from noise.connection import Keypair, NoiseConnection
from noise.exceptions import NoiseValueError

from covey.errors import ProtocolError
from covey.net.identity import Identity, PeerID

PROTOCOL_VERSION = 7
MAGIC = b"covey"
PREAMBLE = struct.Struct("!5sH")
TAG_BYTES = 16

# Far below the point at which AES-GCM's security margin thins (RFC 8446, section 5.5).
REKEY_BYTES = 1 << 32
_RECORD_COST = 1024

_NOISE_PROTOCOL = b"Noise_XX_25519_AESGCM_SHA256"
_SIGNING_CONTEXT = b"covey static key:"
_SIGNATURE_BYTES = 64


class Credentials:
    """A static Noise key, and the proof that it belongs to an identity."""

    def __init__(self, identity: Identity) -> None:
        key = X25519PrivateKey.generate()
        self.static_key = key.private_bytes_raw()
        self.proof = identity.peer_id.to_bytes() + identity.sign(_SIGNING_CONTEXT + key.public_key().public_bytes_raw())


class RecordKeys:
    """The keys and counter nonces of one direction. Both ends count the same bytes, so they rekey in step."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._rekey()

    def next(self, nbytes: int) -> tuple[AESGCM, bytes]:
        """Return the cipher and the nonce for the next record."""
        if self._spent >= REKEY_BYTES:
            self._rekey()
        self._spent += nbytes + _RECORD_COST
        self._counter += 1
        return self._cipher, self._counter.to_bytes(12)

    def _rekey(self) -> None:
        material = HKDFExpand(hashes.SHA256(), 48, b"covey record key").derive(self._secret)
        self._secret, self._cipher = material[:32], AESGCM(material[32:])
        self._counter = self._spent = 0


class Handshake:
    """One side of Noise XX: the dialler writes, reads and writes; the listener does the opposite."""

    def __init__(self, credentials: Credentials, *, dialler: bool, version: int) -> None:
        self._proof = credentials.proof
        self._noise = NoiseConnection.from_name(_NOISE_PROTOCOL)
        if dialler:
            self._noise.set_as_initiator()
        else:
            self._noise.set_as_responder()
        self._noise.set_prologue(PREAMBLE.pack(MAGIC, version))
        self._noise.set_keypair_from_private_bytes(Keypair.STATIC, credentials.static_key)
        self._noise.start_handshake()
        self._state = self._noise.noise_protocol.handshake_state  # The library forgets it after the last message.

    def write_opening(self) -> bytes:
        return bytes(self._noise.write_message())

    def read_opening(self, message: bytes) -> None:
        self._read(message)

    def write_identity(self) -> bytes:
        try:
            return bytes(self._noise.write_message(self._proof))
        except ValueError:
            raise ProtocolError("its handshake key is invalid") from None

    def read_identity(self, message: bytes) -> PeerID:
        proof = self._read(message)
        try:
            peer_id = PeerID(proof[:-_SIGNATURE_BYTES])
        except ValueError:
            raise ProtocolError("its handshake holds no identity") from None
        if not peer_id.has_signed(_SIGNING_CONTEXT + self._state.rs.public_bytes, proof[-_SIGNATURE_BYTES:]):
            raise ProtocolError(f"it claims to be {peer_id} but does not hold that key")
        return peer_id

    @property
    def hash(self) -> bytes:
        """Of the whole handshake, once it is done. Noise offers it for binding other proofs to the connection."""
        return bytes(self._noise.get_handshake_hash())

    def record_keys(self) -> tuple[RecordKeys, RecordKeys]:
        """Return the keys for sending and for receiving, from the two that Noise splits off."""
        protocol = self._noise.noise_protocol
        return RecordKeys(protocol.cipher_state_encrypt.k), RecordKeys(protocol.cipher_state_decrypt.k)

    def _read(self, message: bytes) -> bytes:
        try:
            return bytes(self._noise.read_message(message))
        except (InvalidTag, NoiseValueError, ValueError):
            raise ProtocolError("its handshake is malformed, or was changed on the way") from None
