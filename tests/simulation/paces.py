"""How much of its time a peer spends computing, in each mode."""

import asyncio

from tests.simulation.loop import check
from tests.simulation.trainers import BATCH_SIZE, WINDOW_SECONDS
from tests.simulation.training import MODES, Run


async def _computing_shares(run, trainers, epochs):
    await run.train(1, 300)
    before, began = [trainer.computing_seconds for trainer in trainers], run.world.now()
    await run.train(epochs, 300 * epochs)
    seconds = run.world.now() - began
    return [(trainer.computing_seconds - start) / seconds for trainer, start in zip(trainers, before, strict=True)]


async def straggler(world, slowdown, overlaps=False):
    """Return the least share of time that three fast peers compute, and their steps for each of the straggler's."""
    run = Run(world, step_seconds=0.1, **MODES["streaming_diloco" if overlaps else "diloco"] | {"inner_steps": 100})
    await run.add(3)
    fast, slow = run.live, await run.add(step_seconds=0.1 * slowdown)
    await run.unite(100)
    first, batches = run.epoch, (fast[0].batches, slow.batches)
    shares = await _computing_shares(run, fast, 4)
    check(all(slow.id in r.members for r in run.ledger.rounds.values() if r.epoch >= first), "it was left out")
    return round(min(shares), 3), round((fast[0].batches - batches[0]) / (slow.batches - batches[1]), 1)


async def unequal_speeds(world, mode, slow_peers):
    """Of four peers, some take four times as long for a batch. Return the least share of time that any computes."""
    run = Run(world, step_seconds=0.1, **MODES[mode] | {"inner_steps": 30})
    await run.add(4 - slow_peers)
    await run.add(slow_peers, step_seconds=0.4)
    await run.unite(100)
    first = run.epoch
    shares = await _computing_shares(run, run.live, 8)
    check(all(len(r.members) == 4 for r in run.ledger.rounds.values() if r.epoch >= first), "a peer was left out")
    return round(min(shares), 3)


async def slow_links(world, mode):
    """A round takes over half as long as an epoch's batches. Return the least share of time that a peer computes."""
    shape = (2, 8 * 4096) if "power_sgd" in mode else (8, 4096)  # It sends the equivalent of one row.
    run = Run(world, shape=shape, step_seconds=0.25, target_batch_size=640, **MODES[mode])
    await run.add(4, link={"bandwidth": 1.2e5, "delay": 0.02})
    await run.unite(100)
    return round(min(await _computing_shares(run, run.live, 8)), 3)


async def _distant(world, size=4):
    run = Run(world, step_seconds=0.5, target_batch_size=256)
    await run.add(size, link={"delay": 0.05})  # A round trip of 0.2 s.
    await run.unite(40)
    return run


async def distant_links(world):
    """Return the seconds from the last batch of an epoch to its end."""
    run, epochs = Run(world, step_seconds=0.05, target_batch_size=32), 20
    await run.add(4, link={"delay": 0.05})  # A round trip of 0.2 s.
    await run.unite(40)
    await run.train(1, 30)
    before, began = sum(trainer.computing_seconds for trainer in run.live), world.now()
    await run.train(epochs, 300)
    computing = (sum(trainer.computing_seconds for trainer in run.live) - before) / len(run.live)
    return round((world.now() - began - computing) / epochs, 3)


async def joiner_at_a_standing_group(world):
    """Each batch ends an epoch, so the next round begins at once. Return the epochs until a joiner is in."""
    run = Run(world, step_seconds=0.5, target_batch_size=16)
    await run.add(3, link={"delay": 0.05})
    await run.unite(40)
    await asyncio.sleep(world.rng.random())
    await run.add(link={"delay": 0.05})
    epoch = run.epoch
    await run.unite(60)
    return run.epoch - epoch


async def outdated_first_batch(world):
    """A joiner's first batch is slow, and is dropped. Return the others' epochs in that time, for each one before."""
    run, seconds = Run(world, step_seconds=0.1, target_batch_size=3 * BATCH_SIZE), 0.8 * WINDOW_SECONDS
    await run.add(3, link={"delay": 0.001})
    await run.unite(40)
    await run.train(3, 30)
    first = run.epoch
    await asyncio.sleep(seconds)
    usual = run.epoch - first
    await run.add(link={"delay": 0.001}, step_seconds=seconds)
    first = run.epoch
    await asyncio.sleep(seconds)
    epochs = run.epoch - first
    await run.unite(60)
    return epochs / usual


async def pause_in_a_draft(world):
    """Return the two longest of the others' next epochs, in seconds."""
    run = await _distant(world)
    victim, *others = world.rng.sample(run.live, 4)
    rounds = victim.peer.service.rounds
    await world.until(lambda: rounds.of_epoch and not rounds.of_epoch.is_triggered, 30, "a draft")
    victim.is_paused, gaps = True, []
    for _ in range(5):
        before = world.now()
        await run.train(1, 60, others)
        gaps.append(round(world.now() - before, 1))
    victim.is_paused = False
    await run.unite(30)
    return sorted(gaps)[-2:]


async def assisted(world, auxiliaries, mode="default", bandwidth=1e6):
    """Return the seconds of an epoch, and the bytes that a trainer and an auxiliary receive in it."""
    run, epochs = Run(world, shape=(20, 2048), **MODES[mode]), 10
    await run.add(4, link={"bandwidth": bandwidth})
    for _ in range(auxiliaries):
        await run.add(link={"bandwidth": bandwidth}, auxiliary=True)
    await run.unite(60)
    await run.train(3, 60)
    hosts = [peer.machine.node.host for peer in (run.live[0], *run.auxiliaries)]
    before, began = [host.bytes_received for host in hosts], world.now()
    await run.train(epochs, 300)
    received = [(host.bytes_received - start) // epochs for host, start in zip(hosts, before, strict=True)]
    return round((world.now() - began) / epochs, 3), *received


async def fullness(world, batches, step_seconds=0.25, delay=0.005):
    """Return the mean size of epochs whose target is that many batches for each of four peers, as a share of it."""
    run = Run(world, step_seconds=step_seconds, target_batch_size=4 * batches * BATCH_SIZE)
    await run.add(4, link={"delay": delay})
    await run.unite(60)
    await run.train(2, 60)
    first = run.epoch
    await run.train(15, 300)
    samples = [round_.samples for round_ in run.ledger.rounds.values() if round_.epoch >= first]
    return sum(samples) / len(samples) / run.options["target_batch_size"]


async def large_peer_stalls(world):
    """Its one batch is nearly the whole target. Return the smallest epoch, as a share of that target."""
    run = Run(world, target_batch_size=16 * BATCH_SIZE)
    await run.add(2)
    large, small = run.live
    large.orders.append(lambda: setattr(large, "batch_size", 15 * BATCH_SIZE))
    await run.train(4, 60)
    first, large.is_paused = run.epoch, True
    await run.train(3, 90, [small])
    return min(r.samples for r in run.ledger.rounds.values() if r.epoch >= first) / run.options["target_batch_size"]
