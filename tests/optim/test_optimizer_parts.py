"""ProgressTracker, the gradient averagers and TrainingStateAverager, each on its own."""

import threading

import pytest
import torch

import covey
from covey.errors import GroupingError, StateError
from covey.optim import GradientAverager, PowerSGDGradientAverager, ProgressTracker, TrainingStateAverager
from tests.optim.helpers import PATIENCE, adam, assert_identical, loss_of, mlp, warm_up, weights_of
from tests.support import eventually, together


def means_of(averager):
    with averager.get_tensors() as means:
        return list(means)


def test_trackers_count_the_samples_of_the_furthest_epoch(swarm):
    a, b = (ProgressTracker(swarm(), "run", 100, start=True) for _ in range(2))
    a.report_local_progress(0, 30)
    b.report_local_progress(0, 50)
    eventually(lambda: a.global_progress.samples_accumulated == 80)
    assert not a.ready_to_update_epoch
    assert a.global_progress.num_peers == 2
    assert a.global_progress.samples_per_second > 0
    b.report_local_progress(0, 70)
    eventually(lambda: a.ready_to_update_epoch)

    with b.pause_updates():
        assert b.update_epoch() == 1
    eventually(lambda: a.global_epoch == 1)
    assert (a.global_progress.samples_accumulated, a.ready_to_update_epoch) == (0, True)
    b.shutdown()
    eventually(lambda: a.global_progress.num_peers == 1)
    assert (a.global_epoch, a.global_progress.samples_accumulated) == (0, 30)


def test_a_client_counts_but_does_not_set_the_epoch(swarm):
    node, client = (ProgressTracker(swarm(client_mode=mode), "run", 100, start=True) for mode in (False, True))
    client.report_local_progress(0, 10)
    eventually(lambda: node.global_progress.samples_accumulated == 10)
    client.report_local_progress(5, 10)
    eventually(lambda: node.global_progress.samples_accumulated == 0)
    assert (node.global_epoch, node.global_progress.num_clients) == (0, 1)


@pytest.mark.parametrize("scheduled", [False, True])
def test_gradients_are_averaged_by_sample(swarm, scheduled):
    models, plain, data = [mlp(), mlp()], mlp(), torch.randn(12, 4)
    peers = [GradientAverager(m.parameters(), dht=swarm(), prefix="run", target_group_size=2) for m in models]
    early = [peer.schedule_step(covey.get_dht_time() + PATIENCE) if scheduled else None for peer in peers]
    for index, batch in zip((0, 0, 1), data.split([1, 8, 3]), strict=True):
        models[index].zero_grad()
        loss_of(models[index], batch).backward()
        peers[index].accumulate_grads_(len(batch))
    assert (peers[0].local_samples_accumulated, peers[0].local_times_accumulated) == (9, 2)
    together(lambda index: peers[index].step(control=early[index]), range(2))
    loss_of(plain, data).backward()
    for model, peer in zip(models, peers, strict=True):
        own = model[0].weight.grad
        with peer.use_averaged_gradients():
            torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
        assert model[0].weight.grad is own
        assert peer.local_samples_accumulated == 0


def test_a_failed_step_keeps_the_gradients_even_sparse_or_missing_ones(swarm):
    weight, dht = torch.zeros(2, requires_grad=True), swarm()
    peer = GradientAverager([weight], dht=dht, prefix="run", target_group_size=2)
    for weight.grad in (None, torch.tensor([8.0, 0]).to_sparse(), None, torch.tensor([0, 4.0])):
        peer.accumulate_grads_(1)
    with pytest.raises(GroupingError, match="no other peer"):
        peer.step(timeout=0.1)
    idle = GradientAverager([torch.zeros(2)], dht=dht, prefix="run", target_group_size=2)
    together(GradientAverager.step, [peer, idle])
    with peer.use_averaged_gradients():
        assert weight.grad.tolist() == pytest.approx([2, 1])


@pytest.mark.parametrize("option", ["reuse_grad_buffers", "accumulate_grads_on", "averaged_grads"])
def test_gradients_are_the_same_wherever_they_are_kept(swarm, option):
    models, plain, own = [mlp(), mlp()], mlp(), [torch.zeros_like(p) for p in mlp().parameters()]
    value = {"reuse_grad_buffers": True, "accumulate_grads_on": "cpu", "averaged_grads": own}[option]
    peers = [
        GradientAverager(model.parameters(), dht=swarm(), prefix="run", target_group_size=2, **options)
        for model, options in zip(models, [{option: value}, {}], strict=True)
    ]
    for data in torch.randn(2, 12, 4):
        for index, batch in zip((0, 0, 1), data.split(4), strict=True):
            if not peers[index].reuse_grad_buffers:
                models[index].zero_grad()
            loss_of(models[index], batch).backward()
            peers[index].accumulate_grads_(4)
        together(GradientAverager.step, peers)
        plain.zero_grad()
        loss_of(plain, data).backward()
        for model, peer in zip(models, peers, strict=True):
            with peer.use_averaged_gradients():
                torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    if option == "averaged_grads":
        torch.testing.assert_close(own, [p.grad for p in plain.parameters()])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reuse_grad_buffers": True, "accumulate_grads_on": "cpu"}, "conflicts"),
        ({"averaged_grads": [torch.zeros(3)]}, "each parameter's shape"),
        ({"averaged_grads": [torch.zeros(12, 10).T]}, "must be contiguous"),
        ({"averager_rank": 0}, "averager_rank"),
    ],
)
def test_bad_gradient_options_are_refused(swarm, options, cause):
    with pytest.raises(ValueError, match=cause):
        PowerSGDGradientAverager([torch.zeros(10, 12)], dht=swarm(), prefix="run", **{"averager_rank": 1} | options)


def power_peer(dht, shapes=((10, 3, 4), (5,)), **options):
    parameters = [torch.zeros(shape, dtype=torch.float64) for shape in shapes]
    return PowerSGDGradientAverager(parameters, 2, dht=dht, prefix="run", **options)


def power_peers(swarm, count, **options):
    """Each step waits for all of them, however slowly they meet."""
    return [power_peer(swarm(), target_group_size=count, **options) for _ in range(count)]


def give_gradients(peers):
    for peer in peers:
        for parameter in peer.parameters:
            parameter.grad = torch.randn_like(parameter)
        peer.accumulate_grads_(1)


class PlainPowerSGD:
    def __init__(self, peer):
        self.q, self.errors = peer.get_current_state().tensors[0], {}

    def check_step(self, peers, lost=()):
        """Those that are `lost` took part in the first round only."""
        matrices = {peer: peer.parameters[0].grad.flatten(1) + self.errors.get(peer, 0) for peer in [*peers, *lost]}
        p = torch.linalg.qr(sum(matrices.values()) / len(matrices) @ self.q).Q
        self.q = sum(matrices[peer] for peer in peers).T @ p / len(peers)
        expected = [(p @ self.q.T).view(10, 3, 4), sum(peer.parameters[1].grad for peer in peers) / len(peers)]
        for peer in peers:
            self.errors[peer] = matrices[peer] - p @ p.T @ matrices[peer]
            torch.testing.assert_close(means_of(peer), expected)
        assert_identical(*(means_of(peer) for peer in peers))


@pytest.mark.parametrize("scheduled", [False, True])
def test_power_sgd_equals_its_mathematics_also_after_a_newcomer_has_taken_q(swarm, scheduled):
    peers = power_peers(swarm, 2)
    plain = PlainPowerSGD(peers[0])
    for step in range(4):
        if step == 2:
            peers.pop().shutdown()
            peers.append(power_peer(swarm(), target_group_size=2))
            assert peers[1].load_state_from_peers(wait=False).result() is not None
            assert peers[1].state_sharing_priority == 2
        early = {peer: peer.schedule_step(covey.get_dht_time() + PATIENCE) if scheduled else None for peer in peers}
        give_gradients(peers)
        results = together(lambda pair: pair[0].step(control=pair[1]), early.items())
        assert [set(result) for result in results] == [{peer.peer_id for peer in peers}] * 2
        plain.check_step(peers)


def test_power_sgd_sends_vectors_and_small_matrices_whole(swarm):
    peers = power_peers(swarm, 2, shapes=[(3, 3), (5,), ()])
    give_gradients(peers)
    together(GradientAverager.step, peers)
    expected = [(a.grad + b.grad) / 2 for a, b in zip(*(peer.parameters for peer in peers), strict=True)]
    torch.testing.assert_close(means_of(peers[0]), expected)


def pause_between_rounds(peer):
    """Return an event that says that `peer` is there, and one that lets it go on."""
    is_there, may_go_on, work = threading.Event(), threading.Event(), peer._between_rounds

    def pause():
        is_there.set()
        may_go_on.wait(PATIENCE)
        work()

    peer._between_rounds = pause
    return is_there, may_go_on


@pytest.mark.parametrize("fault", ["cancelled", "gone"])
def test_power_sgd_goes_on_without_a_peer_that_is_lost_between_its_rounds(swarm, fault):
    lost, *others = peers = power_peers(swarm, 3, min_matchmaking_time=1, shutdown_timeout=0)
    plain, first_q = PlainPowerSGD(lost), lost.get_current_state().tensors
    is_there, may_go_on = pause_between_rounds(lost)
    early = [peer.schedule_step(covey.get_dht_time() + PATIENCE) for peer in peers]
    give_gradients(peers)
    for peer, control in zip(peers, early, strict=True):
        peer.step(control=control, wait=False)
    assert is_there.wait(PATIENCE)
    assert early[0].stage.name == "RUNNING_ALLREDUCE"
    if fault == "cancelled":
        assert early[0].cancel()
    else:
        lost.dht.shutdown()
    may_go_on.set()
    assert [set(control.result()) for control in early[1:]] == [{peer.peer_id for peer in others}] * 2
    plain.check_step(others, [lost])
    assert_identical(means_of(lost), [parameter.grad for parameter in lost.parameters])
    assert_identical(lost.get_current_state().tensors, first_q)


def test_a_power_sgd_step_that_loses_its_only_partner_raises_and_can_be_repeated(swarm):
    lost, left = peers = power_peers(swarm, 2, min_matchmaking_time=1)
    plain, (is_there, may_go_on) = PlainPowerSGD(left), pause_between_rounds(lost)

    def step_all():
        early = [peer.schedule_step(covey.get_dht_time() + PATIENCE) for peer in peers]
        return [p.step(reset_accumulators=False, control=c, wait=False) for p, c in zip(peers, early, strict=True)]

    give_gradients(peers)
    controls = step_all()
    assert is_there.wait(PATIENCE)
    assert controls[0].cancel()
    may_go_on.set()
    with pytest.raises(GroupingError):
        controls[1].result()
    assert_identical(means_of(left), [parameter.grad for parameter in left.parameters])
    for control in step_all():
        control.result()
    plain.check_step(peers)


def state_averager(dht, model, **options):
    return TrainingStateAverager(dht=dht, prefix="run", model=model, optimizer=adam, scheduler=warm_up, **options)


def take_steps(peer, model, count):
    for _ in range(count):
        loss_of(model, torch.randn(4, 4)).backward()
        peer.step(optimizer_step=True, zero_grad=True, increment_epoch=True)


@pytest.mark.parametrize("sync", [False, True])
def test_state_averagers_average_weights_and_may_share_the_epoch(swarm, sync):
    models = [mlp(0), mlp(1)]
    peers = [state_averager(swarm(), model, target_group_size=2, sync_epoch_when_averaging=sync) for model in models]
    take_steps(peers[0], models[0], 3)
    expected = (models[0][0].weight + models[1][0].weight) / 2
    results = together(lambda peer: peer.step(averaging_round=True), peers)
    assert results == [{peers[0].peer_id: 3, peers[1].peer_id: 0}] * 2
    assert_identical(*map(weights_of, models))
    torch.testing.assert_close(models[0][0].weight, expected)
    assert peers[1].local_epoch == 3 * sync
    assert peers[1].optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * (3 * sync + 1) / 20)


def test_a_state_is_loaded_unless_it_is_older(swarm):
    models = [mlp(0, norm=True), mlp(1, norm=True)]
    ahead, behind = (state_averager(swarm(), model) for model in models)
    take_steps(ahead, models[0], 3)
    trained = weights_of(models[0])
    assert ahead.load_state_from_peers() is None
    assert behind.load_state_from_peers() is not None
    assert_identical(trained, *map(weights_of, models))
    assert_identical(ahead.optimizer.state_dict()["state"], behind.optimizer.state_dict()["state"])
    assert (behind.local_epoch, behind.scheduler.last_epoch) == (3, 3)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda metadata, tensors: tensors[1].resize_(9), r"0.bias is torch.float64\[9\] there"),
        (lambda metadata, tensors: tensors[2].fill_(torch.nan), "2.weight holds NaN"),
        (lambda metadata, tensors: tensors.pop(), "IndexError"),
        (lambda metadata, tensors: metadata.update(epoch="3"), "epoch is not a count"),
        (lambda metadata, tensors: metadata["optimizer"]["state"][0].pop("step"), "step"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(swarm, damage, cause):
    models = [mlp(0), mlp(1)]
    donor, peer = (state_averager(swarm(), model) for model in models)
    take_steps(donor, models[0], 2)
    state = donor.get_current_state()
    damage(state.metadata, state.tensors)
    donor.get_current_state = lambda: state
    with pytest.raises(StateError, match=cause):
        peer.load_state_from_peers()
    assert_identical(weights_of(mlp(1)), weights_of(models[1]))
    assert (peer.local_epoch, peer.optimizer.state, peer.optimizer.param_groups[0]["lr"]) == (0, {}, 0.01 / 20)


def assert_parameters(model, expected):
    torch.testing.assert_close([parameter.detach() for parameter in model.parameters()], list(expected))


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, {}),
        ({"reuse_tensors": False}, {}),
        ({"delta_rule_averaging": True}, {}),
        ({}, {"delay_averaging": True}),
        ({"offload_optimizer": True}, {}),
        ({"offload_optimizer": True}, {"delay_optimizer_step": True}),
        ({"offload_optimizer": True}, {"delay_optimizer_step": True, "delay_averaging": False}),
    ],
    ids=str,
)
def test_every_kind_of_state_averager_equals_plain_torch_and_works_with_the_plainest(swarm, options, flags):
    models, plain = ([mlp(seed, norm=True) for seed in range(2)] for _ in range(2))
    shared = {"target_group_size": 2, "average_opt_statistics": ["exp_avg_sq"]}
    peers = [
        state_averager(swarm(), model, extra_tensors=model.buffers(), **shared, **own)
        for model, own in zip(models, [options, {}], strict=True)
    ]
    optimizers = [adam(model.parameters()) for model in plain]
    schedulers = list(map(warm_up, optimizers))
    everything = {"optimizer_step": True, "zero_grad": True, "increment_epoch": True, "averaging_round": True}

    def step(peer, flags):
        group = peer.step(**everything, **flags)
        return peer.local_epoch, group or peer.step(wait_for_delayed_updates=True)

    for epoch in range(1, 4):
        for index, batch in zip((0, 1, 1), torch.randn(3, 4, 4), strict=True):
            for model in (models[index], plain[index]):
                loss_of(model, batch).backward()
        results = together(lambda pair: step(*pair), zip(peers, [flags, {}], strict=True))
        assert results == [(epoch, {peer.peer_id: epoch for peer in peers})] * 2
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        tensors = [
            [*model.state_dict().values(), *(state["exp_avg_sq"] for state in optimizer.state.values())]
            for model, optimizer in zip(plain, optimizers, strict=True)
        ]
        for a, b in zip(*tensors, strict=True):
            a.copy_(b.copy_((a + b) / 2 if a.is_floating_point() else a.maximum(b)))
        assert_identical(*map(weights_of, models))
        torch.testing.assert_close(weights_of(models[0]), weights_of(plain[0]))
        torch.testing.assert_close(peers[0].optimizer.state_dict()["state"], optimizers[0].state_dict()["state"])


def test_offloaded_weights_keep_the_steps_that_bf16_would_lose(swarm):
    weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    peer = TrainingStateAverager(
        dht=swarm(),
        prefix="run",
        params=[weight],
        optimizer=lambda p: torch.optim.SGD(p, 2**-11),
        offload_optimizer=True,
    )
    for _ in range(16):
        weight.sum().backward()
        peer.step(optimizer_step=True, zero_grad=True)
    assert weight.tolist() == [1 - 2**-7] * 2


def test_a_delayed_step_leaves_the_model_alone_until_a_later_call(swarm):
    model, may_step = mlp(), threading.Event()
    peer = state_averager(swarm(), model, offload_optimizer=True)
    peer.optimizer.register_step_pre_hook(lambda *_: may_step.wait(PATIENCE) and None)
    plain, batch = mlp(), torch.randn(4, 4)
    for each in (model, plain):
        loss_of(each, batch).backward()
    peer.step(optimizer_step=True, zero_grad=True, increment_epoch=True, delay_optimizer_step=True)
    peer.step()
    assert (peer.local_epoch, peer.scheduler.last_epoch) == (1, 0)
    may_step.set()
    eventually(lambda: peer.scheduler.last_epoch == 1)
    assert_identical(weights_of(model), weights_of(plain))
    peer.step(wait_for_delayed_updates=True)
    adam(plain.parameters(), lr=0.01 / 20).step()
    assert_parameters(model, plain.parameters())


@pytest.mark.parametrize("delta", [False, True])
def test_steps_during_a_delayed_round_survive_only_by_the_delta_rule(swarm, delta):
    models = [mlp(0), mlp(1)]
    early, late = (state_averager(swarm(), m, target_group_size=2, delta_rule_averaging=delta) for m in models)
    assert early.step(averaging_round=True, delay_averaging=True) is None
    loss_of(models[0], torch.randn(4, 4)).backward()
    early.step(None if delta else False, optimizer_step=True)
    moved = [now.detach() - then for now, then in zip(models[0].parameters(), mlp(0).parameters(), strict=True)]
    assert moved[0].any()
    group = late.step(averaging_round=True)
    assert eventually(early.step) == group
    mean = [(a + b) / 2 for a, b in zip(mlp(0).parameters(), mlp(1).parameters(), strict=True)]
    assert_parameters(models[1], mean)
    assert_parameters(models[0], [middle + delta * step for middle, step in zip(mean, moved, strict=True)])


def test_delayed_work_that_fails_raises_once_and_changes_nothing(swarm):
    model = mlp()
    peer = state_averager(swarm(), model, offload_optimizer=True)
    peer.step(averaging_round=True, delay_averaging=True, averaging_opts={"timeout": 0.05})
    with pytest.raises(GroupingError, match="no other peer"):
        peer.step(wait_for_delayed_updates=True, increment_epoch=True)
    peer.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    peer.step(optimizer_step=True, increment_epoch=True, averaging_round=True, delay_optimizer_step=True)
    with pytest.raises(ZeroDivisionError):
        peer.step(wait_for_delayed_updates=True)
    assert (peer.step(wait_for_delayed_updates=True), peer.local_epoch) == (None, 0)
    assert_identical(weights_of(mlp()), weights_of(model))


def test_a_download_in_the_background_reaches_the_model_and_ends_a_delayed_round(swarm):
    models = [mlp(0), mlp(1)]
    ahead, behind = (state_averager(swarm(), model, offload_optimizer=True) for model in models)
    take_steps(ahead, models[0], 2)
    behind.step(averaging_round=True, delay_averaging=True)
    assert ahead.load_state_from_peers(wait=False).result() is None
    assert behind.load_state_from_peers(wait=False).result() is not None
    assert (behind.step(wait_for_delayed_updates=True), behind.local_epoch) == (None, 2)
    assert_identical(*map(weights_of, models))


def test_state_options_that_cannot_work_are_named(swarm):
    dht, model = swarm(), mlp()
    with pytest.raises(ValueError, match="reuse_tensors=True conflicts with delta_rule_averaging"):
        state_averager(dht, model, reuse_tensors=True, delta_rule_averaging=True)
    peer = state_averager(dht, model, average_opt_statistics=["momentum"])
    with pytest.raises(ValueError, match="needs offload_optimizer=True"):
        peer.step(optimizer_step=True, delay_optimizer_step=True)
    take_steps(peer, model, 1)
    with pytest.raises(ValueError, match="names 'momentum'"):
        peer.step(averaging_round=True)
    assert peer.step(wait_for_delayed_updates=True) is None
