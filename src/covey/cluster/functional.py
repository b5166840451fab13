"""Collectives that autograd can go through."""

from typing import Any

import torch

from covey.cluster.collectives import allreduce
from covey.cluster.comm.calls import ReduceOp, communicator_of, reduce_op
from covey.cluster.comm.communicator import Communicator

__all__ = ["all_reduce"]


def all_reduce(tensor: torch.Tensor, op: Any = ReduceOp.SUM, group: Any = None) -> torch.Tensor:
    """Return a new tensor with the SUM, AVG, MAX or MIN over the ranks.

    It is differentiable, and its gradient is that of the sum of all ranks' losses.
    """
    op, comm = reduce_op(op), communicator_of(group)
    if op not in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MAX, ReduceOp.MIN):
        raise ValueError(f"all_reduce can differentiate SUM, AVG, MAX and MIN, not {op.name}")
    result: torch.Tensor = _AllReduce.apply(tensor, op, comm) if comm.is_member else tensor.clone()  # type: ignore[no-untyped-call]
    return result


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, op: ReduceOp, comm: Communicator) -> torch.Tensor:
        result = torch.empty_like(tensor)
        allreduce(tensor, result, op, comm)
        ctx.op, ctx.comm = op, comm
        if op in (ReduceOp.MAX, ReduceOp.MIN):
            ctx.save_for_backward(tensor == result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if ctx.op in (ReduceOp.SUM, ReduceOp.AVG):
            return all_reduce(gradient, ctx.op, ctx.comm), None, None
        is_extreme = ctx.saved_tensors[0].int()
        ties = all_reduce(is_extreme, ReduceOp.SUM, ctx.comm)  # They share the gradient, as in `torch.amax`.
        return all_reduce(gradient, ReduceOp.SUM, ctx.comm) * is_extreme / ties, None, None
