"""Programs that change the state behind the Optimizer's back, or use its parts out of turn."""

import socket

import pytest
import torch

from covey.errors import GroupingError
from covey.optim import GradientAverager, ProgressTracker
from tests.optim.helpers import Peer, assert_identical, loss_of, mlp, rejoin, sgd, train, weights_of
from tests.support import eventually


@pytest.mark.parametrize("seed", range(1, 5))
def test_weights_that_a_founder_loads_late_beat_the_copy_of_its_earlier_ones(swarm, seed):
    founder, joiner = Peer(swarm()), Peer(swarm(), mlp(100))
    joiner.opt.load_state_from_peers()
    founder.model.load_state_dict(weights_of(mlp(seed)))
    founder.step()
    eventually(lambda: not joiner.opt.is_synchronized_with_peers())
    joiner.opt.load_state_from_peers()
    assert_identical(weights_of(mlp(seed)), weights_of(founder.model), weights_of(joiner.model))


def test_an_epoch_set_by_hand_wins_over_an_earlier_fresh_peer(swarm):
    fresh, restored = Peer(swarm()), Peer(swarm(), mlp(1))
    restored.opt.state_averager.local_epoch = 7
    restored.step()
    eventually(lambda: not fresh.opt.is_synchronized_with_peers())
    fresh.opt.load_state_from_peers()
    assert fresh.opt.local_epoch == 7
    assert_identical(weights_of(mlp(1)), weights_of(fresh.model))


def test_weights_that_a_donor_had_swapped_in_do_not_enter_the_run(swarm):
    options = {"optimizer": lambda parameters: sgd(parameters, lr=0.0)}
    donor = Peer(swarm(), **options)
    donor.train_until(2)
    true_weights = weights_of(donor.model)
    donor.model.load_state_dict(weights_of(mlp(1)))
    joiner = Peer(swarm(), mlp(2), **options)
    rejoin(joiner, donor)
    donor.model.load_state_dict(true_weights)
    train([donor, joiner], 4)
    assert_identical(true_weights, weights_of(donor.model), weights_of(joiner.model))


def test_a_bare_tracker_watches_a_run_without_disturbing_it(swarm, caplog):
    watcher = ProgressTracker(swarm(), "run", 16, start=True)
    peer = Peer(swarm())
    peer.train_until(3)
    eventually(lambda: watcher.global_epoch == 3)
    assert "Not training" not in caplog.text


def test_peers_that_cannot_dial_each_other_say_so(swarm, caplog):
    swarm()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        first, second = (Peer(swarm(announce_maddrs=f"127.0.0.1:{closed.getsockname()[1]}")) for _ in range(2))
        eventually(lambda: first.step() or f"Not training with peer {second.opt.peer_id}: cannot reach" in caplog.text)


@pytest.fixture
def lonely(swarm):
    model = mlp()
    averager = GradientAverager(model.parameters(), dht=swarm(), prefix="lonely")
    loss_of(model, torch.ones(2, 4)).backward()
    averager.accumulate_grads_(2)
    return averager


def test_a_scheduled_step_obeys_a_later_timeout(lonely):
    with pytest.raises(GroupingError, match="no other peer"):
        lonely.step(control=lonely.schedule_step(), timeout=0.2)
    assert lonely.local_samples_accumulated == 2


def test_a_step_behind_a_forgotten_one_times_out_and_says_why(lonely):
    lonely.schedule_step()
    with pytest.raises(GroupingError, match="an earlier step"):
        lonely.step(timeout=0.2)


def test_a_step_cannot_overwrite_the_gradients_of_one_that_is_pending(lonely):
    lonely.step(wait=False)
    with pytest.raises(RuntimeError, match="previous step"):
        lonely.step(wait=False)
