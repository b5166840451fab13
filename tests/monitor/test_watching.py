"""A monitor of real peers."""

import math
import os
import socket
import threading
from unittest import mock

import msgspec
import pytest
import torch

import covey
from covey.errors import CoveyError, LimitError
from covey.monitor.checkpoint_saver import CheckpointSaver
from covey.monitor.store import file_name
from covey.run.background import telemetry
from tests.monitor.support import peer_named, watched
from tests.optim.helpers import Peer, assert_identical, train, weights_of
from tests.optim.runs import METHODS, Member, net, start
from tests.optim.runs import train as train_members
from tests.support import eventually, together


@pytest.fixture(autouse=True)
def eager_watcher(monkeypatch):
    monkeypatch.setattr("covey.monitor.watcher._REREAD_SECONDS", 0.05)
    monkeypatch.setattr("covey.monitor.verdict._STUCK_SECONDS", math.inf)  # Peers here step only when told to.


def test_it_shows_a_run_from_before_its_start_to_its_end(swarm):
    with watched(swarm()) as screen:
        assert screen.until_event("No peer is in a run named 'run'").kind == "warning"
        home = Peer(swarm(), peer_name="home", batch_size=3)
        laptop = Peer(swarm(client_mode=True), peer_name="laptop", batch_size=1)
        train([home, laptop], 2)
        for peer in (home, laptop):
            peer.step()
        run = screen.until(lambda run: (run.epoch, run.epoch_progress) == (2, 4 / 16))
        assert [(peer.id, peer.reachability, peer.fingerprint, peer.differs) for peer in run.peers] == [
            (str(home.opt.peer_id), "direct", home.opt.fingerprint[:8], False),
            (str(laptop.opt.peer_id), "client", home.opt.fingerprint[:8], False),
        ]
        assert 0 < run.peers[1].bytes_sent <= laptop.opt.dht.node.host.bytes_sent

        laptop.opt.publish_metrics(loss=torch.tensor(0.25, requires_grad=True))
        assert screen.until(lambda run: run.metrics).peers[1].metrics == {"loss": 0.25}
        together(lambda peer: peer.opt.finish(), [home, laptop])
        assert screen.until_event("The run has finished, at epoch 2.").kind == "milestone"


@pytest.mark.parametrize("has_seen_the_run", [False, True])
def test_it_outlives_the_only_node_that_it_was_given(swarm, has_seen_the_run):
    first, monitor = swarm(), swarm(client_mode=True)
    home = Peer(swarm(), peer_name="home")
    if not has_seen_the_run:
        first.shutdown()
    with watched(monitor) as screen:
        screen.until(lambda run: peer_named(run, "home"))
        first.shutdown()
        Peer(swarm(), peer_name="late")
        screen.until(lambda run: peer_named(run, "late"))
        home.opt.dht.shutdown()
        screen.until(lambda run: [peer.name for peer in run.peers] == ["late"])


def test_it_says_when_the_whole_swarm_has_gone(swarm):
    first = swarm()
    with watched(swarm(client_mode=True)) as screen:
        first.shutdown()
        assert screen.until_event("No node of the swarm answers").kind == "warning"


def test_metrics_are_weighted_by_batch_size_and_bad_ones_are_left_out(swarm):
    peer = Peer(swarm(), peer_name="home", target_batch_size=99)
    for peer.batch_size, loss in [(3, 1.0), (1, 5.0), (2, math.nan), (2, -math.inf)]:
        peer.step()
        peer.opt.publish_metrics(loss=loss)
    peer.opt.publish_metrics(loss=7, weight=1)
    for metrics, error, cause in [
        ({"loss": "low"}, TypeError, "loss must be one number, not this str"),
        ({"loss": torch.ones(2)}, TypeError, "loss must be one number"),
        ({"loss": 9, "weight": 0}, ValueError, "weight must be a positive number"),
        ({"x" * 65: 1}, ValueError, "1 to 64 characters"),
        ({f"loss{number or ''}": 9 for number in range(33)}, LimitError, "at most 32"),
    ]:
        with pytest.raises(error, match=cause):
            peer.opt.publish_metrics(**metrics)
    with watched(swarm(client_mode=True)) as screen:
        assert screen.until(lambda run: run.metrics).metrics == {"loss": pytest.approx((3 * 1 + 5 + 7) / 5)}
        assert screen.until_event("NaN").text == "home published NaN or infinity as loss, which is left out"
        assert (screen.seen[-1].verdict.level, screen.seen[-1].verdict.peers) == ("alarm", ("home",))


def test_it_names_the_peer_that_holds_the_run_up_and_its_speed_falls(swarm, monkeypatch):
    monkeypatch.setattr("covey.monitor.verdict._STUCK_SECONDS", 0.5)
    with watched(swarm()) as screen:
        quick, slow = peers = [Peer(swarm(), peer_name=name) for name in ("quick", "slow")]
        train(peers, 1)
        before = peer_named(screen.until(lambda run: [peer.epoch for peer in run.peers] == [1, 1]), "slow")
        (waiting := threading.Thread(target=quick.train_until, args=[2])).start()
        since = screen.until(lambda run: peer_named(run, "quick").activity == "closing").time
        screen.until(
            lambda run: run.time > since + 1 and (run.verdict.cause, run.verdict.peers) == ("stuck", ("slow",))
        )
        screen.until(lambda run: peer_named(run, "slow").samples_per_second < before.samples_per_second / 2)
        slow.train_until(2)
        waiting.join()
        # Blame takes the notes of both members, which may come in different readings.
        run = screen.until(lambda run: run.rounds and run.rounds[-1].epoch == 2 and run.rounds[-1].held_up_by)
        assert (run.rounds[-1].members, run.rounds[-1].held_up_by) == (2, ["slow"])
        assert run.rounds[-1].grouping_seconds == quick.opt.last_report.grouping_seconds
        assert peer_named(run, "slow").held_up_seconds > 0


def test_it_tells_a_departure_from_a_failure(swarm, monkeypatch):
    monkeypatch.setattr("covey.monitor.watcher._MISSES", 10)  # Its readings are a hundred times as frequent here.
    with watched(swarm()) as screen:
        _, polite, unlucky = [Peer(swarm(), peer_name=name) for name in ("stays", "polite", "unlucky")]
        screen.until(lambda run: len(run.peers) == 3)
        with monkeypatch.context() as silence:
            silence.setattr("covey.averaging.membership.roster.Roster._broadcast", lambda *_: None)
            unlucky.opt.dht.shutdown()
        assert screen.until_event("unlucky is gone").kind == "failure"
        polite.opt.shutdown()
        assert screen.until_event("polite left").kind == "leave"
        assert [peer.name for peer in screen.seen[-1].peers] == ["stays"]


@pytest.mark.parametrize("fault", ["garbage", "NaN", "forgery", "replay"])
def test_a_bad_status_report_is_reported_and_ignored(swarm, monkeypatch, fault):
    honest, faulty = Peer(swarm(), peer_name="honest"), Peer(swarm(client_mode=True), peer_name="faulty")
    sign = telemetry.sign

    def sign_badly(host, run_id, request, content):
        if host is faulty.opt.dht.node.host:
            with_nan = msgspec.msgpack.decode(content)
            with_nan[10] = [[1, {"loss": [math.nan, 1.0]}, [], None]]
            content = {"garbage": b"\xc1", "NaN": msgspec.msgpack.encode(with_nan)}.get(fault, content)
            host = honest.opt.dht.node.host if fault == "forgery" else host
            request = msgspec.structs.replace(request, nonce=b"old") if fault == "replay" else request
        return sign(host, run_id, request, content)

    monkeypatch.setattr(telemetry, "sign", sign_badly)
    with watched(swarm()) as screen:
        assert ("signature" in screen.until_event("malformed").text) == (fault in ("forgery", "replay"))
        honest.opt.publish_metrics(loss=1)
        run = screen.until(lambda run: run.metrics)
        assert ([peer.name for peer in run.peers], run.metrics) == (["honest"], {"loss": 1})


def test_a_sink_that_fails_or_blocks_stops_nothing(swarm):
    class HeldTerminal:
        def show(self, run):
            is_released.wait()

    class FullDisk:
        def show(self, run):
            raise OSError(28, "No space left on device")

    is_released = threading.Event()
    with watched(swarm(), HeldTerminal(), FullDisk()) as screen:
        assert screen.until_event("No space left").text.startswith("FullDisk failed")
        Peer(swarm())
        screen.until(lambda run: run.peers)
        is_released.set()


def test_a_view_that_has_gone_stale_is_an_alarm(swarm, monkeypatch):
    with watched(swarm()) as screen:
        screen.until(bool)
        monkeypatch.setattr("covey.monitor.watching._STALE_SECONDS", -1)
        assert screen.monitor.runs["run"].view.verdict.cause == "stale"


@pytest.mark.parametrize("name", ["default", "delayed averaging", "PowerSGD", "DiLoCo, offloaded", "sparse"])
def test_a_saved_checkpoint_is_what_a_joiner_gets_and_the_last_one_is_awaited(swarm, tmp_path, name):
    with watched(swarm(), saver=CheckpointSaver(tmp_path, 2, 5, None)) as screen:
        members = start(swarm, METHODS[name], sizes=(3, 4))
        for member in members:
            member.step()
        train_members(members, 1)
        screen.until(lambda run: [peer.epoch for peer in run.peers] == [1, 1])
        train_members(members, 2)
        for member in members:
            member.step()
        screen.until_event("Saved")

        joiner = Member(swarm(), METHODS[name], net(1))
        eventually(lambda: not joiner.opt.is_synchronized_with_peers())
        joiner.opt.load_state_from_peers()
        joiner.opt.shutdown()
        restored = Member(swarm(), METHODS[name], net(2), run_id="another")
        restored.opt.load_checkpoint(tmp_path / "epoch-00000002.safetensors")
        assert_identical(weights_of(joiner.model), weights_of(restored.model))
        assert restored.opt.fingerprint == joiner.opt.fingerprint
        assert restored.opt.state_dict()["state"].keys() == joiner.opt.state_dict()["state"].keys()

        train_members(members, 3)
        together(lambda member: (member.opt.finish(), member.opt.dht.shutdown()), members)
        restored.opt.load_checkpoint(tmp_path)
        assert restored.opt.local_epoch == 3
        assert_identical(weights_of(members[0].model), weights_of(restored.model))


def test_the_end_is_saved_though_a_peer_from_before_a_rollback_still_says_finished(swarm, tmp_path):
    idle, peer = peers = [Peer(swarm()) for _ in range(2)]
    train(peers, 1)
    peer.opt.save_checkpoint(tmp_path / "good")
    together(lambda peer: peer.opt.finish(), peers)
    peer.opt.roll_back(tmp_path / "good")
    with watched(swarm(), saver=CheckpointSaver(tmp_path, 10, 3, None)) as screen:
        screen.until_event("Saved")
        idle.opt.shutdown()
        peer.train_until(2)
        peer.opt.finish()
        assert "generation-1-epoch-00000002.safetensors" in os.listdir(tmp_path)


def test_a_final_save_and_a_final_upload_that_fail_are_tried_again(swarm, tmp_path, monkeypatch):
    class Hub:
        repository, is_down = "user/model", True

        def upload(self, export):
            if self.is_down:
                raise CoveyError("it is down")

    monkeypatch.setattr("covey.monitor.checkpoint_saver._RETRY_SECONDS", 0)
    peer, hub = Peer(swarm(), max_epochs=1), Hub()
    peer.train_until(1)
    (obstacle := tmp_path / "epoch-00000001.safetensors").mkdir()
    with watched(swarm(), saver=CheckpointSaver(tmp_path, 10, 3, hub)) as screen:
        screen.until_event("Could not save")
        obstacle.rmdir()
        screen.until_event("Could not upload")
        peer.opt.dht.shutdown()
        hub.is_down = False
        screen.until_event("Uploaded the model of epoch 1")


def test_weights_that_hold_nan_are_not_saved(swarm, tmp_path):
    peer = Peer(swarm())
    with peer.opt.opt.register_step_post_hook(lambda *_: peer.model[0].bias.data.fill_(math.nan)):
        peer.train_until(1)
    with watched(swarm(), saver=CheckpointSaver(tmp_path, 1, 1, None)) as screen:
        assert "0.bias holds NaN" in screen.until_event("Could not save").text
    assert not os.listdir(tmp_path)


def test_a_peer_that_is_left_out_is_shown_with_the_reason(swarm):
    healthy, broken = peers = [Peer(swarm(), peer_name=name) for name in ("healthy", "broken")]
    broken.model.register_forward_hook(lambda _, __, output: 1000 * output)
    together(lambda peer: peer.train_until(2), peers)
    with watched(swarm()) as screen:
        run = screen.until(lambda run: len(run.peers) == 2)
    assert {peer.name: peer.activity for peer in run.peers} == {"healthy": "training", "broken": "left out"}
    assert any("broken is left out: its update is absurdly large" in event.text for event in run.events)
    assert healthy.rounds[2][broken.opt.peer_id] == 0


def test_weights_that_begin_to_differ_are_marked_on_that_peer_until_they_are_repaired(swarm):
    peers = [Peer(swarm(), peer_name=name) for name in "abc"]
    train(peers, 6)
    with watched(swarm()) as screen:
        screen.until(lambda run: len(run.peers) == 3 and run.weights == "all identical")
        with peers[1].opt.opt.register_step_post_hook(lambda *_: peers[1].model[0].bias.data.add_(1e-3)):
            train(peers, 7)
        train(peers, 9)
        run = screen.until(lambda run: [peer.epoch for peer in run.peers] == [9, 9, 9])
    assert (run.weights, run.verdict.cause, run.verdict.peers) == ("b differs", "damaged", ("b",))
    marks = ["".join(peer.name for peer in each.peers if peer.differs) for each in screen.seen]
    assert marks == sorted(marks)
    assert set(marks) == {"", "b"}


def test_a_monitor_that_starts_after_the_end_says_where_the_model_is(swarm, tmp_path, history):
    bootstrap, peer = swarm(), Peer(swarm(), max_epochs=2)
    peer.opt.resume(tmp_path)
    with watched(bootstrap, run_id=None, history=history) as screen:
        assert screen.until(lambda run: run.peers).peers[0].name.startswith(f"{socket.gethostname()}/")
    peer.train_until(2)
    peer.opt.dht.shutdown()
    for options in ({}, {"run_id": None, "history": history}):
        with watched(swarm(client_mode=True), **options) as screen:
            run = screen.until(lambda run: run.state == "finished" and run.saves)
        place = f"{socket.gethostname()}:{tmp_path / 'epoch-00000002.safetensors'}"
        assert run.verdict.text == f"The run has finished, at epoch 2. The model is in {place}."


def test_without_a_name_it_watches_every_run_and_one_that_is_over_makes_room(swarm, monkeypatch, caplog):
    monkeypatch.setattr("covey.monitor.watching.MOST_RUNS", 2)
    peers = []
    with watched(swarm(), run_id=None) as screen:
        for epoch, name in enumerate(["one", "two"], 1):
            peers.append(Peer(swarm(), run_id=name))
            peers[-1].train_until(epoch)
            screen.until(lambda run, wanted=(name, epoch): (run.run_id, run.epoch) == wanted)
        Peer(swarm(), run_id="three")
        eventually(lambda: "Run 'three' is not watched" in caplog.text)
        assert list(screen.monitor.runs) == ["one", "two"]
        peers[0].opt.shutdown()
        monkeypatch.setattr("covey.monitor.watching.listed_runs", mock.AsyncMock(return_value=["three", "two"]))
        eventually(lambda: list(screen.monitor.runs) == ["two", "three"])


def test_a_run_that_takes_a_finished_ones_name_leaves_its_files(swarm, tmp_path):
    for seed, epochs in enumerate([1, 2]):
        with covey.DHT(start=True) as dht, watched(dht, saver=CheckpointSaver(tmp_path, 10, 1, None)) as screen:
            Member(dht, METHODS["default"], net(seed), max_epochs=epochs).train_until(epochs)
            screen.until_event("Saved")
    assert sorted(path.name for path in tmp_path.glob("epoch-*")) == [
        "epoch-00000001.safetensors",
        "epoch-00000002-2.safetensors",
    ]


def test_a_damaged_history_is_an_event(swarm, history):
    history.mkdir(parents=True)
    (history / f"{file_name('run')}.sqlite").write_text("no database" * 99)
    with watched(swarm(), history=history) as screen:
        assert screen.until_event("The history was damaged").kind == "warning"
