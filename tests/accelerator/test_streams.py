"""Each wait between streams is needed: training is right with it, and goes wrong without it."""

import contextlib
from functools import partial

import pytest
import torch

from covey.averaging.tensors import source
from covey.compression import Float16Compression
from covey.compression.raw import hash_tensors
from covey.errors import NonFiniteError
from covey.optim.training import agreed, gradients, learner
from covey.tensors import devices, transfer
from tests.accelerator.devices import accelerator, on_accelerator, on_standin, without_float64
from tests.averaging.helpers import group_of, step_all
from tests.optim.helpers import assert_identical, loss_of, weights_of
from tests.optim.runs import METHODS, Member, assert_equals_reference, net, train
from tests.support import together


def an_epoch(swarm, begin, *, trains_on=False):
    """Nothing here waits for the device. Its partner on the CPU has the other half of the batch."""
    models = net().to(accelerator()), net()
    members = [Member(swarm(), METHODS["default"], model, optimizer=torch.optim.SGD) for model in models]
    batch = torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    batches = {m: half.to(next(m.model.parameters())) for m, half in zip(members, batch.chunk(2), strict=True)}

    def step(member, size):
        member.opt.zero_grad()
        loss_of(member.model, batches[member]).backward()
        member.opt.step(batch_size=size)

    for member in members:
        step(member, 1)
    begin()
    together(lambda member: step(member, 24), members)
    if trains_on:
        step(members[0], 1)
        torch.accelerator.current_stream(accelerator()).synchronize()

    assert members[0].opt.fingerprint == hash_tensors(models[0].parameters()).hex()
    assert list(members[0].opt.last_round.values()) == [25, 25]
    loss_of(expected := net(), batch).backward()
    torch.optim.SGD(expected.parameters()).step()
    torch.testing.assert_close(weights_of(models[0]), weights_of(expected), check_device=False)


def a_round_on_the_callers_stream(swarm, begin):
    tensors = [torch.zeros(256, 256).to(device) for device in (accelerator(), "cpu")]
    peers = group_of(swarm, tensors)
    begin()
    with devices.on_stream(torch.Stream(accelerator())):
        ones = torch.ones_like(tensors[0])
        for _ in range(20):
            tensors[0] += ones @ ones / 256
        step_all(peers)
    assert all((tensor == 10).all() for tensor in tensors)


WAITS = {
    "a round, for its input": (a_round_on_the_callers_stream, source, "fork_side_streams"),
    "the host, for a copy": (a_round_on_the_callers_stream, devices.Events, "synchronize"),
    "the update, for the round": (partial(an_epoch, trains_on=True), learner, "join_side_streams"),
    "the agreed weights, for the update": (an_epoch, agreed, "fork_side_streams"),
    "the next batch, for the agreed weights": (partial(an_epoch, trains_on=True), gradients, "join_side_streams"),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize(
    "is_removed", [pytest.param(False, marks=on_accelerator), pytest.param(True, marks=on_standin)]
)
def test_a_wait_is_needed(swarm, monkeypatch, wait, is_removed):
    scenario, owner, name = WAITS[wait]
    monkeypatch.setattr(agreed, "on_worker", lambda work: None)  # A worker may be this late.
    with pytest.raises((AssertionError, NonFiniteError)) if is_removed else contextlib.nullcontext():
        scenario(swarm, lambda: is_removed and monkeypatch.setattr(owner, name, lambda *_: None))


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


@on_accelerator
def test_a_chunk_that_spans_two_devices_follows_the_callers_stream_on_both(swarm):
    places = accelerator(0), accelerator(1)
    tensors = [[torch.zeros(4).to(device) for device in places], [torch.zeros(4), torch.zeros(4)]]
    peers = group_of(swarm, tensors)
    with devices.on_stream(torch.Stream(places[0])), devices.on_stream(torch.Stream(places[1])):
        for tensor in tensors[0]:
            tensor.add_(2)
        step_all(peers)
    assert [tensor.tolist() for tensor in tensors[0]] == [[1] * 4] * 2


@on_accelerator
def test_an_averagers_tensors_pass_between_holders_on_different_streams(swarm):
    (peer,) = group_of(swarm, [[torch.zeros(4).to(accelerator())]], target_group_size=2)
    with devices.on_stream(torch.Stream(accelerator())), peer.get_tensors() as (tensor,):
        tensor.add_(1)
    with peer.get_tensors() as (tensor,):
        assert tensor.tolist() == [1] * 4
