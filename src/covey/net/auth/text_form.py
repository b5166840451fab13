"""Invitations and tokens as one line of text, which survives chats and terminals: `KIND-VERSION-BASE32`."""

import base64
import binascii
import zlib
from typing import Any

from covey.errors import CredentialError, ProtocolError
from covey.net.frames import decode, encode

_VERSION = "1"
_CHECKSUM_BYTES = 4
_WRAPPING = "\"'`<>\ufeff\u200b"


def wrap(kind: str, content: object) -> str:
    data = encode(content)
    data += zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
    return f"{kind}-{_VERSION}-{base64.b32encode(data).decode().rstrip('=').lower()}"


def unwrap(kind: str, text: str, shape: Any) -> Any:
    """Line breaks and quotes around it do no harm. No error repeats the text, which may hold a secret."""
    noun, text = kind.removeprefix("covey-"), "".join(text.split()).strip(_WRAPPING).lower()
    if not text.startswith(f"{kind}-"):
        cause = f"it does not start with '{kind}-'" if text else "it is empty"
        raise CredentialError(f"this is no {noun}: {cause}")
    version, _, digits = text.removeprefix(f"{kind}-").partition("-")
    if version != _VERSION and version.isdecimal() and len(version) < 5:
        raise CredentialError(f"the {noun} has format version {version}; upgrade covey to read it")
    try:
        data = base64.b32decode(digits + "=" * (-len(digits) % 8), casefold=True)
        body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        if version == _VERSION and zlib.crc32(body).to_bytes(_CHECKSUM_BYTES) == checksum:
            return decode(body, shape)
    except (binascii.Error, ValueError, ProtocolError):
        pass
    raise CredentialError(f"the {noun} is damaged; was it copied whole?")
