"""Chooses the way of admission from a peer's arguments, variables and files."""

import os
import unicodedata
from pathlib import Path

from covey.errors import CredentialError
from covey.net.address import INVITATION_PREFIX, may_hold_invitation
from covey.net.auth.authorizer import AuthorizerGate, TokenAuthorizerBase
from covey.net.auth.invitation import Invitation, is_invitation
from covey.net.auth.shared_secret import SecretGate
from covey.net.auth.token_gate import TokenFileGate
from covey.net.links.admission import Gate
from covey.utils import environment
from covey.utils.files import read_small_text, warn_unless_private
from covey.utils.text import reason_for

PathLike = str | os.PathLike[str]


def choose_gate(
    invited_with: str | None = None,
    *,
    secret: str | None = None,
    secret_path: PathLike | None = None,
    token_path: PathLike | None = None,
    authorizer: TokenAuthorizerBase | None = None,
) -> Gate | None:
    """The variables count only if no argument, and no invitation, says anything."""
    if all(given is None for given in (invited_with, secret, secret_path, token_path, authorizer)):
        secret, secret_path, token_path = (
            environment.text(f"COVEY_{name}") or None for name in ("SECRET", "SECRET_PATH", "TOKEN_PATH")
        )
    texts = [
        invited_with,
        secret,
        None if secret_path is None else _read_secret(named_file("secret_path", secret_path)),
    ]
    secrets = {_secret_in(text) for text in texts if text is not None}
    if len(secrets) > 1:
        raise CredentialError("this peer was given two different secrets, by its invitation, secret or secret_path")
    if len(secrets) + (token_path is not None) + (authorizer is not None) > 1:
        raise CredentialError("a swarm admits by a secret, by tokens or by an authorizer; give this peer only one")
    if token_path is not None:
        return TokenFileGate(named_file("token_path", token_path))
    if authorizer is not None:
        return AuthorizerGate(authorizer)
    return SecretGate(secrets.pop()) if secrets else None


def named_file(option: str, given: PathLike) -> Path:
    """Absolute, since a token's file is read again later, when the program may be in another folder."""
    path = Path(given).expanduser().absolute()
    if may_hold_invitation(path.name) and not os.path.lexists(path):
        raise CredentialError(f"{option} takes the name of a file, not what the file holds")
    return path


def read_invitation(path: Path) -> Invitation:
    return _invitation_in(_read_secret(path))


def _invitation_in(text: str) -> Invitation:
    """Perhaps after other words, as in the saved output of `covey dht`."""
    return Invitation.parse(text[max(text.lower().find(INVITATION_PREFIX), 0) :])


def _secret_in(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"a secret must be a string, not {type(text).__name__}")
    if is_invitation(text):
        text = _invitation_in(text).secret
    return unicodedata.normalize("NFC", text.strip())  # Systems differ in how they spell an accented letter.


def _read_secret(path: Path) -> str:
    try:
        text = read_small_text(path)
    except (OSError, ValueError) as error:
        raise CredentialError(f"cannot read the secret in {path}: {reason_for(error)}") from None
    if not text.strip():
        raise CredentialError(f"cannot read the secret in {path}: it is empty")
    warn_unless_private(path)
    return text
