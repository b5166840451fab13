"""Small runs in rotating groups. `make simulate` runs 256 peers."""

import pytest

from covey.run.membership import most_heard
from tests.simulation import swarms
from tests.simulation.trainers import WINDOW_SECONDS
from tests.simulation.world import simulate


def test_peers_that_hear_only_a_sample_train_together_while_some_come_and_go():
    figures = simulate(swarms.large_swarm, 0, size=28, group_size=8, epochs=4)
    assert figures["companions"] <= most_heard(8)


def test_local_steps_in_rotating_groups():
    figures = simulate(swarms.large_swarm, 0, size=14, group_size=8, mode="diloco", epochs=4, churn=0.1)
    assert figures["group size"] <= 9


def test_a_paused_peer_costs_one_window_and_makes_nobody_else_download():
    downloads, seconds = simulate(swarms.stalled_peer, 0, fault="pause", size=10)
    assert downloads == 0
    assert seconds < WINDOW_SECONDS + 8


def test_a_joiner_whose_download_outlasts_epochs_downloads_once():
    assert simulate(swarms.slow_joiner, 0) >= 4


@pytest.mark.parametrize("clients", [0, 2])
def test_a_run_outgrows_one_group_without_a_stall_and_becomes_identical_when_it_shrinks(clients):
    longest_epoch, epochs_until_identical = simulate(swarms.grow_and_shrink, 0, clients=clients)
    assert longest_epoch < 3
    assert epochs_until_identical < 80
