"""Peers that fall silent for a moment, and peers that only seem to."""

import asyncio
import itertools

from tests.simulation.loop import check
from tests.simulation.training import Run, started


def _silence(world, kind, victims, others, seconds):
    """A garbage collection stops the process. A pause in Wi-Fi stops only its bytes."""
    machines = [victim.machine for victim in victims]
    if kind == "collection":
        for machine in machines:
            machine.freeze()
            world.network.loop.call_later(seconds, machine.thaw)
    else:
        world.network.partition(machines, [other.machine for other in others])
        world.network.loop.call_later(seconds, world.network.heal)


def _gaps(run, since):
    ends = sorted(round_.ended_at for round_ in run.ledger.rounds.values() if round_.epoch >= since - 1)
    return [later - earlier for earlier, later in itertools.pairwise(ends)]


async def hiccup(world, kind="collection", seconds=3.0, size=4, silent=1, delay=0.005, in_round=False, may_fork=False):
    """Return the seconds that the run loses, the epochs that the silent miss after their return, and their downloads.

    The state is larger than three results, as it is with Adam.
    """
    run = Run(world, shape=(16, 2048), ballast=1 << 20, step_seconds=0.5, target_batch_size=16 * size)
    await run.add(size, link={"delay": delay})
    await run.unite(60)
    await run.train(3, 60)
    usual, first = max(_gaps(run, run.epoch - 1)), run.epoch
    await asyncio.sleep(world.rng.uniform(0, usual))
    victims = world.rng.sample(run.live, silent)
    while in_round and not victims[0].peer.participant.epochs.is_exchanging:
        await asyncio.sleep(0.001)
    downloads = sum(trainer.downloads for trainer in run.live)
    _silence(world, kind, victims, [trainer for trainer in run.live if trainer not in victims], seconds)
    await asyncio.sleep(seconds)
    back = run.epoch
    await run.train(4, 120)
    short = [r.epoch for r in run.ledger.rounds.values() if r.epoch >= first and len(r.members) < size]
    check(may_fork or not run.forks(), "a hiccup forked the run")
    return {
        "lost": round(max(_gaps(run, first)) - usual, 2),
        "dropped": bool(short),
        "missed": sum(epoch >= back for epoch in short),
        "downloads": sum(trainer.downloads for trainer in run.live) - downloads,
        "forks": run.forks(),
    }


async def habitual_hiccups(world):
    """One peer stops for two seconds in every epoch. Return how many of twenty go on without it."""
    run = await started(world, 4, step_seconds=2, target_batch_size=32)
    victim, first = world.rng.choice(run.live), run.epoch
    while run.epoch < first + 20:
        await asyncio.sleep(1.5)
        _silence(world, "collection", [victim], (), 2)
        await asyncio.sleep(2)
        await run.train(1, 60, [victim])
    return sum(victim.id not in r.members for r in run.ledger.rounds.values() if r.epoch >= first)


async def occasional_outages(world):
    """One peer is cut off three times, a few epochs apart. Return the most seconds that the others lose to it."""
    run = Run(world, step_seconds=0.5, target_batch_size=64)
    await run.add(4, link={"delay": 0.001})
    await run.unite(60)
    await run.train(3, 60)
    usual, first = max(_gaps(run, run.epoch - 1)), run.epoch
    victim, *others = world.rng.sample(run.live, 4)
    for _ in range(3):
        _silence(world, "wifi", [victim], others, 5)
        await asyncio.sleep(5)
        await run.unite(60)
        await run.train(4, 60)
    return max(_gaps(run, first)) - usual


async def saturated(world, minutes=60):
    """Rounds fill links of 5 Mbit/s, whose queues swell to a second and drain again. Return the epochs."""
    rng, world.network.jitter = world.rng, 0.3
    run = Run(world, shape=(8, 16384), step_seconds=1)
    await run.add(4, link={"bandwidth": 5e6 / 8, "delay": 0.01})
    await run.unite(120)
    first, queues = run.epoch, dict.fromkeys((trainer.machine for trainer in run.live), 0.0)
    growth = dict(queues)
    for _ in range(60 * minutes * 4):
        for machine in queues:
            if rng.random() < 0.02:
                growth[machine] = rng.choice([-0.25, -0.25, 0.06])  # Each connection doubles its window at first.
            queues[machine] = min(max(queues[machine] + growth[machine], 0), 1)
            machine.delay = 0.01 + queues[machine] / 2
        await asyncio.sleep(0.25)
    rounds = [round_ for round_ in run.ledger.rounds.values() if round_.epoch >= first]
    check(all(len(round_.members) == 4 for round_ in rounds), "a healthy peer was dropped")
    return len(rounds)
