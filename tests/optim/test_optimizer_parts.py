"""ProgressTracker, GradientAverager and TrainingStateAverager, each on its own."""

import pytest
import torch

import covey
from covey.errors import GroupingError, StateError
from covey.optim import GradientAverager, ProgressTracker, TrainingStateAverager
from tests.optim.helpers import PATIENCE, adam, assert_identical, loss_of, mlp, warm_up, weights_of
from tests.support import eventually, together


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
