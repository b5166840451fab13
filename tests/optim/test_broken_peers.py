"""One peer makes a mistake. The others must train exactly as if it had not been there."""

import functools
import math

import pytest
import safetensors.torch
import torch
from torch import nn

import covey
from covey.errors import StateError
from covey.optim import DiLoCo
from covey.run.progress import Fault
from tests.optim.helpers import Peer, assert_identical, loss_of, mlp, train, weights_of
from tests.optim.runs import METHODS, Member, Method, assert_agree, assert_equals_reference, net, start
from tests.optim.runs import train as train_members
from tests.support import eventually, together

plain_sgd = functools.partial(torch.optim.SGD, lr=0.05)
MODES = ["default", "offloaded", "delayed averaging", "PowerSGD", "local", "DiLoCo", "streaming", "sparse"]


def overwrite(model):
    model.load_state_dict(net(99).state_dict())


@pytest.mark.parametrize("name", MODES)
def test_a_loss_that_is_not_unscaled_is_left_out(swarm, name, caplog):
    broken, *healthy = members = start(swarm, METHODS[name], optimizer=plain_sgd)
    broken.loss_of = lambda model, batch: 65536 * loss_of(model, batch).clamp(max=1e6)
    train_members(members, 4)
    assert [healthy[0].rounds[epoch].get(broken.name, 0) for epoch in range(1, 5)] == [0] * 4
    assert_equals_reference(healthy, METHODS[name].reference, optimizer=plain_sgd)
    assert broken.opt.fingerprint == healthy[0].opt.fingerprint
    assert "any loss scale is undone" in caplog.text


def test_two_broken_peers_of_three_do_not_outvote_the_runs_past(swarm):
    healthy, *broken = members = start(swarm, METHODS["default"], optimizer=plain_sgd)
    train_members(members, 2)
    for member in broken:
        member.loss_of = lambda model, batch: 65536 * loss_of(model, batch)
    train_members(members, 3)
    train_members(members, 4)
    assert [name for name, samples in healthy.rounds[4].items() if samples] == [healthy.name]
    assert healthy.rounds[4][healthy.name] >= 24


def test_a_broken_peer_cannot_spoil_the_run_while_the_others_are_away(swarm, caplog):
    founder, broken = members = start(swarm, METHODS["default"], (3, 4), optimizer=plain_sgd)
    train_members(members, 2)
    before = weights_of(founder.model)
    with founder.opt.paused():
        for _ in range(20):
            broken.step(factor=65536)
        assert (broken.opt.local_epoch, broken.opt.local_progress.fault) == (2, Fault.UPDATE)
        broken.train_until(3)  # Once mended, it counts again.
        eventually(lambda: founder.opt.tracker.global_epoch == 3)
    assert_identical(weights_of(broken.model), weights_of(founder.model))
    assert max((founder.model.state_dict()[key] - value).abs().max() for key, value in before.items()) < 1
    assert "was left out" in caplog.text


@pytest.mark.parametrize("name", ["default", "DiLoCo"])
def test_an_absurd_batch_size_is_left_out(swarm, name, caplog):
    broken, *healthy = members = start(swarm, METHODS[name])
    broken.ranks = 1e-6
    broken.opt.step = functools.partial(lambda step, batch_size: step(batch_size=int(batch_size)), broken.opt.step)
    train_members(members, 4)
    assert [healthy[0].rounds[epoch][broken.name] for epoch in range(1, 5)] == [0] * 4
    assert_equals_reference(healthy, METHODS[name].reference)
    assert "Check the batch_size" in caplog.text


def test_inputs_on_another_scale_do_not_reach_the_buffers(swarm):
    healthy, broken = peers = [Peer(swarm(), mlp(norm=True)) for _ in range(2)]
    broken.model.register_forward_pre_hook(lambda _, inputs: 1000 * inputs[0])
    train(peers, 3)
    assert healthy.model[1].running_var.max() < 2


@pytest.mark.parametrize("name", ["default", "DiLoCo"])
@pytest.mark.parametrize("factor", [100, 1e-6])
def test_a_spike_or_a_tiny_gradient_on_one_peer_counts(swarm, name, factor):
    members = start(swarm, METHODS[name], optimizer=functools.partial(plain_sgd, lr=1e-4))
    train_members(members, 1)
    members[0].loss_of = lambda model, batch: factor * loss_of(model, batch)
    train_members(members, 3)
    assert all(all(members[0].rounds[epoch].values()) for epoch in range(1, 4))


def test_a_spike_on_all_peers_counts_however_large(swarm):
    members = start(swarm, METHODS["default"])
    train_members(members, 1)
    for member in members:
        member.loss_of = lambda model, batch: 1e9 * loss_of(model, batch)
    train_members(members, 2)
    assert all(members[0].rounds[2].values())


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", [*MODES, "delayed averaging in place"])
def test_overwritten_weights_are_restored_and_never_averaged_in(swarm, name, size, caplog):
    broken, *healthy = members = start(swarm, METHODS[name], (3, 4, 5)[:size], optimizer=plain_sgd)
    train_members(members, 1)
    overwrite(broken.model)
    train_members(members, 2)
    assert healthy[0].rounds[2][broken.name] == 0
    assert "changed the model's weights outside step()" in caplog.text
    train_members(members, 3)
    assert healthy[0].rounds[3][broken.name] > 0
    assert_agree(members)
    assert "weights differ" not in caplog.text


@pytest.mark.parametrize("name", ["default", "DiLoCo"])
def test_what_all_peers_do_to_their_weights_is_part_of_the_training(swarm, name):
    def clamped(model):
        model[2].weight.data.clamp_(-0.05, 0.05)
        return model

    def train_with_clamping(member):
        while member.opt.local_epoch < 4:
            member.step()
            clamped(member.model)

    members = start(swarm, METHODS[name], model=lambda: clamped(net()))
    together(train_with_clamping, members)
    assert all(all(members[0].rounds[epoch].values()) for epoch in range(1, 5))
    assert_agree(members)


@pytest.mark.parametrize("name", ["default", "DiLoCo"])
def test_a_peer_whose_data_the_model_already_knows_makes_nobody_look_absurd(swarm, name):
    members = start(swarm, METHODS[name], (3, 4), optimizer=plain_sgd)
    members[0].loss_of = lambda model, batch: 1e-9 * loss_of(model, batch)
    train_members(members, 3)
    assert all(all(members[0].rounds[epoch].values()) for epoch in range(1, 4))


def test_a_founder_that_is_broken_loses_its_say_to_a_healthy_majority(swarm):
    founder = Member(swarm(), METHODS["default"])
    founder.loss_of = lambda model, batch: 65536 * loss_of(model, batch)
    founder.train_until(1)
    joiners = start(swarm, METHODS["default"], (3, 5), model=lambda: net(1))
    for joiner in joiners:
        joiner.catch_up_with(founder)
    train_members([founder, *joiners], 4)
    assert [bool(joiners[0].rounds[4][member.name]) for member in (founder, *joiners)] == [False, True, True]


def test_weights_that_are_swapped_in_and_back_around_a_pause_are_no_mistake(swarm):
    members = start(swarm, METHODS["default"], (3, 4))
    train_members(members, 1)
    own = weights_of(members[0].model)
    overwrite(members[0].model)
    with members[0].opt.paused():
        pass
    members[0].model.load_state_dict(own)
    members[0].step()
    eventually(lambda: members[1].opt.tracker.global_progress.samples_accumulated)
    train_members(members, 2)
    assert_equals_reference(members, METHODS["default"].reference)


def test_a_mask_that_follows_every_step_is_in_the_export_and_the_final_model(swarm, tmp_path):
    member = Member(swarm(), METHODS["default"])
    while member.opt.local_epoch < 4:
        member.step()
        member.model[2].weight.data.triu_()
    masked = weights_of(member.model)
    [path] = member.opt.export(tmp_path / "model.safetensors")
    member.opt.finish()
    assert_identical(masked, safetensors.torch.load_file(path), weights_of(member.model))


def test_a_rate_that_one_peer_has_raised_by_hand_is_not_averaged_in(swarm, caplog):
    broken, healthy = members = start(swarm, METHODS["default"], (3, 4), optimizer=plain_sgd)
    train_members(members, 1)
    broken.opt.param_groups[0]["lr"] = 5.0
    train_members(members, 3)
    broken.opt.load_state_from_peers()
    assert "further from the others' than rounding explains" in caplog.text
    assert broken.opt.param_groups[0]["lr"] == 0.05
    assert_identical(weights_of(healthy.model), weights_of(broken.model))
    assert max((weights_of(healthy.model)[key] - value).abs().max() for key, value in weights_of(net()).items()) < 0.2


@pytest.mark.parametrize("name", ["default", "offloaded", "DiLoCo"])
@pytest.mark.parametrize("pauses", [False, True])
def test_a_donor_serves_the_agreed_state_whatever_is_swapped_in(swarm, name, pauses):
    donor = Member(swarm(), METHODS[name], mlp(norm=True))
    donor.train_until(2)
    agreed = weights_of(donor.model)
    if not donor.opt.strategy.takes_local_steps:
        donor.step()  # It moves the buffers.
    with donor.opt.paused() if pauses else torch.no_grad():
        donor.model.load_state_dict(weights_of(mlp(1, norm=True)))
        joiner = Member(swarm(), METHODS[name], mlp(2, norm=True))
        joiner.opt.load_state_from_peers()
        assert_identical(agreed, weights_of(joiner.model))
        donor.model.load_state_dict(agreed)


def test_a_joiner_refuses_a_state_that_is_not_the_agreed_one(swarm):
    donor = Member(swarm(), METHODS["DiLoCo"])
    donor.train_until(1)
    donor.opt._peer.learner.state.shared_weights["0.bias"].zero_()
    joiner = Member(swarm(), METHODS["DiLoCo"], net(1))
    with pytest.raises(StateError, match="not those that its peers agreed on"):
        joiner.opt.load_state_from_peers()
    assert_identical(weights_of(net(1)), weights_of(joiner.model))


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_run_ends_with_the_agreed_weights(swarm, culprit):
    peers = [Peer(swarm()) for _ in range(2)]
    train(peers, 2)
    peers[culprit].model.load_state_dict(weights_of(mlp(1)))
    together(lambda peer: peer.opt.finish(), peers)
    assert_identical(peers[0].weights[2], *(weights_of(peer.model) for peer in peers))


def test_a_peer_that_leaves_while_it_evaluates_saves_the_agreed_weights(swarm, tmp_path):
    peer = Peer(swarm())
    peer.opt.resume(tmp_path)
    peer.train_until(2)
    with pytest.raises(covey.optim.Left), peer.opt.paused():  # noqa: PT012
        peer.model.load_state_dict(weights_of(mlp(1)))
        peer.opt.request_leave()
    resumed = Peer(swarm(), mlp(2))
    resumed.opt.resume(tmp_path)
    assert_identical(peer.weights[2], weights_of(resumed.model))


@pytest.mark.parametrize("method", [METHODS["default"], Method({"strategy": DiLoCo(3)})], ids=["default", "DiLoCo"])
def test_nan_weights_are_recovered_under_torchs_own_scaler(swarm, method):
    member = Member(swarm(), method, net(dtype=torch.float32), scaler=torch.amp.GradScaler("cpu"))
    member.train_until(1)
    agreed = weights_of(member.model)
    nn.init.constant_(member.model[2].weight, math.nan)
    eventually(lambda: member.step() or torch.equal(member.model[2].weight, agreed["2.weight"]), timeout=5)
    assert_identical(agreed, weights_of(member.model))
    member.train_until(2)
