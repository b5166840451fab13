"""Mistakes on one peer, and forks. At each download, the ledger checks that healing keeps more than it discards."""

import asyncio
import functools

import numpy as np

from covey.checkpoint.format import read, write
from covey.run.progress import Fault
from tests.simulation.loop import check
from tests.simulation.threads import sleep
from tests.simulation.trainers import BATCH_SIZE, WINDOW_SECONDS, Trainer
from tests.simulation.training import MODES, Run, started


def _machines(trainers):
    return [trainer.machine for trainer in trainers]


def _introduce(run):
    """Left alone, the DHT takes up to a minute to heal, which other scenarios cover."""

    async def meet(trainer):
        for other in run.live:
            trainer.roster._greet(other.roster.me)
            trainer.peer.service.rounds.peer.matchmaker._pool.roster._greet(other.roster.me)

    for trainer in run.live:
        trainer.machine.spawn(meet(trainer))


async def _stray(run, **options):
    """A peer that has found nobody, and trains from a start of its own."""
    machine = await run.world.add_node()
    run.trainers.append(await Trainer.start(run.world, machine, run.ledger, **run.options | options))
    return run.trainers[-1]


async def _obey(trainer, order):
    trainer.orders.append(order)
    await trainer.world.until(lambda: not trainer.orders or trainer.task.done(), 120, "an order")


def _cut_apart(run, side):
    """Their links end at once, as when a router restarts."""
    network, others = run.world.network, [trainer for trainer in run.live if trainer not in side]
    network.partition(_machines(side), _machines(others))
    for ours in side:
        for theirs in others:
            network.reset(ours.machine, theirs.machine)


async def random_accidents(world):
    """Forks of unequal sides, strays, checkpoints of this run and of others, and rollbacks, in any mode."""
    rng = world.rng
    mode, speeds = MODES[rng.choice(list(MODES))], [0.1, 0.15, 0.3]
    size = {"inner_steps": 2} if "inner_steps" in mode else {"target_batch_size": 2 * BATCH_SIZE}
    run = Run(world, **mode | size)
    for _ in range(rng.randint(2, 3)):
        await run.add(step_seconds=rng.choice(speeds))
    await run.train(rng.randint(1, 3), 30)
    checkpoint = await _checkpoint_of(rng.choice(run.live))
    for accident in rng.sample(["fork", "stray", "resume", "rollback"], rng.randint(1, 2)):
        victim = rng.choice(run.live)
        match accident:
            case "fork" if len(run.live) > 1:
                _cut_apart(run, rng.sample(run.live, rng.randrange(1, len(run.live))))
                await asyncio.sleep(rng.uniform(0.2, 1.2))
            case "stray":
                await _stray(run, step_seconds=rng.choice([0.03, 0.1]))
                await asyncio.sleep(rng.uniform(0.1, 0.8))
            case "resume" | "rollback":
                chosen, version = checkpoint, checkpoint.version
                if rng.random() < 0.3 and version.samples == version.epoch * size.get("target_batch_size", 0):
                    chosen = _from_run(world, checkpoint, None)  # Its samples are then guessed rightly.
                elif rng.random() < 0.3 and accident == "resume":
                    chosen = _from_run(world, checkpoint, "another")
                if accident == "rollback" or len(run.live) > 1:
                    await _obey(victim, functools.partial(victim.restore, chosen, rolls_back=accident == "rollback"))
        if rng.random() < 0.5:
            world.network.heal()
            _introduce(run)
    world.network.heal()
    _introduce(run)
    await asyncio.sleep(0.2)
    await world.until(lambda: run.live and run.is_united(), 120, "coming together")
    for trainer in run.trainers:
        if (
            trainer.error
            and len(run.ledger.lineages.get(trainer.version.key, ())) > run.ledger.stored(trainer.version) + 1
        ):
            check(trainer.version in trainer.saved, f"{trainer} had to leave, and its training is nowhere")


async def batches_with_nan(world):
    """Each peer has one in turn. Return how many rounds went on without a member."""
    run = await started(world, 4, target_batch_size=4 * BATCH_SIZE)
    first = run.epoch
    for trainer in run.live:
        trainer.poisons_next_batch = True
        await run.train(4, 60)
    return sum(len(round_.members) < 4 for round_ in run.ledger.rounds.values() if round_.epoch >= first)


async def restart_from_checkpoints(world):
    """All restart, and each takes longer to read its file. Return how often each had to catch up afterwards."""
    run = await started(world, 3)
    await run.train(5, 60)
    checkpoint = await _checkpoint_of(run.live[0])
    for trainer in run.live:
        trainer.machine.crash()
    for seconds in (1, 5, 9):
        trainer = await run.add()
        trainer.orders += [functools.partial(sleep, seconds), functools.partial(trainer.restore, checkpoint)]
    await world.until(lambda: run.epoch > checkpoint.version.epoch, 60, "the next epoch")
    await run.unite(60)
    return [trainer.downloads + trainer.replays for trainer in run.live]


async def _checkpoint_of(trainer):
    taken = []
    await _obey(trainer, lambda: taken.append(trainer.save()))
    return taken[0]


def _from_run(world, checkpoint, run_id):
    """A copy that says it is of this run. With None it does not say, like those of the first release."""
    content, path = read(checkpoint.path), world.new_path()
    about_run = content["optimizer"].get("covey_run", {})
    if (provenance := about_run.pop("provenance", None)) and run_id:
        about_run["provenance"] = provenance | {"run_id": run_id}
    write(path, content)
    return checkpoint._replace(path=path)


async def small_side_with_more_epochs(world, max_epochs=None, stops=False):
    """One fast peer trains apart from three. Return the epochs and samples of both sides, and the final samples."""
    run = await started(world, 4, max_epochs=max_epochs, **MODES["diloco"])
    loner, *others = run.live
    _cut_apart(run, [loner])
    loner.step_seconds = 0.18
    await world.until(lambda: loner.version.epoch >= (max_epochs or 20), 120, "the loner's epochs")
    apart = [(trainer.version.epoch, trainer.version.samples) for trainer in (loner, others[0])]
    if stops:
        loner.orders.append(loner.peer.finish)
    world.network.heal()
    _introduce(run)
    if stops or max_epochs:
        await world.until(lambda: all(trainer.peer.status.is_finished for trainer in others), 120, "the end")
    else:
        await run.unite(30)
    check(not any(trainer.saved for trainer in others), "the larger side gave up its state")
    return apart, others[0].version, loner


async def foreign_state(world, how, swarm_epochs=10):
    """Three peers meet one with far more training from another start. Return it, and them."""
    run = await started(world, 3)
    members = run.live
    await world.until(lambda: run.epoch >= swarm_epochs, 60, "the swarm's epochs")
    for member in members:
        member.is_paused = True
    stray = await _stray(run, step_seconds=0.01)
    await world.until(lambda: stray.version.epoch >= 60, 60, "the stray's epochs")
    checkpoint = await _checkpoint_of(stray)
    if how != "trained apart":
        stray.machine.crash()
        stray = await run.add()
        checkpoint = _from_run(world, checkpoint, None if how == "released checkpoint" else how)
        await _obey(stray, functools.partial(stray.restore, checkpoint, rolls_back=how == "imposed"))
    _introduce(run)
    await asyncio.sleep(1)
    for member in members:
        member.is_paused = False
    await run.unite(60)
    return stray, members


async def broken_peer(world, mistake, mode="default", size=3, from_the_start=False):
    """Return the distance from the optimum after 20 epochs, and the broken peer."""
    run = Run(world, start=3.0, **MODES[mode])
    wrong = {"loss_scale": 65536.0} if mistake == "scale" else {"batch_size": 10**7}
    for _ in range(size):
        await run.add()
    broken = world.rng.choice(run.live)
    if not from_the_start:
        await run.train(2, 60)

    def break_it():
        broken.peer.participant.drop_batches()
        vars(broken).update(wrong)

    await _obey(broken, break_it)
    first = run.epoch
    await run.train(20, 200)
    rounds = [round_ for round_ in run.ledger.rounds.values() if round_.epoch > first + 3]
    check(not any(broken.id in round_.members for round_ in rounds), "the broken peer was counted")
    check(run.ledger.left_out == {broken.id}, "a healthy peer was left out")
    check("inner_steps" in MODES[mode] or min(r.samples for r in rounds) >= 64, "its samples cut epochs short")
    check(broken.roster.status.fault in (Fault.UPDATE, Fault.BATCH_SIZE), "it was not told")
    return max(np.abs(trainer.weights).max() for trainer in run.live)


async def damaged_weights(world, error, size):
    """One peer's shared weights are off by `error`. Return how much of that the others take, and its downloads."""
    run = await started(world, size, start=3.0)
    victim, healthy, *_ = world.rng.sample(run.live, size)
    taken, take_weights = [], healthy.learner.take_weights

    def spy():
        before = healthy.weights
        take_weights()
        taken.append(np.abs(healthy.weights - before).max())

    def damage():
        """As faulty hardware would do it, within a step."""
        for trainer in run.live:
            trainer.is_damaged = True
        victim.model += error
        victim.learner.agreed.take_weights()

    healthy.learner.take_weights, downloads = spy, victim.downloads
    await _obey(victim, damage)
    await run.train(4, 60)
    await world.until(lambda: len({trainer.weights.tobytes() for trainer in run.live}) == 1, 60, "equal weights")
    return max(taken) / error, victim.downloads - downloads


async def slow_batches(world, paces, mode="default", epochs=6, jitter=0, delay=0.005, **options):
    """Return the peers that each epoch counted, by position; the seconds for an epoch; and the peers."""
    run = Run(world, **MODES[mode] | options)
    world.network.jitter = jitter
    for pace in paces:
        await run.add(step_seconds=pace, link={"delay": delay if pace == max(paces) else 0.005})
        await asyncio.sleep(world.rng.uniform(0, 2))
    await asyncio.sleep(0 if min(paces) > WINDOW_SECONDS else 3 * max(paces))
    first, began = run.epoch, world.now()
    await world.until(lambda: run.epoch >= first + epochs, 1000 * epochs, "the epochs")
    ids = [trainer.id for trainer in run.live]
    counted = [sorted(map(ids.index, r.members)) for r in run.ledger.rounds.values() if r.epoch >= first]
    return counted, (world.now() - began) / epochs, run.live
