"""Times here are virtual, so they are properties of the protocol and not of this machine."""

from unittest import mock

import pytest

from covey.averaging.tensors import packing
from covey.optim.training import early_step
from tests.simulation import training
from tests.simulation.trainers import WINDOW_SECONDS
from tests.simulation.world import simulate

EPOCH_SECONDS = 1.2  # An undisturbed epoch of the remaining three peers, rounded up.


def test_random_faults_break_no_promise():
    for seed in range(15):
        simulate(training.random_training_faults, seed)


def test_random_faults_break_no_promise_with_packed_chunks_and_early_steps():
    with (
        mock.patch.object(packing, "unpack", wraps=packing.unpack) as unpack,
        mock.patch.object(early_step, "_take_over", wraps=early_step._take_over) as take_over,
    ):
        simulate(training.random_training_faults, 0, packs=True)
    assert unpack.called
    assert take_over.called


@pytest.mark.parametrize("mode", training.MODES)
def test_random_faults_break_no_promise_in_any_mode_with_clients_and_auxiliaries(mode):
    simulate(training.random_training_faults, list(training.MODES).index(mode), mode=mode, guests=True)


@pytest.mark.parametrize("mode", training.MODES)
def test_a_run_ends_with_one_model_under_faults(mode):
    simulate(training.ending_under_faults, list(training.MODES).index(mode), mode=mode)


@pytest.mark.parametrize("mode", ["default", "delayed_both", "power_sgd", "diloco"])
def test_unlike_hardware_seldom_averages_its_weights(mode):
    simulate(training.unlike_hardware, 0, mode=mode)


def test_resets_as_the_run_ends_leave_no_peer_with_other_weights():
    simulate(training.ending_under_faults, 1, faults=["reset"])
    simulate(training.reset_while_the_end_is_awaited, 0)


@pytest.mark.parametrize("seconds_apart", [0, 120])
def test_a_split_swarm_is_one_model_within_three_epochs_of_reunion(seconds_apart):
    epochs, _ = simulate(training.split_and_heal, 0, seconds_apart=seconds_apart)
    assert epochs <= 3


@pytest.mark.parametrize(
    "scenario",
    [training.minority_waits, training.founders_replaced, training.three_of_four_killed, training.slow_and_frozen],
)
def test_training_goes_on(scenario):
    simulate(scenario, 0)


@pytest.mark.parametrize(("fault", "cost"), [("leave", 0), ("kill", 0), ("freeze", 1.5), ("pause", WINDOW_SECONDS)])
def test_what_a_lost_peer_costs_the_others(fault, cost):
    second_longest, longest = simulate(training.longest_stall, 0, fault=fault)
    assert longest <= EPOCH_SECONDS + cost
    assert second_longest <= EPOCH_SECONDS


@pytest.mark.parametrize("kill_a_donor", [False, True])
def test_a_download_that_lasts_five_epochs_is_made_once_and_pauses_nobody(kill_a_donor):
    epochs, received = simulate(training.long_download, 0, kill_a_donor=kill_a_donor)
    assert epochs >= 5
    assert received < 1.25 * (12 << 20)


def test_a_donor_copies_its_state_just_after_an_update_and_not_just_before():
    assert simulate(training.snapshot_in_a_round, 0) == ["training"]


def test_wrong_and_jumping_clocks_cost_no_epochs():
    assert simulate(training.skewed_clocks, 0) >= 0.95 * simulate(training.skewed_clocks, 0, skew=0)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_run_that_seldom_averages_ends_on_an_exchange_under_faults(seed):
    simulate(training.ending_under_faults, seed, mode="local_updates", every=5)
