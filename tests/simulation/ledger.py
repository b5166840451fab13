"""The oracle for promise 3. It sees every batch, and works out each round as one machine would."""

import collections
import dataclasses

import numpy as np

from tests.simulation.loop import check

LEARNING_RATE, MOMENTUM = 0.1, 0.5  # Of SGD on the mean gradient.
INNER_RATE = 0.05  # Of plain SGD, in local steps.


@dataclasses.dataclass
class Offer:
    """What one peer puts into a round."""

    key: bytes  # Of the version that the round follows.
    batches: dict  # The size of each, by its name.
    values: dict  # An array for each of the round's tensors.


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
        self._states, self._offers, self._averages = {}, {}, {}
        self._counted = collections.defaultdict(dict)  # For each batch: the epochs that counted it, by their results.

    def names_one_state(self, trainer):
        """Whether all peers with this trainer's history must have its state."""
        return bool(trainer.version.history) and not (self.has_rotated or trainer.is_damaged)

    def check_state(self, trainer):
        if self.names_one_state(trainer):
            state = trainer.learner.shared_state()
            known = self._states.setdefault(trainer.version.history, state)
            check(known == state, f"{trainer} shares a history with others, but not their state")

    def note_offer(self, trainer, group, offer):
        self._offers[trainer.id, group.round_id] = offer

    def check_mean(self, trainer, outcome, tensors):
        """Return the weighted mean of what the counted members offered, which the round must have left in `tensors`."""
        mean = self._mean(outcome)
        is_right = mean.keys() == tensors.keys() and all(_are_close(t.numpy(), mean[n]) for n, t in tensors.items())
        check(is_right, f"{trainer} did not get the mean of the counted batches")
        return mean

    def check_gathered(self, trainer, outcome, gathered):
        for (seat, samples), values in zip(outcome.contributions, gathered, strict=True):
            if samples:
                offered = np.concatenate(list(self._offer_of(seat, outcome).values.values()), axis=None)
                check(np.array_equal(values.numpy(), offered), f"{trainer} did not get what a member offered")

    def check_step(self, trainer, weights, momentum, gradient, rate):
        """`weights` and `momentum` are those before the step. The latter is empty before the first."""
        momentum = MOMENTUM * momentum + gradient if len(momentum) else gradient
        is_right = _are_close(trainer.weights, weights - rate * momentum)
        check(is_right and _are_close(trainer.learner.momentum, momentum), f"{trainer} did not step on the mean")

    def check_local_step(self, trainer, weights, gradient, rate):
        expected = weights - rate * gradient
        is_right = _are_close(trainer.model, expected) or not np.isfinite(expected).all()
        check(is_right, f"{trainer} did not step on its batch")

    def note_round(self, trainer, outcome, version, after):
        counted = [(seat, samples) for seat, samples in outcome.contributions if samples]
        self.left_out |= {seat.member.id for seat, samples in outcome.contributions if not samples}
        offers = [self._offer_of(seat, outcome) for seat, _ in counted]
        for offer, (_, samples) in zip(offers, counted, strict=True):
            check(offer.key == version.key, f"{trainer} took a round with an input from another state")
            check(samples == sum(offer.batches.values()), "a member's weight is not the samples of its batches")
        members, name = [seat.member.id for seat, _ in counted], (outcome.group.round_id, outcome.view)
        if after.history == version.history:
            self.has_rotated = True
        else:
            self.steps[after.history] = (version.history, members)
        epoch = () if after.phase else ((name, sum(outcome.weights)),)
        self.lineages[after.key] = self.lineages.get(version.key, ()) + epoch
        self._stored[after.key] = self._stored.get(version.key, 0)
        self._starts[after.key] = self._starts.get(version.key, version.key)
        if not after.phase and name not in self.rounds:
            self.rounds[name] = Round(version.epoch, members, sum(outcome.weights), trainer.world.now())
            for batch in (batch for offer in offers for batch in offer.batches):
                self._count(batch, version, after)

    def inherit(self, version, source, *, is_stored=False):
        """The state was named anew, as at the run's end or by a checkpoint."""
        self.lineages.setdefault(version.key, self.lineages.get(source.key, ()))
        stored = len(self.lineages[version.key]) if is_stored else self._stored.get(source.key, 0)
        self._stored.setdefault(version.key, stored)
        self._starts.setdefault(version.key, self._starts.get(source.key, source.key))

    def check_healing(self, trainer, old, new):
        """By the ledger's own count, not the versions'."""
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

    def check_average(self, trainer, outcome, weights):
        check(_are_close(weights, self._mean(outcome)["state"]), f"{trainer} lacks the mean of its group's weights")
        known = self._averages.setdefault((outcome.group.round_id, outcome.view), weights.tobytes())
        check(known == weights.tobytes(), f"{trainer} ends the epoch with other weights than its group")

    def _offer_of(self, seat, outcome):
        return self._offers[seat.member.id, outcome.group.round_id]

    def _mean(self, outcome):
        parts = [(self._offer_of(seat, outcome).values, weight) for seat, weight in outcome.contributions if weight]
        total = sum(weight for _, weight in parts)
        return {name: sum(weight * values[name] for values, weight in parts) / total for name in parts[0][0]}

    def _count(self, batch, version, after):
        earlier, history = self._counted[batch], version.history
        while earlier and history:
            check(earlier.get(history, version.epoch) == version.epoch, f"batch {batch} counted in two epochs")
            history, _ = self.steps.get(history, (None, None))
        earlier[after.history] = version.epoch

    def stored(self, version):
        return self._stored.get(version.key, 0)


def _are_close(values, expected):
    return abs(values - expected).max() <= 1e-12 * (1 + abs(expected).max())
