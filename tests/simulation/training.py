"""Scenarios for the Optimizer's epochs."""

import asyncio
import functools

import numpy as np

from covey.optim import DiLoCo, LocalUpdates, PowerSGD, SparseLoCo, StreamingDiLoCo
from tests.simulation.ledger import MOMENTUM, Ledger
from tests.simulation.loop import check
from tests.simulation.trainers import Trainer

OUTER_RATE = 0.5

_OUTER_STEP = {"outer_lr": OUTER_RATE, "outer_momentum": MOMENTUM}
_POWER_SGD = functools.partial(PowerSGD, rank=1, min_compression_ratio=0)
MODES = {  # Options of `Trainer`.
    "default": {},
    "delayed_round": {"delay_grad_averaging": True, "delay_optimizer_step": False},
    "delayed_update": {"delay_optimizer_step": True},
    "delayed_both": {"delay_grad_averaging": True},
    "power_sgd": {"strategy": _POWER_SGD},
    "delayed_power_sgd": {"strategy": _POWER_SGD, "delay_grad_averaging": True},
    "diloco": {"strategy": functools.partial(DiLoCo, **_OUTER_STEP), "inner_steps": 4},
    "streaming_diloco": {"strategy": functools.partial(StreamingDiLoCo, fragments=2, **_OUTER_STEP), "inner_steps": 4},
    "sparse_loco": {"strategy": functools.partial(SparseLoCo, top_k=4), "inner_steps": 4},
    "local_updates": {"strategy": LocalUpdates},
    "delayed_local_updates": {"strategy": functools.partial(LocalUpdates, delayed=True)},
}
CLIENT, AUXILIARY = {"link": {"client_mode": True}}, {"auxiliary": True}


class Run:
    """A training run with no dedicated bootstrap node: each joiner enters through any peer that lives."""

    def __init__(self, world, **options):
        self.world, self.ledger, self.options = world, Ledger(), options
        self.trainers, self.auxiliaries = [], []

    @property
    def live(self):
        return [trainer for trainer in self.trainers if not trainer.machine.is_dead and not trainer.task.cancelled()]

    @property
    def epoch(self):
        return max(trainer.version.epoch for trainer in self.live)

    async def add(self, count=1, link=None, **options):
        for _ in range(count):
            doors = [trainer.machine for trainer in self.live if not trainer.machine.node.host.client_mode]
            machine = await self.world.add_node(doors, **(link or {}))
            trainer = await Trainer.start(self.world, machine, self.ledger, **self.options | options)
            (self.auxiliaries if trainer.is_auxiliary else self.trainers).append(trainer)
        return trainer

    async def train(self, epochs, seconds, trainers=None):
        trainers = trainers or self.live
        target = max(trainer.version.epoch for trainer in trainers) + epochs
        await self.world.until(lambda: min(t.version.epoch for t in trainers) >= target, seconds, f"{epochs} epochs")

    def is_united(self):
        """Whether all live peers have just taken one step together."""
        histories = {trainer.version.history for trainer in self.live}
        _, members = self.ledger.steps.get(histories.pop(), (None, []))
        return not histories and set(members) == {trainer.id for trainer in self.live}

    async def unite(self, seconds):
        await self.world.until(self.is_united, seconds, "coming together")

    def forks(self):
        parents = [parent for parent, _ in self.ledger.steps.values()]
        return len(parents) - len(set(parents))


async def started(world, size, **options):
    run = Run(world, **options)
    await run.add(size)
    await run.unite(20)
    return run


async def random_training_faults(world, mode="default", guests=False, kinds=(CLIENT, AUXILIARY), packs=False):
    """Training under random faults. The ledger checks each step; in the end everyone must be in one round.

    Some runs are on links so distant that peers ask for groups ahead. `guests` adds peers of these `kinds`.
    A run that `packs` declares links that are slow enough for that.
    """
    rng, network = world.rng, world.network
    network.jitter = rng.choice([0.1, 1])
    size, shape, step_seconds = rng.randint(2, 4), (3, rng.choice([4, 4200])), rng.choice([0.5, 2])
    options = {"shape": (3, 4200), "bandwidth": 100} if packs else {"shape": shape}
    run = Run(world, step_seconds=step_seconds, **options | MODES[mode])
    await run.add(size, link={"delay": rng.choice([0.001, 0.005, 0.04])})
    anchor = run.live[0] if guests else None  # Clients reach each other only through a peer that accepts connections.
    if guests:
        for guest in rng.choices(kinds, k=rng.randint(1, 3)):
            await run.add(**guest)
    await run.unite(40)
    for _ in range(rng.randint(1, 4)):
        await asyncio.sleep(rng.uniform(0, 4))
        victim = rng.choice(run.live + [peer for peer in run.auxiliaries if not peer.task.cancelled()])
        others = [trainer for trainer in run.live if trainer is not victim]
        machine, seconds = victim.machine, rng.choice([2, 10, 25])
        match rng.choice(
            ["join", "kill", "vanish", "leave", "freeze", "split", "cut", "reset", "pause", "nan", "clip", "clock"]
        ):
            case "join" if not network.cuts and all(trainer.machine.backlog is None for trainer in run.live):
                await run.add()
            case "kill" | "vanish" as kind if others and victim is not anchor:
                machine.crash(silently=kind == "vanish")
            case "leave" if others and victim is not anchor and machine.backlog is None:
                await machine.spawn(victim.leave())
            case "freeze":
                machine.freeze()
                network.loop.call_later(seconds, machine.thaw)
            case "split" if others:
                side = [victim, *rng.sample(others, rng.randrange(len(others)))]
                network.partition([t.machine for t in side], [t.machine for t in others if t not in side])
                network.loop.call_later(seconds, network.heal)
            case "cut" if others:
                network.cut(*[machine, rng.choice(others).machine][:: rng.choice([1, -1])])
                network.loop.call_later(seconds, network.heal)
            case "reset" if others:
                network.reset(machine, rng.choice(others).machine)
            case "pause":
                victim.is_paused = True
                network.loop.call_later(seconds, setattr, victim, "is_paused", False)
            case "nan":
                victim.poisons_next_batch = True
            case "clip":
                victim.clips_next_batch = True
            case "clock":
                machine.clock_offset += rng.choice([-600, 600])
    await world.until(lambda: not network.cuts and all(t.machine.backlog is None for t in run.live), 30, "the faults")
    await run.train(1, 150)
    await run.unite(120)


async def ending_under_faults(world, mode="default", faults=("kill", "vanish", "reset"), every=1):
    """One peer ends the run, or it reaches its last epoch, while one joins and others are lost. All that live agree."""
    rng, last = world.rng, world.rng.choice([None, 12])
    options = MODES[mode] | ({"average_state_every": every} if every > 1 else {})
    run = await started(world, rng.randint(3, 5), max_epochs=last, step_seconds=rng.choice([0.5, 2]), **options)
    await world.until(lambda: run.epoch >= (last or 4) - 1, 300, "the last epoch")
    finisher = rng.choice(run.live)
    await run.add()
    await asyncio.sleep(rng.uniform(0, 2))
    if last is None:
        finisher.orders.append(finisher.peer.finish)
    reached = finisher.version.epoch
    for _ in range(2):
        await asyncio.sleep(rng.choice([0.01, 0.3, 2]) * rng.random())
        victim = rng.choice([trainer for trainer in run.live if trainer is not finisher])
        match rng.choice(faults):
            case "reset":
                world.network.reset(victim.machine, finisher.machine)
            case kind:
                victim.machine.crash(silently=kind == "vanish")
    for trainer in (survivors := run.live):  # As a program does, each exits as soon as it has finished.
        trainer.task.add_done_callback(lambda _, machine=trainer.machine: machine.crash())
    await world.until(lambda: not run.live, 120, "the end")
    check(len({trainer.model.tobytes() for trainer in survivors}) == 1, "the run ended with different weights")
    end = -(-(last or finisher.version.epoch) // every) * every
    check(reached <= finisher.version.epoch == end, "it ended at the wrong epoch")


async def reset_while_the_end_is_awaited(world):
    """The link is back at once, so the peer that ends the run must go on waiting for the other's long batch."""
    run = await started(world, 2, step_seconds=5, target_batch_size=16)
    finisher, other = run.live
    other.is_paused = True
    finisher.orders.append(finisher.peer.finish)
    await world.until(lambda: finisher.version.is_final, 30, "the end")
    await asyncio.sleep(1)
    world.network.reset(other.machine, finisher.machine)
    await asyncio.sleep(3)
    check(not finisher.task.done(), "a peer left the run's end to one whose link was only reset")
    other.is_paused = False
    await world.within(30, [finisher.task, other.task], "the end")
    check(finisher.model.tobytes() == other.model.tobytes(), "the run ended with different weights")


async def split_and_heal(world, seconds_apart=0.0):
    """Split 2 + 2 for ten epochs or more. Return the epochs from the DHT's reunion to one model, and the seconds."""
    run = await started(world, 4)
    left, right = run.live[:2], run.live[2:]
    world.network.partition([t.machine for t in left], [t.machine for t in right])
    await asyncio.gather(run.train(10, 60, left), run.train(10, 60, right), asyncio.sleep(seconds_apart))
    check(run.forks() > 0, "the two sides should have forked")
    world.network.heal()
    healed_at = world.now()

    def knows_the_other_side(trainer):
        contacts = trainer.machine.node.protocol.table.contacts.values()
        others = right if trainer in left else left
        return any(contact.peer_id == other.id for contact in contacts for other in others)

    await world.until(lambda: all(map(knows_the_other_side, run.live)), 60, "the DHT's reunion")
    reunion_epoch = run.epoch
    await run.unite(60)
    return run.epoch - reunion_epoch, world.now() - healed_at


async def minority_waits(world):
    run = await started(world, 3, min_group_size=2)
    loner, *pair = run.live
    world.network.partition([loner.machine], [trainer.machine for trainer in pair])
    epoch = run.epoch
    await run.train(80, 200, pair)
    check(loner.version.epoch <= epoch + 1, "a fragment below min_group_size trained on")
    world.network.heal()
    await run.unite(60)
    check(run.forks() == 0, "the run forked")


async def founders_replaced(world):
    run = await started(world, 4)
    for founder in list(run.live):
        epoch = run.epoch
        founder.machine.crash(silently=world.rng.random() < 0.5)
        newcomer = await run.add()
        await run.unite(40)
        check(newcomer.version.epoch > epoch, "training was lost")
    check(run.forks() == 0, "the run forked")


async def three_of_four_killed(world):
    run = await started(world, 4)
    await asyncio.sleep(world.rng.random())
    for trainer in world.rng.sample(run.live, 3):
        trainer.machine.crash()
    await run.train(3, 8)


async def slow_and_frozen(world):
    """One peer computes and sends 50 times slower than the rest. It must be kept, and a frozen one dropped."""
    run = Run(world, shape=(8, 8192), step_seconds=0.2)
    await run.add(3, link={"bandwidth": 1e6})
    await run.unite(20)
    slow = await run.add(link={"bandwidth": 2e4, "delay": 0.25}, step_seconds=10)
    await run.unite(400)
    frozen, start = run.live[0], len(run.ledger.steps)
    await asyncio.sleep(world.rng.uniform(0, 40))
    frozen.machine.freeze()
    await run.train(2, 300, run.live[1:])
    check(
        all(slow.id in members for _, members in list(run.ledger.steps.values())[start:]), "the slow peer was dropped"
    )
    frozen.machine.thaw()
    await run.unite(400)


async def longest_stall(world, fault):
    """Return the two longest of the next epochs, in seconds, after one of four peers meets `fault`."""
    run = await started(world, 4)
    await asyncio.sleep(world.rng.random())
    victim = world.rng.choice(run.live)
    others = [trainer for trainer in run.live if trainer is not victim]
    match fault:
        case "freeze":
            victim.machine.freeze()
        case "kill":
            victim.machine.crash()
        case "leave":
            victim.machine.spawn(victim.leave())
        case "pause":
            victim.is_paused = True
    gaps = []
    for _ in range(6):
        before = world.now()
        await run.train(1, 60, others)
        gaps.append(world.now() - before)
    victim.is_paused = False
    victim.machine.thaw()
    await run.unite(30)
    return sorted(gaps)[-2:]


async def long_download(world, kill_a_donor=False):
    """A joiner whose download lasts many epochs. Return how many, and the bytes that it received."""
    run = await started(world, 3, ballast=12 << 20)
    donors, epoch = run.live, run.epoch
    snapshots = sum(donor.snapshots for donor in donors)
    for donor in donors:
        donor.machine.bandwidth = 6e5
    joiner = await run.add()
    await world.until(lambda: sum(donor.snapshots for donor in donors) > snapshots, 10, "the first snapshot")
    if kill_a_donor:
        await asyncio.sleep(3)
        world.rng.choice(donors).machine.crash()
    await world.until(lambda: joiner.downloads, 60, "the download")
    lasted, received = run.epoch - epoch, joiner.machine.node.host.bytes_received
    await run.unite(20)
    check(joiner.downloads == 1, "the joiner downloaded again, in place of applying kept results")
    return lasted, received


async def snapshot_in_a_round(world):
    """A joiner asks while its donors exchange gradients. Return what they were doing when they copied their state."""
    run = Run(world, shape=(16, 2048), target_batch_size=16)
    await run.add(2, link={"bandwidth": 1e5})
    await run.unite(60)
    activities, donors = [], run.live
    for donor in donors:
        real = donor.learner.snapshot
        donor.learner.snapshot = lambda real=real, d=donor: activities.append(d.roster.status.occupation) or real()
    await world.until(lambda: donors[0].roster.status.occupation == "training", 30, "an epoch's end")
    await world.until(lambda: donors[0].roster.status.occupation == "averaging", 30, "a round")
    joiner = await run.add()
    await world.until(lambda: joiner.downloads, 60, "the download")
    return activities


async def skewed_clocks(world, skew=600):
    """Clocks ten minutes apart that also jump. Return the epochs in a minute."""
    run = Run(world)
    for offset in (0, skew, -skew, 0):
        await run.add(link={"clock_offset": offset})
    await run.unite(20)
    epoch = run.epoch
    for _ in range(6):
        world.rng.choice(run.live).machine.clock_offset += world.rng.choice([-6 * skew, 6 * skew])
        await asyncio.sleep(10)
    await run.add()
    await run.unite(5)
    check(run.forks() == 0, "the run forked")
    return run.epoch - epoch


async def unlike_hardware(world, mode="default", epochs=30):
    """Every update ends in other last bits on each peer, while one joins and one dies. Return the rounds of weights."""
    run = await started(world, 3, **MODES[mode])

    def round_differently(trainer):
        strategy, rng = trainer.learner.strategy, np.random.default_rng(world.rng.getrandbits(32))
        update, trainer.is_damaged = strategy.update, True

        def inexact_update(turn, result):
            update(turn, result)
            for weight in trainer.learner.state.shared_weights.values() if turn or "power" not in mode else ():
                weight.detach().numpy()[:] *= 1 + 2e-16 * rng.integers(-1, 2, weight.shape)

        strategy.update = inexact_update

    for trainer in (founders := run.live):
        round_differently(trainer)
    downloads = [trainer.downloads for trainer in founders]
    await run.train(epochs // 3, 300)
    round_differently(await run.add())
    await run.unite(60)
    await asyncio.sleep(world.rng.uniform(0, 2))
    check(run.forks() == 0, "the run forked")  # Later, the dead peer may end a round by itself.
    world.rng.choice(founders[1:]).machine.crash()
    await run.train(2 * epochs // 3, 300)
    check([trainer.downloads for trainer in founders] == downloads, "rounding was taken for damage")
    check(0 < founders[0].weight_rounds <= 4 + epochs // 100, f"{founders[0].weight_rounds} rounds averaged weights")
    return founders[0].weight_rounds
