"""Each wait between streams is needed: training is right with it, and goes wrong without it."""

import contextlib

import pytest
import torch

from covey.averaging.tensors import source
from covey.compression import Float16Compression
from covey.compression.raw import hash_tensors
from covey.optim.training import agreed, gradients, learner
from covey.tensors import devices, transfer
from tests.accelerator.devices import accelerator, on_accelerator, on_standin, without_float64
from tests.averaging.helpers import group_of, step_all
from tests.optim.helpers import assert_identical, loss_of, weights_of
from tests.optim.runs import METHODS, Member, assert_equals_reference, net, train
from tests.support import together

WAITS = {
    "a round, for the gradients": (source, "fork_side_streams"),
    "the update, for the round": (learner, "join_side_streams"),
    "the agreed weights, for the update": (agreed, "fork_side_streams"),
    "the next batch, for the agreed weights": (gradients, "join_side_streams"),
    "the host, for a copy": (devices.Events, "synchronize"),
}


def one_epoch_and_a_batch(swarm):
    """Nothing here waits for the device. Its partner on the CPU has the same batch, so the mean is that batch's."""
    models = net().to(accelerator()), net()
    members = [Member(swarm(), METHODS["default"], model, optimizer=torch.optim.SGD) for model in models]
    batch = torch.randn(4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    batches = {member: batch.to(next(member.model.parameters())) for member in members}

    def step(member, size):
        member.opt.zero_grad()
        loss_of(member.model, batches[member]).backward()
        member.opt.step(batch_size=size)

    for member in members:
        step(member, 1)
    together(lambda member: step(member, 24), members)
    step(members[0], 1)

    loss_of(expected := net(), batch).backward()
    torch.optim.SGD(expected.parameters()).step()
    torch.testing.assert_close(weights_of(models[0]), weights_of(expected), check_device=False)
    assert members[0].opt.fingerprint == hash_tensors(models[0].parameters()).hex()
    assert len(members[0].opt.last_round) == 2


@on_standin
@pytest.mark.parametrize("removed", [None, *WAITS])
def test_removing_a_wait_is_noticed(swarm, monkeypatch, removed):
    monkeypatch.setattr(agreed, "on_worker", lambda work: None)  # A worker may be this late.
    if removed:
        monkeypatch.setattr(*WAITS[removed], lambda *_: None)
    with pytest.raises(AssertionError) if removed else contextlib.nullcontext():
        one_epoch_and_a_batch(swarm)


@on_accelerator
def test_a_round_sees_kernels_that_are_still_running_on_the_callers_stream(swarm):
    tensors = [torch.zeros(256, 256).to(device) for device in (accelerator(), "cpu")]
    peers = group_of(swarm, tensors)
    with devices.on_stream(torch.Stream(accelerator())):
        ones = torch.ones_like(tensors[0])
        for _ in range(20):
            tensors[0] += ones @ ones / 256
        step_all(peers)
    assert all((tensor == 10).all() for tensor in tensors)


@on_accelerator
@pytest.mark.parametrize("name", ["default", "delayed averaging in place", "streaming"])
def test_training_and_joining_on_streams_of_the_programs_own(swarm, name):
    method, streams = METHODS[name], [torch.Stream(accelerator(number)) for number in (0, 1)]
    with devices.on_stream(streams[0]):
        donor = Member(swarm(), method, net().to(accelerator(0)))
        donor.train_until(2)
    with devices.on_stream(streams[1]):
        joiner = Member(swarm(), method, net(1).to(accelerator(1)), seed=1)
        joiner.catch_up_with(donor)

    def run(pair):
        with devices.on_stream(pair[1]):
            pair[0].train_until(4)
            pair[1].synchronize()

    together(run, zip([donor, joiner], streams, strict=True))
    assert_equals_reference([donor, joiner], method.reference)


@on_accelerator
def test_an_edit_just_after_a_step_does_not_reach_the_agreed_weights(swarm, monkeypatch):
    monkeypatch.setattr(agreed, "on_worker", lambda work: None)
    donor = Member(swarm(), METHODS["default"], net().to(accelerator()), batch_size=24)
    donor.opt.zero_grad()
    loss_of(donor.model, torch.ones(4, 4)).backward()
    donor.opt.step(batch_size=24)
    trained = weights_of(donor.model)
    for weight in donor.model.parameters():
        weight.detach().zero_()
    torch.accelerator.current_stream(accelerator()).synchronize()
    joiner = Member(swarm(), METHODS["default"], net(1).to(accelerator()))
    joiner.catch_up_with(donor)
    assert_identical(trained, weights_of(joiner.model))


@on_standin
@pytest.mark.parametrize("name", ["default", "PowerSGD", "DiLoCo", "streaming", "sparse", "local, delayed"])
def test_a_device_without_float64_or_pinned_memory(swarm, monkeypatch, name):
    """As Apple's are."""
    monkeypatch.setattr(transfer, "can_pin", lambda device: False)
    models = [net(dtype=torch.float32).to(without_float64(accelerator(number))) for number in (0, 1)]
    codec = {"grad_compression": Float16Compression()} if name == "default" else {}
    members = [Member(swarm(), METHODS[name], m, seed=n, max_grad_norm=1.0, **codec) for n, m in enumerate(models)]
    train(members, 2)
    models[0][0].bias.detach().add_(1e-3)
    train(members, 5)
    assert members[0].opt.fingerprint == members[1].opt.fingerprint
    assert members[0].opt.fingerprint != members[0].fingerprints[2]
