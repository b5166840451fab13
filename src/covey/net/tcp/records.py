"""A frame as ciphertext: two lengths, a header record, and an optional payload record.

The header is opened first, so the receiver can choose where the payload is decrypted to. Bulk bytes are never copied in
user space: the cipher reads the sender's tensor and writes the receiver's buffer.
"""

import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from covey.errors import ProtocolError
from covey.net.tcp.secure import TAG_BYTES, RecordKeys
from covey.net.transport import NO_PAYLOAD, Frame, Payload

LENGTHS = struct.Struct("!II")
SMALL_BYTES = 1 << 16

_LARGE_BYTES = (2 << 20) + SMALL_BYTES
_SPARE_BUFFERS = 16
_TAMPERED = "a record failed authentication, so bytes were changed on the way"


class Scratch:
    """Ciphertext buffers that the channels of one host share. An idle channel holds none."""

    def __init__(self) -> None:
        self._spare: dict[int, list[memoryview]] = {SMALL_BYTES: [], _LARGE_BYTES: []}

    def take(self, nbytes: int) -> memoryview:
        size = SMALL_BYTES if nbytes <= SMALL_BYTES else max(nbytes, _LARGE_BYTES)
        spare = self._spare.get(size)
        return spare.pop() if spare else memoryview(bytearray(size))

    def give(self, buffer: memoryview) -> None:
        spare = self._spare.get(len(buffer))
        if spare is not None and len(spare) < _SPARE_BUFFERS:
            spare.append(buffer)


class _SealedPayload:
    def __init__(self, cipher: AESGCM, nonce: bytes, record: memoryview) -> None:
        self._cipher, self._nonce, self._record = cipher, nonce, record
        self.nbytes = len(record) - TAG_BYTES

    def read_into(self, target: memoryview) -> None:
        try:
            self._cipher.decrypt_into(self._nonce, self._record, None, target)
        except InvalidTag:
            raise ProtocolError(_TAMPERED) from None


def frame_bytes(header_bytes: int, payload_bytes: int) -> int:
    return LENGTHS.size + header_bytes + TAG_BYTES + (payload_bytes + TAG_BYTES if payload_bytes else 0)


def lengths_of(frame: Frame) -> tuple[int, int]:
    return len(frame.header), frame.payload.nbytes if frame.payload else 0


def seal(keys: RecordKeys, frame: Frame, sealed: memoryview) -> None:
    header_bytes, payload_bytes = lengths_of(frame)
    sealed[: LENGTHS.size] = lengths = LENGTHS.pack(header_bytes, payload_bytes)
    header_end = frame_bytes(header_bytes, 0)
    cipher, nonce = keys.next(header_bytes)
    cipher.encrypt_into(nonce, frame.header, lengths, sealed[LENGTHS.size : header_end])
    if frame.payload:
        cipher, nonce = keys.next(payload_bytes)
        cipher.encrypt_into(nonce, frame.payload, None, sealed[header_end:])


def unseal(keys: RecordKeys, sealed: memoryview) -> tuple[bytes, Payload]:
    """The payload is decrypted when it is read."""
    header_bytes, payload_bytes = LENGTHS.unpack_from(sealed)
    header_end = frame_bytes(header_bytes, 0)
    cipher, nonce = keys.next(header_bytes)
    try:
        header = cipher.decrypt(nonce, sealed[LENGTHS.size : header_end], sealed[: LENGTHS.size])
    except InvalidTag:
        raise ProtocolError(_TAMPERED) from None
    return header, _SealedPayload(*keys.next(payload_bytes), sealed[header_end:]) if payload_bytes else NO_PAYLOAD
