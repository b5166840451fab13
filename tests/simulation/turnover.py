"""A DHT whose nodes come and go."""

import asyncio

from covey.dht import DHTID
from tests.simulation.crowds import grow
from tests.simulation.loop import check


def nearest(machines, key, count=5):
    return sorted(machines, key=lambda machine: machine.node.node_id ^ DHTID.generate(key))[:count]


def held(machine, key):
    return machine.node.protocol.storage.get(DHTID.generate(key), machine.network.loop.time())


async def depart(machine, how):
    if how == "leave":
        await machine.spawn(machine.node.shutdown())
    else:
        machine.crash(silently=how == "vanish")


async def fill(world, machines, records):
    """Write plain, subkeyed and owned records from a client that then goes. Return what a reader should find."""
    writer = await world.add_node(machines[:1], client_mode=True, clock_offset=world.rng.uniform(-1e5, 1e5))
    until, kinds = writer.wall_clock() + 3600, [[None], ["a", "b"], [writer.node.own_subkey]]
    keys, subkeys = zip(*((key, subkey) for key in range(records) for subkey in kinds[key % 3]), strict=True)
    check(all((await writer.spawn(writer.node.store_many(keys, keys, until, subkeys))).values()), "a store failed")
    await depart(writer, "leave")
    return {key: (dict.fromkeys(kinds[key % 3], (key, until)) if key % 3 else key, until) for key in range(records)}


async def shrinking_dht(world, how="vanish", size=30, left=5, records=60, gap=(2, 3), aimed=False):
    """Return the records that were lost, those with too few copies, and those whose life has grown.

    With `aimed`, the nodes go in the worst order for one key: its nearest first.
    """
    rng, machines = world.rng, await grow(world, size)
    for machine in machines:
        machine.clock_offset = rng.uniform(-1e5, 1e5)
    expected = await fill(world, machines, records)
    ends = {key: world.now() + max(r.remaining for m in machines for r in held(m, key)) for key in expected}
    await asyncio.sleep(rng.uniform(0, 10))
    order = nearest(machines, 0, size) if aimed else rng.sample(machines, size)
    gone, survivors = order[:-left], order[-left:]
    for machine in gone:
        await asyncio.gather(depart(machine, how), asyncio.sleep(rng.uniform(*gap)))
        await machine.spawn(machine.node.shutdown())  # The dead would go on using the simulator's time.
    reader = await world.add_node(survivors, client_mode=True)
    found = await reader.spawn(reader.node.get_many(expected, latest=True))
    await asyncio.sleep(15)
    lost = [key for key in expected if found[key] != expected[key]]
    thin = [key for key in expected if not all(held(machine, key) for machine in nearest(survivors, key))]
    copies = [(key, record) for key in expected for machine in survivors for record in held(machine, key)]
    prolonged = {key for key, record in copies if world.now() + record.remaining > ends[key] + 1e-6}
    return len(lost), len(thin), len(prolonged)


async def records_outlive_their_nodes(world, how="vanish"):
    harm = await shrinking_dht(world, how)
    check(harm == (0, 0, 0), f"records lost, short of copies, and prolonged: {harm}")
