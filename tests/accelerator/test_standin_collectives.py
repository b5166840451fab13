"""The stand-in's backend must punish what NCCL punishes, and carry torch's own wrappers."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from tests.accelerator import standin
from tests.accelerator.devices import on_standin
from tests.accelerator.standin import collectives
from tests.cluster.models import close, loss_of, net, sgd, train, weights
from tests.cluster.ranks import on_accelerators, own_device, rank, ranks, run

pytestmark = on_standin


@on_accelerators(2)
def test_a_result_is_there_only_for_a_stream_that_waits():
    values = torch.ones(3, device=own_device())
    dist.all_reduce(values)
    assert values.tolist() == [2, 2, 2]
    work = dist.all_reduce(values, async_op=True)
    assert values.tolist() == [2, 2, 2]
    dist.barrier()  # Or a rank that has gone on would make the other's device run the collective.
    with standin.counting(own_device()) as counts:
        work.wait()
    assert counts.synchronizations == 0
    dist.barrier()
    if rank() == 0:  # The other rank's device takes part, although its host waits for something else.
        assert values.tolist() == [4, 4, 4]
    dist.barrier()

    for tag in (1, 2):
        values.fill_(tag)
        dist.recv(values, 0, tag=3 - tag) if rank() else dist.send(values, 1, tag=tag)
        assert values.tolist() == [tag] * 3

    assert collectives.overlaps() == 0
    dist.all_reduce(values, async_op=True)
    dist.all_reduce(values.clone(), group=dist.new_group())
    assert collectives.overlaps() == 1


def use_two_communicators_in_different_orders(folder):
    groups, values = [dist.new_group(), dist.new_group()], torch.ones(2, device=own_device())
    for group in groups:
        dist.all_reduce(values, group=group)
    assert values.tolist() == [4, 4]
    (folder / str(rank())).touch()
    dist.barrier()
    for group in groups[:: -1 if rank() else 1]:
        group.set_timeout(datetime.timedelta(seconds=0.2))
        dist.all_reduce(values, group=group)
    return values.tolist()


def test_different_orders_deadlock(tmp_path):
    with pytest.raises(EOFError):
        run(2, use_two_communicators_in_different_orders, accelerated=True, folder=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


@on_accelerators(2)
def test_torchs_wrappers_equal_one_process():
    reference = net()
    optimizer = sgd(reference)
    for step in range(3):
        optimizer.zero_grad()
        (sum(loss_of(reference, step, owner) for owner in ranks()) / len(ranks())).backward()
        optimizer.step()

    replicated = torch.nn.parallel.DistributedDataParallel(net().to(own_device()))
    train(replicated, sgd(replicated), 3)
    close(weights(replicated).cpu(), weights(reference))

    sharded = net().to(own_device())
    for layer in (sharded[0], sharded[2], sharded):
        fully_shard(layer)
    train(sharded, sgd(sharded), 3)
    close([p.full_tensor().cpu() for p in sharded.parameters()], list(reference.parameters()))
