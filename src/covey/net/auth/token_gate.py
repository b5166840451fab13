"""Admission by an authority's tokens. A peer trusts the authority that signed its own."""

import logging
import time
from pathlib import Path

from covey.errors import CredentialError, ProtocolError
from covey.net.auth.tokens import Revocations, Token, show_time
from covey.net.frames import decode, encode
from covey.net.identity import PeerID
from covey.net.links.admission import Gate
from covey.utils.files import replacing
from covey.utils.text import printable, reason_for

logger = logging.getLogger(__name__)

_RENEW = "ask the swarm's authority for a new one"


class TokenGate(Gate):
    """The handshake has already proved the holder's key, so the token itself is the proof."""

    scheme = "token"

    def __init__(self, token: Token, revocations: Revocations | None = None) -> None:
        self.token, self._revoked = token, frozenset[bytes]()
        self.only_follows = token.only_follows
        self._revocations: Revocations | None = None
        if revocations:
            self._take(revocations)

    def prove(self, binding: bytes) -> bytes:
        return encode(self.token)

    def objection(self, peer_id: PeerID, proof: bytes, binding: bytes) -> str | None:
        return self._flaw(peer_id, proof) or self.lapse(proof)

    def is_a_followers(self, proof: bytes) -> bool:
        token: Token = decode(proof, Token)
        return token.only_follows

    def certificate(self, peer_id: PeerID) -> bytes:
        return encode(self.token)

    def certifies(self, peer_id: PeerID, certificate: bytes, *, may_have_expired: bool) -> bool:
        if self._flaw(peer_id, certificate) or self.is_a_followers(certificate):
            return False
        return (
            decode(certificate, Token).serial not in self._revoked if may_have_expired else not self.lapse(certificate)
        )

    def _flaw(self, peer_id: PeerID, proof: bytes) -> str | None:
        try:
            token: Token = decode(proof, Token)
        except ProtocolError:
            return "the token is malformed"
        if token.authority != self.token.authority:
            return "the two tokens come from different authorities"
        if not token.is_genuine():
            return "the token's signature is wrong"
        if token.holder != peer_id.to_bytes():
            return f"{_name(token)} was issued to another key than {peer_id}; pass the identity_path that it is for"
        return None

    def lapse(self, proof: bytes) -> str | None:
        token: Token = decode(proof, Token)
        if token.serial in self._revoked:
            return f"{_name(token)} has been revoked; {_RENEW}"
        if token.expires <= time.time():
            return f"{_name(token)} expired at {show_time(token.expires)}; {_RENEW}, or check both machines' clocks"
        return None

    def gossip(self) -> bytes:
        return encode(self._revocations) if self._revocations else b""

    def learn(self, gossip: bytes) -> bool:
        return self._take(decode(gossip, Revocations))

    def _take(self, news: Revocations) -> bool:
        is_newer = self._revocations is None or news.number > self._revocations.number
        if not (is_newer and news.authority == self.token.authority and news.is_genuine()):
            return False
        self._revocations, self._revoked = news, frozenset(news.serials)
        return True


class TokenFileGate(TokenGate):
    """A new token in the file takes over without a restart. Revocations are kept beside it, and so outlive one."""

    def __init__(self, path: Path) -> None:
        token = Token.load(path)  # First, since it explains a path that cannot be used.
        self._path, self._revocations_path = path, path.with_name(f"{path.name}.revoked")
        saved = Revocations.load(self._revocations_path) if self._revocations_path.exists() else None
        super().__init__(token, saved)

    async def renew(self) -> bool:
        if (token := Token.load(self._path)) == self.token:
            return False
        if (token.authority, token.holder) != (self.token.authority, self.token.holder):
            raise CredentialError(f"the new token in {self._path} is for another key, or from another authority")
        if token.only_follows != self.only_follows:
            raise CredentialError(f"the new token in {self._path} has other rights; restart this peer to use it")
        self.token = token
        return True

    def learn(self, gossip: bytes) -> bool:
        if not super().learn(gossip):
            return False
        try:
            with replacing(self._revocations_path, patience=0.2) as draft:  # The loop waits meanwhile.
                draft.write_text(f"{self._revocations}\n")
        except OSError as error:
            logger.warning("Revocations cannot be kept in %s: %s", self._revocations_path, reason_for(error))
        return True


def _name(token: Token) -> str:
    return f"the token of {printable(token.name, 60)}" if token.name else "the token"
