"""Scenarios for changes to a live run. The ledger checks each step against the rate that the log gives its epoch."""

import asyncio

from covey.run.changes import Change, Setting
from tests.simulation.loop import check
from tests.simulation.swarms import crowded
from tests.simulation.training import AUXILIARY, MODES, Run, started


def ask(trainer, **settings):
    change = Change(tuple(Setting(name, value) for name, value in settings.items()))
    trainer.orders.append(lambda: trainer.peer.change(change))


def rates_in(trainer):
    changes = trainer.learner.amendments.log.applied
    return [(change.epoch, each.value) for change in changes for each in change.settings if each.name == "lr"]


async def changes_under_faults(world, mode="default"):
    """Peers ask for conflicting changes while others come, die, freeze or are cut off. None of a survivor's is lost."""
    rng, network, asked = world.rng, world.network, []
    run = await started(world, rng.randint(3, 4), step_seconds=0.5, max_epochs=10_000, **MODES[mode])
    if rng.random() < 0.3:
        await run.add(**AUXILIARY)
    for _ in range(rng.randint(1, 3)):
        for trainer in rng.sample(run.live, rng.randint(1, 2)):
            asked.append((trainer, rate := rng.uniform(0.01, 0.1)))
            ask(trainer, lr=rate, **({"target_batch_size": rng.choice([32, 96])} if "loco" not in mode else {}))
        await asyncio.sleep(rng.uniform(0, 3))
        victim, *others = rng.sample(run.live, len(run.live))
        match rng.choice(["join", "kill", "vanish", "freeze", "split", "reset"]):
            case "join":
                await run.add()
            case "kill" | "vanish" as kind if len(others) > 1:
                victim.machine.crash(silently=kind == "vanish")
            case "freeze":
                victim.machine.freeze()
                await asyncio.sleep(rng.choice([2, 10]))
                victim.machine.thaw()
            case "split":
                network.partition([victim.machine], [trainer.machine for trainer in others])
                asked.append((victim, rate := rng.uniform(0.01, 0.1)))
                ask(victim, lr=rate)
                await asyncio.sleep(rng.choice([2, 15]))
                network.heal()
                await run.unite(120)
            case "reset":
                network.reset(victim.machine, others[0].machine)
    await run.unite(120)
    await run.train(3, 150)
    ask(rng.choice(run.live), max_epochs=(last := run.epoch + 8))
    await world.within(300, [trainer.task for trainer in run.live], "the new end")
    for trainer in run.live:
        rates = [rate for _, rate in rates_in(trainer)]
        check(all(rates.count(rate) == 1 for asker, rate in asked if asker in run.live), "a change did not count once")
        check(trainer.version.epoch == last, "the run ended at the wrong epoch")
    check(len({trainer.model.tobytes() for trainer in run.live}) == 1, "the run ended with different weights")


async def change_in_rotating_groups(world, size=12, group_size=3):
    run = await crowded(world, size, group_size, "default")
    await run.train(1, 60)
    for trainer, rate in zip(world.rng.sample(run.live, 2), (0.02, 0.03), strict=True):
        ask(trainer, lr=rate)
    await run.train(14, 600)
    logs = {tuple(rates_in(trainer)) for trainer in run.live}
    check(run.ledger.has_rotated and len(logs) == 1, f"peers applied the changes at different epochs: {logs}")
    check(len(logs.pop()) == 2, "a change was lost")


async def measured_choice(world, bandwidth, strategy="auto", seconds=15):
    """Each of two peers computes an epoch for 1 s, and sends 131 kB. Return the settings that they then have."""
    run = Run(world, shape=(16, 1024), strategy=lambda: strategy)
    await run.add(2, link={"bandwidth": bandwidth})
    await asyncio.sleep(seconds)
    await run.unite(60)
    [(choice, mode)] = {(trainer.learner.amendments.layout.choice, trainer.learner.config.mode) for trainer in run.live}
    return choice, mode
