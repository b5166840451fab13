"""Several optimizers, and those with needs of their own, against a plain loop."""

import copy
import functools
import itertools

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

from covey.checkpoint import format as checkpoint_format
from covey.checkpoint.export import Export
from covey.errors import CheckpointError, MismatchError, StateError
from tests.optim import references
from tests.optim.helpers import (
    Peer,
    adam,
    assert_equals_plain_torch,
    assert_identical,
    loss_of,
    mlp,
    rejoin,
    train,
    warm_up,
    weights_of,
)
from tests.optim.recipes import (
    ENDS_AT,
    Lookup,
    PackedMomentum,
    Shampoo,
    Story,
    muon_and_adamw,
    schedule_free,
    sparse_and_dense,
)
from tests.optim.runs import METHODS, Member, assert_equals_reference, net, rounds_of, start
from tests.optim.runs import train as train_members
from tests.support import eventually, together

decay = functools.partial(lr_scheduler.ExponentialLR, gamma=0.9)
plateau = functools.partial(lr_scheduler.ReduceLROnPlateau, patience=2, factor=0.5, cooldown=1)


@pytest.mark.parametrize("way", ["instances", "factory", "offloaded"])
def test_muon_with_adamw_and_a_schedule_for_each(swarm, tmp_path, way):
    def make(dht):
        model = net()
        if way != "instances":
            options = {"scheduler": [decay, warm_up], "offload_optimizer": way == "offloaded"}
            return Peer(dht, model, optimizer=muon_and_adamw, **options)
        muon, adamw = muon_and_adamw(list(model.parameters()))
        return Peer(dht, model, optimizer=[muon, adamw], scheduler=[warm_up(adamw), decay(muon)])

    story, model = Story(swarm, tmp_path, make), net()
    muon, adamw = optimizers = muon_and_adamw(list(model.parameters()))
    schedulers = [decay(muon), warm_up(adamw)]
    story.assert_equals(model, optimizers, after=lambda _: [scheduler.step() for scheduler in schedulers])
    assert [own.get_last_lr() for own in story.peers[0].opt.scheduler] == [own.get_last_lr() for own in schedulers]


@pytest.mark.parametrize("offloads", [False, True])
def test_shampoo(swarm, tmp_path, offloads):
    story = Story(swarm, tmp_path, lambda dht: Peer(dht, net(), optimizer=Shampoo, offload_optimizer=offloads))
    story.assert_equals(model := net(), [Shampoo(model.parameters())])


@pytest.mark.parametrize("name", METHODS)
def test_two_optimizers_equal_one_with_two_groups_in_every_mode(swarm, name):
    def groups_of(parameters):
        return [{"params": parameters[1::2], "lr": 0.02}, {"params": parameters[::2]}]

    def one(parameters):
        return torch.optim.Adam(groups_of(parameters), lr=0.01, eps=1e-3)

    def two(parameters):
        return [torch.optim.Adam([group], lr=0.01, eps=1e-3) for group in groups_of(parameters)]

    single, double = (start(swarm, METHODS[name], (4,), optimizer=f, run_id=f.__name__)[0] for f in (one, two))
    for member, _ in itertools.product((single, double), range(14)):
        member.step()
        member.flush()
    assert double.opt.local_epoch > 1
    assert_identical(weights_of(single.model), weights_of(double.model))


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_mistakes_with_several_optimizers_are_named(swarm):
    dht, model = swarm(), net()
    for options, error, cause in [
        ({"optimizer": [adam(model.parameters()), adam(model[0].parameters())]}, ValueError, "stepped twice"),
        ({"optimizer": [adam, adam]}, TypeError, "one function that returns a list"),
        ({"optimizer": []}, ValueError, "empty"),
        ({"optimizer": lambda p: [adam(p[:2]), torch.optim.LBFGS(p[2:])]}, ValueError, "line search"),
        ({"optimizer": muon_and_adamw, "scheduler": [decay]}, ValueError, "each of the 2 optimizers"),
    ]:
        with pytest.raises(error, match=cause):
            Peer(dht, model, **options)
    peer = Peer(dht, model, optimizer=muon_and_adamw, scheduler=[decay, None])
    with pytest.raises(MismatchError, match="Muon, AdamW"):
        Peer(swarm(), net())
    muon, adamw = peer.opt.opt.optimizers
    with pytest.raises(RuntimeError, match=r"belongs to a covey\.Optimizer"):
        muon.step()
    decay(adamw).step()
    with pytest.raises(RuntimeError, match="a scheduler that the Optimizer does not know"):
        peer.step()


def test_a_plateau_follows_the_peers_mean_metric(swarm, tmp_path):
    means = [5, 4, 4.5, 4.2, 4.1, 3, 3.5, 3.4, 3.3, 3.2, 3.1]

    def report(peers, epoch):
        """By itself, the first peer would see an improvement every time."""
        peers[0].opt.report_metric(-epoch)
        peers[1].opt.report_metric(torch.tensor((4 * means[epoch] + epoch) / 3), weight=3)
        for peer in peers[2:]:
            peer.opt.report_metric(float("nan"))

    story, model = Story(swarm, tmp_path, lambda dht: Peer(dht, scheduler=plateau), report), mlp()
    scheduler = plateau(optimizer := adam(model.parameters()))
    story.assert_equals(model, [optimizer], before=lambda epoch: scheduler.step(means[epoch]))
    assert story.peers[0].opt.param_groups[0]["lr"] == 0.0025


def test_a_late_metric_counts_for_nothing_and_one_stepped_by_hand_is_refused(swarm):
    first, second = peers = [Peer(swarm(), scheduler=plateau) for _ in range(2)]
    train(peers, 1)
    with second.opt.paused():
        first.opt.report_metric(1)
        second.opt.report_metric(0)
        first.train_until(2)
    rejoin(second, first)
    train(peers, 4)
    second.opt.scheduler.step(0)
    with pytest.raises(RuntimeError, match="report_metric"):
        second.step()
    assert [(peer.opt.scheduler.last_epoch, peer.opt.scheduler.best) for peer in peers] == [(1, 1), (1, 1)]
    with pytest.raises(ValueError, match="needs a ReduceLROnPlateau"):
        Peer(swarm(), run_id="other").opt.report_metric(1)


@pytest.mark.parametrize("options", [{}, {"offload_optimizer": True, "max_grad_norm": 0.01}], ids=str)
def test_sparse_adam_steps_exactly_the_rows_that_any_peer_used(swarm, tmp_path, options):
    story, model = Story(swarm, tmp_path, lambda d: Peer(d, Lookup(), optimizer=sparse_and_dense, **options)), Lookup()
    story.assert_equals(model, sparse_and_dense(list(model.parameters())), clip=options.get("max_grad_norm"))


@pytest.mark.parametrize("name", ["DiLoCo", "DiLoCo, offloaded"])
def test_sparse_adam_takes_local_steps(swarm, name):
    member = Member(swarm(), METHODS[name], Lookup(), optimizer=sparse_and_dense, max_grad_norm=1e9)
    optimizers = sparse_and_dense(list((model := Lookup()).parameters()))
    for _ in range(2):
        member.step()
        model.zero_grad()
        references.checked_loss(model, member.steps[-1]).backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(weights_of(member.model), model.state_dict())


def test_eight_bit_states_reach_a_joiner_and_survive_a_restart(swarm, tmp_path):
    eight_bits = functools.partial(pytest.importorskip("bitsandbytes").optim.AdamW8bit, lr=0.01, min_8bit_size=100)
    story = Story(swarm, tmp_path, lambda dht: Peer(dht, net(dtype=torch.float32), optimizer=eight_bits))
    peer = story.peers[0]
    assert peer.opt.state[peer.model[2].weight]["state1"].dtype == torch.uint8
    # Rounding to 8 bits would magnify the last bit of a mean, so the plain loop gets the run's own gradients.
    gradients, lone = [], Peer(swarm(), net(dtype=torch.float32), optimizer=eight_bits, run_id="lone")
    lone.opt.opt.register_step_pre_hook(lambda *_: gradients.append([p.grad.clone() for p in lone.model.parameters()]))
    lone.train_until(3)
    lone.opt.save_checkpoint(tmp_path / "lone")
    lone.opt.load_checkpoint(tmp_path / "lone")
    lone.train_until(6)
    optimizer = eight_bits((model := net(dtype=torch.float32)).parameters())
    for own in gradients:
        for parameter, gradient in zip(model.parameters(), own, strict=True):
            parameter.grad = gradient
        optimizer.step()
    assert_identical(model.state_dict(), weights_of(lone.model))


def test_packed_statistics_and_a_rate_in_a_tensor(swarm, tmp_path):
    def act(peers, epoch):
        if epoch == 2:
            peers[0].opt.change(lr=0.01)

    story, model = Story(swarm, tmp_path, lambda dht: Peer(dht, optimizer=PackedMomentum), act), mlp()
    [group] = (optimizer := PackedMomentum(model.parameters())).param_groups
    story.assert_equals(model, [optimizer], before=lambda epoch: group["lr"].fill_(0.05 if epoch < 2 else 0.01))


@pytest.mark.parametrize("way", ["covey's eval", "the optimizer's eval", "offloaded"])
def test_a_schedule_free_run_evaluates_as_a_plain_one_and_stays_exact(swarm, tmp_path, way, caplog):
    evaluated = {}

    def evaluate(peers, epoch):
        switch = peers[-1].opt.opt if way == "the optimizer's eval" else peers[-1].opt
        switch.eval()
        evaluated[epoch] = weights_of(peers[-1].model)
        switch.train()

    options = {"optimizer": schedule_free, "offload_optimizer": way == "offloaded"}
    story, model = Story(swarm, tmp_path, lambda dht: Peer(dht, **options), evaluate), mlp()
    optimizer = schedule_free(model.parameters())

    def compare(epoch):
        optimizer.eval()
        torch.testing.assert_close(evaluated[epoch], model.state_dict())
        optimizer.train()

    story.assert_equals(model, [optimizer], before=compare)
    assert "differ" not in caplog.text
    optimizer.eval()
    story.peers[0].opt.export(tmp_path / "model.safetensors")
    story.peers[0].opt.save_checkpoint(tmp_path / "last")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), model.state_dict())
    torch.testing.assert_close(dict(Export.of_checkpoint(tmp_path / "last", frozen=False).weights), model.state_dict())


@pytest.mark.parametrize("is_inner", [False, True])
def test_what_a_schedule_free_peer_gives_while_it_evaluates_trains_on(swarm, tmp_path, is_inner):
    donor = Peer(swarm(), optimizer=schedule_free)
    donor.train_until(4)
    switch = donor.opt.opt if is_inner else donor.opt
    switch.eval()
    evaluated = weights_of(donor.model)
    with pytest.raises(RuntimeError, match="eval"):
        donor.step()
    joiner = Peer(swarm(), mlp(1), optimizer=schedule_free)
    joiner.opt.load_state_from_peers()
    donor.opt.save_checkpoint(tmp_path / "saved")
    from_file, from_dicts = (Peer(swarm(), mlp(2), optimizer=schedule_free, run_id=name) for name in "ab")
    from_file.opt.load_checkpoint(tmp_path / "saved")
    from_dicts.model.load_state_dict(donor.model.state_dict())
    from_dicts.opt.load_state_dict(copy.deepcopy(donor.opt.state_dict()))
    torch.testing.assert_close(weights_of(donor.model), evaluated)
    donor.opt.shutdown()
    for peer in (joiner, from_file, from_dicts):
        torch.testing.assert_close(weights_of(peer.model), donor.weights[4])
        peer.train_until(5)


def test_the_moving_average_is_torchs_on_every_peer_and_can_be_exported(swarm, tmp_path):
    story, model = Story(swarm, tmp_path, lambda dht: Peer(dht, ema_decay=0.8)), mlp()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    story.assert_equals(model, [adam(model.parameters())], after=lambda _: average.update_parameters(model))
    first, second = story.peers
    with first.opt.ema_weights(), second.opt.ema_weights():
        assert_identical(weights_of(first.model), weights_of(second.model))
        found = [weights_of(first.model)]
        first.opt.save_checkpoint(tmp_path / "inside")
        with pytest.raises(RuntimeError, match="cannot train"):
            first.step()
    assert_identical(first.weights[ENDS_AT], weights_of(first.model))
    assert_identical(first.weights[ENDS_AT], dict(Export.of_checkpoint(tmp_path / "inside", frozen=False).weights))
    first.opt.export(tmp_path / "ema.safetensors", ema=True)
    found.append(safetensors.torch.load_file(tmp_path / "ema.safetensors"))
    found.append(Export.of_checkpoint(tmp_path / "inside", frozen=False, ema=True).weights)
    found.append(swarm().run_coroutine(lambda _, node: Export.of_run(node, "run", frozen=False, ema=True)).weights)
    for weights in found:
        torch.testing.assert_close(weights, average.module.state_dict())


def test_a_moving_average_can_begin_or_end_at_a_restart(swarm, tmp_path):
    plain, averaging = Peer(swarm()), Peer(swarm(), run_id="other", ema_decay=0.5)
    plain.train_until(2)
    plain.opt.save_checkpoint(tmp_path / "plain")
    with pytest.raises(CheckpointError, match="ema_decay"):
        Export.of_checkpoint(tmp_path / "plain", frozen=False, ema=True)
    with pytest.raises(StateError, match="ema_decay"):
        swarm().run_coroutine(lambda _, node: Export.of_run(node, "run", frozen=False, ema=True))
    with pytest.raises(ValueError, match="ema_decay"), plain.opt.ema_weights():
        pass
    averaging.opt.load_checkpoint(tmp_path / "plain")
    averaging.train_until(4)
    with averaging.opt.ema_weights():
        expected = {name: (value + averaging.weights[4][name]) / 2 for name, value in averaging.weights[3].items()}
        torch.testing.assert_close(weights_of(averaging.model), expected)
    averaging.opt.save_checkpoint(tmp_path / "averaging")
    plain.opt.roll_back(tmp_path / "averaging")
    assert_identical(weights_of(plain.model), averaging.weights[4])


def test_the_moving_average_of_local_steps_is_of_the_shared_weights(swarm):
    members = start(swarm, METHODS["DiLoCo"], ema_decay=0.5)
    shared = []
    for epoch in (1, 2):
        train_members(members, epoch)
        shared.append(members[0].opt.state_averager.state.shared_weights)
    assert_equals_reference(members, METHODS["DiLoCo"].reference)
    members[0].step()
    own = weights_of(members[0].model)
    with members[0].opt.ema_weights():
        torch.testing.assert_close(
            weights_of(members[0].model), {n: (w + shared[1][n]) / 2 for n, w in shared[0].items()}
        )
    assert_identical(own, weights_of(members[0].model))


class Wide(nn.Module):
    """Large enough for its gradients to leave during the backward pass."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(*sizes).double() for sizes in [(4, 400), (400, 400), (400, 1)])
        self.reentrant = reentrant

    def forward(self, x):
        first, middle, last = self.layers
        x = first(x).tanh()
        x = middle(x) if self.reentrant is None else checkpoint(middle, x, use_reentrant=self.reentrant)
        return last(x.tanh())


def test_compiled_and_recomputing_peers_train_with_a_plain_one(swarm):
    peers = [Peer(swarm(), Wide(reentrant)) for reentrant in (None, True, False)]
    peers.append(Peer(swarm(), compiled := torch.compile(Wide(), backend="aot_eager")))
    peers[-1].record = lambda: None
    peers[-1].backward()  # torch compiles on one thread at a time.
    train(peers, 6)
    assert_identical(weights_of(peers[0].model), weights_of(compiled._orig_mod))
    assert_equals_plain_torch(peers, Wide(), tolerance=1e-7)


@pytest.mark.parametrize("name", ["DiLoCo", "DiLoCo, offloaded"])
def test_diloco_averages_a_schedule_free_optimizers_second_weights(swarm, tmp_path, name):
    members = start(swarm, METHODS[name], optimizer=schedule_free)
    train_members(members, 3)
    models = {member.name: net() for member in members}
    optimizers = {key: schedule_free(model.parameters()) for key, model in models.items()}
    outer = torch.optim.SGD((shared := net()).parameters(), momentum=0.9, nesterov=True)
    for number, contributions in enumerate(rounds_of(members)):
        for key, steps in contributions:
            optimizers[key].train()
            for step in steps:
                optimizers[key].zero_grad()
                references.checked_loss(models[key], step).backward()
                optimizers[key].step()
        keys, shares = [key for key, _ in contributions], references.shares_of(contributions)
        own = list(zip(*(models[key].parameters() for key in keys), strict=True))
        for weight, copies in zip(shared.parameters(), own, strict=True):
            weight.grad = (weight - references.mean(copies, shares)).detach()
            iterates = [optimizers[key].state[local]["z"] for key, local in zip(keys, copies, strict=True)]
            for iterate, mean in zip(iterates, [references.mean(iterates, shares)] * len(keys), strict=True):
                iterate.copy_(mean)
        rate, momentum = references.default_outer_step(shares, number)
        outer.param_groups[0].update(lr=rate, momentum=momentum or 1e-300)
        outer.step()
        for model in models.values():
            references.assign(model, references.values(shared))
    optimizers[members[0].name].eval()
    members[0].step()  # No round counts it, so no export has it.
    for number, member in enumerate(members):
        member.opt.export(path := tmp_path / f"{number}.safetensors")
        torch.testing.assert_close(safetensors.torch.load_file(path), models[members[0].name].state_dict())
    together(lambda member: member.opt.finish(), members)
    members[0].opt.eval()
    torch.testing.assert_close(weights_of(members[0].model), models[members[0].name].state_dict())


@pytest.mark.parametrize("name", ["streaming", "sparse", "local, delayed"])
def test_local_steps_that_cannot_average_a_schedule_free_optimizer_refuse_it(swarm, name):
    with pytest.raises(ValueError, match="second set of weights"):
        Member(swarm(), METHODS[name], optimizer=schedule_free)


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize(
    "recipe", [muon_and_adamw, sparse_and_dense, lambda own: [schedule_free(own)], lambda own: [PackedMomentum(own)]]
)
def test_a_delayed_peer_computes_beyond_its_own_step_and_shares_the_true_weights(swarm, tmp_path, offloads, recipe):
    make = Lookup if recipe is sparse_and_dense else net
    options = {"delay_grad_averaging": True, "offload_optimizer": offloads, "target_batch_size": 4}
    peer, model, hooks = Peer(swarm(), make(), optimizer=recipe, **options), make(), []
    peer.opt.opt.register_step_post_hook(lambda *_: hooks.append(None))
    optimizers, seen = recipe(list(model.parameters())), make()
    for optimizer in optimizers:
        getattr(optimizer, "train", bool)()
    for _ in range(4):
        peer.backward()
        seen.zero_grad()
        loss_of(seen, peer.batches[peer.opt.local_epoch][-1]).backward()
        peer.opt.step(batch_size=4)
        before = references.values(model)
        for parameter, other in zip(model.parameters(), seen.parameters(), strict=True):
            parameter.grad = other.grad
        for optimizer in optimizers:
            optimizer.step()
        references.assign(seen, [old + 1.5 * (new - old) for old, new in zip(before, model.parameters(), strict=True)])
        torch.testing.assert_close(weights_of(peer.model), seen.state_dict())
    peer.opt.save_checkpoint(tmp_path / "saved")
    saved = checkpoint_format.read(tmp_path / "saved")
    expected = before if saved["optimizer"]["state"]["local_epoch"] == 3 else references.values(model)
    torch.testing.assert_close([saved["model"][name] for name in model.state_dict()], expected)
    peer.opt.wait_for_delayed_updates()
    torch.testing.assert_close(weights_of(peer.model), model.state_dict())
    assert len(hooks) == 4


@pytest.mark.parametrize("offloads", [False, True])
def test_callbacks_and_a_peer_that_has_shut_down_have_the_true_weights(swarm, offloads):
    def run(run_id, callback):
        options = {"delay_grad_averaging": True, "offload_optimizer": offloads, "delay_optimizer_step": False}
        member = Member(swarm(), METHODS["default"], run_id=run_id, target_batch_size=4, **options)
        if callback:
            member.opt.add_epoch_callback(lambda *_: callback(member))
        for _ in range(4):
            member.step()
        member.opt.shutdown()
        check(member)
        return [step.loss for step in member.steps]

    def check(member):
        checked.append(member.opt.local_epoch)
        assert_identical(weights_of(member.model), dict(member.opt._peer.learner.agreed.weights))

    checked = []
    assert run("watched", check) == run("unwatched", None)
    assert checked == [1, 2, 3, 3, 3]


def test_buffers_within_a_recomputing_wrapper_are_shared_and_saved(swarm, tmp_path):
    peers = [Peer(swarm(), mlp(norm=True)), Peer(swarm(), checkpoint_wrapper(mlp(norm=True)))]
    train(peers, 2)
    assert_identical(*(weights_of(peer.model) for peer in peers))
    peers[1].opt.save_checkpoint(tmp_path / "saved")
    saved = checkpoint_format.read(tmp_path / "saved")
    assert_identical(weights_of(peers[0].model), dict(saved["model"]))
    saved["model"] = {name: saved["model"][name] for name, _ in peers[0].model.named_parameters()}
    peers[1].opt._peer._saver.restore(saved, None)


def test_without_a_prediction_a_delayed_peer_computes_at_the_last_epochs_weights(swarm):
    member = Member(swarm(), METHODS["delayed averaging"], predict_weights=False)
    member.train_until(1)
    before = weights_of(member.model)
    while member.sent < 2:
        member.step()
    assert member.opt.local_epoch == 1
    assert_identical(before, weights_of(member.model))


def test_a_callback_sees_its_own_epochs_weights_when_a_worker_has_taken_the_next_step(swarm, monkeypatch):
    member = Member(swarm(), METHODS["delayed averaging"], batch_size=24, delay_optimizer_step=True)
    peer, stepped, seen = member.opt._peer, [], {}
    inner = peer.learner.state.trained["0.bias"]
    member.opt.opt.register_step_post_hook(lambda *_: stepped.append(inner.detach().clone()))
    member.opt.add_epoch_callback(lambda _, epoch: seen.update({epoch: member.model[0].bias.detach().clone()}))
    monkeypatch.setattr(peer, "_follow_up", lambda: eventually(lambda: peer.learner.version.epoch == member.sent))
    for _ in range(6):
        member.step()
    assert len(seen) > 1
    assert_identical(seen, {epoch: stepped[epoch - 1] for epoch in seen})
