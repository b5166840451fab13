"""`make simulate` runs 20 seeds of each."""

import pytest

from tests.simulation import monitors
from tests.simulation.world import simulate


@pytest.mark.parametrize("trouble", ["frozen", "damaged", "thin link"])
def test_the_verdict_names_the_peer_and_the_cause(trouble):
    assert simulate(monitors.peer_in_trouble, 4, trouble=trouble) <= monitors.NOTICE_SECONDS


def test_a_slow_peer_is_forgiven_once_it_is_mended_and_the_next_one_is_named():
    assert simulate(monitors.peer_in_trouble, 4, trouble="slow", victims=2) <= monitors.NOTICE_SECONDS


def test_a_joiner_and_a_departure_raise_no_alarm():
    simulate(monitors.healthy_run, 4)
