"""Small versions of the crowd scenarios. `make simulate` runs them with a thousand nodes."""

from tests.simulation import crowds
from tests.simulation.world import simulate


def test_records_survive_the_sudden_loss_of_a_third_of_the_nodes():
    found, requests = simulate(crowds.dht_under_loss, 0, size=60, records=100)
    assert found >= 0.99
    assert requests <= 20


def test_rotating_groups_reach_the_global_mean_in_two_rounds():
    falls, _ = simulate(crowds.moshpit, 0, bits=3)
    assert falls[0] < 100 < 1e20 < falls[1]


def test_rotating_groups_converge_while_peers_die():
    falls, _ = simulate(crowds.moshpit, 0, bits=2, rounds=4, lost=0.1)
    assert falls[-1] > 1000


def test_four_times_the_peers_do_not_double_a_peers_messages():
    (_, few), (_, many) = (simulate(crowds.moshpit, 0, bits=2, depth=depth, rounds=3) for depth in (2, 3))
    assert sum(many) < 2 * sum(few)
