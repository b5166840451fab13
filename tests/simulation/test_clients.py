from unittest import mock

import msgspec
import pytest

from covey.averaging.grouping.matchmaking import Matchmaker
from covey.run.background.relay_fallback import RelayFallback
from tests.simulation import clients
from tests.simulation.loop import BrokenPromise
from tests.simulation.training import MODES
from tests.simulation.world import simulate

SCENARIOS = [
    clients.hub_lost,
    clients.only_clients,
    clients.hub_idle,
    clients.no_node_left,
    clients.relay_lost,
    clients.no_relay,
    clients.clients_under_random_faults,
]


@pytest.mark.parametrize(("scenario", "mode"), list(zip(SCENARIOS, MODES, strict=False)))
def test_clients_go_on_together_or_wait(scenario, mode):
    simulate(scenario, 0, mode=mode)


@pytest.mark.parametrize(
    "shortcut",
    [
        mock.patch.object(RelayFallback, "obstacle", return_value=None),
        mock.patch.object(Matchmaker, "_seat_now", lambda self, seat, **_: _moved(self, seat)),
    ],
    ids=["not waiting for the others", "ending a round alone"],
)
def test_clients_that_train_apart_are_caught(shortcut):
    with shortcut, pytest.raises(BrokenPromise, match="trained apart"):  # noqa: PT012
        for seed in range(20):
            simulate(clients.hub_lost, seed, in_a_round=True)


def _moved(matchmaker, seat):
    return msgspec.structs.replace(seat, member=matchmaker._me)
