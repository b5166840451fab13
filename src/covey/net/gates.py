"""Chooses the way of admission from a peer's arguments, variables and files."""

import os
from pathlib import Path

from covey.errors import CredentialError
from covey.net.admission import Gate
from covey.net.authorizer import AuthorizerGate, TokenAuthorizerBase
from covey.net.invitation import Invitation, is_invitation
from covey.net.shared_secret import SecretGate
from covey.net.token_gate import TokenFileGate
from covey.utils import environment
from covey.utils.files import read_small_text, warn_unless_private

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
    texts = [invited_with, secret, None if secret_path is None else _read_secret(Path(secret_path).expanduser())]
    secrets = {_secret_in(text) for text in texts if text is not None}
    if len(secrets) > 1:
        raise CredentialError("this peer was given two different secrets, by its invitation, secret or secret_path")
    if len(secrets) + (token_path is not None) + (authorizer is not None) > 1:
        raise CredentialError("a swarm admits by a secret, by tokens or by an authorizer; give this peer only one")
    if token_path is not None:
        return TokenFileGate(Path(token_path).expanduser())
    if authorizer is not None:
        return AuthorizerGate(authorizer)
    return SecretGate(secrets.pop()) if secrets else None


def _secret_in(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"a secret must be a string, not {type(text).__name__}")
    return Invitation.parse(text).secret if is_invitation(text) else text.strip()


def _read_secret(path: Path) -> str:
    try:
        text = read_small_text(path)
    except (OSError, ValueError) as error:
        raise CredentialError(
            f"cannot read the secret in {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    warn_unless_private(path)
    return text
