"""What the other files check on the CPU, on accelerators: with their own backend, and through gloo on the host."""

import inspect
import textwrap
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from covey import cluster
from covey.cluster import DistributedDataParallel as DDP
from covey.cluster import ReduceOp
from covey.cluster.algorithms.background_average import BackgroundAverage
from covey.cluster.buckets import scheduler
from covey.cluster.comm import device_backends
from covey.cluster.comm.groups import default_group
from covey.cluster.engine.turns import Turn
from covey.errors import RankMismatchError
from covey.tensors.devices import on_stream
from covey.utils.concurrency.tasks import outcome_of
from tests.accelerator import standin
from tests.accelerator.devices import on_standin
from tests.accelerator.standin import collectives
from tests.cluster import test_collectives as collective_checks
from tests.cluster.models import assert_identical_everywhere, batch, close, gradients, loss_of, net, train, weights
from tests.cluster.ranks import PATIENCE, assert_communicators_took_turns, on_accelerators, own_device, rank, ranks
from tests.cluster.test_algorithms import (
    SYNCHRONOUS,
    check_an_overflow_on_one_rank,
    check_formulas,
    wrapped,
)
from tests.cluster.test_async import check_a_round
from tests.cluster.test_checkpoint import train_a_mixture
from tests.cluster.test_engine import beside_torch, mean_gradients, normalised
from tests.cluster.test_moe import check_against_one_process
from tests.cluster.test_sync_batchnorm import check_against_the_joined_batch
from tests.support import eventually

with_either_backend = pytest.mark.parametrize("backend", [None, "gloo"], ids=["own", "gloo"])


def fusing(optimizer):
    return types.SimpleNamespace(zero_grad=optimizer.zero_grad, step=optimizer.fuse_step)


def start(backend):
    cluster.init_process_group(backend=backend, timeout=PATIENCE)
    return own_device()


@with_either_backend
@on_accelerators(2, starts=False)
def test_each_algorithm_equals_its_formula(backend):
    check_formulas(device := start(backend))
    check_a_round(device)
    assert_communicators_took_turns()


@on_accelerators((2, 1))
def test_each_algorithm_equals_its_formula_on_unequal_nodes():
    check_formulas(own_device())
    assert_communicators_took_turns()


@with_either_backend
@on_accelerators(2, starts=False)
def test_collectives_experts_batch_norm_and_checkpoints(backend, tmp_path):
    device = start(backend)
    for form in (lambda tensor: tensor.to(device), lambda tensor: collective_checks.gapped(tensor.to(device))):
        collective_checks.check_reductions(form, [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.AVG])
        for dtype, count in collective_checks.MOVED:
            collective_checks.check_movements(form, dtype, count)
    if rank() == 0:
        cluster.send(torch.ones(3, device=device), 1)
    else:
        with pytest.raises(RankMismatchError, match="sent 3 x"):
            cluster.recv(torch.ones(2, device=device), 0)

    for k in (1, 2):
        check_against_one_process(k, 0.5, device)
    check_against_the_joined_batch(device)

    train_a_mixture(tmp_path / "resumed", 2, 0, device)
    close(train_a_mixture(tmp_path / "resumed", 4, 1, device), train_a_mixture(tmp_path / "on the CPU", 4, 0))
    assert_communicators_took_turns()


def gradients_of_a_pass(model, step=0):
    """Ranks read in turn. So while the first does, the others' streams run only what its collectives depend on."""
    model.zero_grad()
    loss_of(model, step).backward()
    for turn in ranks():
        if turn == rank():
            found = [gradient.cpu() for gradient in gradients(model)]
        cluster.barrier()
    return found


class TwoBranches(nn.Module):
    """On an accelerator, each has a stream."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.side = net(1), net(2), None

    def forward(self, inputs):
        if inputs.is_cpu:
            return self.first(inputs) + self.second(inputs)
        self.side = self.side or torch.Stream(inputs.device)
        self.side.wait_stream(current := torch.accelerator.current_stream())
        with on_stream(self.side):
            first = self.first(inputs)
        second = self.second(inputs)
        current.wait_stream(self.side)
        inputs.record_stream(self.side)
        first.record_stream(current)
        return first + second


def check_streams_of_the_programs_own():
    """The wrapper is made on neither of them."""
    model, stream = DDP(TwoBranches().to(own_device())), torch.Stream(own_device())
    stream.wait_stream(torch.accelerator.current_stream())
    for step in range(2):
        with on_stream(stream):
            found = gradients_of_a_pass(model, step)
        close(found, mean_gradients(TwoBranches(), lambda model, owner, step=step: loss_of(model, step, owner)))


@on_accelerators(2)
def test_usual_loops():
    device = own_device()
    for make, options in [(net, {}), (net, {"gradient_as_bucket_view": False}), (normalised, {"streams": 2})]:
        beside_torch(lambda seed, make=make: make(seed).to(device), device_ids=[device.index], **options)
    check_streams_of_the_programs_own()
    for name in [*SYNCHRONOUS, "async"]:
        check_an_overflow_on_one_rank(name, device)

    (plain, plain_optimizer), (fused, optimizer) = (wrapped("bytegrad", net().to(device)) for _ in range(2))
    train(plain, plain_optimizer, 3)
    train(fused, fusing(cluster.fuse_optimizer(optimizer)), 3)
    close(weights(fused), weights(plain))


def synchronizations_in_a_late_step(model, optimizer, loss=torch.sum):
    inputs = batch(0, dtype=torch.float32).to(own_device())
    for _ in range(5):
        with standin.counting(own_device()) as counts:
            optimizer.zero_grad()
            loss(model(inputs)).backward()
            optimizer.step()
    assert weights(model).isfinite().all()
    return counts.synchronizations


@on_standin
@on_accelerators((2, 1))
def test_a_step_waits_for_the_device_only_to_route_tokens_and_needs_no_float64():
    device = own_device()
    standin.state(device).lacks_float64 = True
    for name in SYNCHRONOUS:
        assert synchronizations_in_a_late_step(*wrapped(name, net(0, torch.float32).to(device))) == 0, name
    for options in ({}, {"fused": True}):
        model = net(0, torch.float32).to(device)
        optimizer = cluster.fuse_optimizer(torch.optim.Adam(model.parameters(), **options))
        assert synchronizations_in_a_late_step(model, fusing(optimizer)) == 0
    layers = nn.Sequential(nn.Linear(4, 3), cluster.SyncBatchNorm(3, momentum=None)).to(device)
    assert synchronizations_in_a_late_step(*wrapped("gradient_allreduce", layers)) == 0
    mixture = wrapped("gradient_allreduce", cluster.MoE(4, nn.Linear(4, 4), k=2).to(device))
    # For the number of tokens that fit, for the experts' loads, and to compare the ranks' gradients.
    assert synchronizations_in_a_late_step(*mixture, lambda outputs: outputs[0].sum()) == 3


@on_standin
@on_accelerators(2)
def test_models_reuse_communicators_which_end_with_torchs():
    model = DDP(net().to(own_device()))
    model.set_algorithm("bytegrad")
    loss_of(model, 0).backward()
    assert collectives.communicators() == 1
    if rank() == 0:  # Ranks need not drop a model at the same time, but its communicator is taken until all have.
        del model
    other = DDP(net().to(own_device()))
    assert collectives.communicators() == 2
    other.inner.close()
    model = None
    for _ in range(3):
        loss_of(DDP(net().to(own_device())), 0)
    assert collectives.communicators() == 2

    for _ in range(3):  # One that was aborted, if only on one rank, is of no more use.
        model = DDP(net().to(own_device()))
        assert_identical_everywhere(weights(model))
        if rank() == 0:
            model.inner.group.abort("a test")
        model.inner.detach()
    dist.destroy_process_group()
    assert collectives.communicators() == 0


def check_a_background_round():
    """Nothing here makes the host wait for the device before the end."""
    weight = torch.full((3,), rank() + 1.0, device=own_device())
    averaging = BackgroundAverage(default_group().duplicate(), [weight], PATIENCE)
    eventually(lambda: averaging.serve() or averaging.rounds)
    found = weight.cpu()
    averaging.stop()
    close(found, torch.full((3,), 1.5))


def without_line(owner, name, fragment):
    """Replace a function with a copy from which one statement is missing."""
    function = getattr(owner, name)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(fragment) == 1
    exec(source.replace(fragment, "pass"), function.__globals__, made := {})
    return mock.patch.object(owner, name, made[name])


@on_standin
@on_accelerators(2)
def test_each_wait_for_a_stream_is_needed():
    def bytegrad():
        close(gradients_of_a_pass(model), expected)

    model, current = DDP(net().to(own_device()), algorithm="bytegrad"), "torch.accelerator.current_stream"
    expected = gradients_of_a_pass(model)
    bytegrad()
    check_a_background_round()
    for check, *line in [
        (bytegrad, scheduler._Stream, "start", f"self._stream.wait_stream({current}(self._device))"),
        (bytegrad, scheduler._Stream, "finish", f"{current}(self._device).wait_stream(self._stream)"),
        (bytegrad, device_backends, "launch", f"stream.wait_stream({current}(device))"),
        (check_streams_of_the_programs_own, Turn, "_follow_gradients", "stream.wait_stream(other)"),
        (check_a_background_round, BackgroundAverage, "_average", "self._filled.wait()"),
        (check_a_background_round, BackgroundAverage, "serve", "self._filled.wait()"),
    ]:
        with without_line(*line):
            assert "not close" in str(outcome_of(check)), line
        torch.accelerator.synchronize()
