"""Simulated trainers: the product's `Peer`, learner and strategies, with SGD on a noisy quadratic."""

import asyncio
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from covey.checkpoint.format import read
from covey.errors import CoveyError, OriginError
from covey.optim.config import configure
from covey.optim.guard import Guard
from covey.optim.peer import Peer
from covey.optim.training.state import ModelSpec
from covey.run.version import Version
from tests.simulation.ledger import INNER_RATE, LEARNING_RATE, MOMENTUM
from tests.simulation.loop import check
from tests.simulation.observer import Batch, ObservedLearner, flat
from tests.simulation.threads import VirtualLoopThread, block_on, in_thread, sleep

BATCH_SIZE, TARGET_BATCH_SIZE = 8, 64
WINDOW_SECONDS = 15


class Checkpoint(NamedTuple):
    path: Path
    version: Version
    batches: list  # Those of its local steps that no round has counted.


class _ObservedPeer(Peer):
    def __init__(self, thread, config, learner, trainer):
        self._trainer = trainer
        super().__init__(thread, config, learner)

    def _save_abandoned(self):
        trainer, path = self._trainer, super()._save_abandoned()
        if trainer.ledger.names_one_state(trainer):  # Peers of one history share the file.
            weights = flat(read(Path(path))["model"].values())
            check(np.array_equal(weights, trainer.weights), f"{trainer} saved other weights than it gave up")
        trainer.saved.append(trainer.version)
        return path


class Trainer:
    """A program that trains a matrix of this `shape`, and a bias. `settings` are the Optimizer's.

    `strategy` makes one, from any `inner_steps`. `ballast` adds that many bytes to the optimizer's state.
    """

    def __init__(
        self, world, machine, ledger, *, shape=(2, 4), start=None, step_seconds=0.25, ballast=0, strategy=None,
        inner_steps=None, **settings,
    ):  # fmt: skip
        self.world, self.machine, self.ledger, self.step_seconds = world, machine, ledger, step_seconds
        self.batch_size, self.loss_scale = BATCH_SIZE, 1.0
        self.saved, self.error = [], None  # The versions of the states that it gave up, and why it had to leave.
        self.orders = []  # Blocking functions, which it is to call before its next batch.
        self.downloads = self.replays = self.snapshots = self.batches = self.weight_rounds = 0
        self.computing_seconds = 0.0
        self.is_paused = self.poisons_next_batch = self.clips_next_batch = self.is_damaged = False

        settings = {"run_id": "run", "matchmaking_time": WINDOW_SECONDS} | settings
        if not inner_steps:
            settings.setdefault("target_batch_size", TARGET_BATCH_SIZE)
        if strategy:
            settings["strategy"] = strategy(inner_steps) if inner_steps else strategy()
        self.config = configure(settings, can_offload=True, has_narrow_weights=False)

        self._shape, self._noise = shape, np.random.default_rng(machine.rng.getrandbits(32))
        size = math.prod(shape) + shape[0]
        self.model = self._noise.normal(size=size) if start is None else np.full(size, start)  # The weights' memory.
        self._module = torch.nn.ParameterDict({n: torch.from_numpy(part) for n, part in self.split(self.model).items()})
        self.learner = ObservedLearner(self.config, ModelSpec(self._make_optimizer, model=self._module), self)
        if ballast:
            _add_ballast(self.learner.state.optimizer, ballast)

    def __repr__(self):
        return self.machine.name

    @property
    def version(self):
        return self.learner.version

    @property
    def weights(self):
        """The shared ones."""
        return self.learner.weights

    @property
    def is_auxiliary(self):
        return self.config.auxiliary

    def split(self, values):
        """Views of flat values, under the parameters' names."""
        rows = self._shape[0]
        return {"bias": values[:rows], "weight": values[rows:].reshape(self._shape)}

    @classmethod
    async def start(cls, world, machine, ledger, **options):
        self = cls(world, machine, ledger, **options)
        await machine.spawn(in_thread(self._join))
        self.task = machine.spawn(in_thread(self._train))
        world.on_exit(machine, self.leave)
        return self

    async def leave(self):
        """Ctrl-C, and then a shutdown."""
        if self.peer.is_alive():
            self.task.cancel()
            await asyncio.wait([self.task])
            await in_thread(self.peer.shutdown)
            self._guard.close()
            error = None if self.task.cancelled() else self.task.exception()
            if error and not (self.machine.is_dead and isinstance(error, CoveyError)):
                raise error

    def save(self):
        """As an order. It first applies whatever is under way."""
        self.peer.flush()
        path, learner = self.world.new_path(), self.learner
        self.peer.save_checkpoint(path, None, None, frozen=False)
        batches = learner.accumulated + (learner.aside if self.roster.status.has_offered else [])
        return Checkpoint(path, self.version, batches if self.config.mode.takes_local_steps else [])

    def restore(self, checkpoint, *, rolls_back=False):
        """As an order."""
        self.learner.loading = checkpoint.version
        self.peer.load_checkpoint(checkpoint.path, None, {} if rolls_back else None)
        if not rolls_back:
            self.learner.accumulated = list(checkpoint.batches)

    def _make_optimizer(self, parameters):
        if self.config.mode.takes_local_steps:
            return torch.optim.SGD(parameters, INNER_RATE, foreach=False)
        return torch.optim.SGD(parameters, LEARNING_RATE, MOMENTUM, foreach=False)

    def _join(self):
        self.peer = peer = _ObservedPeer(VirtualLoopThread(self.machine.node), self.config, self.learner, self)
        self._guard = Guard(*peer.states, self.learner.strategy, peer.is_alive)
        self.roster = peer.service.membership.roster
        self.id = self.roster.me.id

    def _train(self):
        if self.is_auxiliary:
            block_on(asyncio.Event().wait)
        try:
            while not (self.machine.is_dead or self.peer.participant.termination.is_over):
                if self.orders:
                    with self._guard.calling():
                        self.orders[0]()
                    del self.orders[0]
                    continue
                self._compute_batch()
                if not self.is_paused:
                    with self._guard.calling(is_step=True):
                        self.peer.end_batch(self.batch_size, 1.0)
                        self.peer.step(self.batch_size, 1.0)
        except OriginError as error:
            self.error = error
            self.machine.crash()

    def _compute_batch(self):
        gradient = self.loss_scale * (self.model + self._noise.normal(size=len(self.model)))
        if self.poisons_next_batch:
            gradient[-1], self.poisons_next_batch = np.nan, False
        factor, self.clips_next_batch = 0.5 if self.clips_next_batch else 1, False
        name, model = (self.machine.name, self.batches), self.model.tobytes()
        self.learner.batch = Batch(name, self.batch_size, factor * gradient, model)
        seconds, parts = self.step_seconds * self.machine.rng.uniform(0.9, 1.1), self.split(gradient)
        for index, (name, parameter) in reversed(list(enumerate(self.learner.state.parameters.items()))):
            sleep(seconds / 3)
            parameter.grad = torch.from_numpy(parts[name])
            if self.peer.overlap:
                self.peer.overlap.note_gradient(index)
        sleep(seconds / 3)
        gradient *= factor
        self.computing_seconds += seconds


def _add_ballast(optimizer, nbytes):
    """A statistic of which each step changes every chunk, so that snapshots have no chunk in common."""
    parameter = optimizer.param_groups[0]["params"][0]
    optimizer.state[parameter]["ballast"] = torch.arange(nbytes // 8, dtype=torch.float64)

    def change(*_):
        optimizer.state[parameter]["ballast"][::4096] += 1

    optimizer.register_step_post_hook(change)
