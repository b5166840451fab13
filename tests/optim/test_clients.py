"""Runs whose clients have no peer that accepts connections, on real sockets."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch

import covey
from covey.checkpoint import format as checkpoint_format
from covey.net.transport import Way
from tests.cli.test_runs import at, run
from tests.monitor.support import watched
from tests.optim.helpers import Peer, assert_equals_plain_torch, assert_identical, mlp, train, weights_of
from tests.support import eventually, together


@pytest.fixture(autouse=True)
def eager_clients(monkeypatch):
    for name in ("_SEARCH_SECONDS", "_QUIET_SECONDS"):
        monkeypatch.setattr(f"covey.run.background.relay_fallback.{name}", 0.05)
    monkeypatch.setattr("covey.dht.membership._UPKEEP_SECONDS", 0.05)
    monkeypatch.setattr("covey.dht.membership._LONELY_REFRESH_SECONDS", 0.1)


def crash(peer, monkeypatch):
    with monkeypatch.context() as silence:
        silence.setattr("covey.averaging.membership.roster.Roster._broadcast", lambda *_: None)
        peer.opt.dht.shutdown()


def peers_heard_by(peer):
    progress = peer.opt.tracker.global_progress
    return progress.num_peers + progress.num_clients


@pytest.mark.parametrize("where", ["DHT", "Optimizer"])
def test_clients_outlive_the_only_peer_that_accepts_connections(swarm, monkeypatch, where):
    swarm()
    hub = Peer(swarm())
    clients = [Peer(swarm(client_mode=where == "DHT"), client_mode=True) for _ in range(2)]
    train([hub, *clients], 2)
    crash(hub, monkeypatch)
    train(clients, 6)
    assert set(clients[0].opt.last_round) == {client.opt.peer_id for client in clients}
    assert_equals_plain_torch([*clients, hub], mlp())


def test_a_run_of_clients_is_watched_exported_and_stopped_and_listens_nowhere(swarm, tmp_path, monkeypatch):
    bootstrap, listened = swarm(), []
    monkeypatch.setattr(socket.socket, "listen", lambda *arguments: listened.append(arguments))
    clients = [Peer(swarm(client_mode=True), mlp(seed)) for seed in range(3)]
    train(clients, 3)
    assert_equals_plain_torch(clients, mlp(0))
    first, second, _ = (client.opt.dht for client in clients)
    assert first.node.host.link_to(second.peer_id).route.way is Way.RELAYED
    assert (first.client_mode, first.get_visible_maddrs()) == (True, [])

    ids = {str(client.opt.peer_id) for client in clients}
    assert {peer["peer_id"] for peer in json.loads(run("status", *at(bootstrap), "--json"))["peers"]} == ids
    for dht in (bootstrap, swarm(client_mode=True)):
        with watched(dht) as screen:
            assert {peer.id for peer in screen.until(lambda run: len(run.peers) == 3).peers} == ids
    run("export", path := tmp_path / "model.safetensors", *at(bootstrap))
    assert_identical(safetensors.torch.load_file(path), weights_of(clients[2].model))
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(run, "stop", "--output", final := tmp_path / "final.safetensors", *at(bootstrap))
        together(lambda peer: eventually(lambda: peer.step() or peer.opt.finished), clients)
        stopping.result()
    assert_identical(checkpoint_format.read(final)["model"], *(weights_of(client.model) for client in clients))
    assert not listened


def test_clients_without_any_node_say_so_and_wait_until_a_peer_comes(swarm, caplog):
    hub = Peer(swarm())
    address = hub.opt.dht.get_visible_maddrs()[0].with_peer(None)
    clients = [Peer(covey.DHT(address, client_mode=True, start=True), averaging_timeout=0.3) for _ in range(2)]
    with clients[0].opt.dht, clients[1].opt.dht:
        hub.opt.dht.shutdown()
        eventually(lambda: caplog.text.count("Waiting, so as not to train apart") == 2)
        assert "no bootstrap node or relay is left" in caplog.text
        together(lambda client: [client.step() for _ in range(5)], clients)
        assert [client.opt.local_epoch for client in clients] == [0, 0]

        newcomer = Peer(swarm(host_maddrs=address), mlp())
        eventually(lambda: peers_heard_by(newcomer) == 3)
        train([newcomer, *clients], 2)
        assert_identical(*(weights_of(peer.model) for peer in [newcomer, *clients]))


def test_a_waiting_client_leaves_when_asked(swarm, caplog, monkeypatch):
    monkeypatch.setattr("covey.optim.peer._LAST_ROUND_SECONDS", 0.05)
    bootstrap = swarm(use_relay=False)
    _, client = Peer(swarm(client_mode=True)), Peer(swarm(client_mode=True), batch_size=16)
    with ThreadPoolExecutor() as pool:
        stepping = pool.submit(client.step)
        eventually(lambda: client.opt.local_progress.occupation == "closing" and "no peer relays for it" in caplog.text)
        assert "2 are in client mode, and need a node that relays" in run("status", *at(bootstrap))
        client.opt.request_leave()
        assert isinstance(stepping.exception(), SystemExit)
    assert client.opt.local_epoch == 0


@pytest.mark.parametrize("use_relay", [True, False])
def test_the_only_trainer_trains_though_it_is_a_client(swarm, use_relay):
    bootstrap = swarm(use_relay=use_relay)
    Peer(swarm(client_mode=True)).opt.shutdown()
    client = Peer(swarm(client_mode=True))
    client.train_until(1)
    bootstrap.shutdown()
    client.train_until(3)
    assert_equals_plain_torch([client], mlp())
