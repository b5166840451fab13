"""`covey stop` ends with the final state on disk, or with peers that still have it."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch

from covey.errors import CheckpointError, StateError
from covey.monitor import stopping
from tests.cli.test_runs import at, run
from tests.optim.helpers import Peer, assert_identical, has_heard_of_the_end, mlp, train, weights_of
from tests.optim.runs import METHODS, Member, net, start
from tests.optim.runs import train as train_members
from tests.support import eventually, together


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stopping, "_POLL_SECONDS", 0.01)


def stop_in_the_background(dht, peer, *words):
    """Return once the run is stopped. Until the peers step, they are in a slow batch."""
    stop = ThreadPoolExecutor().submit(run, "stop", *at(dht), *words)
    eventually(lambda: stop.done() or has_heard_of_the_end(peer))
    return stop


def finish_and_exit(peer):
    while not peer.opt.finished:
        peer.step()
    peer.opt.dht.shutdown()


def fill_the_disk(monkeypatch):
    def save_file(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", save_file)


@pytest.mark.parametrize("name", ["default", "delayed averaging", "DiLoCo, offloaded"])
def test_the_final_state_is_saved_though_one_peer_dies_and_the_others_exit_at_once(swarm, tmp_path, name):
    bootstrap, (dying, *members) = swarm(), start(swarm, METHODS[name])
    train_members([dying, *members], 2)
    stop = stop_in_the_background(bootstrap, dying)
    dying.dht.shutdown()
    together(finish_and_exit, members)
    [path] = tmp_path.iterdir()
    assert stop.result().endswith(f"Saved epoch 2 to {path}\n")
    run("export", "model.safetensors", "--checkpoint", path)
    restored = Member(swarm(), METHODS[name], net(1), run_id="another")
    restored.opt.load_checkpoint(tmp_path)
    exported = safetensors.torch.load_file("model.safetensors")
    assert_identical(weights_of(members[0].model), weights_of(restored.model), exported)


def test_an_output_that_cannot_be_written_leaves_the_run_going(swarm, tmp_path, monkeypatch):
    peer = Peer(swarm(), max_epochs=3)
    peer.train_until(1)
    (tmp_path / "taken.safetensors").write_text("mine")
    fill_the_disk(monkeypatch)
    causes = {"taken.safetensors": "replaces nothing", "taken.safetensors/below": "cannot write", ".": "No space left"}
    for output, cause in causes.items():
        with pytest.raises(CheckpointError, match=cause):
            run("stop", *at(peer.opt.dht), "--output", output)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"taken.safetensors": "mine"}
    peer.train_until(2)
    assert not peer.opt.finished
    finish_and_exit(peer)  # Nothing holds it.


def test_peers_stay_after_a_failed_final_save_until_another_try_succeeds(swarm, monkeypatch):
    bootstrap, peer = swarm(), Peer(swarm())
    peer.train_until(2)
    stop = stop_in_the_background(bootstrap, peer)
    with monkeypatch.context() as patch:
        fill_the_disk(patch)
        exiting = ThreadPoolExecutor().submit(finish_and_exit, peer)
        with pytest.raises(CheckpointError, match=r"No space left.*run `covey stop` again"):
            stop.result()
    assert "already finished" in run("stop", *at(bootstrap), "--output", "elsewhere/final.safetensors")
    exiting.result()
    run("export", "model.safetensors", "--checkpoint", "elsewhere/final.safetensors")
    assert_identical(peer.weights[2], safetensors.torch.load_file("model.safetensors"))


def test_peers_do_not_wait_for_ever_for_a_stop_that_has_failed(swarm, monkeypatch, caplog):
    peer = Peer(swarm(), load_state_timeout=0.2)
    peer.train_until(1)
    stop = stop_in_the_background(peer.opt.dht, peer)
    fill_the_disk(monkeypatch)
    peer.opt.load_state_from_peers()
    assert isinstance(stop.exception(), CheckpointError)
    assert "has not saved the final state" in caplog.text


def test_the_state_from_before_is_saved_if_all_peers_die(swarm, tmp_path):
    bootstrap, peer = swarm(), Peer(swarm())
    peer.train_until(2)
    stop = stop_in_the_background(bootstrap, peer)
    peer.opt.dht.shutdown()
    with pytest.raises(StateError, match="has that of epoch 2, from just before"):
        stop.result()
    run("export", "model.safetensors", "--checkpoint", tmp_path)
    assert_identical(peer.weights[2], safetensors.torch.load_file("model.safetensors"))


def test_a_peer_that_takes_no_step_is_saved_as_it_is(swarm, monkeypatch):
    monkeypatch.setattr(stopping, "_STEP_SECONDS", 0)
    peer = Peer(swarm())
    peer.train_until(1)
    assert "latest state that they have.\nSaved epoch 1" in run("stop", *at(peer.opt.dht))


def test_a_finished_run_is_saved_again_without_replacing_anything(swarm):
    bootstrap, peers = swarm(), [Peer(swarm(), mlp(), max_epochs=1) for _ in range(2)]
    train(peers, 1)
    for _ in range(2):
        run("stop", *at(bootstrap))
    assert set(os.listdir()) == {"run-final-epoch-00000001.safetensors", "run-final-epoch-00000001-2.safetensors"}
    together(finish_and_exit, peers)
    assert "nothing was saved" in run("stop", *at(bootstrap))
