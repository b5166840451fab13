"""Simulated trainers: SGD with momentum on a noisy quadratic, under the production epoch logic."""

import asyncio
import hashlib

import numpy as np

from covey.averaging.matchmaking import GroupingOptions
from covey.averaging.member import enlist
from covey.averaging.peer import AveragingPeer, PeerOptions
from covey.averaging.roster import Roster
from covey.averaging.sharing import Snapshot
from covey.net.frames import decode, encode
from covey.optim.epochs import Epochs
from covey.optim.progress import Progress, Stamp
from covey.optim.roles import EpochOptions
from tests.simulation.averagers import Vector
from tests.simulation.loop import check

BATCH_SIZE, TARGET_BATCH_SIZE = 8, 64


class Ledger:
    """The oracle for promise 3. It sees every batch, and works out each step as one machine would."""

    def __init__(self):
        self.states = {}
        self.offers = {}
        self.steps = {}  # For each history: the one before it, and who contributed.

    def check_state(self, trainer):
        known = self.states.setdefault(trainer.stamp.history, trainer.state.tobytes())
        check(known == trainer.state.tobytes(), f"{trainer} shares a history with others, but not their state")

    def check_gradient(self, trainer, outcome, gradient):
        history, members = trainer.stamp.history, [seat.member.id for seat in outcome.seats]
        batches = [b for id_, n in zip(members, outcome.weights, strict=True) for b in self.offers[id_, history, n]]
        check(
            np.allclose(gradient, np.mean(batches, axis=0), atol=1e-12),
            f"{trainer} did not step on the counted batches",
        )
        self.steps[trainer.stamp.after(outcome).history] = (history, members)


class Trainer:
    """A `Trainee`, and the training loop around it."""

    def __init__(self, world, machine, ledger, *, shape, step_seconds, ballast):
        self.world, self.machine, self.ledger, self.step_seconds = world, machine, ledger, step_seconds
        self.noise = np.random.default_rng(machine.rng.getrandbits(32))
        self.state = np.stack([self.noise.normal(size=shape), np.zeros(shape)])  # Weights, and their momentum.
        self.gradient = Vector(np.zeros(shape))
        self.stamp = Stamp()
        self.downloads = self.replays = self.snapshots = 0
        self.is_paused = self.poisons_next_batch = False
        self._ballast = ballast  # Makes the state as much larger than a gradient as a test wants.
        self._batch, self._batches = None, []

    def __repr__(self):
        return self.machine.name

    @classmethod
    async def start(cls, world, machine, ledger, *, shape=(2, 4), step_seconds=0.25, ballast=0, **grouping):
        self = cls(world, machine, ledger, shape=shape, step_seconds=step_seconds, ballast=ballast)
        node, host = machine.node, machine.node.host

        async def on_loop(work):
            return await work()

        async def start():
            me = enlist(host, "run", client_mode=None)
            self.id, self.roster = me.id, Roster(node, "run_progress", me, (), Progress())
            options = EpochOptions(
                run_id="run",
                target_batch_size=TARGET_BATCH_SIZE,
                averaging_timeout=60,
                load_state_timeout=600,
                state_bytes=ballast,
            )
            self.epochs = Epochs(host, self.roster, self, options, on_loop)
            peer_options = PeerOptions(grouping=GroupingOptions(**{"min_size": 1, "window": 15} | grouping))
            self.peer = AveragingPeer(node, "run_gradients", me, (), peer_options)
            await self.epochs.join(hashlib.blake2b(self.state.tobytes(), digest_size=16).digest())

        await machine.spawn(start())
        self.task = machine.spawn(self._train())
        world.on_exit(machine, self.leave)
        return self

    async def leave(self):
        if not self.task.cancelled():
            self.task.cancel()
            await asyncio.wait([self.task])
            await self.epochs.aclose()
            self.roster.close()
            await self.peer.aclose(5)
            check(
                self.task.cancelled() or self.machine.is_dead,
                f"{self} stopped: {self.task.cancelled() or self.task.exception()!r}",
            )

    async def _train(self):
        while not self.machine.is_dead:
            self._batch = self.state[0] + self.noise.normal(size=self.state[0].shape), self.state[0].tobytes()
            if self.poisons_next_batch:
                self._batch[0][-1, -1], self.poisons_next_batch = np.nan, False
            await asyncio.sleep(self.step_seconds * self.machine.rng.uniform(0.9, 1.1))
            if not self.is_paused:
                await self.epochs.step(BATCH_SIZE, BATCH_SIZE / self.step_seconds)

    def accumulate(self, batch_size):
        gradient, computed_at = self._batch
        check(computed_at == self.state[0].tobytes(), f"{self} counted a gradient of other weights")
        self._batches.append(gradient)

    def discard(self):
        self._batches = []

    def set_aside(self):
        self.gradient.values[:] = np.mean(self._batches, axis=0)
        self.ledger.offers[self.id, self.stamp.history, len(self._batches) * BATCH_SIZE] = list(self._batches)

    def contribute(self, stamp):
        pass

    async def visit(self, buckets):
        self.peer.matchmaker.visit(buckets)

    async def exchange(self, step, stamp):
        return await self.peer.average(step, self.gradient)

    async def adopt(self, outcome, stamp):
        self.replays += 1
        await self.gradient.apply(outcome, lambda: None)

    def update(self, outcome, stamp, after):
        self.ledger.check_gradient(self, outcome, self.gradient.values)
        self.state[1] = 0.5 * self.state[1] + self.gradient.values
        self.state[0] -= 0.1 * self.state[1]

    def present(self):
        return False  # Simulated hardware is all alike, so there is never any drift to average away.

    def recover(self):
        return np.isfinite(self.state).all()

    def restamp(self, stamp):
        self.stamp = stamp
        self.ledger.check_state(self)

    async def snapshot(self):
        self.snapshots += 1
        ballast = [
            memoryview(self.stamp.history + index.to_bytes(4) + bytes(1 << 18)) for index in range(self._ballast >> 18)
        ]
        return Snapshot.of(encode(self.stamp), [memoryview(self.state.tobytes()), *ballast])

    def load(self, snapshot, instead_of):
        stamp = decode(snapshot.header, Stamp)
        if not stamp.outranks(instead_of):
            return None
        self.downloads += 1
        self.state = np.frombuffer(snapshot.chunks[0]).reshape(self.state.shape).copy()
        return stamp
