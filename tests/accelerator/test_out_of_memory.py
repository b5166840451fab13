"""A device that runs out of memory gives torch's error on its own peer, leaves its model whole and stalls nobody."""

import copy
import gc
import itertools

import pytest
import torch
from torch import nn

from covey.averaging.tensors.workload import TensorWorkload
from covey.compression import BlockwiseQuantization
from covey.tensors import transfer
from tests.accelerator import standin
from tests.accelerator.devices import accelerator, on_standin
from tests.averaging.helpers import group_of, step_all
from tests.optim.helpers import assert_identical, loss_of, weights_of
from tests.optim.runs import METHODS, Member, assert_equals_reference, net, train
from tests.support import eventually, together

pytestmark = on_standin


def fail_allocation(number):
    """Return a function that says whether it has come to that."""
    state = standin.state(accelerator())
    failing = state.failing_allocation = state.allocations + number
    return lambda: state.allocations >= failing


def wide_net(seed=0):
    """Its matrix needs far more memory than covey's checks do."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 1)).double()


def leave_room_for_checks_alone():
    gc.collect()  # Earlier tests' tensors would otherwise make room, at whatever moment they are collected.
    state = standin.state(accelerator())
    state.capacity = state.bytes + 16_000


def backward(member):
    member.opt.zero_grad()
    loss_of(member.model, torch.ones(4, 4)).backward()


@pytest.mark.parametrize("name", ["default", "PowerSGD"])
def test_at_each_allocation_of_a_step_that_closes_an_epoch(swarm, name):
    dht, failures = swarm(), 0

    def ready(run_id):
        member = Member(dht, METHODS[name], net().to(accelerator()), run_id=run_id)
        backward(member)
        return member

    sound = ready("sound")
    before = weights_of(sound.model)
    sound.opt.step(batch_size=24)
    after = weights_of(sound.model)
    for number in itertools.count(1, 3):
        member, has_failed = ready(str(number)), fail_allocation(number)
        try:
            member.opt.step(batch_size=24)
        except torch.OutOfMemoryError:
            failures += 1
        if not has_failed():
            break
        found = weights_of(member.model)
        assert_identical(found, before if torch.equal(found["0.bias"], before["0.bias"]) else after)
        member.train_until(2)
        assert all(weight.isfinite().all() for weight in member.model.parameters())
        member.opt.shutdown()
    assert failures > 5


def test_the_others_finish_the_round_and_it_catches_up(swarm, monkeypatch):
    models = net().to(accelerator()), net(), net()
    members = full, *others = [Member(swarm(), METHODS["default"], model, seed=n) for n, model in enumerate(models)]
    together(lambda member: member.train_until(1), members)
    before, learner = weights_of(full.model), full.opt._peer.learner
    contribute = learner.contribute
    monkeypatch.setattr(learner, "contribute", lambda *a, **k: (contribute(*a, **k), fail_allocation(1))[0])

    def run(member):
        if member is full:
            with pytest.raises(torch.OutOfMemoryError):
                member.train_until(2)
        else:
            member.train_until(2)

    together(run, members)
    assert_identical(before, weights_of(full.model))
    assert set(others[0].opt.last_round) == {member.name for member in others}
    monkeypatch.undo()
    eventually(lambda: not full.opt.is_synchronized_with_peers())
    full.opt.load_state_from_peers()
    assert full.opt.fingerprint == others[0].opt.fingerprint


def test_a_committed_round_is_applied_whole_without_any_memory(swarm, monkeypatch):
    values = [torch.randn(3, 40, 50, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1)]
    expected = [list(own.clone()) for own in values]
    step_all(group_of(swarm, expected, prefix="cpu", compression=BlockwiseQuantization()))

    tensors = [list(values[0].to(accelerator())), list(values[1])]
    peers, state = group_of(swarm, tensors, compression=BlockwiseQuantization()), standin.state(accelerator())
    prepare = TensorWorkload._prepare

    def fill_the_device(workload, outcome):
        if workload._devices:
            state.capacity = 1
        return prepare(workload, outcome)

    monkeypatch.setattr(TensorWorkload, "_prepare", fill_the_device)
    step_all(peers)
    state.capacity = 0
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("name", ["streaming", "local, delayed"])
def test_local_weights_take_a_result_without_memory_for_it(swarm, name):
    dht = swarm()
    members = roomy, full = [Member(dht, METHODS[name], wide_net().to(accelerator(n)), run_id=str(n)) for n in (1, 0)]
    for member in members:
        while not member.sent:
            member.step()
    leave_room_for_checks_alone()
    for member in members:
        member.flush()
    standin.reset()
    assert (full.opt.local_epoch, full.opt.fingerprint) == (1, roomy.opt.fingerprint)
    torch.testing.assert_close(weights_of(full.model), weights_of(roomy.model), rtol=0, atol=0, check_device=False)


def test_a_batch_that_fails_halfway_spoils_no_mean(swarm, monkeypatch):
    monkeypatch.setattr(transfer, "BUCKET_BYTES", 512)
    member = Member(swarm(), METHODS["default"], net().to(accelerator()))
    member.step()
    backward(member)
    fail_allocation(2)
    with pytest.raises(torch.OutOfMemoryError):
        member.opt.step(batch_size=4)
    member.steps.clear()
    member.train_until(2)
    assert_equals_reference([member], METHODS["default"].reference)


def test_loading_a_donors_state(swarm):
    donor = Member(swarm(), METHODS["default"], wide_net())
    donor.train_until(2)
    joiner = Member(swarm(), METHODS["default"], wide_net(1).to(accelerator()))
    before = weights_of(joiner.model)
    eventually(lambda: not joiner.opt.is_synchronized_with_peers())
    leave_room_for_checks_alone()  # Adam's moments do not fit.
    with pytest.raises(torch.OutOfMemoryError):
        joiner.opt.load_state_from_peers()
    standin.reset()
    assert_identical(before, weights_of(joiner.model))
    assert not joiner.opt.opt.state

    eventually(lambda: joiner.opt.load_state_from_peers() or joiner.opt.local_epoch == 2)
    with joiner.opt.paused():
        donor.train_until(12)
        leave_room_for_checks_alone()  # Now it has moments to load into.
    standin.reset()
    assert joiner.opt.fingerprint == donor.opt.fingerprint
    moments = [member.opt.opt.state_dict()["state"] for member in (joiner, donor)]
    torch.testing.assert_close(*moments, rtol=0, atol=0, check_device=False)


class CopyingAdam(torch.optim.Adam):
    """As bitsandbytes' optimizers do."""

    def load_state_dict(self, state_dict):
        super().load_state_dict(copy.deepcopy(state_dict))


def test_loading_into_the_statistics_of_an_optimizer_that_copies_them(swarm):
    donor = Member(swarm(), METHODS["default"], optimizer=CopyingAdam)
    joiner = Member(swarm(), METHODS["default"], net().to(accelerator()), optimizer=CopyingAdam)
    train([donor, joiner], 1)
    with joiner.opt.paused():
        donor.train_until(12)
    moments = [member.opt.opt.state_dict()["state"] for member in (joiner, donor)]
    torch.testing.assert_close(*moments, rtol=0, atol=0, check_device=False)


def test_loading_a_checkpoint(swarm, tmp_path):
    saver = Member(swarm(), METHODS["default"], wide_net(), run_id="saved")
    saver.train_until(2)
    saver.opt.save_checkpoint(tmp_path / "run")
    member = Member(saver.dht, METHODS["default"], wide_net(1).to(accelerator()))
    before = weights_of(member.model)
    leave_room_for_checks_alone()
    with pytest.raises(torch.OutOfMemoryError):
        member.opt.load_checkpoint(tmp_path / "run")
    standin.reset()
    assert_identical(before, weights_of(member.model))
    member.opt.load_checkpoint(tmp_path / "run")
    assert member.opt.fingerprint == saver.opt.fingerprint
