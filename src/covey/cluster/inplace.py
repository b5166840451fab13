"""The collectives on one tensor, which has room for all ranks' parts. Part r is its r-th equal slice."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from covey.cluster import collectives
from covey.cluster.collectives import on_members
from covey.cluster.comm.calls import ReduceOp, filling, flat


def allreduce_inplace(tensor: Tensor, op: Any = ReduceOp.SUM, comm: Any = None) -> None:
    """Replace every rank's tensor with the combination of them all."""
    collectives.allreduce(tensor, tensor, op, comm)


def reduce_inplace(tensor: Tensor, dst: int, op: Any = ReduceOp.SUM, comm: Any = None) -> None:
    """Replace the tensor of rank `dst` with the combination of all. The other ranks' tensors stay as they are."""
    collectives.reduce(tensor, tensor, dst, op, comm)


@on_members
def reduce_scatter_inplace(tensor: Tensor, op: Any = ReduceOp.SUM, comm: Any = None) -> None:
    """Combine all ranks' tensors, and put the r-th equal slice of the result at the start of rank r's tensor."""
    with filling(tensor) as values:
        collectives.reduce_scatter(values, values[: len(values) // comm.nranks()], op, comm)


@on_members
def allgather_inplace(tensor: Tensor, comm: Any = None) -> None:
    """Fill the r-th equal slice of everyone's tensor with that slice of rank r's."""
    collectives.allgather(_part(tensor, comm.rank(), tensor.numel() // comm.nranks()), tensor, comm)


@on_members
def gather_inplace(tensor: Tensor, count: int, dst: int, comm: Any = None) -> None:
    """Fill the r-th slice of `count` values on rank `dst` with rank r's first `count`. It keeps its own slice."""
    collectives.gather(_part(tensor, dst if comm.rank() == dst else 0, count), tensor, dst, comm)


@on_members
def scatter_inplace(tensor: Tensor, count: int, src: int, comm: Any = None) -> None:
    """Put the r-th slice of `count` values from rank `src` at the start of rank r's tensor."""
    with filling(tensor) as values:
        collectives.scatter(values, values[:count], src, comm)


def alltoall_inplace(tensor: Tensor, comm: Any = None) -> None:
    """Like `alltoall`, with one tensor for sending and receiving."""
    collectives.alltoall(tensor, tensor, comm)


def alltoall_v_inplace(tensor: Tensor, counts: Sequence[int], displs: Sequence[int], comm: Any = None) -> None:
    """Like `alltoall_v`, with the same tensor, counts and offsets for sending and receiving."""
    collectives.alltoall_v(tensor, counts, displs, tensor, counts, displs, comm)


def _part(tensor: Tensor, index: int, count: int) -> Tensor:
    return flat(tensor)[index * count : (index + 1) * count]
