"""Absent, dead and frozen ranks, and bad input. Each error names its cause."""

import os
import signal
import sys

import pytest
import torch
from torch import nn

from covey import cluster
from covey.cluster import DistributedDataParallel as DDP
from covey.errors import ClusterError, RankError, RankMismatchError
from tests.cluster.models import loss_of, net, sgd, train
from tests.cluster.ranks import free_port, on_ranks, rank, run
from tests.cluster.test_algorithms import SYNCHRONOUS, wrapped


def serve_the_store_from_rank_0(port):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")


def start_without(absent, port):
    if port:
        serve_the_store_from_rank_0(port)
    if rank() != absent:
        with pytest.raises(RankError, match=f"rank {absent} did not start within 3 s"):
            cluster.init_process_group(timeout=3)


@pytest.mark.parametrize("server", ["launcher", "rank 0"])
@pytest.mark.parametrize(("size", "absent"), [(2, 0), (3, 1)])
def test_a_rank_that_never_starts(size, absent, server):
    run(size, start_without, starts=False, absent=absent, port=server == "rank 0" and free_port())


def lose_a_rank(name, victim, fate, timeout, port=None):
    if port:
        serve_the_store_from_rank_0(port)
    cluster.init_process_group(timeout=timeout)
    model, optimizer = wrapped(name, net())
    train(model, optimizer, 4)
    cluster.barrier()
    if rank() == victim:
        os.kill(os.getpid(), fate)
    for _ in range(2):  # The error stays.
        with pytest.raises(RankError, match=f"rank {victim}[: ]"):
            train(model, optimizer, 10**9)


@pytest.mark.parametrize("name", [*SYNCHRONOUS, "async"])
def test_a_killed_rank_is_named_on_all_others_long_before_the_timeout(name):
    run((2, 1, 2), lose_a_rank, starts=False, lost=[1], name=name, victim=1, fate=signal.SIGKILL, timeout=3600)


@pytest.mark.parametrize(("victim", "fate"), [(2, signal.SIGSTOP), (0, signal.SIGSTOP), (0, signal.SIGKILL)])
def test_a_frozen_rank_and_the_loss_of_the_store(victim, fate):
    run(
        3,
        lose_a_rank,
        starts=False,
        lost=[victim],
        name="bytegrad",
        victim=victim,
        fate=fate,
        timeout=5,
        port=free_port(),
    )


@on_ranks(2, starts=False)
def test_a_rank_that_does_not_wrap_its_model():
    cluster.init_process_group(timeout=4)
    if rank() == 0:
        with pytest.raises(RankError, match="rank 1 did not join"):
            DDP(net())


@on_ranks(2)
def test_an_operation_that_raises_reaches_its_caller_and_frees_the_others():
    model = DDP(net(), bucket_cap_mb=0)
    model.bagua_buckets[0].append_python_op(lambda name: 1 / rank())
    with pytest.raises(RankError if rank() else ZeroDivisionError, match="rank 0" if rank() else "zero"):
        loss_of(model, 0).backward()


@on_ranks(2)
def test_abort_ends_a_wait():
    comm = cluster.new_group().get_global_communicator()
    if rank():
        comm.abort()
    with pytest.raises(RankError, match="aborted" if rank() else "rank 1"):
        cluster.barrier(comm)
    cluster.barrier()


@on_ranks(3)
def test_ranks_that_differ():
    odd = rank() == 2
    shifted = nn.Linear(2, 2)
    cases = {
        r"weight, torch.float32\[2, 2\] on cpu; but rank 2 has .*\[3, 2\]": lambda: DDP(nn.Linear(2, 2 + odd)),
        "parameter bias.*; but rank 2 has nothing more": lambda: DDP(nn.Linear(2, 2, bias=not odd)),
        "float32.*float64": lambda: DDP(net(0, torch.float64 if odd else torch.float32)),
        "rank 2 has frozen parameter 0.weight": lambda: DDP(
            nn.Sequential(nn.Linear(2, 2).requires_grad_(not odd), net())
        ),
        "GradientAllReduce.*ByteGrad": lambda: DDP(net(), algorithm="bytegrad" if odd else "gradient_allreduce"),
        "bucket_limits": lambda: DDP(net(), bucket_cap_mb=1 + odd),
        "streams": lambda: DDP(net(), streams=1 + odd),
        "nothing more; but rank 2 has group 0 of SGD": lambda: DDP(shifted, optimizers=[sgd(shifted)] * odd),
    }
    for message, wrap in cases.items():
        with pytest.raises(RankMismatchError, match=message):
            wrap()


@on_ranks(1)
def test_what_cannot_work_is_refused_and_leaves_the_model_working():
    model = net()
    working, adam = DDP(model), cluster.QAdamOptimizer(model.parameters())
    sys.modules["optuna"] = sys.modules["opentelemetry.trace"] = None
    cases = [
        (KeyError, "'bytegard'; choose from gradient_allreduce, bytegrad", lambda: DDP(model, algorithm="bytegard")),
        (TypeError, "instance of Algorithm", lambda: DDP(model, algorithm=cluster.ByteGradAlgorithm)),
        (ValueError, "LBFGS", lambda: DDP(model, optimizers=torch.optim.LBFGS(model.parameters()))),
        (ValueError, "none of this module's", lambda: DDP(model, optimizers=sgd(net()))),
        (ValueError, "needs a QAdamOptimizer, not SGD", lambda: cluster.QAdamAlgorithm(sgd(model))),
        (ValueError, "among the optimizers", lambda: DDP(model, algorithm=cluster.QAdamAlgorithm(adam))),
        (ValueError, "warmup_steps", lambda: cluster.QAdamOptimizer(model.parameters(), warmup_steps=0)),
        (ValueError, "optimizer of 0.weight", lambda: DDP(model, algorithm="low_precision_decentralized")),
        (ValueError, "'all' or 'shift_one'", lambda: cluster.DecentralizedAlgorithm(peer_selection_mode="ring")),
        (ValueError, "excludes the async", lambda: DDP(model, algorithm="async", deterministic=True)),
        (ValueError, "excludes autotune", lambda: DDP(model, autotune=True, deterministic=True)),
        (ValueError, "streams", lambda: DDP(model, streams=0)),
        (ValueError, "weight, a complex", lambda: wrapped("qadam", nn.Linear(1, 1, dtype=torch.cfloat))),
        (ValueError, "a complex", lambda: wrapped(SYNCHRONOUS[-1], nn.Linear(1, 1, dtype=torch.cfloat))),
        (ValueError, "no trainable", lambda: DDP(nn.Tanh())),
        (ValueError, "no shape yet", lambda: DDP(nn.LazyLinear(2))),
        (NotImplementedError, "sparse", lambda: DDP(nn.Embedding(2, 2, sparse=True))),
        (ImportError, r"pip install '.\[autotune\]'", lambda: DDP(model, autotune=True)),
        (ImportError, r"pip install '.\[telemetry\]'", lambda: DDP(model, telemetry=True)),
        (ValueError, "already", lambda: cluster.GlobalAlgorithmRegistry.register("async", cluster.ByteGradAlgorithm)),
    ]
    for kind, message, call in cases:
        with pytest.raises(kind, match=message):
            call()
    loss_of(working, 0).backward()
    assert working.inner.steps == 1


class Forgetful(cluster.Algorithm):
    def reify(self, process_group):
        impl = cluster.AlgorithmImpl(process_group)
        impl.init_backward_hook = lambda engine: (
            lambda name, _: name == "4.bias" and engine.buckets[0].tensors[0].mark_ready()
        )
        return impl


@on_ranks(1)
def test_an_algorithm_that_forgets_a_tensor():
    model = DDP(net(), algorithm=Forgetful())
    with pytest.raises(ClusterError, match=r"not marked ready: 4\.weight"):
        loss_of(model, 0).backward()
