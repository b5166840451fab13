"""Every collective, against what one process computes from all ranks' inputs."""

import functools
import threading

import pytest
import torch
import torch.distributed as dist

from covey import cluster
from covey.cluster import ReduceOp
from covey.errors import RankMismatchError
from tests.cluster.models import close
from tests.cluster.ranks import on_ranks, rank, ranks

same = functools.partial(close, check_device=False)

REDUCTIONS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BXOR: torch.bitwise_xor,
    ReduceOp.AVG: torch.add,
}
MOVED = [(torch.float32, 3), (torch.int16, 1), (torch.complex64, 2), (torch.bool, 2), (torch.half, 0)]


def values(owner, count, dtype=torch.float32):
    return torch.randint(-3, 4, (count,), generator=torch.Generator().manual_seed(owner)).to(dtype)


def gapped(tensor):
    return torch.stack([tensor, tensor], 1)[:, 0]


def after(call, tensor, *arguments):
    call(tensor, *arguments)
    return tensor


def check_reductions(form, ops):
    n, me = len(ranks()), rank()
    for op, dtype in [(op, torch.int64) for op in ops] + [(ReduceOp.AVG, torch.float32), (0, torch.bfloat16)]:
        expected = functools.reduce(REDUCTIONS[op], [values(r, 2 * n, dtype) for r in ranks()])
        expected = (expected / n).to(dtype) if op is ReduceOp.AVG else expected
        own, part = values(me, 2 * n, dtype), expected[2 * me : 2 * me + 2]
        sent, whole, piece = form(own), form(torch.zeros_like(own)), form(own.new_zeros(2))
        cluster.reduce(sent, whole, n - 1, op)
        same(whole, expected if me == n - 1 else torch.zeros_like(own))
        cluster.allreduce(sent, whole, op)
        cluster.reduce_scatter(sent, piece, op)
        same((sent, whole, piece), (own, expected, part))
        same(after(cluster.allreduce_inplace, form(own), op), expected)
        same(after(cluster.reduce_inplace, form(own), 0, op), own if me else expected)
        same(after(cluster.reduce_scatter_inplace, form(own), op), torch.cat([part, own[2:]]))


def check_movements(form, dtype, count):
    n, me, root = len(ranks()), rank(), len(ranks()) // 2
    parts = [values(r, n * count, dtype).view(n, count) for r in ranks()]
    own, diagonal = parts[me].flatten(), torch.cat([parts[r][r] for r in ranks()])
    firsts, column = (torch.cat([parts[r][index] for r in ranks()]) for index in (0, me))

    def received(call, sent, size, *arguments):
        tensor = form(own.new_zeros(size))
        call(form(sent), tensor, *arguments)
        return tensor

    same(after(cluster.broadcast, form(own), root), parts[root].flatten())
    same(received(cluster.allgather, parts[me][0], n * count), firsts)
    same(received(cluster.gather, parts[me][0], n * count, root), firsts if me == root else torch.zeros_like(own))
    same(received(cluster.scatter, own, count, root), parts[root][me])
    same(received(cluster.alltoall, own, n * count), column)
    same(after(cluster.allgather_inplace, form(own)), diagonal)
    same(after(cluster.gather_inplace, form(own), count, 0), own if me else firsts)
    same(after(cluster.scatter_inplace, form(own), count, root), torch.cat([parts[root][me], own[count:]]))
    same(after(cluster.alltoall_inplace, form(own)), column)
    if n > 1 and me == 0:
        cluster.send(form(own), n - 1)
    elif n > 1 and me == n - 1:
        same(after(cluster.recv, form(own), 0), parts[0].flatten())


@on_ranks(1, 2, 3, 5)
def test_reductions_and_movements():
    for form in (torch.clone, gapped):
        check_reductions(form, ReduceOp)
        for dtype, count in MOVED:
            check_movements(form, dtype, count)


@on_ranks(1, 3)
def test_alltoall_v_with_gaps_and_empty_parts():
    me = rank()
    sent, received = torch.arange(30.0) + 100 * me, torch.full((20,), -1.0)
    offsets = [5 * peer for peer in reversed(ranks())]
    cluster.alltoall_v(sent, list(ranks()), [10 * r for r in ranks()], received, [me for _ in ranks()], offsets)
    expected = torch.full((20,), -1.0)
    for peer, offset in zip(ranks(), offsets, strict=True):
        expected[offset : offset + me] = 100 * peer + 10 * me + torch.arange(me)
    close(received, expected)

    cluster.alltoall_v_inplace(sent, [me + peer for peer in ranks()], [10 * peer for peer in ranks()])
    for peer in ranks():
        close(sent[10 * peer :][: me + peer], 100.0 * peer + 10 * me + torch.arange(me + peer))


@on_ranks(3)
def test_objects():
    assert cluster.broadcast_object({"from": rank()} if rank() == 2 else threading.Lock(), 2) == {"from": 2}
    with pytest.raises(RankMismatchError, match="on rank 1: cannot pickle"):
        cluster.broadcast_object(threading.Lock(), 1)


@on_ranks(3)
def test_no_rank_passes_a_barrier_before_all_have_come(tmp_path):
    (tmp_path / str(rank())).touch()
    cluster.barrier()
    assert len(list(tmp_path.iterdir())) == 3


@on_ranks(1, 3)
def test_all_reduce_has_the_gradients_of_one_process():
    for op, oracle in [(dist.ReduceOp.SUM, torch.sum), (dist.ReduceOp.MAX, torch.amax), (ReduceOp.AVG, torch.mean)]:
        inputs = torch.stack([values(r, 16) for r in ranks()]).requires_grad_()  # With ties.
        own = inputs[rank()].detach().requires_grad_()
        result, expected = cluster.all_reduce(own, op), oracle(inputs, 0)
        (result * values(10 + rank(), 16)).sum().backward()
        sum((expected * values(10 + r, 16)).sum() for r in ranks()).backward()
        close((result, own, own.grad), (expected, inputs[rank()], inputs.grad[rank()]))


@on_ranks(3)
def test_every_rank_hears_of_a_bad_call_and_can_go_on():
    odd, ones = rank() == 2, torch.ones
    cases = {
        "rank 0 called allreduce, 4 x .*; but rank 2 called allreduce, 5 x": lambda: cluster.allreduce_inplace(
            ones(4 + odd)
        ),
        "float32.*float64": lambda: cluster.broadcast(ones(4, dtype=torch.float64 if odd else None)),
        "root 0.*root 1": lambda: cluster.broadcast(ones(4), int(odd)),
        "SUM.*MAX": lambda: cluster.allreduce_inplace(ones(4), ReduceOp.MAX if odd else ReduceOp.SUM),
        "called barrier; but rank 2 called alltoall": lambda: (
            cluster.alltoall_inplace(ones(3)) if odd else cluster.barrier()
        ),
        "gather on rank 2: recv_tensor must hold 6 x .*, not 5 x": lambda: cluster.gather(ones(2), ones(5), 2),
        "4 values do not divide among 3": lambda: cluster.alltoall(ones(4), ones(4)),
        "no rank 3": lambda: cluster.broadcast(ones(4), 3),
        "BOR does not apply to torch.float32": lambda: cluster.allreduce_inplace(ones(4), ReduceOp.BOR),
        "op must be one of": lambda: cluster.allreduce_inplace(ones(4), 4),
        "rank 0 sends 1 values to rank 2, which expects 2": lambda: cluster.alltoall_v(
            ones(3), [1] * 3, [0, 1, 2], ones(6), [1 + odd] * 3, [0, 2, 4]
        ),
        "values 3 to 4 are not among": lambda: cluster.alltoall_v_inplace(ones(3), [1] * 3, [0, 1, 3]),
        "another of the 3 ranks": lambda: cluster.send(ones(1), rank()),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
    if rank() == 0:
        cluster.send(ones(5), 1)
    elif rank() == 1:
        with pytest.raises(RankMismatchError, match=r"rank 0 sent 5 x .* holds 4 x"):
            cluster.recv(ones(4), 0)
    close(after(cluster.allreduce_inplace, ones(2)), ones(2) * 3)
