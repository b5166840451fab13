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
from covey.optim.rotation import most_companions
from tests.simulation.averagers import Vector
from tests.simulation.loop import check

BATCH_SIZE, TARGET_BATCH_SIZE = 8, 64
LEARNING_RATE, MOMENTUM, INNER_RATE = 0.1, 0.5, 0.05
WINDOW_SECONDS = 15


async def _on_loop(work):
    return await work()


class Trainer:
    """A `Trainee`, and the training loop around it. `mode` holds fields of `EpochOptions`."""

    def __init__(self, world, machine, ledger, *, shape=(2, 4), step_seconds=0.25, ballast=0, min_size=1, **mode):
        self.world, self.machine, self.ledger, self.step_seconds = world, machine, ledger, step_seconds
        self.is_auxiliary = mode.pop("auxiliary", False)
        self._grouping = GroupingOptions(
            min_size=min_size, window=WINDOW_SECONDS, max_slowdown=mode.pop("max_slowdown", None)
        )
        self.options = EpochOptions(
            **{"target_batch_size": None if mode.get("inner_steps") else TARGET_BATCH_SIZE} | mode,
            run_id="run",
            matchmaking_time=WINDOW_SECONDS,
            averaging_timeout=60,
            load_state_timeout=600,
            state_bytes=ballast,  # Makes the state as much larger than a gradient as a test wants.
        )
        self.noise = np.random.default_rng(machine.rng.getrandbits(32))
        self.state = np.stack([self.noise.normal(size=shape), np.zeros(shape)])  # Shared weights, and their momentum.
        self.model = self.state[0].copy()
        self.gradient, self._weights = Vector(np.zeros(shape)), Vector(np.zeros(shape))
        self.stamp = Stamp()
        self.downloads = self.replays = self.snapshots = self.batches = self.weight_rounds = 0
        self.computing_seconds = 0.0
        self.is_paused = self.poisons_next_batch = self._has_drifted = False
        self._batch, self._accumulated, self._aside, self._rows = None, {}, {}, []
        self._averaged = None

    def __repr__(self):
        return self.machine.name

    @classmethod
    async def start(cls, world, machine, ledger, **options):
        self = cls(world, machine, ledger, **options)
        await machine.spawn(self._join())
        self.task = machine.spawn(asyncio.Event().wait() if self.is_auxiliary else self._train())
        world.on_exit(machine, self.leave)
        return self

    async def _join(self):
        node = self.machine.node
        me = enlist(node.host, "run", client_mode=None)
        self.id = me.id
        self.roster = Roster(node, "run_progress", me, (), Progress(), most_companions(self.options.group_size))
        self.epochs = Epochs(node.host, self.roster, self, self.options, _on_loop)
        options = PeerOptions(grouping=self._grouping, auxiliary=self.is_auxiliary)
        self.peer = AveragingPeer(node, "rounds", me, (), options)
        await self.epochs.join(_digest(self.state), auxiliary=self.is_auxiliary)

    async def leave(self):
        if not self.task.cancelled():
            self.task.cancel()
            await asyncio.wait([self.task])
            await self.epochs.aclose()
            self.roster.close()
            await self.peer.aclose(5)
            if not (self.task.cancelled() or self.machine.is_dead):
                self.task.result()

    async def _train(self):
        while not (self.machine.is_dead or self.epochs.ending.is_over):
            self._batch = self.model + self.noise.normal(size=self.model.shape), self.model.tobytes()
            if self.poisons_next_batch:
                self._batch[0][-1, -1], self.poisons_next_batch = np.nan, False
            seconds = self.step_seconds * self.machine.rng.uniform(0.9, 1.1)
            await asyncio.sleep(seconds)
            self.computing_seconds += seconds
            if not self.is_paused:
                await self.epochs.step(BATCH_SIZE, BATCH_SIZE / self.step_seconds)

    def accumulate(self, batch_size):
        gradient, computed_at = self._batch
        check(computed_at == self.model.tobytes(), f"{self} counted a gradient of other weights")
        self.batches += 1
        self._accumulated[self.machine.name, self.batches] = gradient
        if self.options.takes_local_steps:
            self.model -= INNER_RATE * gradient

    def discard(self):
        self._accumulated = {}

    def set_aside(self):
        check(self._accumulated, f"{self} closed an epoch without a batch")
        self._aside = dict(self._accumulated)
        self._rows = [self.state[0] - self.model] if self.options.takes_local_steps else list(self._aside.values())

    def contribute(self, stamp):
        rows = [row * (1 + stamp.phase) for row in self._rows]  # So that one round cannot pass for another.
        self.gradient.values[:] = np.mean(rows, axis=0)
        self.ledger.note_offer(self, stamp, len(self._aside) * BATCH_SIZE, list(self._aside), rows)

    async def visit(self, buckets):
        self.peer.matchmaker.visit(buckets)

    async def exchange(self, step, stamp):
        step.gather = _digest(self.state[0])
        return await self.peer.average(step, self.gradient)

    async def adopt(self, outcome, stamp):
        self.replays += 1
        await self.gradient.apply(outcome, lambda: None)

    def update(self, outcome, stamp, after):
        check(stamp == self.stamp, f"{self} applied a result to another state than it follows")
        self.ledger.check_round(self, outcome, stamp, after)
        self.state[1] = MOMENTUM * self.state[1] + self.gradient.values / (1 + stamp.phase)
        if not after.phase:
            self.state[0] -= (0.5 if self.options.takes_local_steps else LEARNING_RATE) * self.state[1]
        self._has_drifted = len({seat.gather for seat in outcome.seats if not seat.auxiliary}) > 1
        self.stamp = after

    def present(self):
        self.model = self.state[0].copy()
        return self._has_drifted

    def offer_weights(self):
        self._weights.values[:] = self.state[0]

    async def average_weights(self, step):
        self.ledger.note_weights(self, step.tag, self._weights.values)
        self._averaged = step.tag, await self.peer.average(step, self._weights), self.stamp

    def take_weights(self):
        tag, outcome, stamp = self._averaged
        check(stamp == self.stamp, f"{self} took averaged weights of another epoch")
        self.ledger.check_average(self, tag, outcome, self._weights.values)
        self.weight_rounds += 1
        self.state[0] = self._weights.values
        self.model = self.state[0].copy()

    def recover(self):
        self.model = self.state[0].copy()
        return np.isfinite(self.state).all()

    def conclude(self):
        self.model = self.state[0].copy()
        return _digest(self.state[0])

    def snapshot_bytes(self):
        return self.state.nbytes + self.options.state_bytes

    def restamp(self, stamp):
        self.stamp = stamp
        self.ledger.check_state(self)

    async def snapshot(self):
        self.snapshots += 1
        pieces = range(self.options.state_bytes >> 18)
        ballast = [memoryview(self.stamp.history + index.to_bytes(4) + bytes(1 << 18)) for index in pieces]
        return Snapshot.of(encode(self.stamp), [memoryview(self.state.tobytes()), *ballast])

    def load(self, snapshot, instead_of):
        stamp = decode(snapshot.header, Stamp)
        if not stamp.outranks(instead_of):
            return None
        self.downloads += 1
        self.state = np.frombuffer(snapshot.chunks[0]).reshape(self.state.shape).copy()
        self.model = self.state[0].copy()
        return stamp


def _digest(values):
    return hashlib.blake2b(values.tobytes(), digest_size=16).digest()
