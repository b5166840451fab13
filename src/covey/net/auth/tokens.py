"""What an authority signs: tokens, each for one peer's key, and the list of those that it has revoked."""

import datetime
from pathlib import Path
from typing import Annotated, ClassVar, Self

import msgspec

from covey.errors import AddressError, CredentialError
from covey.net import frames
from covey.net.auth import text_form
from covey.net.identity import Identity, PeerID
from covey.utils.files import read_small_text
from covey.utils.text import reason_for

MOST_REVOKED = 10_000
LONGEST_NAME = 200
LAST_SECOND = 253_402_300_799  # Of the year 9999.

Time = Annotated[int, msgspec.Meta(ge=0, le=LAST_SECOND)]


class Signed(msgspec.Struct, array_like=True, frozen=True, kw_only=True):
    kind: ClassVar[str]

    authority: frames.Token
    signature: frames.Token = b""

    @classmethod
    def parse(cls, text: str) -> Self:
        parsed: Self = text_form.unwrap(cls.kind, text, cls)
        if not parsed.is_genuine():
            raise CredentialError(f"the {cls.kind.removeprefix('covey-')}'s signature is wrong")
        return parsed

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.parse(read_small_text(path))
        except (OSError, ValueError) as error:
            raise CredentialError(f"cannot use {path}: {reason_for(error)}") from None

    def signed_by(self, authority: Identity) -> Self:
        return msgspec.structs.replace(self, signature=authority.sign(self._statement()))

    def is_genuine(self) -> bool:
        try:
            return PeerID(self.authority).has_signed(self._statement(), self.signature)
        except AddressError:
            return False

    def __str__(self) -> str:
        return text_form.wrap(self.kind, self._fields())

    def _statement(self) -> bytes:
        return f"{self.kind}:".encode() + frames.encode(msgspec.structs.replace(self, signature=b"")._fields())

    def _fields(self) -> tuple[object, ...]:
        return msgspec.structs.astuple(self)


class Token(Signed, frozen=True, kw_only=True):
    """It is no secret, since only the holder's key can use it.

    A member's signature leaves the last field out. To a covey that does not know it, a follower's token looks forged.
    """

    kind = "covey-token"

    serial: frames.Token
    holder: frames.Token
    name: Annotated[str, msgspec.Meta(max_length=LONGEST_NAME)]
    expires: Time
    only_follows: bool = False

    def _fields(self) -> tuple[object, ...]:
        return msgspec.structs.astuple(self)[: None if self.only_follows else -1]


class Revocations(Signed, frozen=True, kw_only=True):
    """A list with a higher `number` replaces this one."""

    kind = "covey-revocations"

    number: frames.Count
    serials: Annotated[tuple[frames.Token, ...], msgspec.Meta(max_length=MOST_REVOKED)]


def show_time(seconds: int) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
