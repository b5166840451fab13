"""`covey change`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from covey.cli import app
from covey.errors import ChangeError
from tests.cli.test_runs import at, run
from tests.optim.helpers import Peer, assert_identical, train, weights_of
from tests.optim.recipes import muon_and_adamw
from tests.optim.runs import net
from tests.support import eventually, together


def test_a_change_outlives_the_peer_that_was_asked(swarm):
    bootstrap = swarm()
    peers = [Peer(swarm(), net(), optimizer=muon_and_adamw) for _ in range(3)]
    train(peers, 1)
    words = "lr.1=1e-4", " betas = 0.8,0.9 ", "max_epochs=50"
    changing = ThreadPoolExecutor().submit(run, "change", *at(bootstrap), *words)

    def asked():
        return [peer for peer in peers if peer.opt._peer.service.requests._changes]

    eventually(asked)
    peers.remove(lost := asked()[0])
    lost.opt.dht.shutdown()
    eventually(asked)
    train(peers, 3)
    assert changing.result().endswith("has lr.1=0.0001, betas=(0.8, 0.9), max_epochs=50 from epoch 2 on\n")
    for peer in peers:
        assert [(group["lr"], group.get("betas")) for group in peer.opt.param_groups] == [
            (0.02, None),
            (1e-4, (0.8, 0.9)),
        ]
    assert "epoch 3 of 50" in run("status", *at(bootstrap))


def test_bad_changes_are_refused(swarm):
    peer = Peer(swarm())
    for words, cause in [(["lr=-1"], "positive"), (["lr=0.1", "rate\x1b=1"], r"no hyperparameter 'rate\\+x1b'")]:
        with pytest.raises(ChangeError, match=cause):
            run("change", *at(peer.opt.dht), *words)
    for word in ("lr", "lr=fast", "lr.x=1", "lr.-1=1", "lr={}", f"max_epochs={1 << 64}", "lr=" + "(" * 500):
        result = CliRunner().invoke(app, ["change", *map(str, at(peer.opt.dht)), word])
        assert (result.exit_code, "is not like" in result.output) == (2, True), word
    peer.train_until(2)
    assert not peer.opt.changes


def test_a_run_whose_peers_have_gone_goes_on_when_they_resume(swarm, tmp_path):
    def program(number):
        peer = Peer(dhts[number], max_epochs=2)
        peer.opt.resume(tmp_path / str(number))
        while not peer.opt.finished:
            peer.step()
        peer.opt.shutdown()
        return peer

    def session():
        peers = together(program, range(2))
        assert_identical(*(weights_of(peer.model) for peer in peers))
        return {peer.opt.local_epoch for peer in peers}

    bootstrap, *dhts = (swarm() for _ in range(3))
    assert session() == session() == {2}
    for words in (["lr=0.1"], ["max_epochs=2"], ["max_epochs=4", "lr=0.1"]):
        with pytest.raises(ChangeError, match="finished at epoch 2; first extend it"):
            run("change", *at(bootstrap), *words)
    assert "when its peers resume" in run("change", *at(bootstrap), "max_epochs=4")
    assert session() == session() == {4}
