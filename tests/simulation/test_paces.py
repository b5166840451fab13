"""Times here are virtual, so they are properties of the protocol and not of this machine."""

import pytest

from covey.averaging.grouping.matchmaking import Matchmaker
from tests.simulation import paces
from tests.simulation.trainers import WINDOW_SECONDS
from tests.simulation.world import simulate

ROUND_TRIP_SECONDS = 0.2
DISTANT_EPOCH_SECONDS = 6.5  # An undisturbed epoch of the remaining three peers, rounded up.


@pytest.mark.parametrize(("slowdown", "overlaps"), [(10, False), (50, False), (50, True)])
def test_fast_peers_take_more_inner_steps_and_do_not_wait_for_a_straggler(slowdown, overlaps):
    computing, steps_for_each_of_its = simulate(paces.straggler, 0, slowdown=slowdown, overlaps=overlaps)
    assert computing > 0.97
    assert steps_for_each_of_its > 0.9 * slowdown


@pytest.mark.parametrize("slow_peers", [1, 2, 3])
def test_peers_whose_speeds_differ_by_four_times_all_keep_computing(slow_peers):
    assert simulate(paces.unequal_speeds, 0, mode="diloco", slow_peers=slow_peers) > 0.95


@pytest.mark.parametrize("mode", ["delayed_round", "delayed_power_sgd"])
def test_a_delayed_round_that_is_shorter_than_an_epoch_is_hidden(mode):
    assert simulate(paces.slow_links, 0, mode=mode) > 0.95


def test_the_same_links_hold_up_the_default_mode():
    assert simulate(paces.slow_links, 0, mode="default") < 0.65


def test_a_standing_group_closes_an_epoch_in_one_round_trip(monkeypatch):
    assert simulate(paces.distant_links, 0) < 1.1 * ROUND_TRIP_SECONDS
    monkeypatch.setattr(Matchmaker, "may_meet_again", False)
    assert simulate(paces.distant_links, 0) > 1.7 * ROUND_TRIP_SECONDS


@pytest.mark.parametrize(("batches", "step_seconds", "delay"), [(1, 0.25, 0.005), (4, 0.25, 0.005), (8, 0.02, 0.025)])
def test_steady_peers_train_on_their_target(batches, step_seconds, delay):
    fullness = simulate(paces.fullness, 0, batches=batches, step_seconds=step_seconds, delay=delay)
    assert fullness == pytest.approx(1, abs=0.02)


def test_counting_on_a_large_batch_that_never_comes_leaves_no_tiny_epoch():
    assert simulate(paces.large_peer_stalls, 0) >= 0.25


@pytest.mark.parametrize("seed", range(3))
def test_a_standing_group_does_not_shut_a_joiner_out(seed):
    assert simulate(paces.joiner_at_a_standing_group, seed) <= 6


def test_nobody_waits_for_a_batch_that_a_joiner_will_drop():
    assert simulate(paces.outdated_first_batch, 0) > 0.9


def test_a_peer_that_pauses_after_its_backward_pass_costs_one_window():
    second_longest, longest = simulate(paces.pause_in_a_draft, 0)
    assert longest <= DISTANT_EPOCH_SECONDS + WINDOW_SECONDS
    assert second_longest <= DISTANT_EPOCH_SECONDS


def test_an_auxiliary_takes_a_share_of_the_traffic_and_delays_nobody():
    seconds, received = simulate(paces.assisted, 0, auxiliaries=0)
    # A peer's share of a round swings with its estimates of the links, so one run says little.
    runs = [simulate(paces.assisted, seed, auxiliaries=1) for seed in range(3)]
    assisted_seconds, assisted_received, taken = (sum(figures) / 3 for figures in zip(*runs, strict=True))
    assert assisted_seconds < 1.02 * seconds
    assert assisted_received < 0.96 * received
    assert taken > 0.3 * received
