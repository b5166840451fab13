"""A run's weights or its checkpoint, from a live peer to someone who lacks the model's code."""

from typing import Any, NamedTuple

import msgspec

from covey.averaging.membership.member import Member
from covey.averaging.state.snapshots import CopiedState, decode_state, encode_state, spooled_copies
from covey.averaging.state.transfer import Download, Snapshot
from covey.compression import NoCompression
from covey.dht import DHTNode
from covey.errors import ProtocolError, StateError
from covey.net.frames import Count
from covey.optim.front_desk import look_up
from covey.tensors.nested import flatten, unflatten
from covey.utils.concurrency.runtime import in_worker

WEIGHTS, WITH_FROZEN, CHECKPOINT = b"", b"with frozen weights", b"checkpoint"

_STALL_SECONDS = 600.0


class Position(NamedTuple):
    generation: Count
    epoch: Count
    samples: Count | None


def position_of(checkpoint: Any) -> Position:
    """How far a fetched checkpoint has got, by its own account."""
    try:
        state, run = checkpoint["optimizer"]["state"], checkpoint["optimizer"].get("covey_run", {})
        samples = run.get("provenance", {}).get("samples")
        return msgspec.convert([run.get("generation", 0), state["local_epoch"], samples], Position)
    except (LookupError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise ProtocolError(f"the peer's checkpoint is malformed: {error}") from None


def snapshot_of(content: Any) -> Snapshot:
    """It copies the tensors in a nested value."""
    tensors: list[Any] = []
    tree = flatten(content, tensors)
    return encode_state(CopiedState(tree, spooled_copies(tensors), ()), NoCompression())


async def fetch(node: DHTNode, run_id: str, subject: bytes) -> Any:
    """Return the nested value that the peers who are furthest on give for a subject."""
    overview, milestone = await look_up(node, run_id)
    least = milestone if milestone.is_end else (milestone.generation, 0)
    tiers: dict[bytes, list[Member]] = {}
    for member, peer in overview.furthest_first() if overview else ():
        if not (member.is_client or peer.is_auxiliary) and (peer.stamp.generation, peer.epoch) >= least:
            tiers.setdefault(peer.stamp.key, []).append(member)
    download = Download(node.host, f"{run_id}/export", [*tiers.values()], subject=subject, stall_timeout=_STALL_SECONDS)
    if (snapshot := await download.run()) is None:
        raise StateError(f"no peer that can be dialled has the latest weights of run '{run_id}'; export a checkpoint")
    tree, tensors = await in_worker(decode_state, snapshot, NoCompression(), node.host.limits.state_bytes)
    try:
        return unflatten(tree, tensors)
    except (ValueError, TypeError, LookupError) as error:
        raise ProtocolError(f"the peer's state is malformed: {error}") from None
