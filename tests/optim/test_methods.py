"""One suite for every mode and method: its mathematics, joins, kills, resumes and poison."""

import functools
import io
import math

import pytest
import torch

from covey.optim import SparseLoCo
from tests.accelerator.devices import on_any_device
from tests.optim.helpers import assert_identical, weights_of
from tests.optim.references import sparse_loco
from tests.optim.runs import METHODS, Member, assert_agree, assert_equals_reference, by_steps, net, start, train
from tests.support import eventually, together


@pytest.fixture(params=METHODS)
def method(request, caplog):
    yield METHODS[request.param]
    # Averaging the weights would hide that peers had come to differ.
    assert not [record for record in caplog.get_records("call") if "weights differ" in record.getMessage()]


@on_any_device
@pytest.mark.parametrize("sizes", [(4,), (3, 4, 5)], ids=["alone", "three"])
def test_it_equals_its_reference(swarm, method, sizes, device):
    members = start(swarm, method, sizes, device=device, max_grad_norm=0.5)
    train(members, 4)
    assert [len(members[0].rounds[epoch]) for epoch in range(1, 5)] == [len(sizes)] * 4
    assert_equals_reference(members, method.reference, max_grad_norm=0.5)


def test_a_sparse_update_after_a_single_step(swarm):
    """A slow peer may have taken no more when its epoch ends."""
    method = by_steps(SparseLoCo(1, top_k=32), functools.partial(sparse_loco, k=32))
    member = Member(swarm(), method, seed=3, batch_size=3)
    member.train_until(2)
    assert_equals_reference([member], method.reference)


@on_any_device
def test_a_late_joiner(swarm, method, device):
    donor = Member(swarm(), method, net().to(device))
    donor.train_until(2)
    joiner = Member(swarm(), method, net(1).to(device), seed=1)
    joiner.catch_up_with(donor)
    train([donor, joiner], 4)
    assert joiner.name in donor.rounds[3]
    assert_equals_reference([donor, joiner], method.reference)


def test_a_killed_peer(swarm, method):
    members = victim, *survivors = start(swarm, method)

    def run(member):
        if member is victim:
            victim.train_until(1)
            victim.step()
            if victim.opt.strategy.rounds_per_epoch > 1:  # A death between two rounds has other mathematics; see below.
                victim.flush()
            victim.dht.shutdown()
        else:
            member.train_until(4)

    together(run, members)
    assert [len(survivors[0].rounds[epoch]) for epoch in (1, 4)] == [3, 2]
    assert_equals_reference(survivors, method.reference, gone=[victim])


def test_a_peer_killed_between_the_rounds_of_power_sgd_counts_in_the_basis_alone(swarm):
    method = METHODS["PowerSGD, delayed"]
    members = victim, *survivors = start(swarm, method)

    def run(member):
        if member is victim:
            while not victim.sent:
                victim.step()
            eventually(lambda: all(survivor.opt.local_progress.version.phase for survivor in survivors))
            victim.dht.shutdown()
        else:
            member.train_until(3)

    together(run, members)
    assert_equals_reference(survivors, method.reference, leavers={0: [(victim.name, victim.steps)]})


def step_in_order(member, steps):
    """Take each background result at once, so that no two runs differ by timing."""
    for _ in range(steps):
        member.step()
        member.flush()


@on_any_device
@pytest.mark.parametrize("way", ["state_dict", "checkpoint"])
def test_a_resumed_run_equals_an_unbroken_one(swarm, method, way, device, tmp_path):
    unbroken, file = Member(swarm(), method, net().to(device)), io.BytesIO()
    step_in_order(unbroken, 19 if unbroken.opt.strategy.takes_local_steps else 18)  # Open gradients are not saved.
    resumed = Member(unbroken.dht, method, net(1).to(device), run_id="resumed")
    if way == "checkpoint":
        unbroken.opt.save_checkpoint(tmp_path / "run")
        resumed.opt.load_checkpoint(tmp_path / "run")
    else:
        torch.save([unbroken.model.state_dict(), unbroken.opt.state_dict()], file)
        weights, state_dict = torch.load(io.BytesIO(file.getvalue()))
        resumed.model.load_state_dict(weights)
        resumed.opt.load_state_dict(state_dict)
    resumed.generator.set_state(unbroken.generator.get_state())
    for member in (unbroken, resumed):
        step_in_order(member, 12)
    assert resumed.opt.local_epoch == unbroken.opt.local_epoch >= 5
    assert resumed.opt.fingerprint == unbroken.opt.fingerprint
    assert_identical(weights_of(unbroken.model), weights_of(resumed.model))


@on_any_device
def test_nan_on_one_peer_reaches_no_other_and_is_repaired(swarm, method, device, caplog):
    members = poisoned, *_ = start(swarm, method, (3, 4), device=device)

    def run(member):
        while member.sent < 2:  # A round that overlaps training is then under way.
            member.step()
        if member is poisoned:
            member.step(math.nan)
        member.train_until(6)

    together(run, members)
    assert "NaN" in caplog.text
    assert all(parameter.isfinite().all() for member in members for parameter in member.model.parameters())
    assert_agree(members)


def test_nan_in_a_delayed_round_is_dropped_while_waiting_for_it(swarm):
    method = METHODS["delayed averaging"]
    member = Member(swarm(), method, batch_size=24)
    member.step(math.nan)
    member.flush()
    member.train_until(2)
    assert_equals_reference([member], method.reference)


@pytest.mark.parametrize("name", ["local, delayed", "streaming"])
def test_nan_in_steps_that_overlap_a_round_leaves_its_result_whole(swarm, name):
    dht = swarm()
    members = sound, poisoned = [Member(dht, METHODS[name], run_id=run_id) for run_id in ("sound", "poisoned")]
    for member in members:
        while not member.sent:
            member.step()
    poisoned.model[2].weight.detach().fill_(math.nan)
    for member in members:
        member.flush()
    assert (poisoned.opt.local_epoch, poisoned.opt.fingerprint) == (1, sound.opt.fingerprint)
    assert poisoned.model[2].weight.isfinite().all()
