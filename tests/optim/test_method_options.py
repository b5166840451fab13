"""What the modes and methods do with schedules, odd models, codecs, roles, drift and large swarms."""

from functools import partial

import pytest
import torch
from torch import nn

import covey
from covey.compression import Float16Compression, Uniform8BitQuantization
from covey.optim import DiLoCo, Exchange, PowerSGD, Strategy
from tests.optim import references
from tests.optim.helpers import Odd, adam, assert_identical, loss_of, mlp, sgd, warm_up, weights_of
from tests.optim.references import values
from tests.optim.runs import (
    METHODS,
    Member,
    Method,
    assert_agree,
    assert_equals_reference,
    by_samples,
    net,
    rounds_of,
    start,
    train,
)
from tests.support import eventually, together

DEFAULT, DILOCO = METHODS["default"], METHODS["DiLoCo"]


def test_diloco_peers_take_unequal_steps_on_one_inner_schedule(swarm):
    members = fast, slow = start(swarm, DILOCO, (3, 5), scheduler=warm_up)
    for epoch in (1, 2):
        for _ in range(5):
            fast.step()
        assert fast.opt.local_epoch == epoch - 1
        eventually(lambda: slow.opt.tracker.global_progress.samples_accumulated == 15)
        train(members, epoch)
        assert [member.opt.param_groups[0]["lr"] for member in members] == [0.01 * ((3 * epoch + 1) / 20)] * 2
    assert fast.rounds[1][fast.name] >= 15
    assert_equals_reference(members, DILOCO.reference, rate=lambda n, step: 0.01 * (3 * n + min(step, 3) + 1) / 20)


def test_peers_with_and_without_delays_share_a_run(swarm):
    names = ["default", "delayed step", "delayed averaging"]
    members = [Member(swarm(), METHODS[name], net(), seed=seed, batch_size=3) for seed, name in enumerate(names)]
    train(members, 4)
    assert len(members[0].rounds[4]) == 3
    assert_equals_reference(members, DEFAULT.reference)


@pytest.mark.parametrize("name", ["offloaded", "delayed averaging", "PowerSGD, delayed"])
def test_a_schedule_follows_epochs_under_delays(swarm, name):
    members = start(swarm, METHODS[name], (3, 4), scheduler=warm_up)
    train(members, 3)
    assert_equals_reference(members, METHODS[name].reference, scheduler=warm_up)


@pytest.mark.parametrize("name", ["offloaded", "delayed averaging", "DiLoCo, offloaded"])
def test_a_joiner_during_warm_up_with_offloading_and_batch_norm(swarm, name):
    def state_of(member):
        return weights_of(member.model), member.opt.state_dict()["state"], member.opt.param_groups[0]["lr"]

    donor = Member(swarm(), METHODS[name], mlp(0, norm=True), scheduler=warm_up)
    donor.train_until(2)
    joiner = Member(swarm(), METHODS[name], mlp(1, norm=True), scheduler=warm_up, seed=1)
    eventually(lambda: not joiner.opt.is_synchronized_with_peers())
    joiner.opt.load_state_from_peers()
    assert_identical(state_of(donor), state_of(joiner))
    joiner.step()
    eventually(lambda: donor.opt.tracker.global_progress.samples_accumulated)
    train([donor, joiner], 5)
    shared = slice(None, None, 2 if donor.opt.strategy.takes_local_steps else 1)  # Local steps have own moments.
    assert_identical(state_of(donor)[shared], state_of(joiner)[shared])


@pytest.mark.parametrize("name", ["offloaded", "DiLoCo", "DiLoCo, offloaded"])
def test_frozen_unused_and_tied_parameters_in_groups_with_one_peer_compiled(swarm, name):
    def optimizer(parameters):
        groups = [[p for p in parameters if p.dim() == dim] for dim in (1, 2)]
        return torch.optim.AdamW([{"params": groups[0], "lr": 0.1}, {"params": groups[1]}], lr=0.01, weight_decay=0.5)

    models = {3: Odd(), 4: torch.compile(Odd(), backend="eager")}
    models[4](torch.zeros(4, 4).double())  # Compiling is not safe beside other threads.
    members = [Member(swarm(), METHODS[name], m, batch_size=n, seed=n, optimizer=optimizer) for n, m in models.items()]
    train(members, 3)
    assert_equals_reference(members, METHODS[name].reference, Odd(), optimizer)
    assert_identical(weights_of(Odd().unused), weights_of(members[1].model.unused))


@pytest.mark.parametrize("name", ["default", "delayed averaging", "DiLoCo"])
def test_extra_tensors_are_averaged_and_downloaded(swarm, name):
    extras = [torch.full((2,), value) for value in (1.0, 5.0, 0.0)]
    members = [Member(swarm(), METHODS[name], extra_tensors=[extra]) for extra in extras[:2]]
    train(members, 1)
    own, other = (members[0].rounds[1][member.name] for member in members)
    joiner = Member(swarm(), METHODS[name], extra_tensors=extras[2:])
    joiner.opt.load_state_from_peers()
    torch.testing.assert_close(extras, [torch.full((2,), (own + 5 * other) / (own + other))] * 3)


@pytest.mark.parametrize("name", ["local", "DiLoCo, offloaded"])
def test_only_the_named_statistics_are_averaged(swarm, name):
    members = start(swarm, METHODS[name], (3, 4), average_opt_statistics=["exp_avg_sq"])
    before = [{} for _ in members]
    for member, seen in zip(members, before, strict=True):
        member.opt.opt.register_step_post_hook(
            lambda opt, *_, seen=seen: seen.update({key: t.clone() for key, t in opt.state_dict()["state"][0].items()})
        )
    train(members, 1)
    counts = [members[0].rounds[1][member.name] for member in members]
    expected = references.mean([seen["exp_avg_sq"] for seen in before], counts) / sum(counts)
    for member, seen in zip(members, before, strict=True):
        torch.testing.assert_close(member.opt.state_dict()["state"][0], seen | {"exp_avg_sq": expected})


def test_an_unknown_statistic_is_refused(swarm):
    with pytest.raises(ValueError, match=r"names 'velocity'.*exp_avg"):
        Member(swarm(), DEFAULT, average_opt_statistics=["velocity"]).train_until(1)


class Unlike(DiLoCo):
    """Its first outer step goes astray, as rounding on other hardware would."""

    def __init__(self, error):
        super().__init__(3)
        self._error = error

    def update(self, turn, result):
        super().update(turn, result)
        self._replica.shared_weights["0.bias"].add_(self._error)
        self._error = 0


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("name", ["offloaded", "DiLoCo"])
def test_drift_is_averaged_away(swarm, name, delayed, caplog):
    options = {"delay_state_averaging": delayed, "average_opt_statistics": ["exp_avg", "exp_avg_sq"]}
    if name == "DiLoCo":
        members = [Member(swarm(), DILOCO, strategy=Unlike(error), **options) for error in (0, 1e-3)]
    else:
        members = start(swarm, METHODS[name], (3, 4), **options)
        members[0].opt.param_groups[0]["lr"] *= 2
    train(members, 1)
    members[0].opt.param_groups[0]["lr"] = 0.01
    assert members[0].opt.fingerprint != members[1].opt.fingerprint
    train(members, 2)
    assert members[0].opt.fingerprint == members[1].opt.fingerprint
    train(members, 4)
    assert "weights differ" in caplog.text
    assert_identical(*(weights_of(member.model) for member in members))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("offloaded", {"grad_compression": Uniform8BitQuantization()}),
        ("local", {"state_averaging_compression": Uniform8BitQuantization()}),
        ("DiLoCo", {"strategy": DiLoCo(3, compression=Uniform8BitQuantization())}),
        ("DiLoCo", {"grad_compression": Uniform8BitQuantization()}),
    ],
)
def test_a_lossy_codec_changes_the_update_a_little_and_alike_on_all(swarm, name, options):
    members = start(swarm, METHODS[name], (3, 4), optimizer=sgd, **options)
    train(members, 1)
    exact = METHODS[name].reference(rounds_of(members), net(), sgd)[members[0].name]
    exact, found, first = map(nn.utils.parameters_to_vector, (exact, values(members[0].model), values(net())))
    assert 1e-5 < (found - exact).norm() / (exact - first).norm() < 0.05
    train(members, 3)
    assert_agree(members)


def test_a_download_takes_its_own_codec_and_keeps_small_moments(swarm):
    donor = Member(swarm(), DEFAULT, load_state_compression=Float16Compression())
    donor.loss_of = lambda *arguments: 1e-3 * loss_of(*arguments)
    donor.train_until(1)
    joiner = Member(swarm(), DEFAULT, net(1), load_state_compression=Float16Compression())
    joiner.opt.load_state_from_peers()
    assert_identical(weights_of(joiner.model), {k: t.half().double() for k, t in weights_of(donor.model).items()})
    moments = [member.opt.state_dict()["state"][0]["exp_avg_sq"] for member in (donor, joiner)]
    assert not moments[0].half().any()
    torch.testing.assert_close(*moments, rtol=0.01, atol=0)
    joiner.step()
    eventually(lambda: donor.opt.tracker.global_progress.samples_accumulated)
    train([donor, joiner], 2)
    assert donor.opt.fingerprint == joiner.opt.fingerprint


@pytest.mark.parametrize("name", ["default", "PowerSGD", "streaming", "MuLoCo", "sparse"])
def test_a_client_and_an_auxiliary(swarm, name):
    method = METHODS[name]
    server, auxiliary = Member(swarm(), method), Member(swarm(), method, net(1), auxiliary=True)
    members = [server, Member(swarm(client_mode=True), method, seed=1)]
    eventually(lambda: server.opt.tracker.global_progress.num_clients)
    train(members, 3)
    assert_equals_reference(members, method.reference)
    eventually(lambda: auxiliary.opt.step() or auxiliary.opt.local_epoch == 3)
    assert [counts[auxiliary.name] for counts in server.rounds.values() if auxiliary.name in counts][-1] == 0
    assert_identical(weights_of(auxiliary.model), weights_of(net(1)))
    with pytest.raises(ValueError, match="trains nothing"):
        auxiliary.opt.step(batch_size=1)


def test_rotating_groups_learn_and_stay_close(swarm):
    options = {"target_group_size": 2, "target_batch_size": 330, "matchmaking_time": 0.3, "optimizer": sgd}
    members = start(swarm, DEFAULT, range(64, 69), **options)

    def run(member):
        member.train_until(8)
        member.opt.shutdown()

    together(run, members)
    groups = {frozenset(counts) for member in members for counts in member.rounds.values()}
    assert len({group for group in groups if 1 < len(group) < 5}) > 1
    batch = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
    assert max(loss_of(member.model, batch) for member in members) < 0.9 * loss_of(net(), batch)
    weights = torch.stack([nn.utils.parameters_to_vector(values(member.model)) for member in members])
    travelled = (weights.mean(0) - nn.utils.parameters_to_vector(values(net()))).norm()
    assert (weights - weights.mean(0)).norm(dim=1).median() < travelled / 4


class MajorityVote(Strategy):
    def start(self, replica):
        self._replica, self._votes = replica, replica.zeros()
        return [Exchange(self._votes)]

    def contribute(self, turn):
        for name, vote in self._votes.items():
            vote.copy_(self._replica.gradients[name].sign())

    def update(self, turn, result):
        for name, vote in self._votes.items():
            self._replica.gradients[name].copy_(vote)
        self._replica.step()


def test_a_strategy_of_the_users(swarm):
    def reference(rounds, model, optimizer):
        optimizer, versions = optimizer(model.parameters()), [values(model)]
        for members in rounds:
            gradients = [references.mean_gradient(net(), steps, versions) for _, steps in members]
            for parameter, *own in zip(model.parameters(), *gradients, strict=True):
                parameter.grad = references.mean([gradient.sign() for gradient in own], references.shares_of(members))
            optimizer.step()
            versions.append(values(model))
        return {name: versions[-1] for name, _ in rounds[-1]}

    members = start(swarm, by_samples(strategy=MajorityVote()), optimizer=sgd)
    train(members, 3)
    assert_equals_reference(members, reference, optimizer=sgd)


def test_power_sgd_recovers_from_a_gradient_of_zeros(swarm):
    member = Member(swarm(), by_samples(strategy=PowerSGD(1)), nn.Embedding(16, 16), batch_size=24, optimizer=sgd)
    member.loss_of = lambda model, batch: model.weight[8:].square().sum()
    member.step(0.0)
    before = member.model.weight.detach().clone()
    member.step()
    assert not torch.equal(member.model.weight, before)


FACTORY = partial(covey.optim.PowerSGDGradientAverager, averager_rank=2)
LOCAL, STEPS = {"use_local_updates": True}, {"strategy": DiLoCo(3), "target_batch_size": None}


@pytest.mark.parametrize(
    ("options", "one", "other"),
    [
        ({"strategy": DiLoCo(3)}, "target_batch_size", "DiLoCo"),
        (STEPS | LOCAL, "DiLoCo", "use_local_updates"),
        (STEPS | {"grad_averager_factory": FACTORY}, "DiLoCo", "grad_averager_factory"),
        (LOCAL | {"grad_averager_factory": FACTORY}, "use_local_updates", "grad_averager_factory"),
        (STEPS | {"delay_optimizer_step": True}, "delay_optimizer_step", "DiLoCo"),
        *[
            (base | {name: value}, name, other)
            for base, other in ((STEPS, "DiLoCo"), (LOCAL, "use_local_updates"))
            for name, value in (
                ("reuse_grad_buffers", True),
                ("delay_grad_averaging", True),
                ("accumulate_grads_on", "cpu"),
                ("accumulate_grads_on", 0),
            )
        ],
        (LOCAL | {"grad_compression": Float16Compression()}, "grad_compression", "use_local_updates"),
        (
            STEPS | {"strategy": covey.optim.SparseLoCo(), "grad_compression": Float16Compression()},
            "grad_compression",
            "SparseLoCo",
        ),
        (
            STEPS | {"strategy": DiLoCo(compression=Float16Compression()), "grad_compression": Float16Compression()},
            "grad_compression",
            "DiLoCo",
        ),
        ({"reuse_grad_buffers": True, "accumulate_grads_on": "cpu"}, "reuse_grad_buffers", "accumulate_grads_on"),
        ({"delay_optimizer_step": True, "offload_optimizer": False}, "delay_optimizer_step", "offload_optimizer"),
        ({"offload_optimizer": True, "optimizer": adam(net().parameters())}, "offload_optimizer", "instance"),
        ({"delay_optimizer_step": True, "optimizer": adam(net().parameters())}, "delay_optimizer_step", "instance"),
        ({"averager_opts": {"averaging_alpha": 0.5}}, "averaging_alpha", "Optimizer"),
        ({"averager_opts": {"initial_group_bits": "01"}}, "initial_group_bits", "Optimizer"),
    ],
)
def test_a_conflict_names_both_options(swarm, options, one, other):
    with pytest.raises(ValueError, match=f"{one}.* conflicts with .*{other}"):
        Member(swarm(), DEFAULT, **options)


@pytest.mark.parametrize("other", [DEFAULT, METHODS["streaming"], Method({"strategy": DiLoCo(3, outer_lr=0.5)})])
def test_a_joiner_with_another_strategy_is_refused(swarm, other):
    Member(swarm(), DILOCO).train_until(1)
    with pytest.raises(covey.errors.MismatchError, match=r"strategy.*DiLoCo\(inner_steps=3, outer_lr=None"):
        Member(swarm(), other)


def test_a_checkpoint_with_the_papers_outer_step_goes_on_with_the_default_one(swarm, tmp_path):
    old, new = Member(swarm(), Method({"strategy": DiLoCo(3, outer_lr=0.7)})), Member(swarm(), DILOCO, run_id="new")
    old.train_until(2)
    old.opt.save_checkpoint(tmp_path / "saved")
    new.opt.load_checkpoint(tmp_path / "saved")
    assert new.opt.fingerprint == old.opt.fingerprint
    new.train_until(3)
