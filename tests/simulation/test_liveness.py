"""When a silent peer is given up."""

import asyncio

import pytest

from covey.net import Method
from tests.simulation.world import simulate


async def watched_link(world):
    """Return two machines, and a future for the reason why the first loses the second."""
    near, far = await world.add_node(), await world.add_node()
    lost = world.network.loop.create_future()

    async def watch():
        near.link = await near.node.host.dial(far.address)
        near.link.watch("anything", lost.set_result)

    await near.spawn(watch())
    return near, far, lost


@pytest.mark.parametrize(("round_trip", "is_kept"), [(0.02, False), (4.0, True)])
def test_patience_follows_the_round_trip(round_trip, is_kept):
    async def scenario(world):
        _, far, lost = await watched_link(world)
        far.delay = round_trip / 2
        await asyncio.sleep(20)
        far.freeze()
        await asyncio.sleep(15)
        far.thaw()
        await asyncio.sleep(10)
        assert lost.done() != is_kept

    simulate(scenario, 0)


def test_our_own_freeze_is_not_blamed_on_the_peer():
    async def scenario(world):
        near, _, lost = await watched_link(world)
        await asyncio.sleep(3)
        near.freeze()
        await asyncio.sleep(30)  # Later, the other's DHT would look for us, and rightly give us up.
        near.thaw()
        await asyncio.sleep(20)
        assert not lost.done()

    simulate(scenario, 0)


def test_a_message_that_takes_minutes_is_not_mistaken_for_silence():
    length = Method("length", bytes, int)

    async def measure(data, caller):
        return len(data)

    async def scenario(world):
        near, far, lost = await watched_link(world)
        far.node.host.serve(length, measure)
        near.bandwidth, start = 5000, world.now()
        assert await near.spawn(near.link.call(length, bytes(1_000_000))) == 1_000_000
        assert world.now() - start > 180
        assert not lost.done()

    simulate(scenario, 0)


def test_a_data_connection_that_stalls_alone_ends_the_link():
    async def scenario(world):
        near, _, lost = await watched_link(world)

        async def open_data_connection():
            near.link.post("anything", None, memoryview(bytes(100_000)))
            await asyncio.sleep(1)

        await near.spawn(open_data_connection())
        next(iter(near.link.data_connections.channels)).attach(None)
        assert "data connection has stalled" in await asyncio.wait_for(lost, 60)

    simulate(scenario, 0)
