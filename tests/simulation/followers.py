"""Simulated followers and workers. The trainers stand in for a run, with a table of the weights of each version."""

import asyncio
import collections
import contextlib
import itertools
from unittest import mock

import numpy as np

from covey.errors import CoveyError
from covey.follow.inbox import Inbox
from covey.follow.messages import Edition
from covey.follow.outbox import Outbox
from covey.follow.publisher import Publisher
from covey.follow.rollouts import Item
from covey.follow.series import Copy
from covey.follow.subscriber import Subscriber
from covey.net.links.admission import Gate
from covey.run.background.control import ControlServer
from covey.run.background.discovery import join_roster
from covey.run.config import RunConfig
from covey.run.membership import Membership
from covey.run.version import Version
from tests.simulation.loop import check

BLOCK_BYTES = 4096


class PlainGate(Gate):
    """It believes what peers say of their rights, which spares the simulation the signatures."""

    scheme = "secret"

    def __init__(self, *, only_follows=False):
        self.only_follows = only_follows

    def prove(self, binding):
        return bytes(self.only_follows)

    def objection(self, peer_id, proof, binding):
        return None

    def is_a_followers(self, proof):
        return bool(proof)


class Party:
    """A program on a machine, which holds `resources` until it stops."""

    def __init__(self, world, machine):
        self.world, self.machine, self.resources, self.tasks = world, machine, contextlib.AsyncExitStack(), []
        world.on_exit(machine, self.stop)

    def spawn(self, work):
        self.tasks.append(self.machine.spawn(work))

    async def stop(self):
        for task in self.tasks:
            task.cancel()
        outcomes = await asyncio.gather(*self.tasks, return_exceptions=True)
        await self.resources.aclose()
        for outcome in outcomes:
            if isinstance(outcome, Exception) and not (self.machine.is_dead and isinstance(outcome, CoveyError)):
                raise outcome

    async def retire(self):
        """A dead one's code would run on, and take the simulation's time."""
        await self.stop()
        await self.machine.node.shutdown()

    def kill(self, *, silently=False):
        self.machine.crash(silently=silently)
        for task in self.tasks:
            task.cancel()


class Trainer(Party):
    async def start(self, run):
        node, config = self.machine.node, RunConfig(run_id="run", target_batch_size=1)
        roster = await join_roster(node, "run", self.resources, None)
        self.membership = Membership(roster, config, self.world.now)
        self.membership.publish(version=run.version)

        def take(edition):
            version = self.membership.version
            return Copy(version, b"", memoryview(run.weights[version.history]))

        self.publisher, self.inbox = Publisher(node.host, self.membership, take), Inbox(node, self.membership, 2, 8)
        for part in (ControlServer(node, roster, config), self.publisher, self.inbox):
            self.resources.push_async_callback(part.aclose)
        return self


class Follower(Party):
    """It checks every copy that it is lent, as a program would take it."""

    version = release = None

    async def start(self, run, prefetches, pause):
        self.subscriber = Subscriber(self.machine.node, "run", Edition(), None, 100)
        self.resources.push_async_callback(self.subscriber.aclose)
        self.spawn(self._keep_syncing(run, prefetches, pause))
        return self

    async def _keep_syncing(self, run, prefetches, pause):
        subscriber = self.subscriber
        await subscriber.find(0)
        await subscriber.start(prefetches=prefetches)
        while not (self.version and self.version.is_final):
            if prefetches and self.version:
                release = await subscriber.borrow_if_whole(self.release)
            else:
                release = await subscriber.borrow(await subscriber.find(0))
            self.release = release or self.release
            if release and release.version != self.version:
                self.version = release.version
                is_right = subscriber.copy[0].buffer == run.weights[self.version.history]
                check(is_right, f"{self.machine} has weights that the run never had")
            await subscriber.give_back()
            await asyncio.sleep(pause)


class Run:
    def __init__(self, world, blocks):
        self.world, self.trainers, self.followers = world, [], []
        self._rng = np.random.default_rng(world.rng.getrandbits(32))
        self.version = Version(0, b"start", arrival=0, origin=b"origin")
        self.weights = {self.version.history: self._rng.bytes(blocks * BLOCK_BYTES)}

    @classmethod
    @contextlib.asynccontextmanager
    async def of(cls, world, trainers, blocks=8, **link):
        run = cls(world, blocks)
        run.doors = [await world.add_node(gate=PlainGate())]
        for _ in range(trainers):
            machine = await world.add_node(run.doors, gate=PlainGate(), **link)
            run.trainers.append(await machine.spawn(Trainer(world, machine).start(run)))
        with mock.patch("covey.follow.blocks.LEAST_BLOCK_BYTES", BLOCK_BYTES):
            yield run

    def step(self, share=0.01, **changes):
        """That share of the weights changes."""
        words = np.frombuffer(self.weights[self.version.history], np.uint16)
        fields = {"epoch": self.version.epoch + 1, "generation": self.version.generation, "origin": b"origin"}
        fields |= changes
        self.version = Version(history=self._rng.bytes(8), samples=fields["epoch"], **fields)
        self.weights[self.version.history] = bytes(words + (self._rng.random(len(words)) < share).astype(np.uint16))
        for trainer in self.trainers:
            self.world.network.loop.call_soon(
                lambda trainer=trainer, version=self.version: trainer.membership.publish(version=version),
                context=trainer.machine.context,
            )

    async def add_follower(self, *, prefetches=True, pause=0.5, only_follows=True, **link):
        machine = await self.world.add_node(self.doors, gate=PlainGate(only_follows=only_follows), **link)
        self.followers.append(await machine.spawn(Follower(self.world, machine).start(self, prefetches, pause)))
        return self.followers[-1]

    def lags(self):
        return [self.version.epoch - each.version.epoch if each.version else np.inf for each in self.followers]

    def check_programs(self):
        for task in itertools.chain(*(each.tasks for each in self.followers)):
            if task.done():
                task.result()


async def followers_under_faults(world):
    """Whatever happens to the followers, to their links and to all trainers but one, those that live get the end."""
    rng, network = world.rng, world.network
    network.jitter = rng.choice([0.1, 1])
    async with Run.of(world, 2) as run:

        def add():
            link = {"bandwidth": rng.choice([2e4, 1e6, 1e8]), "delay": rng.choice([0.001, 0.05])}
            return run.add_follower(prefetches=rng.random() < 0.7, client_mode=rng.random() < 0.2, **link)

        for _ in range(rng.randint(1, 7)):
            await add()
        for _ in range(rng.randint(5, 20)):
            await asyncio.sleep(rng.choice([0.05, 0.5, 2]))
            back = {"epoch": run.version.epoch // 2, "generation": run.version.generation + 1}
            run.step(rng.choice([0.01, 0.01, 1]), **back if rng.random() < 0.1 else {})
            parties = rng.choice([run.followers, run.followers, run.trainers])
            victim, other = rng.choice(parties), rng.choice(run.followers + run.trainers)
            match rng.choice(["join", "kill", "freeze", "cut", "reset", *["nothing"] * 5]):
                case "join":
                    await add()
                case "kill" if len(parties) > 1:
                    victim.kill(silently=rng.random() < 0.5)
                    parties.remove(victim)
                case "freeze":
                    victim.machine.freeze()
                    network.loop.call_later(rng.choice([1, 10]), victim.machine.thaw)
                case "cut":
                    network.cut(victim.machine, other.machine)
                    network.loop.call_later(rng.choice([1, 10]), network.heal)
                case "reset":
                    network.reset(victim.machine, other.machine)
        run.step(is_final=True)
        await world.until(
            lambda: run.check_programs() or all(f.version == run.version for f in run.followers), 90, "the end"
        )


async def spreading(world, followers=8, slow=0):
    """All weights change. Return the fast followers' time and the trainer's bytes, in those of one copy."""
    async with Run.of(world, 1, blocks=160, bandwidth=4e5) as run:
        for number in range(followers):
            await run.add_follower(bandwidth=2e4 if number < slow else 4e5, pause=0.02)
        await world.until(lambda: not any(run.lags()), 200, "the start")
        host, nbytes = run.trainers[0].machine.node.host, 160 * BLOCK_BYTES
        started, sent = world.now(), host.bytes_sent
        run.step(1)
        await world.until(lambda: not any(run.lags()[slow:]), 100, "the release")
        return round((world.now() - started) / (nbytes / 4e5), 2), round((host.bytes_sent - sent) / nbytes, 2)


async def a_follower_slower_than_the_run(world):
    """A snapshot takes it 30 epochs. Return the epochs that it has had, and the lag of a fast one."""
    async with Run.of(world, 1) as run:
        slow, epochs = await run.add_follower(bandwidth=5e3), set()
        await run.add_follower(pause=0.05)
        for _ in range(150):
            run.step(1)
            await asyncio.sleep(0.2)
            epochs |= {slow.version.epoch} if slow.version else set()
        return sorted(epochs), run.lags()[1]


async def a_restart(world, prefetches, seconds, **start):
    """All trainers have this state for a while, in place of epoch 50. Return the epochs that a follower has had."""
    async with Run.of(world, 1) as run:
        follower, epochs = await run.add_follower(prefetches=prefetches, pause=2), []
        for changes, wait in [({"epoch": 50}, 5), (start, seconds), ({"epoch": 51}, 15)]:
            run.step(1, **changes)
            await asyncio.sleep(wait)
            run.check_programs()
            epochs.append(follower.version.epoch)
        return epochs


async def many_followers(world, size=1000, epochs=10, seconds=5.0):
    """A tenth is replaced in each epoch, and half of those vanish silently.

    Return the least share that was within two epochs, among those that had been there for one; and the trainer's bytes.
    """
    rng, shares = world.rng, []
    async with Run.of(world, 2) as run:

        async def add(wait):
            await asyncio.sleep(wait)
            await run.add_follower(delay=rng.uniform(0.005, 0.05), bandwidth=1e6, pause=seconds / 5)

        await asyncio.gather(*(add(rng.uniform(0, 4 * seconds)) for _ in range(size)))
        await world.until(lambda: not any(run.lags()), 100, "the start")
        sent = sum(trainer.machine.node.host.bytes_sent for trainer in run.trainers)
        for _ in range(epochs):
            run.step()
            for victim in rng.sample(run.followers, size // 10):
                victim.kill(silently=rng.random() < 0.5)
                run.followers.remove(victim)
                world.network.loop.call_soon(victim.machine.spawn, victim.retire())
            await asyncio.gather(asyncio.sleep(seconds), *(add(rng.uniform(0, seconds / 2)) for _ in range(size // 10)))
            run.check_programs()
            shares.append(np.mean(np.array(run.lags()[: -size // 10]) <= 2))
        sent = sum(trainer.machine.node.host.bytes_sent for trainer in run.trainers) - sent
        return float(min(shares)), dict(collections.Counter(run.lags())), sent // epochs


async def rollouts_under_faults(world):
    """No item is taken twice. Return how many were lost, which takes a fault during a claim."""
    rng, network = world.rng, world.network
    async with Run.of(world, 3, delay=rng.choice([0.001, 0.05])) as run:
        taken, put, workers = collections.Counter(), collections.defaultdict(list), []

        async def work(worker, pause):
            outbox = Outbox(worker.machine.node, "run", rng.randbytes(8), 6)
            worker.resources.push_async_callback(outbox.aclose, 0)
            for number in range(40):
                await outbox.put(Item(0, 0, 0, name := f"{worker.machine} {number}".encode(), []), lambda: True)
                put[worker].append(name)
                await asyncio.sleep(pause)

        async def consume(trainer, pause):
            while True:
                if found := await trainer.inbox.take(1):
                    taken[found[0].header] += 1
                    check(taken[found[0].header] == 1, f"{found[0].header} was taken twice")
                await asyncio.sleep(pause)

        for trainer in run.trainers:
            trainer.spawn(trainer.inbox.keep_listed())
            trainer.spawn(consume(trainer, rng.choice([0.001, 0.1, 1])))
        for _ in range(3):
            machine = await world.add_node(run.doors, gate=PlainGate(only_follows=True), client_mode=rng.random() < 0.5)
            workers.append(worker := Party(world, machine))
            worker.spawn(work(worker, rng.choice([0, 0.1])))
        faults = rng.randint(0, 4)
        for _ in range(faults):
            await asyncio.sleep(rng.uniform(0, 2))
            trainer, worker = rng.choice(run.trainers), rng.choice(workers)
            match rng.choice(["kill", "freeze", "cut", "reset"]):
                case "kill" if len(run.trainers) > 1:
                    trainer.kill(silently=rng.random() < 0.5)
                    run.trainers.remove(trainer)
                case "freeze":
                    (machine := rng.choice([trainer, worker]).machine).freeze()
                    network.loop.call_later(rng.choice([1, 10]), machine.thaw)
                case "cut":
                    network.cut(*rng.sample([trainer.machine, worker.machine], 2))
                    network.loop.call_later(rng.choice([1, 10]), network.heal)
                case "reset":
                    network.reset(trainer.machine, worker.machine)
        await world.within(200, [task for worker in workers for task in worker.tasks], "the workers")
        await asyncio.sleep(40)
        lost = sum(name not in taken for names in put.values() for name in names)
        check(lost <= 5 * faults, f"{lost} items were lost in {faults} faults")
        return lost
