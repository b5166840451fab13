"""The oracle for promise 3. It sees every batch, and works out each round as one machine would."""

import collections
import dataclasses

import numpy as np

from tests.simulation.loop import check


@dataclasses.dataclass
class Round:
    epoch: int  # The one that it belongs to.
    members: list
    samples: float
    ended_at: float


class Ledger:
    def __init__(self):
        self.has_rotated = False  # From then on, a history no longer names one state.
        self.steps = {}  # For each history: the one before it, and who contributed.
        self.rounds = {}  # The last round of each epoch, in each group.
        self._states, self._offers, self._weights, self._averages = {}, {}, {}, {}
        self._counted = collections.defaultdict(dict)  # For each batch: the epochs that counted it, by their results.

    def check_state(self, trainer):
        if not self.has_rotated and trainer.stamp.history:
            known = self._states.setdefault(trainer.stamp.history, trainer.state.tobytes())
            check(known == trainer.state.tobytes(), f"{trainer} shares a history with others, but not their state")

    def note_offer(self, trainer, stamp, samples, batches, rows):
        """`rows` are what the peer wants averaged: one for each of its batches, or one for them all."""
        self._offers[trainer.id, stamp.key, samples] = batches, rows

    def check_round(self, trainer, outcome, stamp, after):
        counted = [(s.member.id, n) for s, n in zip(outcome.seats, outcome.weights, strict=True) if not s.auxiliary]
        offers = [self._offers[id_, stamp.key, samples] for id_, samples in counted]
        means = [np.mean(rows, axis=0) for _, rows in offers]
        mean = np.average(means, axis=0, weights=[samples for _, samples in counted])
        check(np.allclose(trainer.gradient.values, mean, atol=1e-12), f"{trainer} did not step on the counted batches")
        members, name = [id_ for id_, _ in counted], (outcome.group.round_id, outcome.view)
        if after.history == stamp.history:
            self.has_rotated = True
        else:
            self.steps[after.history] = (stamp.history, members)
        if not after.phase and name not in self.rounds:
            self.rounds[name] = Round(stamp.epoch, members, sum(outcome.weights), trainer.world.now())
            for batch in (batch for batches, _ in offers for batch in batches):
                self._count(batch, stamp, after)

    def note_weights(self, trainer, tag, weights):
        self._weights[trainer.id, tag] = weights.copy()

    def check_average(self, trainer, tag, outcome, weights):
        mean = np.mean([self._weights[seat.member.id, tag] for seat in outcome.seats], axis=0)
        check(np.allclose(weights, mean, atol=1e-12), f"{trainer} does not hold the mean of its group's weights")
        known = self._averages.setdefault((outcome.group.round_id, outcome.view), weights.tobytes())
        check(known == weights.tobytes(), f"{trainer} ends the epoch with other weights than its group")

    def _count(self, batch, stamp, after):
        earlier, history = self._counted[batch], stamp.history
        while earlier and history:
            check(earlier.get(history, stamp.epoch) == stamp.epoch, f"batch {batch} counted in two epochs")
            history, _ = self.steps.get(history, (None, None))
        earlier[after.history] = stamp.epoch
