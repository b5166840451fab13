"""A run among learners that are no Optimizer, and use no torch."""

import hashlib

import numpy as np

from covey.averaging.state.transfer import Snapshot
from covey.net.frames import decode, encode
from covey.run.changes import Amendments
from covey.run.config import RunConfig
from covey.run.foreground.participant import Participant
from covey.run.screening import Measures
from covey.run.service import LoopThread, RunService
from covey.run.version import Version
from tests.simulation.averagers import Vector
from tests.support import eventually, together


class Summer:
    """Its shared state is the sum of every epoch's mean. Each of its batches holds the one `value`."""

    had_odd_weights = False

    def __init__(self, dht, value):
        self.value, self.total, self.mean, self.version = value, np.zeros(1), Vector(np.zeros((1, 1))), Version()
        self.rounds = []
        self.amendments = Amendments()
        self.config = config = RunConfig(run_id="sums", target_batch_size=4, matchmaking_time=60, max_epochs=6)
        self.service = RunService(LoopThread(dht, 5), config, config.terms(), self)
        self.participant = Participant(self.service, lambda: None)
        self.participant.join(self.fingerprint)

    @property
    def fingerprint(self):
        return hashlib.blake2b(self.total.tobytes(), digest_size=16).digest()

    def train_until(self, epoch):
        while self.version.epoch < epoch:
            self.participant.step(1, 100.0)

    def contribute(self, version, is_alone):
        self.mean.values[:] = self.value
        return Measures(self.value)

    def source(self, version):
        return self.mean

    def update(self, update):
        self.total += self.mean.values[0]
        self.rounds.append({seat.member.id: weight for seat, weight in update.outcome.contributions})

    def set_version(self, version):
        self.version = version

    def has_unshared_epochs(self, version):
        return False

    def conclude(self):
        return self.fingerprint

    def snapshot_bytes(self):
        return self.total.nbytes

    def snapshot(self):
        return Snapshot.of(encode(self.version), [memoryview(self.total.tobytes())])

    def load(self, snapshot, instead_of, max_bytes):
        self.total[:] = np.frombuffer(snapshot.chunks[0])
        return decode(snapshot.header, Version)

    def accumulate(self, *args):
        """All batches are alike, and there is no model, so this and the following have nothing to do."""

    discard = set_aside = expect_result = withdraw_prediction = refresh_model = accumulate


def test_learners_of_another_kind_join_train_and_finish(swarm):
    first = Summer(swarm(), 1.0)
    first.train_until(3)
    second = Summer(swarm(), 3.0)
    assert second.participant.catch_up()
    assert (second.version.epoch, second.total) == (3, 3.0)
    second.participant.step(1, 100.0)
    eventually(lambda: any(other.steps for other in first.service.membership.others()))
    together(lambda peer: peer.train_until(6), [first, second])

    values = {peer.service.membership.roster.me.id: peer.value for peer in (first, second)}
    means = [np.average([values[id_] for id_ in counts], weights=list(counts.values())) for counts in first.rounds]
    assert [len(counts) for counts in first.rounds] == [1, 1, 1, 2, 2, 2]
    assert first.total == second.total
    np.testing.assert_allclose(first.total, sum(means))
    assert first.participant.termination.is_over
    assert second.participant.termination.is_over
