"""Training runs with more peers than one group holds."""

import asyncio
import collections
import statistics

import numpy as np

from tests.simulation.crowds import grow
from tests.simulation.ledger import INNER_RATE, LEARNING_RATE, MOMENTUM
from tests.simulation.loop import check
from tests.simulation.trainers import BATCH_SIZE, WINDOW_SECONDS, Trainer
from tests.simulation.training import MODES, OUTER_RATE, Run

BATCHES_PER_EPOCH = 4  # For each peer.
STEP_SECONDS = 0.25


async def crowded(world, size, group_size, mode="default", **options):
    """A run whose peers start together, and whose speeds differ by up to a half."""
    target = {} if "inner_steps" in MODES[mode] else {"target_batch_size": size * BATCHES_PER_EPOCH * BATCH_SIZE}
    run = Run(world, target_group_size=group_size, step_seconds=STEP_SECONDS, **target, **MODES[mode], **options)

    def start(machine):
        pace = {"step_seconds": STEP_SECONDS * world.rng.uniform(0.8, 1.2)}
        return Trainer.start(world, machine, run.ledger, **run.options | pace)

    run.trainers += await asyncio.gather(*map(start, await grow(world, size)))
    await world.until(lambda: len({t.version.history for t in run.live}) == 1 and run.epoch, 60, "a common start")
    return run


def spread(weights):
    """The root mean square of the distance from the peers' mean."""
    return float(np.sqrt(np.var(weights, axis=0).mean()))


def spread_when_apart(world, mode, epochs):
    """Of peers that take the same steps from one start, but never meet. Local steps are DiLoCo's."""
    noise = np.random.default_rng(world.rng.getrandbits(32))
    weights, momentum = np.zeros((2, 256, 8))
    for _ in range(epochs):
        if mode.takes_local_steps:
            model = weights.copy()
            for _ in range(mode.inner_steps):
                model -= INNER_RATE * (model + noise.normal(size=model.shape))
            momentum = MOMENTUM * momentum + weights - model
            weights -= OUTER_RATE * (weights - model + MOMENTUM * momentum)
        else:
            momentum = MOMENTUM * momentum + weights + noise.normal(size=weights.shape) / BATCHES_PER_EPOCH**0.5
            weights -= LEARNING_RATE * momentum
    return spread(weights)


async def large_swarm(world, size=256, group_size=16, mode="default", epochs=4, churn=0.03):
    """Train while some peers are killed and as many join. The ledger checks each group's rounds. Return figures."""
    run = await crowded(world, size, group_size, mode)
    await run.train(1, 60)
    founders, first, began = run.live, run.epoch, world.now()
    frames, downloads = {t: t.machine.frames_sent for t in founders}, sum(t.downloads for t in founders)
    spreads, gaps, comings = [], [], round(churn * size)

    async def come_and_go():
        await asyncio.sleep(world.rng.uniform(0, epochs / 2 * BATCHES_PER_EPOCH * STEP_SECONDS))
        world.rng.choice([trainer for trainer in run.live if trainer in frames]).machine.crash()
        machine = await world.add_node([trainer.machine for trainer in world.rng.sample(run.live, 3)])
        run.trainers.append(await Trainer.start(world, machine, run.ledger, **run.options))

    def is_over():
        stayers = [trainer for trainer in founders if not trainer.machine.is_dead]
        reached = [trainer.version.epoch for trainer in stayers]
        gaps.append(max(reached) - min(reached))
        spreads.append(spread([trainer.weights for trainer in stayers]))
        return min(reached) >= first + epochs

    await asyncio.gather(world.until(is_over, 20 * epochs, "the epochs"), *(come_and_go() for _ in range(comings)))
    check(len({trainer.version.history for trainer in run.live}) == 1, "the peers lost their common start")
    rounds = [r for r in run.ledger.rounds.values() if first <= r.epoch < first + epochs]
    check({t.id for t in run.live} <= {id_ for r in rounds for id_ in r.members}, "some peer never contributed")
    samples, ends = collections.Counter(), {first - 1: began}
    for round_ in rounds:
        samples[round_.epoch] += round_.samples / (size * BATCHES_PER_EPOCH * BATCH_SIZE)
        ends[round_.epoch] = round_.ended_at
    apart = spread_when_apart(world, founders[0].config.mode, first + epochs)
    figures = {
        "epochs apart": max(gaps),
        "fullness": (round(min(samples.values()), 2), round(max(samples.values()), 2)),
        "group size": statistics.median(len(round_.members) for round_ in rounds),
        "longest epoch": round(max(ends[epoch] - ends[epoch - 1] for epoch in samples), 2),
        "spread": round(statistics.median(spreads) / apart, 3),
        "widest spread": round(max(spreads) / apart, 3),
        "downloads": sum(trainer.downloads for trainer in founders) - downloads,
        "companions": statistics.median(len(trainer.roster.members) for trainer in run.live),
        "frames": round(statistics.median(t.machine.frames_sent - sent for t, sent in frames.items()) / epochs),
    }
    check(figures["epochs apart"] <= 2, f"the peers ran apart: {figures}")
    check(0.85 < min(samples.values()) <= max(samples.values()) < 1.5, f"an epoch missed its target: {figures}")
    check(figures["longest epoch"] < WINDOW_SECONDS / 3, f"an epoch waited for someone: {figures}")
    check(figures["spread"] < 0.5, f"the weights spread: {figures}")
    check(figures["downloads"] <= size // 50, f"peers fell behind: {figures}")
    return figures


async def stalled_peer(world, fault, size=16, group_size=4):
    """One peer stops for half a minute. Return how many of the others download, and the seconds that they lose."""
    run = await crowded(world, size, group_size)
    await run.train(2, 60)
    victim, *others = world.rng.sample(run.live, size)
    downloads, began = sum(trainer.downloads for trainer in others), world.now()
    if fault == "freeze":
        victim.machine.freeze()
    victim.is_paused = True
    await run.train(5, 90, others)
    figures = sum(trainer.downloads for trainer in others) - downloads, round(world.now() - began, 1)
    victim.is_paused = False
    victim.machine.thaw()
    await run.train(2, 60)
    return figures


async def slow_joiner(world):
    """A joiner's download lasts many epochs, and rotating groups keep no results to replay. Return how many."""
    run = await crowded(world, 10, 4, ballast=4 << 20)
    epoch, joiner = run.epoch, await run.add(link={"bandwidth": 1.2e5})
    await world.until(lambda: joiner.downloads, 120, "the download")
    lasted = run.epoch - epoch

    def has_company():
        return any(joiner.id in r.members and len(r.members) > 1 for r in run.ledger.rounds.values())

    await world.until(has_company, 60, "the joiner's first group")
    check(joiner.downloads == 1, "the joiner downloaded again")
    return lasted


async def grow_and_shrink(world, mode="default", clients=0):
    """Outgrow one group, and shrink back. Return the longest epoch, and the epochs until weights stop travelling."""
    run = Run(world, target_group_size=4, **MODES[mode])
    await run.add(4 - clients)
    for _ in range(clients):
        await run.add(link={"client_mode": True})
    await run.unite(30)
    founders, first = run.live, run.epoch
    check(not run.ledger.has_rotated, "four peers should fit one group")
    for _ in range(1 if clients else 3):
        await asyncio.sleep(world.rng.uniform(0, 2))
        await run.add()
    await run.train(4, 60)
    histories, downloads = {t.version.history for t in run.live}, sum(t.downloads for t in run.live)
    await run.train(6, 60)
    check(len(histories | {t.version.history for t in run.live}) == 1, "rotating groups should keep one history")
    check(sum(t.downloads for t in run.live) == downloads, "peers in rotating groups went on downloading")
    for trainer in run.live[len(founders) :]:
        await asyncio.sleep(world.rng.uniform(0, 2))
        trainer.machine.crash()
    await run.unite(60)
    ends = sorted(r.ended_at for r in run.ledger.rounds.values() if r.epoch >= first)
    shrunk = run.epoch
    await world.until(lambda: len({t.learner.shared_state() for t in run.live}) == 1, 300, "identical states")
    settled = run.epoch
    await run.train(2, 30)
    weight_rounds = sum(trainer.weight_rounds for trainer in run.live)
    await run.train(3, 30)
    check(sum(trainer.weight_rounds for trainer in run.live) == weight_rounds, "identical weights still travel")
    return round(float(max(np.diff(ends))), 1), settled - shrunk
