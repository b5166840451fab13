"""Scenarios with many nodes."""

import asyncio
import statistics

import numpy as np

from tests.simulation.averagers import Averager, check_all_or_nothing
from tests.simulation.loop import check


async def grow(world, size):
    machines = [await world.add_node()]
    while len(machines) < size:
        batch = min(len(machines), size - len(machines), 64)
        machines += await asyncio.gather(*(world.add_node([world.rng.choice(machines)]) for _ in range(batch)))
    return machines


async def dht_under_loss(world, size=1000, lost=0.3, records=500):
    """Return the share of records still found after a sudden loss, and the requests that a lookup took before it."""
    rng, machines = world.rng, await grow(world, size)

    async def each_key(machines, work):
        return await asyncio.gather(*(m.spawn(work(m, key)) for key, m in enumerate(rng.choices(machines, k=records))))

    stored = await each_key(machines, lambda m, key: m.node.store(key, -key, m.wall_clock() + 3600))
    check(all(stored), "a store failed")

    async def count_requests(machine, key):
        ask, asked = machine.node.protocol.ask, []
        machine.node.protocol.ask = lambda *request: (asked.append(request), ask(*request))[1]
        await machine.node.get(("absent", key), latest=True)
        del machine.node.protocol.ask
        return len(asked)

    requests = statistics.median(
        [await m.spawn(count_requests(m, key)) for key, m in enumerate(rng.sample(machines, 15))]
    )
    for machine in rng.sample(machines, round(lost * size)):
        machine.crash(silently=rng.random() < 0.5)
    found = await each_key([m for m in machines if not m.is_dead], lambda m, key: m.node.get(key))
    check(all(result is None or result.value == -key for key, result in enumerate(found)), "a wrong value was found")
    return sum(result is not None for result in found) / records, requests


async def moshpit(world, bits=5, depth=2, rounds=2, lost=0.0):
    """Average g^depth peers in groups of g = 2^bits. Return each round's fall in variance, and a peer's messages."""
    rng, group_size, key_bits = world.rng, 1 << bits, bits * (depth - 1)
    values = np.random.default_rng(rng.getrandbits(32)).normal(size=(group_size**depth, 1, 8))
    machines = await grow(world, len(values))
    keys = [f"{index % (1 << key_bits):0{key_bits}b}" for index in range(len(values))]
    averagers = await asyncio.gather(
        *(
            Averager.start(world, machine, row.copy(), bits=key, target_size=group_size)
            for machine, row, key in zip(machines, values, keys, strict=True)
        )
    )
    falls, messages = [], []
    for _ in range(rounds):
        sent = sum(machine.frames_sent for machine in machines)
        calls = [averager.step() for averager in averagers]
        for call in rng.sample(calls, round(lost * len(calls))):
            world.network.loop.call_later(rng.uniform(0, 0.5), call.averager.machine.crash)
            world.network.loop.call_later(0.5, call.task.cancel)
        await asyncio.sleep(0.5 if lost else 0)
        await world.within(100, [call.task for call in calls], "a round")
        check_all_or_nothing(calls)
        averagers = [averager for averager in averagers if not averager.machine.is_dead]
        now = np.array([averager.vector.values for averager in averagers])
        falls.append(float(values.var(axis=0).mean() / max(now.var(axis=0).mean(), 1e-300)))
        messages.append(round((sum(machine.frames_sent for machine in machines) - sent) / len(calls)))
    if not lost and rounds >= depth:
        check(np.allclose(now, values.mean(axis=0), rtol=0, atol=1e-12), "the rounds did not give the global mean")
    return falls, messages
