"""Times here are virtual, so they are properties of the protocol and not of this machine."""

import pytest

from covey.run.timing import Timing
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


@pytest.mark.parametrize("mode", ["delayed_round", "delayed_power_sgd"])
def test_a_delayed_round_that_is_shorter_than_an_epoch_is_hidden(mode):
    assert simulate(paces.slow_links, 0, mode=mode) > 0.95


def test_the_same_links_hold_up_the_default_mode():
    assert simulate(paces.slow_links, 0, mode="default") < 0.65


def test_asking_ahead_saves_most_of_a_round_trip(monkeypatch):
    waited = simulate(paces.distant_links, 0)
    monkeypatch.setattr(Timing, "should_ask_ahead", lambda *_: False)
    assert waited < simulate(paces.distant_links, 0) - 0.7 * ROUND_TRIP_SECONDS


@pytest.mark.parametrize("seed", range(3))
def test_asking_ahead_does_not_shut_a_joiner_out(seed):
    assert simulate(paces.joiner_among_early_askers, seed) <= 5


def test_a_peer_that_pauses_after_asking_ahead_costs_one_window():
    second_longest, longest = simulate(paces.pause_after_asking, 0)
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
