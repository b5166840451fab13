"""Simulated trainers: SGD with momentum on a noisy quadratic, under the production epoch logic."""

import asyncio
import hashlib

import numpy as np

from covey.averaging.grouping.matchmaking import GroupingOptions
from covey.averaging.membership.member import enlist
from covey.averaging.membership.roster import Roster
from covey.averaging.peer import AveragingPeer, PeerOptions
from covey.averaging.state.transfer import Snapshot
from covey.errors import OriginError
from covey.net.frames import decode, encode
from covey.optim.damage import SKETCH_LENGTH, Sketch
from covey.optim.epochs import Epochs
from covey.optim.progress import Progress, Stamp
from covey.optim.roles import EpochOptions
from covey.optim.rotation import most_companions
from covey.optim.screening import Measures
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
        self.batch_size, self.loss_scale = mode.pop("batch_size", BATCH_SIZE), 1.0
        start = mode.pop("start", None)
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
        self.state[0] = self.state[0] if start is None else start
        self.model = self.state[0].copy()
        self.saved, self.error = [], None  # The stamps of the states that it gave up, and why it had to leave.
        self._last_common = self._last_weights = self.model.copy()
        self.last_open_stamp, self.is_damaged = None, False
        self._source, self.orders = None, []  # What it is to do before its next batch.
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
            while self.orders:
                await self.orders.pop(0)()
            self._batch = (
                self.loss_scale * (self.model + self.noise.normal(size=self.model.shape)),
                self.model.tobytes(),
            )
            if self.poisons_next_batch:
                self._batch[0][-1, -1], self.poisons_next_batch = np.nan, False
            seconds = self.step_seconds * self.machine.rng.uniform(0.9, 1.1)
            await asyncio.sleep(seconds)
            self.computing_seconds += seconds
            try:
                if not self.is_paused:
                    await self.epochs.step(self.batch_size, self.batch_size / self.step_seconds)
            except OriginError as error:
                self.error = error
                self.machine.crash()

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
        self.ledger.note_offer(self, stamp, len(self._aside) * self.batch_size, list(self._aside), rows)
        return Measures(float(np.linalg.norm(np.mean(self._rows, axis=0))))

    async def visit(self, buckets):
        self.peer.matchmaker.visit(buckets)

    async def exchange(self, step, stamp):
        step.gather = _digest(self.state[0])
        return await self.peer.average(step, self.gradient)

    async def adopt(self, outcome, stamp):
        self.replays += 1
        await self.gradient.apply(outcome, lambda: None)

    def update(self, outcome, stamp, after, fault):
        check(stamp == self.stamp, f"{self} applied a result to another state than it follows")
        self.ledger.check_round(self, outcome, stamp, after)
        self.state[1] = MOMENTUM * self.state[1] + self.gradient.values / (1 + stamp.phase)
        if not after.phase:
            self.state[0] -= (0.5 if self.options.takes_local_steps else LEARNING_RATE) * self.state[1]
        self._has_drifted = len({seat.gather for seat in outcome.seats if not seat.auxiliary}) > 1
        if not after.phase:
            self._last_common = self._last_common if self._has_drifted else self._last_weights
            self._last_weights = self.state[0].copy()
        self.stamp = after

    def reject(self, fault):
        self.model = self.state[0].copy()

    def present(self):
        self.model = self.state[0].copy()
        return self._has_drifted

    def offer_weights(self):
        self._weights.values[:] = weights = self.state[0]
        moved = np.linalg.norm(weights - self._last_common) / np.linalg.norm(weights)
        return Sketch(tuple(np.resize(weights, SKETCH_LENGTH).tolist()), 1e-4, float(moved))

    async def average_weights(self, step):
        self.ledger.note_weights(self, step.tag, self._weights.values)
        self._averaged = step.tag, await self.peer.average(step, self._weights), self.stamp
        return self._averaged[1]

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

    def save_abandoned(self):
        self.saved.append(self.stamp)
        return "a file"

    def snapshot_bytes(self):
        return self.state.nbytes + self.options.state_bytes

    def restamp(self, stamp):
        if stamp.revision > self.stamp.revision and stamp.origin == self.stamp.origin and self._source is None:
            self.ledger.inherit(stamp, self.stamp)
        if self._source:
            self.ledger.inherit(stamp, self._source, is_stored=True)
        self.stamp, self._source = stamp, None
        self.ledger.check_state(self)
        self.last_open_stamp = None if stamp.is_final else stamp

    def checkpoint(self):
        return self.state.copy(), self.stamp, self.epochs.provenance(self.stamp)

    async def restore(self, checkpoint, *, rolls_back=False):
        """Between two batches."""
        state, stamp, provenance = checkpoint
        await self.epochs.abandon()
        generation = stamp.generation
        if rolls_back:
            generation = max(each.generation for each in (stamp, *self.epochs.company.stamps())) + 1
            self.epochs.save_before_rollback()
        self.state, self.model, self._source = state.copy(), state[0].copy(), stamp
        await self.epochs.restore(stamp.epoch, _digest(state), provenance, generation, imposes=rolls_back)

    async def snapshot(self):
        self.snapshots += 1
        pieces = range(self.options.state_bytes >> 18)
        ballast = [memoryview(self.stamp.history + index.to_bytes(4) + bytes(1 << 18)) for index in pieces]
        return Snapshot.of(encode(self.stamp), [memoryview(self.state.tobytes()), *ballast])

    def load(self, snapshot, instead_of):
        stamp = decode(snapshot.header, Stamp)
        if not stamp.may_replace(instead_of):
            return None
        self.downloads += 1
        self.ledger.check_healing(self, instead_of, stamp)
        self.state = np.frombuffer(snapshot.chunks[0]).reshape(self.state.shape).copy()
        self.model = self.state[0].copy()
        return stamp


def _digest(values):
    return hashlib.blake2b(values.tobytes(), digest_size=16).digest()
