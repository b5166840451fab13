"""Uneven inputs, against torch's DistributedDataParallel or one process."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from covey import cluster
from covey.cluster import DistributedDataParallel as DDP
from covey.errors import ClusterError
from tests.cluster.models import assert_identical_everywhere, batch, close, loss_of, net, sgd, train, weights
from tests.cluster.ranks import everyones, on_accelerators, on_ranks, own_device, rank

TINY = 1e-4  # MiB, for several buckets.


def accumulate(model, optimizer, steps):
    for step in range(steps):
        with model.no_sync():
            loss_of(model, step + 50).backward()
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()


@on_ranks(3)
def test_join_equals_torchs():
    tuned = {"autotune": cluster.Autotune(warmup_steps=1, sample_steps=1, sample_seconds=0)}
    for counts, loop, divides, options in [
        ((2, 5, 3), train, True, {}),
        ((0, 2, 4), train, False, {"gradient_as_bucket_view": False}),
        ((3, 1, 3), accumulate, False, {}),
        ((2, 7, 7), train, True, tuned),
        ((2, 2, 2), train, False, {}),
    ]:
        ours, theirs = net(rank()), TorchDDP(net(rank()))
        optimizers = sgd(ours), sgd(theirs)
        ours = DDP(ours, optimizers=optimizers[0], bucket_cap_mb=TINY, **options)
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            with model.join(divide_by_initial_world_size=divides):
                loop(model, optimizer, counts[rank()])
        close(weights(ours), weights(theirs))
        train(ours, optimizers[0], 3)
        assert_identical_everywhere(weights(ours))


def assert_passes_equal_one_process(device, tolerance=None, **options):
    """torch leaves the momentum and the schedule of a rank that ran out behind, so it is no oracle here."""
    model, plain = DDP(net().to(device), **options), net()
    optimizers = sgd(model), sgd(plain)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, lambda step: 1 / (1 + step)) for each in optimizers]
    for counts in (1, 3), (4, 2):
        with model.join(stateful=schedulers[:1]):
            for step in range(counts[rank()]):
                train(model, optimizers[0], [step])
                schedulers[0].step()
        for step in range(max(counts)):
            plain.zero_grad()
            (sum(loss_of(plain, step, owner) for owner in (0, 1) if step < counts[owner]) / 2).backward()
            optimizers[1].step()
            schedulers[1].step()
    close(weights(model).cpu(), weights(plain), atol=tolerance, rtol=tolerance)
    assert_identical_everywhere(weights(model))


@on_ranks(2)
def test_a_rank_that_ran_out_catches_up():
    assert_passes_equal_one_process("cpu")
    assert_passes_equal_one_process("cpu", 2e-3, algorithm="bytegrad")

    model, plain = (nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)).double() for _ in range(2))
    with (wrapper := DDP(model)).join():
        train(wrapper, sgd(model), 1 + 2 * rank())
    for step, owner in enumerate([0, 1, 1]):  # The first rank that has inputs.
        plain(batch(step, owner))
    close(model[0].running_mean, plain[0].running_mean)


@on_accelerators(2)
def test_a_rank_that_ran_out_catches_up_on_an_accelerator():
    assert_passes_equal_one_process(own_device(), bucket_cap_mb=TINY)


@on_ranks(2)
def test_what_cannot_be_right_raises_on_all_ranks():
    def raises(model, match, error=ClusterError, **options):
        stack = contextlib.ExitStack()
        stack.enter_context(pytest.raises(error, match=match))
        stack.enter_context(model.join(**options))
        return stack

    for name in "decentralized", "low_precision_decentralized", "qadam":
        optimizer = cluster.QAdamOptimizer((module := net()).parameters())
        algorithm = cluster.QAdamAlgorithm(optimizer) if name == "qadam" else name
        model = DDP(module, optimizers=optimizer, algorithm=algorithm)
        with pytest.raises(ValueError, match="use gradient_allreduce or bytegrad"), model.join():
            pass
        with model.join(enable=False):
            train(model, optimizer, 1)

    model = DDP(nn.Sequential(cluster.SyncBatchNorm(4), nn.Linear(4, 1)).double())
    with pytest.raises(ValueError, match="throw_on_early_termination=True"), model.join():
        pass
    with raises(model, "rank 0 has run out", throw_on_early_termination=True):
        train(model, sgd(model), 2 + 3 * rank())
    train(model, sgd(model), 1)
    assert everyones(model.inner.steps) == [3, 3]

    model, other = DDP(net()), DDP(net())
    optimizer = sgd(model)
    with raises(model, "wrap the model with optimizers="):
        train(model, optimizer, rank())
    with raises(other, "another's exchanges"):
        train(model, optimizer, 1)
    with raises(other, "nested", ValueError), model.join():
        pass
    optimizer = sgd(other)
    with raises(other, "stateful="):
        train(other, optimizer, 1 + rank())
        optimizer.param_groups[0]["lr"] /= 1 + rank()

    module = net()
    module[0].requires_grad_(False)
    with raises(model := DDP(module), "unfrozen a parameter"):
        train(model, sgd(module.requires_grad_()), rank())
