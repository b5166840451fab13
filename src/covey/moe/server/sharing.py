"""An expert's state from one server to another, as a snapshot whose subject is the expert's UID."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from covey.averaging.membership.member import Member
from covey.averaging.state.snapshots import CopiedState, decode_state, encode_state
from covey.averaging.state.transfer import Donor, Download, Snapshot
from covey.compression import NoCompression
from covey.dht.routing import Contact
from covey.errors import StateError
from covey.moe.server.backend import ModuleBackend
from covey.net import Host, PeerID
from covey.tensors.nested import flatten
from covey.utils.concurrency.runtime import in_worker

_PREFIX = "covey.moe"  # No averager's prefix has a dot.


def share_states(host: Host, backends: Mapping[str, ModuleBackend]) -> Donor:
    """One donor serves all the experts, so that `Limits.state_downloads` bounds their copies together."""
    by_subject = {_subject(uid): backend for uid, backend in backends.items()}

    async def provide(subject: bytes) -> Snapshot | None:
        return await in_worker(_snapshot, by_subject[subject]) if subject in by_subject else None

    return Donor(host, _PREFIX, _member(host.peer_id, host.addresses), provide, always_copies=True)


async def download_state(host: Host, peer: PeerID, uid: str) -> tuple[Any, list[torch.Tensor]]:
    """Return an expert's state, flattened. Raise `PeerError` if the peer does not deliver it."""
    donor = _member(peer, (await host.connect(peer)).addresses)
    if (snapshot := await Download(host, _PREFIX, [[donor]], subject=_subject(uid)).run()) is None:
        raise StateError(f"peer {peer} no longer has it")
    return await in_worker(decode_state, snapshot, NoCompression(), host.limits.state_bytes)


def _snapshot(backend: ModuleBackend) -> Snapshot:
    tensors: list[torch.Tensor] = []
    outline = flatten(backend.state_dict(), tensors)
    return encode_state(CopiedState(outline, tensors, ()), NoCompression())


def _subject(uid: str) -> bytes:
    """A UID may be longer than a subject."""
    return hashlib.sha256(uid.encode()).digest()


def _member(peer: PeerID, addresses: tuple[str, ...]) -> Member:
    return Member(Contact(peer.to_bytes(), addresses), 0)
