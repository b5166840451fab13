"""A monitor of four trainers, one of which goes wrong."""

import asyncio

from covey.monitor.history import RunHistory
from covey.monitor.watcher import Watcher
from covey.monitor.watching import DEFAULT_PERIOD, look_at
from tests.simulation.loop import check
from tests.simulation.training import MODES, Run

CAUSES = {"slow": {"slow"}, "frozen": {"silent"}, "damaged": {"damaged", "left out"}, "thin link": {"thin link"}}
NOTICE_SECONDS = 10


async def _watched_run(world, mode="default"):
    """Return the run, and a list that gets each view of a monitor with the default period."""
    rng, views = world.rng, []
    world.network.jitter = rng.choice([0, 0.1, 1])
    step_seconds, batches = rng.choice([(0.1, 8), (0.25, 8), (0.25, 16), (0.5, 4)])
    target = {} if "inner_steps" in MODES[mode] else {"target_batch_size": 8 * batches}
    run = Run(world, shape=(4, 4096), step_seconds=step_seconds, **target | MODES[mode])
    for name in "abcd":
        is_client = name == "d" and rng.random() < 0.5
        await run.add(link={"delay": rng.choice([0.001, 0.005, 0.01]), "client_mode": is_client}, peer_name=name)
    await run.unite(40)
    machine = await world.add_node([run.live[0].machine], client_mode=True)

    async def watch():
        watcher = Watcher(machine.node, "run", history := RunHistory("run", world.now), lambda: False)
        try:
            while True:
                started = world.now()
                await watcher.poll(DEFAULT_PERIOD)
                views.append(history.view())
                await asyncio.sleep(started + DEFAULT_PERIOD - world.now())
        finally:
            await watcher.aclose()

    async def stop():
        watching.cancel()
        await asyncio.wait([watching])

    watching = machine.spawn(watch())
    world.on_exit(machine, stop)
    run.monitor = machine
    return run, views


def _check_calm(views):
    for view in views:
        check(view.verdict.level == "ok", f"a false alarm at {view.time:.0f} s: {view.verdict.text}")
        check(not any(peer.differs for peer in view.peers), "a healthy peer's weights were marked")


def _afflict(run, victim, trouble):
    """Return the function that mends it."""
    rng, machine = run.world.rng, victim.machine
    match trouble:
        case "slow":
            usual, victim.step_seconds = victim.step_seconds, victim.step_seconds * rng.uniform(4, 8)
            return lambda: setattr(victim, "step_seconds", usual)
        case "frozen":
            machine.freeze()
            return machine.thaw
        case "thin link":
            usual, machine.bandwidth = machine.bandwidth, rng.uniform(5e4, 1.5e5)
            return lambda: setattr(machine, "bandwidth", usual)

    def damage():
        for trainer in run.live:
            trainer.is_damaged = True
        victim.model += rng.choice([0.01, 1, 100])
        victim.learner.agreed.take_weights()

    victim.orders.append(damage)
    return lambda: None


async def peer_in_trouble(world, trouble, victims=1):
    """One victim after another, each mended in between. Return the most seconds until the verdict named one."""
    run, views = await _watched_run(world)
    await asyncio.sleep(world.rng.uniform(8, 12))
    _check_calm(views)
    delays = []
    for victim in world.rng.sample(run.live, victims):
        views.clear()
        name, began, mend = victim.config.peer_name, world.now(), _afflict(run, victim, trouble)
        await world.until(lambda: views and views[-1].verdict.cause in CAUSES[trouble], 20, "a verdict")
        delays.append(world.now() - began)
        check(delays[-1] <= NOTICE_SECONDS, f"the verdict took {delays[-1]:.1f} s")
        await asyncio.sleep(30 if trouble == "frozen" else 6)  # By then, all have given a frozen one up.
        for view in views:
            check(set(view.verdict.peers) <= {name}, f"{name} is {trouble}, but: {view.verdict.text}")
            check({peer.name for peer in view.peers if peer.differs} <= {name}, "a healthy peer's weights were marked")
        check(views[-1].verdict.peers == (name,), f"the verdict did not last: {views[-1].verdict.text}")
        check(views[-1].holding_up in (name, None), f"{views[-1].holding_up} is said to hold the run up")
        if trouble == "frozen":
            verdict = (await run.monitor.spawn(look_at(run.monitor.node, "run")))[0].verdict
            check(verdict.cause == "silent" and len(verdict.peers) == 1, f"`covey status` says: {verdict.text}")
        mend()
        if victims > 1:
            await world.until(lambda: views[-1].verdict.level == "ok", 60, "the all-clear")
            await asyncio.sleep(8)
    return round(max(delays), 1)


async def healthy_run(world, mode="default", seconds=40):
    """A fifth peer joins it, and one leaves."""
    run, views = await _watched_run(world, mode)
    await asyncio.sleep(seconds / 2)
    await run.add(peer_name="e")
    await asyncio.sleep(seconds / 4)
    leaver = world.rng.choice(run.live[:4])
    await leaver.machine.spawn(leaver.leave())
    await asyncio.sleep(seconds / 4)
    _check_calm(views)
    check(len(views[-1].peers) == 4, "the monitor has lost count")
