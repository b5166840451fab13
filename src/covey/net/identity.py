"""Ed25519 identities, the peer IDs that name them, and identity files."""

import functools
import hashlib
import os
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from covey.errors import AddressError, IdentityError
from covey.utils.files import create_private_file, read_small_text, warn_unless_private
from covey.utils.text import printable, reason_for

# libp2p's multihashes, so that IDs look as users know them: an inlined Ed25519 key, or a SHA-256 digest.
_KEY_PREFIX = bytes.fromhex("002408011220")
_DIGEST_PREFIX = bytes.fromhex("1220")
_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"

_FILE_MAGIC = "covey-identity"
_FILE_VERSION = "1"


@functools.total_ordering
class PeerID:
    """The name of a peer. It holds the peer's public key, prints as in libp2p, and is hashable and ordered."""

    __slots__ = ("_bytes",)

    def __init__(self, data: bytes) -> None:
        if data[:-32] not in (_KEY_PREFIX, _DIGEST_PREFIX):
            raise AddressError("these bytes are not a peer ID")
        self._bytes = bytes(data)

    @classmethod
    def from_base58(cls, text: str) -> Self:
        try:
            number = functools.reduce(lambda total, digit: total * 58 + _BASE58.index(digit), text[:64], 0)
            zeros = len(text) - len(text.lstrip("1"))
            return cls(bytes(zeros) + number.to_bytes((number.bit_length() + 7) // 8))
        except ValueError:
            raise AddressError(f"'{printable(text, 80)}' is not a peer ID; was it copied whole?") from None

    def to_bytes(self) -> bytes:
        return self._bytes

    def to_base58(self) -> str:
        number, digits = int.from_bytes(self._bytes), []
        while number:
            number, digit = divmod(number, 58)
            digits.append(_BASE58[digit])
        return "1" * (len(self._bytes) - len(self._bytes.lstrip(b"\0"))) + "".join(reversed(digits))

    def derive(self, index: int) -> "PeerID":
        """Name one of several members that share this peer. The first has the peer's own ID."""
        if index == 0:
            return self
        return PeerID(_DIGEST_PREFIX + hashlib.sha256(self._bytes + index.to_bytes(8)).digest())

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        """Whether `signature` is this peer's signature of `message`."""
        try:
            Ed25519PublicKey.from_public_bytes(self._bytes.removeprefix(_KEY_PREFIX)).verify(signature, message)
        except (InvalidSignature, ValueError):
            return False
        return True

    def __eq__(self, other: object) -> bool:
        return self._bytes == other._bytes if isinstance(other, PeerID) else NotImplemented

    def __lt__(self, other: "PeerID") -> bool:
        return self._bytes < other._bytes if isinstance(other, PeerID) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __str__(self) -> str:
        return self.to_base58()

    def __repr__(self) -> str:
        return f"PeerID({self})"


class Identity:
    """An Ed25519 private key. Whoever holds it is the peer that `peer_id` names.

    One identity serves one process at a time. A peer that is linked to the first process refuses a second one, which
    gets `IdentityInUseError`. If the first does not answer a ping within 2 s plus two round trips, the second counts as
    its restart and is accepted.
    """

    def __init__(self, seed: bytes | None = None) -> None:
        self._key = Ed25519PrivateKey.generate() if seed is None else Ed25519PrivateKey.from_private_bytes(seed)
        self.peer_id = PeerID(_KEY_PREFIX + self._key.public_key().public_bytes_raw())

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message)

    @classmethod
    def load_or_create(cls, path: str | os.PathLike[str]) -> Self:
        """Read an identity file, creating it first if it is missing. A damaged file is never replaced."""
        path = Path(path).expanduser()
        try:
            if not os.path.lexists(path):  # A broken link may point into a disk that is not mounted yet.
                cls()._save_unless_present(path)
            identity = cls._load(path)
            warn_unless_private(path)
            return identity
        except OSError as error:
            raise IdentityError(f"cannot use the identity file {path}: {reason_for(error)}") from error

    def _save_unless_present(self, path: Path) -> None:
        text = f"{_FILE_MAGIC} {_FILE_VERSION}\npeer {self.peer_id}\nsecret {self._key.private_bytes_raw().hex()}\n"
        try:
            create_private_file(path, text.encode())
        except FileExistsError:
            if not path.exists():
                raise NotADirectoryError(f"{path.parent} is not a directory") from None

    @classmethod
    def _load(cls, path: Path) -> Self:
        def damaged(reason: str) -> IdentityError:
            return IdentityError(
                f"the identity file {path} is damaged: {reason}. Restore it, or delete it to get a new peer ID"
            )

        try:
            words = read_small_text(path).split()
        except ValueError as error:
            raise damaged(str(error)) from None
        if words[:1] != [_FILE_MAGIC]:
            raise damaged(f"it does not start with '{_FILE_MAGIC}'" if words else "it is empty")
        if len(words) > 1 and words[1].isdecimal() and words[1] != _FILE_VERSION:
            raise IdentityError(f"the identity file {path} has format version {words[1]}; upgrade covey to read it")
        match words[1:]:
            case [version, "peer", peer, "secret", secret] if version == _FILE_VERSION:
                try:
                    identity = cls(bytes.fromhex(secret))
                except ValueError:
                    raise damaged("its secret is not 64 hexadecimal digits") from None
                if str(identity.peer_id) != peer:
                    raise damaged("its secret does not belong to its peer ID")
                return identity
        raise damaged("it should hold a version, a 'peer' line and a 'secret' line")
