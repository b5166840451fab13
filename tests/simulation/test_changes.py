from unittest import mock

import pytest

from tests.simulation import changes
from tests.simulation.world import simulate


@pytest.mark.parametrize(
    ("seed", "mode"), list(enumerate(["default", "default", "delayed_both", "power_sgd", "diloco"]))
)
def test_changes_count_once_and_alike_under_faults(seed, mode):
    simulate(changes.changes_under_faults, seed, mode=mode)


def test_rotating_groups_apply_a_change_at_one_epoch():
    simulate(changes.change_in_rotating_groups, 0, size=8)


@pytest.mark.parametrize(("bandwidth", "is_delayed"), [(1e7, False), (4e5, True)])
def test_an_automatic_run_measures_its_links(bandwidth, is_delayed):
    choice, mode = simulate(changes.measured_choice, 0, bandwidth=bandwidth)
    assert 131e3 / bandwidth <= choice.ratio < 2 * 131e3 / bandwidth + 0.05
    assert mode.delays_round == is_delayed


@pytest.mark.parametrize(("bandwidth", "times"), [(2.6e5, 0), (4e4, 2)])
def test_each_peer_of_an_exact_run_says_once_that_it_mostly_sends(monkeypatch, bandwidth, times):
    monkeypatch.setattr("covey.run.efficiency.logger", logger := mock.Mock())
    simulate(changes.measured_choice, 0, bandwidth=bandwidth, strategy=None, seconds=100)
    assert ['strategy="auto"' in call.args[0] for call in logger.warning.call_args_list] == [True] * times
