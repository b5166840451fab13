"""Blocking collectives. Ranks count within `comm`, which is the whole world by default; a non-member does nothing.

Tensors are taken as flat, in their logical order. What is sent is never changed, unless it is also received into.
"""

import functools
import inspect
import pickle
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from covey.cluster.comm.calls import Call, ReduceOp, apart_from, communicator_of, filling, flat, reduce_op
from covey.cluster.comm.communicator import as_bytes
from covey.errors import RankMismatchError

P = ParamSpec("P")
T = TypeVar("T")


def on_members(function: Callable[P, T]) -> Callable[P, T | None]:
    """Call `function` with a `Communicator` as its `comm`, if this rank is in it."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T | None:
        bound = signature.bind(*args, **kwargs)
        comm = bound.arguments["comm"] = communicator_of(bound.arguments.get("comm"))
        return function(*bound.args, **bound.kwargs) if comm.is_member else None

    return call


@on_members
def barrier(comm: Any = None) -> None:
    """Wait until all ranks have called it."""
    with Call("barrier", comm):
        pass


@on_members
def broadcast(tensor: Tensor, src: int = 0, comm: Any = None) -> None:
    """Copy the tensor of rank `src` into those of the other ranks, which have the same size."""
    with Call("broadcast", comm) as call:
        call.moves(tensor)
        call.has_root(src)
    with filling(tensor) as values:
        comm.start_broadcast(values, src).wait()


@on_members
def broadcast_object(obj: Any, src: int = 0, comm: Any = None) -> Any:
    """Return a copy of the object that rank `src` passed. It is pickled: a cluster trusts its ranks."""
    data = b""
    with Call("broadcast_object", comm) as call:
        call.has_root(src)
        try:
            data = pickle.dumps(obj if comm.rank() == src else None)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            call.require(False, str(error))
    return pickle.loads(comm.broadcast_bytes(data, src))


@on_members
def allreduce(send_tensor: Tensor, recv_tensor: Tensor, op: Any = ReduceOp.SUM, comm: Any = None) -> None:
    """Combine all ranks' `send_tensor` into everyone's `recv_tensor`, which has the same size."""
    with Call("allreduce", comm) as call:
        call.moves(send_tensor)
        call.reduces(send_tensor, op := reduce_op(op))
        call.fits("recv_tensor", recv_tensor, send_tensor, send_tensor.numel())
    with filling(recv_tensor) as values:
        if recv_tensor is not send_tensor:
            values.copy_(apart_from(values, send_tensor))
        comm.start_allreduce(values, _backend_op(op)).wait()
        _finish(values, op, comm)


@on_members
def reduce(send_tensor: Tensor, recv_tensor: Tensor, dst: int, op: Any = ReduceOp.SUM, comm: Any = None) -> None:
    """Combine all ranks' `send_tensor` into the `recv_tensor` of rank `dst`. The others do not use theirs."""
    with Call("reduce", comm) as call:
        call.moves(send_tensor)
        call.reduces(send_tensor, op := reduce_op(op))
        call.has_root(dst)
        if comm.rank() == dst:
            call.fits("recv_tensor", recv_tensor, send_tensor, send_tensor.numel())
    values = flat(send_tensor).clone()
    comm.start_reduce(values, dst, _backend_op(op)).wait()
    if comm.rank() == dst:
        recv_tensor.detach().copy_(_finish(values, op, comm).view(recv_tensor.shape))


@on_members
def reduce_scatter(send_tensor: Tensor, recv_tensor: Tensor, op: Any = ReduceOp.SUM, comm: Any = None) -> None:
    """Combine all ranks' `send_tensor`, and give rank r its r-th equal slice in `recv_tensor`."""
    with Call("reduce_scatter", comm) as call:
        call.moves_parts_of(send_tensor)
        call.reduces(send_tensor, op := reduce_op(op))
        call.fits("recv_tensor", recv_tensor, send_tensor, send_tensor.numel() // comm.nranks())
    parts = list(apart_from(recv_tensor, send_tensor).tensor_split(comm.nranks()))
    with filling(recv_tensor) as values:
        comm.start("reduce_scatter", values, values, parts, _backend_op(op)).wait()
        _finish(values, op, comm)


@on_members
def allgather(send_tensor: Tensor, recv_tensor: Tensor, comm: Any = None) -> None:
    """Join all ranks' `send_tensor`, in the order of the ranks, in everyone's `recv_tensor`."""
    with Call("allgather", comm) as call:
        call.moves(send_tensor)
        call.fits("recv_tensor", recv_tensor, send_tensor, send_tensor.numel() * comm.nranks())
    with filling(recv_tensor) as values:
        comm.start_allgather(apart_from(values, send_tensor), values).wait()


@on_members
def gather(send_tensor: Tensor, recv_tensor: Tensor, dst: int, comm: Any = None) -> None:
    """Join all ranks' `send_tensor` in the `recv_tensor` of rank `dst`. The others do not use theirs."""
    with Call("gather", comm) as call:
        call.moves(send_tensor)
        call.has_root(dst)
        if comm.rank() == dst:
            call.fits("recv_tensor", recv_tensor, send_tensor, send_tensor.numel() * comm.nranks())
    options = dist.GatherOptions()
    options.rootRank = dst
    if comm.rank() != dst:
        comm.start("gather", send_tensor, [], [as_bytes(flat(send_tensor))], options).wait()
        return
    with filling(recv_tensor) as values:
        own = as_bytes(apart_from(values, send_tensor))
        comm.start("gather", values, [comm.byte_rows(values)], [own], options).wait()


@on_members
def scatter(send_tensor: Tensor, recv_tensor: Tensor, src: int, comm: Any = None) -> None:
    """Give rank r the r-th equal slice of the `send_tensor` of rank `src`. The others do not use theirs."""
    with Call("scatter", comm) as call:
        call.moves(recv_tensor)
        call.has_root(src)
        if comm.rank() == src:
            call.fits("send_tensor", send_tensor, recv_tensor, recv_tensor.numel() * comm.nranks())
    options = dist.ScatterOptions()
    options.rootRank = src
    parts = [comm.byte_rows(apart_from(recv_tensor, send_tensor))] if comm.rank() == src else []
    with filling(recv_tensor) as values:
        comm.start("scatter", values, [as_bytes(values)], parts, options).wait()


@on_members
def alltoall(send_tensor: Tensor, recv_tensor: Tensor, comm: Any = None) -> None:
    """Send the r-th equal slice of `send_tensor` to rank r, and receive its slice as the r-th of `recv_tensor`."""
    with Call("alltoall", comm) as call:
        call.moves_parts_of(send_tensor)
        call.fits("recv_tensor", recv_tensor, send_tensor, send_tensor.numel())
    with filling(recv_tensor) as values:
        comm.start_alltoall(apart_from(values, send_tensor), values).wait()


@on_members
def alltoall_v(
    send_tensor: Tensor,
    send_counts: Sequence[int],
    send_displs: Sequence[int],
    recv_tensor: Tensor,
    recv_counts: Sequence[int],
    recv_displs: Sequence[int],
    comm: Any = None,
) -> None:
    """Like `alltoall`, with a count of values and an offset for each rank, on both sides."""
    send_counts, recv_counts = list(map(int, send_counts)), list(map(int, recv_counts))
    with Call("alltoall_v", comm) as call:
        call.moves(send_tensor, 1)
        call.fits("recv_tensor", recv_tensor, send_tensor, recv_tensor.numel())
        sources = _spans(call, "send", send_tensor, send_counts, send_displs, comm.nranks())
        targets = _spans(call, "recv", recv_tensor, recv_counts, recv_displs, comm.nranks())
    _check_counts(comm, send_counts, recv_counts)
    values = flat(send_tensor)
    sent, received = torch.cat([values[span] for span in sources]), values.new_empty(sum(recv_counts))
    sizes = [[count * values.itemsize for count in counts] for counts in (recv_counts, send_counts)]
    comm.start("alltoall_base", sent, as_bytes(received), as_bytes(sent), *sizes).wait()
    with filling(recv_tensor) as values:
        for span, part in zip(targets, received.split_with_sizes(recv_counts), strict=True):
            values[span] = part


def _spans(call: Call, side: str, tensor: Tensor, counts: list[int], offsets: Sequence[int], ranks: int) -> list[slice]:
    call.require(len(counts) == len(offsets) == ranks, f"{side}_counts and {side}_displs need {ranks} numbers each")
    spans = [slice(int(offset), int(offset) + count) for count, offset in zip(counts, offsets, strict=False)]
    for span in spans:
        is_inside = 0 <= span.start <= span.stop <= tensor.numel()
        call.require(is_inside, f"values {span.start} to {span.stop} are not among {side}_tensor's {tensor.numel()}")
    return spans


def _check_counts(comm: Any, send_counts: list[int], recv_counts: list[int]) -> None:
    rows = comm.gather_numbers([*send_counts, *recv_counts])
    for source, sender in enumerate(comm.members):
        for target, receiver in enumerate(comm.members):
            if (sent := rows[source][target]) != (expected := rows[target][comm.nranks() + source]):
                raise RankMismatchError(
                    f"alltoall_v: rank {sender} sends {sent} values to rank {receiver}, which expects {expected}"
                )


def _backend_op(op: ReduceOp) -> Any:
    return getattr(dist.ReduceOp, "SUM" if op is ReduceOp.AVG else op.name)


def _finish(values: Tensor, op: ReduceOp, comm: Any) -> Tensor:
    if op is ReduceOp.AVG:
        values.div_(comm.nranks(), rounding_mode=None if values.is_floating_point() else "trunc")
    return values
