"""Each of the demo's strategies, with its peers as threads of this process."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from covey.cli.demo import training
from covey.cli.demo.corpus import Corpus
from covey.cli.demo.display import Display
from covey.cli.demo.messages import Assignment, Joined, Result, Status
from covey.cli.demo.methods import METHODS
from covey.cli.demo.verdict import give_verdict
from tests.support import eventually

TEXT = b"Many hands make light work, and many cooks spoil the broth. "
CORPUS = Corpus(None, TEXT * 50, TEXT * 2)
LEAST_SAVING = {"gradients": 0, "delayed": 0, "local": 2, "powersgd": 1.5, "diloco": 5, "streaming": 3, "sparse": 5}


class LeftError(Exception):
    pass


class ThreadPeer:
    def __init__(self, pool, method, contact=None, *, is_guest=False):
        self.name, self.log, self.reports, self.must_leave = "peer", [], {}, False
        self.time_is_up = threading.Event()
        addresses = eventually(lambda: contact.joined).addresses if contact else []
        assignment = Assignment(CORPUS, method, addresses, None if is_guest else "127.0.0.1:0")
        self.ended = pool.submit(training.Trainer("peer", self.record, self.time_is_up).run, assignment)

    def record(self, report):
        if self.must_leave:
            raise LeftError
        self.reports[type(report)] = report

    def has_trained(self):
        if self.ended.done():
            self.ended.result()
        return self.samples_counted

    @property
    def joined(self):
        return self.reports.get(Joined)

    @property
    def result(self):
        return self.reports.get(Result)

    @property
    def samples_counted(self):
        return self.reports[Status].samples_counted if Status in self.reports else 0


@pytest.mark.parametrize("method", METHODS)
def test_peers_learn_lose_one_gain_one_and_agree(method, monkeypatch):
    monkeypatch.setattr(training, "_SAMPLE_BYTES", 1)
    peers = []
    with ThreadPoolExecutor(3) as pool:
        try:
            peers.append(first := ThreadPeer(pool, method))
            peers.append(second := ThreadPeer(pool, method, first))
            eventually(lambda: first.has_trained() and second.has_trained(), 60)
            first.must_leave = True
            assert isinstance(first.ended.exception(), LeftError)
            peers.append(guest := ThreadPeer(pool, method, second, is_guest=True))
            eventually(lambda: guest.has_trained() and second.reports[Status].loss < 3, 60)
            second.time_is_up.set()  # The guest learns of the end from a round.
            second.ended.result()
            guest.ended.result()
        finally:
            for peer in peers:
                peer.must_leave = True
    assert second.result.weights_hash == guest.result.weights_hash
    assert set(guest.result.swarm_hashes) == {second.result.peer_id, guest.result.peer_id}
    assert second.result.held_out_loss < first.joined.held_out_loss - 1
    assert guest.result.bytes_of_gradients > LEAST_SAVING[method] * guest.result.bytes_sent


@pytest.mark.parametrize("method", ["gradients", "sparse"])
def test_the_verdict_shows_the_bytes_that_a_strategy_saved(method, capsys):
    results = {name: Result(name, "aa", {}, 1.0, "text", 1_500_000, 60_000_000) for name in ("peer 2", "peer 3")}
    peers = [SimpleNamespace(name=name, result=own, joined=None, samples_counted=8) for name, own in results.items()]
    assert give_verdict(Display(), peers[0], peers, method)
    assert bool(re.search(r"Sent: 3.0 MB.* 120 MB, 40.0 times", capsys.readouterr().out)) == (method == "sparse")
