"""What Bagua's `communication` module has beyond covey's collectives, and its methods of torch's process groups."""

from collections.abc import Iterable
from typing import Any

import torch

from covey import cluster
from covey.cluster.buckets.flat import flats_of
from covey.cluster.comm.communicator import Communicator
from covey.utils import environment


class CommMember:
    WORLD = None  # As a collective's `comm`.


def init_process_group(
    store: Any = None, rank: int = -1, world_size: int = -1, local_world_size: int = -1, **options: Any
) -> None:
    """A store may come without the numbers, if a launcher has given them."""
    if store is not None and (rank, world_size, local_world_size) == (-1, -1, -1) and environment.text("RANK"):
        rank, world_size, local_world_size = cluster.get_rank(), cluster.get_world_size(), cluster.get_local_size()
    cluster.init_process_group(store, rank, world_size, local_world_size, **options)


def broadcast_coalesced(tensors: Iterable[torch.Tensor], src: int = 0, comm: Any = None) -> None:
    for flat in flats_of(tensors):
        cluster.broadcast(flat.read(), src, comm)
        flat.write()


def allreduce_coalesced_inplace(
    tensors: Iterable[torch.Tensor], op: Any = cluster.ReduceOp.SUM, comm: Any = None
) -> None:
    for flat in flats_of(tensors):
        cluster.allreduce_inplace(flat.read(), op, comm)
        flat.write()


def bagua_patch(group: Any, stream: object = None) -> Any:
    """covey converts a group on first use, and remembers it."""
    return group


def bagua_pg(group: Any) -> cluster.ProcessGroup:
    return cluster.from_torch_group(group)


def bagua_get_global_communicator(group: Any) -> Communicator:
    return bagua_pg(group).get_global_communicator()


def bagua_get_inter_node_communicator(group: Any) -> Communicator:
    return bagua_pg(group).get_inter_node_communicator()


def bagua_get_intra_node_communicator(group: Any) -> Communicator:
    return bagua_pg(group).get_intra_node_communicator()
