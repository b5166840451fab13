"""The end of a run, in every mode."""

import os
import threading

import pytest
import torch

import covey
from covey.errors import CheckpointError, MismatchError
from tests.optim.helpers import Peer, assert_identical, mlp, weights_of
from tests.optim.runs import METHODS, Member, net, start
from tests.support import eventually, together


def train_to_the_end(member):
    while not member.opt.finished:
        member.step()


@pytest.mark.parametrize("name", METHODS)
def test_max_epochs_leaves_identical_weights_and_a_late_peer_is_told(swarm, name):
    members = start(swarm, METHODS[name], max_epochs=3)
    together(train_to_the_end, members)
    final = weights_of(members[0].model)
    members[0].step()
    late, last = Member(swarm(), METHODS[name], net(1), max_epochs=3), 4 if name == "local, every 2" else 3
    assert [(member.opt.finished, member.opt.local_epoch) for member in [*members, late]] == 4 * [(True, last)]
    assert_identical(final, *(weights_of(member.model) for member in [*members, late]))
    assert not torch.equal(final["0.weight"], net()[0].weight)


@pytest.mark.parametrize("name", ["default", "delayed averaging", "PowerSGD", "local, delayed", "DiLoCo", "streaming"])
def test_one_peer_finishes_the_run_for_all_with_their_buffers(swarm, name):
    first, *others = members = start(swarm, METHODS[name], model=lambda: mlp(norm=True))

    def run(member):
        while member is first and first.opt.local_epoch < 2:
            first.step()
        first.opt.finish() if member is first else train_to_the_end(member)

    together(run, members)
    assert {(member.opt.finished, member.opt.local_epoch) for member in others} == {(True, first.opt.local_epoch)}
    assert_identical(*(weights_of(member.model) for member in members))
    assert first.model[1].num_batches_tracked > 0


def test_peers_that_agree_download_nothing_and_an_auxiliary_hears_of_the_end(swarm, monkeypatch):
    peers, helper = [Peer(swarm()) for _ in range(2)], Peer(swarm(), auxiliary=True)
    together(lambda peer: peer.train_until(2), peers)
    monkeypatch.setattr("covey.optim.training.learner.TorchLearner.load", None)
    together(lambda peer: peer.opt.finish(), peers)
    eventually(lambda: helper.opt.finished)
    assert_identical(peers[0].weights[2], *(weights_of(peer.model) for peer in peers))


def test_drifted_weights_end_identical_even_under_a_lossy_codec(swarm):
    peers = [Peer(swarm(), load_state_compression=covey.Float16Compression()) for _ in range(2)]
    together(lambda peer: peer.train_until(1), peers)
    peers[1].model[0].weight.data += 1e-9
    together(lambda peer: peer.opt.finish(), peers)
    assert_identical(*(weights_of(peer.model) for peer in peers))


def test_a_paused_peer_delays_no_end_and_hears_of_it_after_the_others_have_gone(swarm):
    first, second = peers = [Peer(swarm()) for _ in range(2)]
    together(lambda peer: peer.train_until(1), peers)
    with second.opt.paused():
        first.opt.finish()
        first.opt.shutdown()
    assert second.opt.finished
    assert_identical(weights_of(first.model), weights_of(second.model))


def test_the_bootstrap_node_alone_remembers_the_end(swarm, tmp_path, caplog):
    swarm(num_replicas=1)
    dhts = [swarm(num_replicas=1) for _ in range(6)]
    peer = Peer(dhts[-1])
    peer.opt.resume(tmp_path)
    peer.train_until(2)
    peer.opt.finish()
    for dht in dhts:
        dht.shutdown()

    late, before = Peer(swarm(), mlp(1)), weights_of(mlp(1))
    for _ in range(8):
        late.step()
    assert (late.opt.finished, late.opt.local_epoch) == (True, 0)
    assert_identical(before, weights_of(late.model))
    assert caplog.text.count("finished at epoch 2, but no peer with those weights remains") == 1
    with pytest.raises(CheckpointError, match="finished at epoch 2, and this peer has only epoch 0"):
        late.opt.export(tmp_path / "untrained.safetensors")

    late.opt.resume(tmp_path)
    assert (late.opt.finished, late.opt.local_epoch) == (True, 2)
    assert not Peer(swarm(), run_id="another").opt.finished


def test_all_peers_must_have_one_max_epochs(swarm):
    Peer(swarm(), max_epochs=5)
    with pytest.raises(MismatchError, match="max_epochs is 6 here and 5 there"):
        Peer(swarm(), max_epochs=6)


def test_a_peer_that_is_waiting_for_its_group_is_released_by_the_end(swarm):
    first, second = peers = [Peer(swarm()) for _ in range(2)]
    together(lambda peer: peer.train_until(1), peers)
    waiting = threading.Thread(target=train_to_the_end, args=[first])
    waiting.start()
    eventually(lambda: first.opt.local_progress.activity.name == "CLOSING")
    second.opt.finish()
    waiting.join()
    assert_identical(weights_of(first.model), weights_of(second.model))


def test_an_older_checkpoint_does_not_replace_the_final_weights(swarm, tmp_path):
    swarm()
    peer = Peer(swarm())
    peer.train_until(1)
    peer.opt.save_checkpoint(tmp_path / "epoch-00000001.safetensors")
    peer.train_until(2)
    peer.opt.finish()
    late = Peer(swarm(), mlp(1))
    peer.opt.shutdown()
    eventually(lambda: late.opt.tracker.global_progress.num_peers == 1)
    late.opt.resume(tmp_path)
    assert_identical(weights_of(peer.model), weights_of(late.model))
    assert "epoch-00000002.safetensors" in os.listdir(tmp_path)


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_peer_that_has_missed_a_rollback_is_warned_if_nobody_has_its_state(swarm, tmp_path, caplog, has_finished):
    swarm()
    peer = Peer(swarm())
    peer.opt.save_checkpoint(tmp_path / "start")
    peer.train_until(2)
    peer.opt.save_checkpoint(tmp_path / "abandoned")
    peer.opt.roll_back(tmp_path / "start")
    if has_finished:
        peer.opt.finish()
    peer.opt.dht.shutdown()

    late = Peer(swarm())
    late.opt.load_checkpoint(tmp_path / "abandoned")
    late.step()
    late.step()
    assert caplog.text.count("was rolled back") == 1
    if has_finished:
        with pytest.raises(CheckpointError, match="was rolled back"):
            late.opt.export(tmp_path / "abandoned.safetensors")
