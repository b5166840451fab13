"""Who says that a peer is alone, and which other runs they name."""

import json

import pytest

from covey.errors import UnknownRunError
from covey.monitor.terminal import Terminal
from covey.run.background import discovery
from tests.cli.test_runs import at, run
from tests.monitor.support import watched
from tests.optim.helpers import Peer, train
from tests.support import eventually, together

HOSTILE = "run\x1b[2J\n[owner:x]"


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def list_runs(dht, names):
    async def write(_, node):
        for name in names:
            await discovery.list_run(node, name)

    dht.run_coroutine(write)


@pytest.fixture
def patience(monkeypatch):
    return lambda seconds: monkeypatch.setattr("covey.run.background.discovery._PATIENCE_SECONDS", seconds)


def test_a_mistyped_name_is_said_however_short_the_run(swarm, caplog, patience):
    patience(600)
    list_runs(swarm(), ["another", "my_run_2"])
    Peer(swarm(), run_id="my_run")
    Peer(swarm(), run_id="my-run").opt.shutdown()
    assert warnings(caplog) == [
        "This peer has found nobody else so far in run 'my-run'. "
        "Other runs in this swarm: 'my_run', 'my_run_2', 'another'"
    ]


def test_it_speaks_when_alone_at_first_when_a_similar_run_comes_and_when_left(swarm, caplog, patience, monkeypatch):
    patience(0)
    monkeypatch.setattr("covey.run.background.discovery.RENEWAL_SECONDS", 0.01)
    bootstrap = swarm()
    Peer(swarm())
    eventually(lambda: warnings(caplog))
    list_runs(bootstrap, ["RUN"])
    eventually(lambda: len(warnings(caplog)) == 2)
    Peer(swarm()).opt.shutdown()
    eventually(lambda: len(warnings(caplog)) == 3)
    assert warnings(caplog) == [
        "This peer has found nobody else so far in run 'run'. This swarm has no other run",
        "This peer has found nobody else so far in run 'run'. Other runs in this swarm: 'RUN'",
        "This peer is now alone in run 'run'. Other runs in this swarm: 'RUN'",
    ]


def test_peers_that_start_and_stop_together_hear_nothing(swarm, caplog, patience):
    patience(600)
    swarm()
    peers = [Peer(swarm()), Peer(swarm())]
    train(peers, 1)
    together(lambda peer: peer.opt.shutdown(), peers)
    assert not warnings(caplog)


def test_a_program_that_joins_no_swarm_hears_nothing(swarm, caplog, patience):
    patience(0)
    dht = swarm()
    for peer in [Peer(dht, run_id="run_a"), Peer(dht, run_id="run_b")]:
        peer.train_until(2)
        peer.opt.shutdown()
    assert not warnings(caplog)


def test_the_list_is_bounded_and_holds_only_names(swarm, monkeypatch):
    monkeypatch.setattr(discovery, "MOST_RUNS", 8)
    dht = swarm()
    for subkey, value in enumerate([7, None, ["run"], "x" * 201]):
        dht.store("covey.runs", value, dht.node.wall_clock() + 60, subkey=subkey)
    list_runs(dht, [f"run {number}" for number in range(20)])
    assert len(dht.get("covey.runs").value) == 4 + 8
    names = dht.run_coroutine(lambda _, node: discovery.other_runs(node, "run 7"))
    assert discovery.mention(names).endswith(": 'run 0', 'run 1', 'run 2', 'run 3', 'run 4' and 2 more")


def test_the_monitor_names_the_other_runs_as_text(swarm, monkeypatch, capsys):
    monkeypatch.setattr("covey.monitor.watcher._REREAD_SECONDS", 0.05)
    list_runs(dht := swarm(), [HOSTILE, "Run"])
    others = r"Other runs in this swarm: 'Run', 'run\x1b[2J\n[owner:x]'"
    with Terminal() as terminal, watched(dht, terminal) as screen:
        screen.until(lambda run: run.remark == others)
        Peer(swarm())
        screen.until(lambda run: run.remark == f"Its one peer is alone. {others}")
        Peer(swarm())
        view = screen.until(lambda run: len(run.peers) == 2)
    assert view.remark == "Some peers may have mistyped its name. Other runs in this swarm: 'Run'"
    printed = capsys.readouterr().out
    assert all(remark in printed for remark in (f"alone. {others}", view.remark))


def test_status_names_the_other_runs(swarm):
    list_runs(dht := swarm(), ["another"])
    Peer(swarm(), run_id="my_run")
    with pytest.raises(UnknownRunError, match=r"named 'my-run'.*: 'my_run', 'another'$"):
        run("status", *at(dht, "my-run"))
    assert run("status", *at(dht, "my_run")).endswith("alone. Other runs in this swarm: 'another'\n")
    Peer(swarm(), run_id="my_run")
    assert "another" not in run("status", *at(dht, "my_run"))
    Peer(swarm(), run_id="my-run")
    assert run("status", *at(dht, "my_run")).endswith("its name. Other runs in this swarm: 'my-run'\n")
    assert json.loads(run("status", *at(dht, "my_run"), "--json"))["other_runs"] == ["my-run", "another"]
