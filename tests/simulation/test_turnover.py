"""Records outlive the nodes that hold them, at a modest cost."""

import asyncio

import pytest

from covey.dht.replication import Replication
from tests.simulation.crowds import grow
from tests.simulation.turnover import depart, fill, held, nearest, shrinking_dht
from tests.simulation.world import simulate


def test_a_dht_shrinks_from_thirty_nodes_to_five_that_vanish_in_the_worst_order():
    assert simulate(shrinking_dht, 1, how="vanish", aimed=True, gap=(2, 2)) == (0, 0, 0)


@pytest.mark.parametrize(("how", "gap"), [("kill", (2, 2)), ("leave", (0, 0))])
def test_copies_are_replaced(how, gap):
    assert simulate(shrinking_dht, 0, how=how, size=11, records=12, aimed=True, gap=gap) == (0, 0, 0)


def test_without_replication_the_same_departures_lose_records(monkeypatch):
    monkeypatch.setattr(Replication, "start", lambda self: None)
    lost, _, _ = simulate(shrinking_dht, 0, how="kill", size=11, records=12, aimed=True, gap=(2, 2))
    assert lost


def test_a_swarm_that_grows_moves_its_records_and_an_old_holder_passes_nothing_on():
    async def scenario(world):
        old = await grow(world, 2)
        keys = await fill(world, old, 12)
        machines = old + [await world.add_node(old) for _ in range(10)]
        await asyncio.sleep(3)
        assert all(held(machine, key) for key in keys for machine in nearest(machines, key))

        # A writer whose clock is ahead supersedes a value, which one node still has, with one that soon expires.
        key = next(key for key in range(0, len(keys), 3) if old[0] not in nearest(machines, key, 7))
        writer = await world.add_node(old, client_mode=True, clock_offset=1e6)
        assert await writer.spawn(writer.node.store(key, "brief", writer.wall_clock() + 1))
        await asyncio.sleep(2)
        await depart(gone := nearest(machines, key)[0], "kill")
        machines.remove(gone)
        await asyncio.sleep(5)
        assert held(old[0], key)
        assert not any(held(machine, key) for machine in nearest(machines, key, 4))

    simulate(scenario, 0)


def test_calm_costs_a_probe_a_second_and_a_repair_little_more_than_the_lost_copies():
    async def scenario(world):
        machines, size = await grow(world, 7), 100_000
        writer = machines[0]

        async def bytes_in(seconds):
            before = sum(machine.node.host.bytes_sent for machine in machines)
            await asyncio.sleep(seconds)
            return sum(machine.node.host.bytes_sent for machine in machines) - before

        await asyncio.sleep(1)
        assert await bytes_in(10) == 0
        await writer.spawn(writer.node.store_many(range(200), [bytes(size)] * 200, writer.wall_clock() + 3600))
        calm = await bytes_in(20) / 20 / len(machines)
        lost = sum(bool(held(machines[-1], key)) for key in range(200))
        await depart(machines.pop(), "kill")
        repair = await bytes_in(10) / (lost * size)
        assert all(held(machine, key) for key in range(200) for machine in nearest(machines, key))
        return calm, repair

    calm, repair = simulate(scenario, 0)
    assert calm < 100
    assert 1 <= repair < 2  # Each of the four holders that are left would make it 4.
