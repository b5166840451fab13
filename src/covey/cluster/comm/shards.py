"""Moves tensors between the ranks' parts and the wholes, which are on the leader's CPU and never on a device.

A rank waits for its device once for each bucket that it sends, and not at all for what it receives.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from covey.cluster.comm.communicator import Communicator, Pending, as_bytes
from covey.tensors.kinds import local_part
from covey.tensors.transfer import copy_all, fetch, in_buckets


class Piece(NamedTuple):
    """This rank's `part` of something that is placed `like` a tensor. Only the leader has the `whole`."""

    like: torch.Tensor
    part: torch.Tensor
    whole: torch.Tensor | None

    @classmethod
    def of(cls, tensor: torch.Tensor, whole: torch.Tensor | None) -> Self:
        return cls(tensor, local_part(tensor), whole)


def check_placement(name: str, tensor: torch.Tensor, ranks: tuple[int, ...]) -> None:
    if not isinstance(tensor, DTensor):
        return
    if (mesh := sorted(tensor.device_mesh.mesh.flatten().tolist())) != sorted(ranks):
        raise ValueError(f"{name} is spread over ranks {mesh}, but process_group has ranks {sorted(ranks)}")
    if not all(type(placement) in (Shard, Replicate) for placement in tensor.placements):
        raise ValueError(f"{name} is placed as {tensor.placements}; a site supports only Shard and Replicate")


def gather(comm: Communicator, pieces: Sequence[Piece]) -> None:
    """Collective. Fill the leader's wholes."""
    rank, leader = comm.members[comm.rank()], comm.members[0]
    if rank != leader:
        for part in fetch(part for like, part, _ in pieces if part.numel() and _is_first_holder(like, rank, leader)):
            _start(comm, "send", part.contiguous(), 0).wait()
        return
    for piece, part in zip(pieces, fetch(piece.part for piece in pieces), strict=True):
        own, *others = _regions(comm, piece)
        arrivals = [
            (region, buffer := _receiver(region), _start(comm, "recv", buffer, peer))
            for peer, region in enumerate(others, 1)
            if region.numel() and _is_first_holder(piece.like, comm.members[peer], leader)
        ]
        own.copy_(part)
        for region, buffer, transfer in arrivals:
            transfer.wait()
            region.copy_(buffer)


def spread(comm: Communicator, pieces: Sequence[Piece]) -> None:
    """Collective. Fill each rank's parts from the leader's wholes."""
    for bucket in in_buckets(pieces, lambda piece: piece.part.nbytes):
        values = [_receive_part(comm, piece) if comm.rank() else _send_parts(comm, piece) for piece in bucket]
        copy_all([piece.part for piece in bucket], values)


def _receive_part(comm: Communicator, piece: Piece) -> torch.Tensor:
    buffer = _receiver(piece.part)
    if buffer.numel():
        _start(comm, "recv", buffer, 0).wait()
    return buffer


def _send_parts(comm: Communicator, piece: Piece) -> torch.Tensor:
    """Return the leader's own."""
    own, *others = _regions(comm, piece)
    sent = {peer: region.contiguous() for peer, region in enumerate(others, 1) if region.numel()}
    for transfer in [_start(comm, "send", region, peer) for peer, region in sent.items()]:
        transfer.wait()
    return own


def _regions(comm: Communicator, piece: Piece) -> list[torch.Tensor]:
    assert piece.whole is not None
    return [_region(piece.whole.detach(), piece.like, rank) for rank in comm.members]


def _receiver(target: torch.Tensor) -> torch.Tensor:
    return target if target.is_cpu and target.is_contiguous() else target.new_empty(target.shape, device="cpu")


def _start(comm: Communicator, operation: str, tensor: torch.Tensor, peer: int) -> Pending:
    return comm.start(operation, tensor, [as_bytes(tensor)], peer, 0)


def _region(whole: torch.Tensor, like: torch.Tensor, rank: int) -> torch.Tensor:
    """The view of `whole` that `rank` holds. Shards are cut as by `torch.chunk`, so the last ones may be empty."""
    for placement, position, count in _places(like, rank):
        if isinstance(placement, Shard):
            size = whole.shape[placement.dim]
            length = -(-size // count)
            start = min(position * length, size)
            whole = whole.narrow(placement.dim, start, min(length, size - start))
    return whole


def _is_first_holder(like: torch.Tensor, rank: int, leader: int) -> bool:
    """Of the ranks that hold the same part, only the one in line with the leader sends it."""
    places = zip(_places(like, rank), _places(like, leader), strict=True)
    return isinstance(like, DTensor) and all(isinstance(own[0], Shard) or own == first for own, first in places)


def _places(like: torch.Tensor, rank: int) -> list[tuple[object, int, int]]:
    """For each dimension of the mesh: the placement, the rank's position, and the length."""
    if not isinstance(like, DTensor):
        return []
    mesh = like.device_mesh.mesh
    return list(zip(like.placements, (mesh == rank).nonzero()[0].tolist(), mesh.shape, strict=True))
