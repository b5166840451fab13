"""Moves a tensor between the ranks' parts and the whole, which is on the leader's CPU and never on a device."""

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from covey.cluster.comm.communicator import Communicator, Pending, as_bytes
from covey.tensors.kinds import local_part


def check_placement(name: str, tensor: torch.Tensor, ranks: tuple[int, ...]) -> None:
    if not isinstance(tensor, DTensor):
        return
    if (mesh := sorted(tensor.device_mesh.mesh.flatten().tolist())) != sorted(ranks):
        raise ValueError(f"{name} is spread over ranks {mesh}, but process_group has ranks {sorted(ranks)}")
    if not all(type(placement) in (Shard, Replicate) for placement in tensor.placements):
        raise ValueError(f"{name} is placed as {tensor.placements}; a site supports only Shard and Replicate")


def gather(comm: Communicator, tensor: torch.Tensor, whole: torch.Tensor | None = None) -> torch.Tensor | None:
    """Collective. On the leader, fill and return `whole`, or a new tensor. `tensor` gives the placement and values."""
    return gather_parts(comm, tensor, local_part(tensor), whole)


def gather_parts(
    comm: Communicator, like: torch.Tensor, part: torch.Tensor, whole: torch.Tensor | None = None
) -> torch.Tensor | None:
    """As `gather`, for a `part` of something that is placed `like` another tensor."""
    if comm.rank():
        if part.numel() and _is_first_holder(like, comm.members[comm.rank()], comm.members[0]):
            _start(comm, "send", part.cpu().contiguous(), 0).wait()
        return None
    whole = torch.empty(like.shape, dtype=part.dtype, device="cpu") if whole is None else whole
    arrivals = []
    for peer, rank in enumerate(comm.members):
        region = _region(whole.detach(), like, rank)
        if peer == 0:
            region.copy_(part)
        elif region.numel() and _is_first_holder(like, rank, comm.members[0]):
            buffer = _receiver(region)
            arrivals.append((region, buffer, _start(comm, "recv", buffer, peer)))
    for region, buffer, transfer in arrivals:
        transfer.wait()
        region.copy_(buffer)
    return whole


def spread(comm: Communicator, tensor: torch.Tensor, whole: torch.Tensor | None) -> None:
    """Collective. Give each rank's `tensor` its part of the leader's `whole`."""
    part = local_part(tensor)
    if whole is None:
        if part.numel():
            buffer = _receiver(part)
            _start(comm, "recv", buffer, 0).wait()
            part.copy_(buffer)
        return
    own, *others = (_region(whole.detach(), tensor, rank).contiguous() for rank in comm.members)
    transfers = [_start(comm, "send", region, peer) for peer, region in enumerate(others, 1) if region.numel()]
    part.copy_(own)
    for transfer in transfers:
        transfer.wait()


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
