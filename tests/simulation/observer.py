"""The product's learner, which also shows the ledger all that goes into its state and comes out of it."""

from typing import NamedTuple

import numpy as np

from covey.net.frames import encode
from covey.optim.strategies import AverageGradients
from covey.optim.training.learner import TorchLearner
from tests.simulation.ledger import INNER_RATE, LEARNING_RATE, Offer
from tests.simulation.loop import check
from tests.simulation.threads import sleep

UPDATE_SECONDS = 0.2  # Of a delayed update.


class Batch(NamedTuple):
    name: tuple
    size: int
    gradient: np.ndarray  # Flat, as are all weights here.
    computed_at: bytes  # The model's weights.


def flat(tensors):
    return np.concatenate([tensor.detach().numpy() for tensor in tensors], axis=None)


class Watched:
    """A `Source` that says which group reads it, and keeps the last result that it has taken."""

    def __init__(self, source, on_read):
        self._source, self._on_read, self.outcome = source, on_read, None

    def __getattr__(self, name):
        return getattr(self._source, name)

    def workload(self, group):
        workload = self._source.workload(group)
        return _WatchedWorkload(workload, self, lambda: self._on_read(group))


class _WatchedWorkload:
    def __init__(self, workload, source, on_read):
        self._workload, self._source, self._on_read = workload, source, on_read

    def __getattr__(self, name):
        return getattr(self._workload, name)

    def read(self, index, weight):
        self._on_read()
        return self._workload.read(index, weight)

    async def apply(self, outcome, commit):
        await self._workload.apply(outcome, commit)
        self._source.outcome = outcome


class ObservedLearner(TorchLearner):
    """It keeps its own account of the trainer's batches, and takes nothing on trust that arithmetic can tell."""

    def __init__(self, config, spec, trainer):
        super().__init__(config, spec)
        self._trainer, self._ledger = trainer, trainer.ledger
        self.batch, self.accumulated, self.aside = None, [], []
        self.loading = None  # The version in the checkpoint that is being loaded.
        self._loaded = self._offer = self._averaging = None

    @property
    def _mode(self):
        return self.config.mode

    @property
    def weights(self):
        """The shared ones, which a model that holds a prediction lacks."""
        is_predicted = self._prediction and self._prediction._is_made
        return flat((self.agreed.weights if is_predicted else self.state.shared_weights).values())

    def rate_in(self, epoch):
        """By the log, and not by the optimizer."""
        changes = [
            change for change in (*self.amendments.log.applied, *self.amendments.log.pending) if change.epoch <= epoch
        ]
        rates = [each.value for change in changes for each in change.settings if each.name == "lr"]
        return rates[-1] if rates else INNER_RATE if self._mode.takes_local_steps else LEARNING_RATE

    @property
    def momentum(self):
        """Of an optimizer that all peers step alike."""
        statistics = [self.state.optimizer.state.get(weight, {}) for weight in self.state.trained.values()]
        buffers = [own["momentum_buffer"] for own in statistics if "momentum_buffer" in own]
        return flat(buffers) if buffers else np.zeros(0)

    def shared_state(self):
        return self._averaged_state().tobytes() + self.momentum.tobytes() + encode(self.amendments.log.applied)

    def accumulate(self, batch_size):
        trainer, before = self._trainer, self._trainer.model.copy()
        check(self.batch.computed_at == before.tobytes(), f"{trainer} counted a gradient of other weights")
        super().accumulate(batch_size)
        trainer.batches += 1
        self.accumulated.append(self.batch)
        if self._mode.takes_local_steps:
            self._ledger.check_local_step(trainer, before, self.batch.gradient, self.rate_in(self.version.epoch))

    def discard(self):
        super().discard()
        self.accumulated = []

    def set_aside(self):
        if not self.accumulated:
            is_ending = self._trainer.peer.participant.termination.is_due and self.has_unshared_epochs(self.version)
            check(is_ending, f"{self._trainer} closed an epoch without a batch")
            self.accumulated = [Batch((self._trainer.machine.name, self.version.key), 1, None, None)]
        self.aside = list(self.accumulated)
        super().set_aside()

    def contribute(self, version, is_alone):
        measures = super().contribute(version, is_alone=is_alone)
        if self._mode.takes_local_steps:
            update = self.weights - self._trainer.model
        else:
            update = sum(batch.size * batch.gradient for batch in self.aside) / sum(batch.size for batch in self.aside)
        parts = self._trainer.split(update)
        # Only the strategy knows its factors and its encoded bytes.
        values = {
            name: parts[name] if name in parts and parts[name].shape == tensor.shape else tensor.numpy().copy()
            for name, tensor in self._exchange(version).tensors.items()
        }
        self._offer = Offer(version.key, {batch.name: batch.size for batch in self.aside}, values)
        return measures

    def source(self, version):
        return Watched(super().source(version), lambda group: self._note(group, self._offer))

    def update(self, update):
        is_delayed = self._mode.delays_update and not (update.is_replayed or update.after.phase)
        if is_delayed:
            sleep(UPDATE_SECONDS / 2)
        self._check_lock_is_free()
        self._apply(update)
        if is_delayed:
            sleep(UPDATE_SECONDS / 2)

    def set_version(self, version):
        is_revised = version.revision > self.version.revision and version.origin == self.version.origin
        if self._loaded:
            self._ledger.inherit(version, self._loaded, is_stored=True)
        elif is_revised or (version.is_final and not self.version.is_final):
            self._ledger.inherit(version, self.version)
        super().set_version(version)
        self._loaded = None
        self._ledger.check_state(self._trainer)

    def start_over(self):
        super().start_over()
        self._loaded, self.loading = self.loading, None

    def offer_weights(self):
        source, sketch = super().offer_weights()
        offer = Offer(self.version.key, {}, {"state": self._averaged_state()})
        self._averaging = Watched(source, lambda group: self._note(group, offer)), self.version
        return self._averaging[0], sketch

    def take_weights(self):
        trainer, (source, version) = self._trainer, self._averaging
        check(version == self.version, f"{trainer} took averaged weights of another epoch")
        super().take_weights()
        trainer.weight_rounds += 1
        self._ledger.check_average(trainer, source.outcome, self._averaged_state())

    def snapshot(self):
        self._check_lock_is_free()
        self._trainer.snapshots += 1
        return super().snapshot()

    def load(self, snapshot, instead_of, max_bytes):
        if version := super().load(snapshot, instead_of, max_bytes):
            self._trainer.downloads += 1
            self._ledger.check_healing(self._trainer, instead_of, version)
        return version

    def _apply(self, update):
        trainer, (outcome, before, after, _, is_replayed, _) = self._trainer, update
        check(before == self.version, f"{trainer} applied a result to another state than it follows")
        trainer.replays += is_replayed
        exchange = self._exchange(before)
        if exchange.gather:
            self._ledger.check_gathered(trainer, outcome, self.source(before).gathered["gradient"])
        else:
            mean = self._ledger.check_mean(trainer, outcome, exchange.tensors)
        self._ledger.note_round(trainer, outcome, before, after)
        if isinstance(self.strategy, AverageGradients):
            weights, momentum = self.weights, self.momentum
            super().update(update)
            gradient = np.concatenate(list(mean.values()), axis=None)
            self._ledger.check_step(trainer, weights, momentum, gradient, self.rate_in(before.epoch))
        else:
            super().update(update)

    def _note(self, group, offer):
        self._ledger.note_offer(self._trainer, group, offer)

    def _exchange(self, version):
        return self._exchanges.exchanges[self._exchanges.turn(version)]

    def _averaged_state(self):
        return flat([*self.state.shared_weights.values(), *self.state.strategy_state.values()])

    def _check_lock_is_free(self):
        """All greenlets count as one thread, so the lock would not keep them apart."""
        check(not self._lock._is_owned(), f"{self._trainer} waits for the loop while it holds its state's lock")
