"""Who may connect. Both ends prove themselves when a link opens, so every service on it is guarded alike.

A proof is bound to the handshake's hash and to the prover's ID, so it is of no use on any other connection.
"""

import abc
import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import ClassVar

from covey.errors import CredentialError
from covey.net.frames import Credential, Scheme
from covey.net.identity import PeerID
from covey.net.links.link import Link, LinkContext
from covey.net.refusals import RefusalLog
from covey.net.transport import Payload
from covey.utils.text import describe

logger = logging.getLogger(__name__)

REVIEW_SECONDS = 1.0

_RENEWAL, _GOSSIP = "covey.admission.renewal", "covey.admission.gossip"
_NEEDS: dict[Scheme | None, str] = {
    None: "nothing",
    "secret": "a secret",
    "token": "a token",
    "authorizer": "an authorizer's token",
}
_ADVICE: dict[Scheme | None, str] = {
    None: "either leave out the secret or token, or give all peers one",
    "secret": "pass the swarm's invitation as initial_peers, or its secret as secret or COVEY_SECRET",
    "token": "get one from the swarm's authority, and pass token_path and identity_path",
    "authorizer": "pass the swarm's authorizer",
}


class Gate(abc.ABC):
    """One way of admission. Reasons are read at both ends, so they name neither."""

    scheme: ClassVar[Scheme]
    only_follows = False  # Our own credential admits us only to follow runs, and to send them rollouts.

    @abc.abstractmethod
    def prove(self, binding: bytes) -> bytes: ...

    @abc.abstractmethod
    def objection(self, peer_id: PeerID, proof: bytes, binding: bytes) -> str | None:
        """The reason to refuse a peer, if there is one."""

    def is_a_followers(self, proof: bytes) -> bool:
        """Of a proof that we have accepted."""
        return False

    def certificate(self, peer_id: PeerID) -> bytes:
        """What shows that our ID is a member's, also to those who have no link to us."""
        return b""

    def certifies(self, peer_id: PeerID, certificate: bytes, *, may_have_expired: bool) -> bool:
        """Without followers, all who are admitted are members."""
        return True

    def lapse(self, proof: bytes) -> str | None:
        """The reason why a proof that we have accepted no longer holds."""
        return None

    async def renew(self) -> bool:
        """Called at the start, and then every second. Return whether we have something new to prove."""
        return False

    def gossip(self) -> bytes:
        """What all members should know."""
        return b""

    def learn(self, gossip: bytes) -> bool:
        """Return whether a member's gossip was genuine and new."""
        return False


class AdmissionControl:
    """Without a `gate`, it admits exactly those who bring no credential."""

    def __init__(self, peer_id: PeerID, gate: Gate | None, context: LinkContext, links: Callable[[], Iterable[Link]]):
        self._peer_id, self._gate, self._links = peer_id, gate, links
        self._refusals = RefusalLog()
        self._has_renewed = False
        if gate:
            context.topics[_RENEWAL] = (Credential, self._on_renewal)
            context.topics[_GOSSIP] = (bytes, self._on_gossip)
            context.open_topics |= {_RENEWAL, _GOSSIP}
            # Apart, or a renewal that waits for a server would keep lapsed peers in.
            context.tasks.spawn(self._keep_renewing(gate))
            context.tasks.spawn(self._keep_reviewing(gate))

    def credential(self, binding: bytes) -> Credential | None:
        gate = self._gate
        return Credential(gate.scheme, gate.prove(binding + self._peer_id.to_bytes())) if gate else None

    def objection(self, peer_id: PeerID, credential: Credential | None, binding: bytes) -> str | None:
        ours, theirs = self._gate.scheme if self._gate else None, credential.scheme if credential else None
        if ours != theirs:
            return f"admission takes {_NEEDS[ours]}, and {_NEEDS[theirs]} was shown; {_ADVICE[ours]}"
        if self._gate and credential:
            return self._gate.objection(peer_id, credential.proof, binding + peer_id.to_bytes())
        return None

    def is_a_followers(self, credential: Credential | None) -> bool:
        return bool(self._gate and credential and self._gate.is_a_followers(credential.proof))

    def note_refusal(self, peer_id: PeerID, reason: str) -> None:
        self._refusals.note(f"peer {peer_id}", reason)

    def welcome(self, link: Link) -> None:
        if self._gate and (gossip := self._gate.gossip()):
            link.post(_GOSSIP, gossip)
        if self._has_renewed and link.dialled:  # Perhaps while our Hello was on its way.
            link.post(_RENEWAL, self.credential(link.binding))

    async def _keep_renewing(self, gate: Gate) -> None:
        complaint = None
        while True:
            await asyncio.sleep(REVIEW_SECONDS)
            try:
                if await gate.renew():
                    self._has_renewed = True
                    for link in self._links():
                        link.post(_RENEWAL, self.credential(link.binding))
                complaint = None
            except Exception as error:  # An authorizer is the user's code, and may ask a server that is down.
                if complaint != (complaint := str(error) if isinstance(error, CredentialError) else describe(error)):
                    logger.warning("Could not renew this peer's token: %s", complaint)

    async def _keep_reviewing(self, gate: Gate) -> None:
        while True:
            await asyncio.sleep(REVIEW_SECONDS)
            self._expel_lapsed(gate)

    def _expel_lapsed(self, gate: Gate) -> None:
        for link in self._links():
            if link.credential and (reason := gate.lapse(link.credential.proof)):
                self._expel(link, reason)

    def _expel(self, link: Link, reason: str) -> None:
        self.note_refusal(link.peer_id, reason)
        link.refuse(reason)

    def _on_renewal(self, link: Link, credential: Credential, _: Payload) -> None:
        if reason := self.objection(link.peer_id, credential, link.binding):
            self._expel(link, reason)
        elif self.is_a_followers(credential) != link.only_follows:
            self._expel(link, "the new token has other rights than the last")
        else:
            link.credential = credential

    def _on_gossip(self, source: Link, gossip: bytes, _: Payload) -> None:
        if self._gate and self._gate.learn(gossip):
            self._expel_lapsed(self._gate)
            for link in self._links():
                if link is not source:
                    link.post(_GOSSIP, gossip)
