"""Asynchronous model averaging."""

import subprocess

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from covey import cluster
from tests.cluster.models import assert_identical_everywhere, batch, close, loss_of, net, sgd, train, weights
from tests.cluster.ranks import LOOPBACK, everyones, free_port, on_ranks, rank, ranks
from tests.support import Child, eventually


def start(device="cpu", **settings):
    model = net(rank()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    algorithm = cluster.AsyncModelAverageAlgorithm(**{"sync_interval_ms": 0} | settings)
    return cluster.with_bagua(model, [optimizer], algorithm), optimizer


def shift(model, amount):
    for parameter in model.parameters():
        parameter.data += amount


def check_a_round(device):
    model, _ = start(device, sync_interval_ms=60_000)
    origin, averaging = weights(model), model.bagua_algorithm.averaging
    shift(model, rank())

    def has_a_round():
        loss_of(model, 0).backward()
        return averaging.rounds

    if rank() == 0:  # It gives its snapshot and trains on, while the others have yet to give theirs.
        eventually(lambda: has_a_round() or averaging._has_snapshot)
        shift(model, 100)
    dist.barrier()
    eventually(has_a_round)
    close(weights(model), origin + sum(ranks()) / len(ranks()) + 100 * (rank() == 0))
    model.bagua_algorithm.abort()


@on_ranks(2, 3, 4)
def test_a_round_adds_the_mean_minus_the_snapshot():
    check_a_round("cpu")


@on_ranks(1, 3)
def test_unequal_steps_end_in_the_mean_and_abort_and_resume_repeat():
    model, optimizer = start()
    for _ in range(2):
        origin = weights(model)
        for _ in range(20 * rank()):
            loss_of(model, 0).backward()
            shift(model, 1)
        model.bagua_algorithm.abort(model)
        model.bagua_algorithm.abort(model)
        close(weights(model), origin + 20 * sum(ranks()) / len(ranks()))  # No round changes the mean.
        assert_identical_everywhere(weights(model))
        model.bagua_algorithm.resume(model)
        model.bagua_algorithm.resume(model)
    model.bagua_algorithm.abort(model)
    train(model, optimizer, 3)
    assert len({tuple(own.tolist()) for own in everyones(weights(model))}) == len(ranks())


@on_ranks(2)
def test_warm_up_equals_torch_and_evaluation_does_not_use_it_up():
    (ours, optimizer), theirs = start(warmup_steps=3), TorchDDP(net(rank()))
    for _ in range(5):
        ours(batch(0))
    train(ours, optimizer, 3)
    train(theirs, torch.optim.SGD(theirs.parameters(), 0.1), 3)
    close(weights(ours), weights(theirs))
    train(ours, sgd(ours), 1 + 5 * rank())
    ours.bagua_algorithm.abort()
    assert_identical_everywhere(weights(ours))


PROGRAM = """
import torch
from covey import cluster
cluster.init_process_group(timeout=60)
model = cluster.DistributedDataParallel(torch.nn.Linear(2, 2), algorithm="async")
model(torch.ones(2)).sum().backward()
while cluster.get_rank() == 0:
    model(torch.ones(2)).sum().backward()
"""


def test_a_rank_that_ends_without_abort_exits_cleanly_and_is_named():
    common = {**LOOPBACK, "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    first, second = (Child("-c", PROGRAM, env=common | {"RANK": r}, stderr=subprocess.PIPE) for r in "01")
    with first, second:
        assert "rank 1" in first.stderr.read().splitlines()[-1]
        assert (second.stderr.read(), second.wait(), first.wait()) == ("", 0, 1)
