"""An authority: a folder with a key, the tokens that it has issued, and its list of revocations."""

import os
import secrets
import time
from collections.abc import Collection
from pathlib import Path
from typing import Self

import msgspec

from covey.errors import CredentialError, LimitError
from covey.net.auth.tokens import LAST_SECOND, LONGEST_NAME, MOST_REVOKED, Revocations, Token
from covey.net.identity import Identity, PeerID
from covey.utils.files import create_private_file, replacing
from covey.utils.text import reason_for

_KEY, _ISSUED, _REVOKED = "authority.key", "issued", "revoked"
_SERIAL_BYTES = 8
_CLOCK_SLACK_SECONDS = 86_400


class Authority:
    """A folder with the key that issues and revokes a swarm's tokens. Peers do not need it, so it can stay offline."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        try:
            is_there = (self.folder / _KEY).exists()
        except OSError as error:
            raise CredentialError(f"cannot use the authority in {self.folder}: {reason_for(error)}") from None
        if not is_there:
            raise CredentialError(f"there is no authority in {self.folder}; make one with `covey auth create`")
        self._identity = Identity.load_or_create(self.folder / _KEY)
        self.id = self._identity.peer_id

    @classmethod
    def create(cls, folder: str | os.PathLike[str]) -> Self:
        key = Path(folder).expanduser() / _KEY
        if os.path.lexists(key):
            raise CredentialError(f"there already is an authority in {key.parent}")
        Identity.load_or_create(key)
        return cls(folder)

    def sign(self, holder: PeerID, seconds: float, name: str = "", *, only_follows: bool = False) -> Token:
        """Make a token, and keep no record of it."""
        if not 0 < seconds < LAST_SECOND - time.time():
            raise CredentialError("a token must be valid for a positive time that ends before the year 10000")
        if len(name) > LONGEST_NAME or not name.isprintable():
            raise CredentialError(f"a token's name must have at most {LONGEST_NAME} printable characters")
        serial, expires = secrets.token_bytes(_SERIAL_BYTES), round(time.time() + seconds)
        token = Token(authority=self.id.to_bytes(), serial=serial, holder=holder.to_bytes(), name=name, expires=expires)
        return msgspec.structs.replace(token, only_follows=only_follows).signed_by(self._identity)

    def issue(self, holder: PeerID, seconds: float, name: str = "", *, only_follows: bool = False) -> Token:
        """Make a token that holds for `seconds`, and record it, so that it can be found and revoked.

        With `only_follows`, its holder may follow runs and send them rollouts, and nothing else.
        """
        token = self.sign(holder, seconds, name, only_follows=only_follows)
        try:
            create_private_file(self.folder / _ISSUED / f"{token.serial.hex()}.token", f"{token}\n".encode())
        except OSError as error:
            raise CredentialError(f"cannot record the token in {self.folder}: {reason_for(error)}") from None
        return token

    def issued(self) -> list[Token]:
        paths = (self.folder / _ISSUED).glob("[!.]*.token")  # macOS leaves a ._NAME beside each file on a USB stick.
        return sorted(map(Token.load, paths), key=lambda token: token.expires)

    def revocations(self) -> Revocations | None:
        return Revocations.load(self.folder / _REVOKED) if (self.folder / _REVOKED).exists() else None

    def revoke(self, tokens: Collection[Token]) -> Revocations:
        """Return the new list, which takes effect on the peers that hear of it. Long-expired tokens drop out."""
        before = self.revocations()
        expired = {token.serial for token in self.issued() if token.expires + _CLOCK_SLACK_SECONDS < time.time()}
        serials = {*(before.serials if before else ()), *(token.serial for token in tokens)} - expired
        if len(serials) > MOST_REVOKED:
            raise LimitError(f"at most {MOST_REVOKED} unexpired tokens can be revoked")
        # By the clock, so that a folder that was restored from a backup still makes a newer list.
        number = max(time.time_ns(), before.number + 1 if before else 0)
        revocations = Revocations(authority=self.id.to_bytes(), number=number, serials=tuple(sorted(serials)))
        revocations = revocations.signed_by(self._identity)
        try:
            with replacing(self.folder / _REVOKED) as draft:
                draft.write_text(f"{revocations}\n")
        except OSError as error:
            raise CredentialError(f"cannot record the revocation in {self.folder}: {reason_for(error)}") from None
        return revocations
