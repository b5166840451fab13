"""Admission by tokens of your own design, through Hivemind's interface."""

import abc

import msgspec

from covey.errors import CredentialError, ProtocolError
from covey.net.frames import decode, encode
from covey.net.identity import PeerID
from covey.net.links.admission import Gate
from covey.utils.crypto import RSAPrivateKey, RSAPublicKey
from covey.utils.text import describe, printable


class AccessToken(msgspec.Struct, array_like=True):
    """The token of a `TokenAuthorizerBase`.

    `public_key` is the holder's, from `RSAPublicKey.to_bytes`. The other fields mean what your authorizer says.
    """

    username: str = ""
    public_key: bytes = b""
    expiration_time: str = ""
    signature: bytes = b""


class TokenAuthorizerBase(abc.ABC):
    """Admits peers by tokens of your own design.

    covey checks that a peer holds the key in its token. The methods run on covey's loop, so they must be brief.
    """

    def __init__(self, local_private_key: RSAPrivateKey | None = None) -> None:
        self._local_private_key = local_private_key or RSAPrivateKey.process_wide()
        self._local_public_key = self._local_private_key.get_public_key()
        self._local_access_token: AccessToken | None = None

    @property
    def local_public_key(self) -> RSAPublicKey:
        return self._local_public_key

    @abc.abstractmethod
    async def get_token(self) -> AccessToken:
        """Obtain a token for `local_public_key`."""

    @abc.abstractmethod
    def is_token_valid(self, access_token: AccessToken) -> bool:
        """Asked of another peer's token when it connects, and then every second."""

    @abc.abstractmethod
    def does_token_need_refreshing(self, access_token: AccessToken) -> bool:
        """Asked of our own token every second."""

    async def refresh_token_if_needed(self) -> None:
        if self._local_access_token is None or self.does_token_need_refreshing(self._local_access_token):
            self._local_access_token = await self.get_token()


class AuthorizerGate(Gate):
    scheme = "authorizer"

    def __init__(self, authorizer: TokenAuthorizerBase) -> None:
        if not isinstance(authorizer, TokenAuthorizerBase):
            raise TypeError(f"authorizer must be a covey.net.TokenAuthorizerBase, not a {type(authorizer).__name__}")
        self._authorizer = authorizer
        self._token: AccessToken | None = None

    def prove(self, binding: bytes) -> bytes:
        return encode([self._token, self._authorizer._local_private_key.sign(_statement(binding))])

    def objection(self, peer_id: PeerID, proof: bytes, binding: bytes) -> str | None:
        try:
            token, signature = decode(proof, tuple[AccessToken, bytes])
            is_holder = RSAPublicKey.from_bytes(token.public_key).verify(_statement(binding), signature)
        except (ProtocolError, ValueError):
            return "the token is malformed"
        return self.lapse(proof) if is_holder else f"{_name(token)} was issued to another key"

    def lapse(self, proof: bytes) -> str | None:
        token, _ = decode(proof, tuple[AccessToken, bytes])
        try:
            is_valid = self._authorizer.is_token_valid(token)
        except Exception as error:  # A stranger has chosen its input.
            return f"the authorizer could not read {_name(token)} ({printable(describe(error), 100)})"
        return None if is_valid else f"the authorizer finds {_name(token)} invalid or expired"

    async def renew(self) -> bool:
        await self._authorizer.refresh_token_if_needed()
        found = self._authorizer._local_access_token
        try:
            token = msgspec.convert([getattr(found, field) for field in AccessToken.__struct_fields__], AccessToken)
        except (AttributeError, msgspec.ValidationError) as error:
            raise CredentialError(f"get_token must return an AccessToken: {error}") from None
        before, self._token = self._token, token
        return token != before


def _statement(binding: bytes) -> bytes:
    return b"covey authorizer:" + binding


def _name(token: AccessToken) -> str:
    return f"the token of {printable(token.username, 60)}" if token.username else "the token"
