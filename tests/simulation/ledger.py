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
        self.left_out = set()
        self.lineages = {}  # For each state: what lies behind it, as (round, samples) for each epoch since its start.
        self._stored = {}  # For each state: how many of those epochs are in the checkpoint from which it was resumed.
        self._starts = {}  # For each state: the key of the one from which it descends.
        self._states, self._offers, self._weights, self._averages = {}, {}, {}, {}
        self._counted = collections.defaultdict(dict)  # For each batch: the epochs that counted it, by their results.

    def check_state(self, trainer):
        if trainer.stamp.is_final and trainer.last_open_stamp:
            self.inherit(trainer.stamp, trainer.last_open_stamp)
        if not self.has_rotated and trainer.stamp.history and not trainer.is_damaged:
            known = self._states.setdefault(trainer.stamp.history, trainer.state.tobytes())
            check(known == trainer.state.tobytes(), f"{trainer} shares a history with others, but not their state")

    def note_offer(self, trainer, stamp, samples, batches, rows):
        """`rows` are what the peer wants averaged: one for each of its batches, or one for them all."""
        self._offers[trainer.id, stamp.key, samples] = batches, rows

    def check_round(self, trainer, outcome, stamp, after):
        counted = [(seat.member.id, samples) for seat, samples in outcome.contributions if samples]
        self.left_out |= {seat.member.id for seat, samples in outcome.contributions if not samples}
        offers = [self._offers[id_, stamp.key, samples] for id_, samples in counted]
        means = [np.mean(rows, axis=0) for _, rows in offers]
        mean = np.average(means, axis=0, weights=[samples for _, samples in counted])
        check(np.allclose(trainer.gradient.values, mean, atol=1e-12), f"{trainer} did not step on the counted batches")
        members, name = [id_ for id_, _ in counted], (outcome.group.round_id, outcome.view)
        if after.history == stamp.history:
            self.has_rotated = True
        else:
            self.steps[after.history] = (stamp.history, members)
        epoch = () if after.phase else ((name, sum(outcome.weights)),)
        self.lineages[after.key] = self.lineages.get(stamp.key, ()) + epoch
        self._stored[after.key] = self._stored.get(stamp.key, 0)
        self._starts[after.key] = self._starts.get(stamp.key, stamp.key)
        if not after.phase and name not in self.rounds:
            self.rounds[name] = Round(stamp.epoch, members, sum(outcome.weights), trainer.world.now())
            for batch in (batch for batches, _ in offers for batch in batches):
                self._count(batch, stamp, after)

    def inherit(self, stamp, source, *, is_stored=False):
        """The state was named anew, as at the run's end or by a checkpoint."""
        self.lineages.setdefault(stamp.key, self.lineages.get(source.key, ()))
        stored = len(self.lineages[stamp.key]) if is_stored else self._stored.get(source.key, 0)
        self._stored.setdefault(stamp.key, stored)
        self._starts.setdefault(stamp.key, self._starts.get(source.key, source.key))

    def check_healing(self, trainer, old, new):
        """By the ledger's own count, not the stamps'."""
        if self.has_rotated:
            return
        ours, theirs = self.lineages.get(old.key, ()), self.lineages.get(new.key, ())
        kept, had = (sum(samples for _, samples in lineage) for lineage in (theirs, ours))
        if len(set(ours[self._stored.get(old.key, 0) :]) - set(theirs)) > 1:
            check(old in trainer.saved, f"{trainer} threw away its training up to epoch {old.epoch}")
        if new.generation > old.generation:
            return
        if old.origin != new.origin and len(ours) - self.stored(old) <= 2 < new.first_epoch:
            return  # A checkpoint that does not say where it is from beats peers that have only just begun.
        check(kept >= had, f"{trainer} gave up a state of {had} samples for one of {kept}")
        if self._starts.get(old.key, old.key) != self._starts.get(new.key, new.key):
            is_slight = len(ours) <= 2 or (len(ours) <= 5 and kept >= 20 * had)
            check(is_slight or old.generation, f"a state of another start replaced {len(ours)} epochs of {trainer}")

    def note_weights(self, trainer, tag, weights):
        self._weights[trainer.id, tag] = weights.copy()

    def check_average(self, trainer, tag, outcome, weights):
        mean = np.mean([self._weights[seat.member.id, tag] for seat, weight in outcome.contributions if weight], axis=0)
        check(np.allclose(weights, mean, atol=1e-12), f"{trainer} does not hold the mean of its group's weights")
        known = self._averages.setdefault((outcome.group.round_id, outcome.view), weights.tobytes())
        check(known == weights.tobytes(), f"{trainer} ends the epoch with other weights than its group")

    def _count(self, batch, stamp, after):
        earlier, history = self._counted[batch], stamp.history
        while earlier and history:
            check(earlier.get(history, stamp.epoch) == stamp.epoch, f"batch {batch} counted in two epochs")
            history, _ = self.steps.get(history, (None, None))
        earlier[after.history] = stamp.epoch

    def stored(self, stamp):
        return self._stored.get(stamp.key, 0)
