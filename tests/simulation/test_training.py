"""Times here are virtual, so they are properties of the protocol and not of this machine."""

import pytest

from tests.simulation import training
from tests.simulation.trainers import WINDOW_SECONDS
from tests.simulation.world import simulate

EPOCH_SECONDS = 1.2  # An undisturbed epoch of the remaining three peers, rounded up.

pytestmark = pytest.mark.parametrize("seed", range(2))


def test_random_faults_break_no_promise(seed):
    for offset in range(40):
        simulate(training.random_training_faults, 40 * seed + offset)


@pytest.mark.parametrize("mode", training.MODES)
def test_random_faults_break_no_promise_in_any_mode_with_clients_and_auxiliaries(seed, mode):
    simulate(training.random_training_faults, 2 * list(training.MODES).index(mode) + seed, mode=mode, guests=True)


@pytest.mark.parametrize("mode", training.MODES)
def test_a_run_ends_with_one_model_under_faults(seed, mode):
    simulate(training.ending_under_faults, 2 * list(training.MODES).index(mode) + seed, mode=mode)


def test_a_reset_just_as_the_run_ends_leaves_no_peer_with_other_weights(seed):
    simulate(training.ending_under_faults, 143 + seed)


@pytest.mark.parametrize("seconds_apart", [0, 120])
def test_a_split_swarm_is_one_model_within_three_epochs_of_reunion(seed, seconds_apart):
    epochs, _ = simulate(training.split_and_heal, seed, seconds_apart=seconds_apart)
    assert epochs <= 3


@pytest.mark.parametrize(
    "scenario",
    [training.minority_waits, training.founders_replaced, training.three_of_four_killed, training.slow_and_frozen],
)
def test_training_goes_on(seed, scenario):
    simulate(scenario, seed)


@pytest.mark.parametrize(
    ("fault", "cost"), [("leave", 0), ("kill", 0), ("freeze", 15 - EPOCH_SECONDS), ("pause", WINDOW_SECONDS)]
)
def test_what_a_lost_peer_costs_the_others(seed, fault, cost):
    second_longest, longest = simulate(training.longest_stall, seed, fault=fault)
    assert longest <= EPOCH_SECONDS + cost
    assert second_longest <= EPOCH_SECONDS


@pytest.mark.parametrize("kill_a_donor", [False, True])
def test_a_download_that_lasts_five_epochs_is_made_once_and_pauses_nobody(seed, kill_a_donor):
    epochs, received = simulate(training.long_download, seed, kill_a_donor=kill_a_donor)
    assert epochs >= 5
    assert received < 1.25 * (12 << 20)


def test_wrong_and_jumping_clocks_cost_no_epochs(seed):
    assert simulate(training.skewed_clocks, seed) >= 0.95 * simulate(training.skewed_clocks, seed, skew=0)
