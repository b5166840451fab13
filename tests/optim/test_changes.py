"""Changes to a live run: its hyperparameters, its target, its end, and what trains."""

import functools
import logging
import math

import pytest
import torch
from torch.optim import lr_scheduler

import covey
from covey.errors import ChangeError, CheckpointError, LimitError
from tests.optim.helpers import Peer, adam, assert_identical, await_news, mlp, rejoin, sgd, train, weights_of
from tests.optim.recipes import Story, half_frozen, muon_and_adamw
from tests.optim.runs import METHODS, Member, assert_agree, net, start
from tests.optim.runs import train as train_members
from tests.support import eventually, together

decay = functools.partial(lr_scheduler.ExponentialLR, gamma=0.9)


def to_the_end(peer):
    while not peer.opt.finished:
        peer.step()


@pytest.mark.parametrize("scheduler", [None, decay], ids=["constant", "scheduled"])
def test_new_hyperparameters_hold_from_the_epoch_in_which_they_were_asked_for(swarm, tmp_path, scheduler):
    def act(peers, epoch):
        if epoch == 2:
            peers[1].opt.change(lr=0.003)
            peers[0].opt.change(betas=(0.5, 0.9), weight_decay=0.1, at_epoch=9)

    story, model = Story(swarm, tmp_path, lambda dht: Peer(dht, scheduler=scheduler), act), mlp()
    [group] = (optimizer := adam(model.parameters())).param_groups

    def set_by_hand(epoch):
        group["lr"] = (0.01 if epoch < 2 else 0.003) * (0.9**epoch if scheduler else 1)
        group.update({"betas": (0.5, 0.9), "weight_decay": 0.1} if epoch == 9 else {})

    story.assert_equals(model, [optimizer], before=set_by_hand)
    changes = [(change.epoch, str(change)) for change in story.peers[0].opt.changes]
    assert changes == [(2, "lr=0.003"), (9, "betas=(0.5, 0.9), weight_decay=0.1")]


@pytest.mark.parametrize("name", METHODS)
def test_all_modes_change_at_one_epoch_and_unfreeze(swarm, name):
    members = start(swarm, METHODS[name], (3, 4), model=half_frozen)
    train_members(members, 2)
    members[0].opt.change(lr=0.002)
    members[1].opt.add_param_group({"params": members[1].model[2].parameters()})
    train_members(members, 6)
    assert_agree(members)
    joiner = Member(swarm(), METHODS[name], half_frozen())
    joiner.catch_up_with(members[0])
    train_members(members := [*members, joiner], 8)
    assert_agree(members)
    for member in members:
        assert [group["lr"] for group in member.opt.param_groups] == [0.002, 0.01]
        assert member.opt.changes == joiner.opt.changes
        shared = member.opt.state_averager.state.shared_weights
        assert not torch.equal(shared["2.weight"], half_frozen()[2].weight)
        assert torch.equal(member.model[0].weight, half_frozen()[0].weight)


def test_conflicting_changes_resolve_alike_and_equal_ones_count_once(swarm):
    peers = [Peer(swarm()) for _ in range(3)]
    train(peers, 1)
    for peer, rate in zip(peers, (0.1, 0.2, 0.2), strict=True):
        peer.opt.change(lr=rate)
    for eps in (1e-3, 1e-4, 1e-3, 1e-5):
        peers[0].opt.change(eps=eps)
    train(peers, 3)
    assert_identical(*(weights_of(peer.model) for peer in peers))
    [(rate, eps)] = {(peer.opt.param_groups[0]["lr"], peer.opt.param_groups[0]["eps"]) for peer in peers}
    assert rate in (0.1, 0.2)
    assert (eps, len(peers[1].opt.changes)) == (1e-5, 6)


def test_the_target_changes_for_trainers_joiners_and_monitors(swarm):
    first, helper = Peer(swarm()), Peer(swarm(), auxiliary=True)
    first.opt.change(target_batch_size=4096)
    first.train_until(1)
    first.batch_size = 1024  # The screen would have refused this under the old target.
    first.train_until(2)
    assert [sum(first.rounds[epoch].values()) for epoch in (1, 2)] == [16, 4096]
    joiner = Peer(swarm())
    joiner.opt.load_state_from_peers()
    assert joiner.opt.target_batch_size == joiner.opt.tracker.target_batch_size == 4096
    assert helper.opt.is_alive()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "at least one"),
        ({"learning_rate": 0.1}, "no hyperparameter 'learning_rate', only lr"),
        ({"lr": {0: 0.1}, "alpha": 0.5}, "no hyperparameter 'alpha'"),
        ({"lr": {0: -1}}, "positive"),
        ({"lr": {0: float("nan")}}, "finite"),
        ({"lr": {0: "0.1"}}, "like its present value"),
        ({"lr": 0.1}, r"groups differ in lr.*lr\.0=0\.1"),
        ({"lr": {2: 0.1}}, "from 0 to 1"),
        ({"betas": (0.9, 1)}, "below 1"),
        ({"betas": 0.9}, "like its present value"),
        ({"amsgrad": True}, "AdamW cannot go on with amsgrad=True"),
        ({"ns_steps": 2.5}, "Muon cannot go on"),
        ({"target_batch_size": 0}, "at least 1"),
        ({"target_batch_size": 1 << 70}, "below"),
        ({"max_epochs": 2}, "at least 3"),
        ({"max_epochs": 30}, "scheduler ends after 20 steps"),
        ({"max_grad_norm": 1.0}, "cannot be changed"),
        ({"lr": {0: 0.1}, "at_epoch": 1}, "has passed"),
        ({"lr": {0: 0.1}, "at_epoch": 1 << 70}, "below"),
        ({"adjust_lr_fn": "sometimes"}, "Muon cannot go on"),
    ],
    ids=str,
)
def test_a_bad_change_is_refused_and_alters_nothing(swarm, settings, cause):
    cycle = functools.partial(lr_scheduler.OneCycleLR, max_lr=0.03, total_steps=20, cycle_momentum=False)
    peer = Peer(swarm(), net(), optimizer=muon_and_adamw, scheduler=[None, cycle])
    peer.train_until(2)
    with pytest.raises(ChangeError, match=cause):
        peer.opt.change(**settings)
    peer.train_until(3)
    assert not peer.opt.changes
    assert (peer.opt.param_groups[0]["lr"], peer.opt.config.max_epochs) == (0.02, None)


def test_the_end_moves_also_in_the_last_epoch_and_for_those_who_were_away(swarm):
    first, second = peers = [Peer(swarm(), max_epochs=3) for _ in range(2)]
    helper = Peer(swarm(), max_epochs=3, auxiliary=True)
    train(peers, 2)
    with second.opt.paused():
        first.opt.change(max_epochs=7)
        first.train_until(4)
        eventually(lambda: second.opt.tracker.global_epoch == helper.opt.local_epoch == 4)
        assert not helper.opt.finished
    peers.append(Peer(swarm(), max_epochs=3))
    second.opt.change(max_epochs=6)
    together(to_the_end, peers)
    assert [peer.opt.local_epoch for peer in peers] == [6] * 3
    assert_identical(*(weights_of(peer.model) for peer in peers))


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_finished_run_is_extended_by_one_peer_or_by_all(swarm, is_stopped):
    first, second = peers = [Peer(swarm(), max_epochs=None if is_stopped else 3) for _ in range(2)]
    train(peers, 3)
    together(lambda peer: peer.opt.finish() if is_stopped else to_the_end(peer), peers)
    with pytest.raises(ChangeError, match="larger max_epochs"):
        first.opt.change(lr=0.1)
    together(lambda peer: peer.opt.change(max_epochs=5, lr=0.001), peers)
    together(to_the_end, peers)
    first.opt.change(max_epochs=7)
    await_news(peers)
    second.opt.load_state_from_peers()
    together(to_the_end, peers)
    assert [(peer.opt.local_epoch, peer.opt.param_groups[0]["lr"]) for peer in peers] == [(7, 0.001)] * 2
    assert_identical(weights_of(first.model), weights_of(second.model))


def test_a_restart_with_a_later_end_trains_on_and_one_from_an_older_state_cannot_extend(swarm, tmp_path, caplog):
    swarm()  # It remembers the end.
    old = Peer(swarm(), max_epochs=3)
    old.opt.resume(tmp_path / "run")
    old.train_until(2)
    old.opt.save_checkpoint(tmp_path / "older")
    to_the_end(old)
    old.opt.shutdown()
    stale = Peer(swarm(), max_epochs=3)
    stale.opt.load_checkpoint(tmp_path / "older")
    with pytest.raises(ChangeError, match="finished at epoch 3, and this peer has only epoch 2"):
        stale.opt.change(max_epochs=9)
    stale.opt.shutdown()

    peers = [Peer(swarm(), mlp(seed), max_epochs=5) for seed in (1, 2)]
    for peer in peers:
        peer.opt.resume(tmp_path / "run")
        assert_identical(weights_of(peer.model), old.weights[3])
    assert "max_epochs was 3, and is 5" in caplog.text
    together(to_the_end, peers)
    assert [peer.opt.local_epoch for peer in peers] == [5, 5]


@pytest.mark.parametrize("scheduler", [None, decay, lambda own: lr_scheduler.LambdaLR(own, lambda epoch: 0.9**epoch)])
@pytest.mark.parametrize("name", ["default", "DiLoCo"])
def test_a_restart_with_other_arguments_is_told_and_follows_the_run(swarm, tmp_path, caplog, scheduler, name):
    def make(run_id, **arguments):
        return Member(
            swarm(), METHODS[name], run_id=run_id, optimizer=functools.partial(sgd, **arguments), scheduler=scheduler
        )

    def told():
        return [record.message for record in caplog.records if record.name.startswith("covey.optim")]

    unbroken, alike, unlike = make("a"), make("b"), make("c", lr=1e-4, momentum=0.5)
    unbroken.train_until(2)
    unbroken.opt.save_checkpoint(tmp_path / "saved")
    alike.opt.load_checkpoint(tmp_path / "saved")
    assert not told()
    unlike.opt.load_checkpoint(tmp_path / "saved")
    assert told() == [
        "This program passes lr=0.0001, momentum=0.5, but the run has lr=0.05, momentum=0.9, and goes on with that. To "
        "give the run this program's values, call opt.change(lr=0.0001, momentum=0.5) on a peer, or run "
        "`covey change lr=0.0001 momentum=0.5`"
    ]
    for member in (alike, unlike):
        member.train_until(5)
    torch.testing.assert_close(weights_of(unlike.model), weights_of(alike.model))
    unlike.opt.change(lr=1e-4, momentum=0.5)
    unlike.train_until(6)
    unlike.opt.save_checkpoint(tmp_path / "changed")
    caplog.clear()
    make("d", lr=1e-4, momentum=0.5).opt.load_checkpoint(tmp_path / "changed")
    assert not told()


def test_a_program_that_plans_a_change_can_restart_after_it(swarm, tmp_path):
    for last in (4, 6):
        peer = Peer(swarm())
        peer.opt.resume(tmp_path, every=1)
        peer.opt.change(lr=0.5, at_epoch=2)
        peer.train_until(last - 1)
        if last == 4:
            peer.opt.change(lr=0.001)
        peer.train_until(last)
        peer.opt.dht.shutdown()
    assert peer.opt.param_groups[0]["lr"] == 0.001


@pytest.mark.parametrize("offloads", [False, True])
def test_layers_unfreeze_one_after_another(swarm, tmp_path, offloads):
    def groups_of(model):
        return [{"params": [*model[4].parameters(), *model[2].parameters()]}]

    def make(dht):
        model = half_frozen()
        return Peer(dht, model, params=groups_of(model), scheduler=decay, offload_optimizer=offloads, ema_decay=0.5)

    def act(peers, epoch):
        if epoch == 1:
            peers[0].model[2].requires_grad_(True)
        for peer in peers if epoch >= 5 else ():  # Again and again, and after the restart.
            peer.opt.add_param_group({"params": peer.model[0].parameters(), "lr": 0.002}, at_epoch=max(epoch, 8))

    story, model = Story(swarm, tmp_path, make, act), half_frozen()
    optimizer = adam(groups_of(model))

    def set_by_hand(epoch):
        model[2].requires_grad_(epoch >= 2)
        if epoch == 8:
            optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})
        for group, rate in zip(optimizer.param_groups, (0.01, 0.002), strict=False):
            group["lr"] = rate * 0.9**epoch

    story.assert_equals(model, [optimizer], before=set_by_hand)
    average = story.weights[0]
    for weights in story.weights[1:]:
        average = {name: (value + weights[name]) / 2 for name, value in average.items()}
    with story.peers[0].opt.ema_weights():
        torch.testing.assert_close(weights_of(story.peers[0].model), average)


def test_groups_go_to_the_chosen_optimizer(swarm, tmp_path):
    def add(model, optimizer_at):
        optimizer_at(1, {"params": model[2].bias})
        optimizer_at(0, {"params": [model[2].weight], "lr": 0.05, "name": "middle"})

    def act(peers, epoch):
        if epoch == 2:
            add(peers[1].model, lambda number, group: peers[1].opt.add_param_group(group, optimizer=number))
        if epoch == 5:
            peers[2].opt.change(lr={1: 0.001, 3: 0.01})

    story = Story(swarm, tmp_path, lambda dht: Peer(dht, half_frozen(), optimizer=muon_and_adamw), act)
    muon, adamw = optimizers = muon_and_adamw(list((model := half_frozen())[4].parameters()))

    def set_by_hand(epoch):
        if epoch == 3:
            model[2].requires_grad_(True)
            add(model, lambda number, group: optimizers[number].add_param_group(group))
        if epoch == 5:
            adamw.param_groups[0]["lr"], muon.param_groups[1]["lr"] = 0.001, 0.01

    story.assert_equals(model, optimizers, before=set_by_hand)
    assert story.peers[0].opt.param_groups[3]["name"] == "middle"


@pytest.mark.parametrize("name", ["default", "offloaded", "DiLoCo"])
def test_a_rollback_freezes_again_and_undoes_later_changes(swarm, tmp_path, name):
    first, second = members = start(swarm, METHODS[name], (3, 4), model=half_frozen, scheduler=decay)
    train_members(members, 2)
    first.opt.save_checkpoint(tmp_path / "saved")
    saved, rate = weights_of(first.model), first.opt.param_groups[0]["lr"]
    first.opt.add_param_group({"params": first.model[0].parameters()})
    second.opt.change(lr=0.1, max_epochs=50)
    train_members(members, 5)
    first.opt.roll_back(tmp_path / "saved")
    eventually(lambda: not second.opt.is_synchronized_with_peers())
    second.opt.load_state_from_peers()
    for member in members:
        assert_identical(weights_of(member.model), saved)
        assert [group["lr"] for group in member.opt.param_groups] == [pytest.approx(rate)]
    train_members(members, 4)
    assert_identical(weights_of(first.model), weights_of(second.model))
    assert (first.opt.changes, first.opt.config.max_epochs, second.model[0].weight.requires_grad) == ([], None, False)


def test_a_checkpoint_that_does_not_fit_leaves_the_layers_frozen(swarm, tmp_path):
    grown = Peer(swarm(), half_frozen())
    grown.opt.add_param_group({"params": grown.model[0].parameters()})
    grown.train_until(2)
    grown.opt.save_checkpoint(tmp_path / "saved")
    model = half_frozen()
    model[4] = torch.nn.Linear(12, 2).double()
    other = Peer(swarm(), model, run_id="other")
    other.train_until(1)
    with pytest.raises(CheckpointError, match=r"4\.weight is \[2, 12\] here"):
        other.opt.load_checkpoint(tmp_path / "saved")
    assert_identical(weights_of(model), other.weights[1])
    other.train_until(2)
    assert len(other.opt.param_groups) == 1


def test_an_auxiliary_peer_goes_on_helping_after_an_unfreezing(swarm):
    peers, helper = [Peer(swarm(), half_frozen()) for _ in range(2)], Peer(swarm(), half_frozen(), auxiliary=True)
    peers[0].opt.add_param_group({"params": peers[0].model[2].parameters()})
    train(peers, 3)

    def has_helped():
        helper.opt.step()
        train(peers, peers[0].opt.local_epoch + 1)
        return helper.opt.peer_id in peers[0].opt.last_report.members

    eventually(has_helped)
    assert_identical(*(weights_of(peer.model) for peer in peers))


def test_groups_that_cannot_be_added_are_refused(swarm, monkeypatch):
    model = half_frozen()
    peer = Peer(swarm(), model, optimizer=muon_and_adamw, params=[*model[4].parameters(), model[0].bias])
    for group, options, cause in [
        ({"params": model[2].parameters()}, {}, "which of the 2 optimizers"),
        ({"params": model[2].parameters()}, {"optimizer": 2}, "from 0 to 1"),
        ({"params": model[2].parameters()}, {"optimizer": 0}, "Muon"),
        ({"params": model[2].parameters(), "lr": -1}, {"optimizer": 1}, "lr must be"),
        ({"params": model[0].parameters()}, {"optimizer": 1}, "in a group already"),
        ({"params": torch.nn.Linear(2, 2).parameters()}, {"optimizer": 1}, "in model="),
    ]:
        with pytest.raises(ChangeError, match=cause):
            peer.opt.add_param_group(group, **options)
    with monkeypatch.context() as patch:
        patch.setattr("covey.run.changes._CLAIM_BYTES", 20)
        with pytest.raises(LimitError, match="several parts"):
            peer.opt.add_param_group({"params": model[2].parameters()}, optimizer=1)
    peer.train_until(2)
    assert len(peer.opt.param_groups) == 2


@pytest.mark.parametrize(
    ("ratio", "words"),
    [(0.1, "exact mode"), (0.6, "background"), (2, "in 8 bits"), (4, "one of 2 fragments"), (30, "every 3 epochs")],
)
def test_an_automatic_run_chooses_once_for_all(swarm, tmp_path, monkeypatch, caplog, ratio, words):
    monkeypatch.setattr("covey.run.efficiency.Efficiency.ratio", ratio)
    make = functools.partial(Member, method=METHODS["default"], strategy="auto", max_epochs=32)
    members = [make(swarm(), seed=seed) for seed in range(2)]
    train_members(members, 5)
    members[0].opt.save_checkpoint(tmp_path / "saved")
    members += [make(swarm()), make(swarm())]
    members[2].opt.load_checkpoint(tmp_path / "saved")
    members[3].catch_up_with(members[0])
    together(to_the_end, members)
    assert_identical(*(weights_of(member.model) for member in members))
    [said] = {record.message for record in caplog.records if record.levelno >= logging.WARNING}
    assert words in said
    assert f"round {ratio} times as long" in said
    assert {isinstance(member.opt.strategy, covey.optim.DiLoCo) for member in members} == {ratio > 2}
    assert {member.opt.config.delay_grad_averaging for member in members} == {ratio in (0.6, 2)}
    with pytest.raises(ValueError, match='delay_grad_averaging conflicts with strategy="auto"'):
        make(swarm(), delay_grad_averaging=True)


class LazyMomentum(torch.optim.Optimizer):
    """It makes its buffer only at the first step, and only if it has a momentum then."""

    def __init__(self, parameters, lr=0.01, momentum=0.0):
        super().__init__(parameters, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight] = self.state[weight] or {"buffer": group["momentum"] and weight * 0}
                update = state["buffer"].mul_(group["momentum"]).add_(weight.grad) if group["momentum"] else weight.grad
                weight.sub_(update, alpha=group["lr"])


def test_a_value_that_any_optimizer_could_not_step_with_is_refused(swarm):
    peer = Peer(swarm(), optimizer=LazyMomentum)
    peer.train_until(1)
    with pytest.raises(ChangeError, match=r"LazyMomentum cannot go on with momentum=0\.9"):
        peer.opt.change(momentum=0.9)
    peer.opt.change(lr=0.1)
    peer.train_until(2)
    assert list(map(str, peer.opt.changes)) == ["lr=0.1"]


def test_a_plan_can_return_to_its_first_value_and_be_made_again_after_a_rollback(swarm, tmp_path):
    peer = Peer(swarm())
    peer.train_until(1)
    peer.opt.save_checkpoint(tmp_path / "saved")
    for rate in (0.1, 0.2, 0.1):
        peer.opt.change(lr=rate, at_epoch=3)
    for _ in range(2):
        peer.train_until(4)
        assert peer.opt.param_groups[0]["lr"] == 0.1
        peer.opt.roll_back(tmp_path / "saved")
        assert peer.opt.param_groups[0]["lr"] == 0.01
        peer.opt.change(lr=0.1, at_epoch=3)


def test_a_plan_that_the_log_has_forgotten_is_not_applied_again(swarm, monkeypatch):
    monkeypatch.setattr("covey.run.changes._REMEMBERED", 2)
    first = Peer(swarm())
    for epoch in (1, 2, 3):
        first.opt.change(lr=epoch / 10, at_epoch=epoch)
    first.train_until(5)
    joiner = Peer(swarm())
    joiner.opt.change(lr=0.1, at_epoch=1)
    rejoin(joiner, first)
    joiner.opt.change(lr=0.1, at_epoch=1)
    train([first, joiner], 7)
    assert first.opt.param_groups[0]["lr"] == 0.3


def test_an_added_group_keeps_its_rate_when_the_program_restarts_with_another(swarm, tmp_path):
    first = Peer(swarm(), half_frozen(), scheduler=decay)
    first.opt.add_param_group({"params": first.model[2].parameters()})
    first.train_until(3)
    first.opt.save_checkpoint(tmp_path / "saved")
    other = Peer(swarm(), half_frozen(), scheduler=decay, optimizer=functools.partial(adam, lr=0.5), run_id="other")
    other.opt.load_checkpoint(tmp_path / "saved")
    other.train_until(4)
    assert [group["lr"] for group in other.opt.param_groups] == pytest.approx([0.01 * 0.9**4] * 2)
    other.opt.change(lr=0.02)
    other.train_until(5)
    assert [group["lr"] for group in other.opt.param_groups] == pytest.approx([0.02 * 0.9**5] * 2)


def test_a_restart_with_a_longer_schedule_follows_that(swarm, tmp_path):
    for last in (4, 8):
        peer = Peer(swarm(), max_epochs=last, scheduler=functools.partial(lr_scheduler.CosineAnnealingLR, T_max=last))
        peer.opt.resume(tmp_path)
        peer.train_until(last - 2)
        assert peer.opt.param_groups[0]["lr"] == pytest.approx(0.005 * (1 + math.cos(math.pi * (last - 2) / last)))
        to_the_end(peer)
        peer.opt.shutdown()


def test_a_program_without_an_end_does_not_reopen_a_finished_run(swarm, tmp_path):
    for options in ({"max_epochs": 2}, {}):
        peer = Peer(swarm(), **options)
        peer.opt.resume(tmp_path)
        to_the_end(peer)
        assert (peer.opt.local_epoch, peer.opt.generation) == (2, 0)
        peer.opt.shutdown()


@pytest.mark.parametrize("way", ["stop", "max_epochs"])
def test_a_run_that_ends_between_two_exchanges_keeps_its_local_steps(swarm, way):
    options = {"strategy": covey.optim.LocalUpdates(every=5), "max_epochs": 2 if way == "max_epochs" else None}
    peers = [Peer(swarm(), **options) for _ in range(2)]
    local = {}
    for peer in peers:
        peer.opt.opt.register_step_post_hook(lambda *_, peer=peer: local.update({peer: weights_of(peer.model)}))
    train(peers, 2)
    together(lambda peer: peer.opt.finish(), peers)
    for peer in peers:
        mean = {name: (local[peers[0]][name] + own) / 2 for name, own in local[peers[1]].items()}
        torch.testing.assert_close(weights_of(peer.model), mean)
        assert peer.opt.local_epoch == 5
