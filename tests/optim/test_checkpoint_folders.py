"""Folders of checkpoints: shared by peers and runs, after forks, and on full disks."""

import os
import shutil

import pytest
import safetensors.torch
import torch

from covey.checkpoint import folder as checkpoint_folder
from covey.checkpoint import format as checkpoint_format
from covey.checkpoint.format import Label
from covey.errors import CheckpointError
from covey.optim.checkpoint_policy import _Periodic
from covey.run.version import Version
from tests.optim.helpers import Peer, assert_identical, mlp, train, weights_of
from tests.optim.runs import METHODS, Member, net, start
from tests.optim.runs import train as train_members
from tests.support import together


def save(folder, epoch, samples, keep=9, generation=0):
    content = {"model": {"weight": torch.ones(2)}, "epoch": epoch}
    label = Label() if samples is None else Label("run", samples)
    return checkpoint_folder.write_numbered(folder, epoch, content, keep, generation, label)


def epochs_in(folder):
    return [file.epoch for file in checkpoint_folder.ranked(checkpoint_folder.listing(folder))]


def private_state(member):
    own = member.opt.state_dict()["covey"]
    return own["steps"], {name: t.clone() for name, t in own["tensors"].items() if name.startswith("private/")}


@pytest.mark.parametrize(("name", "options"), [("sparse", {}), ("DiLoCo", {"offload_optimizer": True})])
def test_each_peers_private_state_is_resumed_once(swarm, tmp_path, name, options):
    members = start(swarm, METHODS[name], sizes=(3, 4), **options)
    for member in members:
        member.opt.resume(tmp_path, every=1, keep=1)
    train_members(members, 2)
    with members[0].opt.shared_weights():
        shared = weights_of(members[0].model)
    for member in members:
        member.step()
    saved = [(weights_of(member.model), private_state(member)) for member in members]
    for member in members:
        member.opt.request_leave()
    together(lambda member: member.opt.shutdown(), members)
    assert sorted(os.listdir(tmp_path)) == ["epoch-00000002-2.safetensors", "epoch-00000002.safetensors"]

    *resumed, extra = everyone = [Member(swarm(), METHODS[name], net(seed), **options) for seed in range(3)]
    for member in everyone:
        member.opt.resume(tmp_path)
    for member, (weights, (steps, tensors)) in zip(resumed, saved, strict=True):
        assert_identical(weights, weights_of(member.model))
        assert private_state(member)[0] == steps == 1
        assert_identical(tensors, private_state(member)[1])
    assert_identical(shared, weights_of(extra.model))
    assert (extra.opt.local_epoch, private_state(extra)[0]) == (2, 0)
    assert not any(tensor.any() for tensor in private_state(extra)[1].values())


def test_two_runs_neither_resume_nor_remove_each_others_files(swarm, tmp_path, caplog):
    weights = {}
    for name, epochs in [("long", 5), ("short", 2), ("long", 6), ("short", 3)]:
        peer = Peer(swarm(), mlp(epochs), run_id=name)
        peer.opt.resume(tmp_path, every=1, keep=1)
        assert_identical(weights.get(name, weights_of(mlp(epochs))), weights_of(peer.model))
        peer.train_until(epochs)
        weights[name] = weights_of(peer.model)
        peer.opt.shutdown()
    assert sorted(epochs_in(tmp_path)) == [3, 6]
    assert "no checkpoint of run 'short', only of 'long'" in caplog.text
    with pytest.raises(CheckpointError, match="of the runs 'long', 'short'"):
        checkpoint_folder.read_any(tmp_path)


def test_a_folder_without_labels_resumes_and_is_then_pruned(swarm, tmp_path):
    peer = Peer(swarm())
    peer.train_until(2)
    peer.opt.save_checkpoint(path := tmp_path / "epoch-00000002.safetensors")
    checkpoint_format.write(path, checkpoint_format.read(path))
    peer.opt.shutdown()
    resumed = Peer(swarm(), mlp(1))
    resumed.opt.resume(tmp_path, every=1, keep=2)
    assert_identical(peer.weights[2], weights_of(resumed.model))
    resumed.train_until(4)
    assert epochs_in(tmp_path) == [3, 4]


def test_samples_decide_what_is_newest_and_what_is_kept(tmp_path):
    save(tmp_path / "abandoned", 99, 9999)
    for epoch, samples in [(13, 130), (14, 140), (10, 300)]:
        save(tmp_path, epoch, samples, keep=2)
    assert (epochs_in(tmp_path), checkpoint_folder.read_any(tmp_path)["epoch"]) == ([14, 10], 10)
    save(tmp_path, 11, 330, keep=2)
    assert epochs_in(tmp_path) == [10, 11]
    save(tmp_path, 1, 10, keep=2, generation=1)
    assert epochs_in(tmp_path) == [11, 1]


def test_a_fresh_start_does_not_remove_longer_training_that_records_no_samples(tmp_path):
    for epoch, samples in [(100, None), (1, 10), (2, 20)]:
        save(tmp_path, epoch, samples, keep=1)
    assert epochs_in(tmp_path) == [2, 100]


def test_saving_is_due_when_a_fork_lowers_the_epoch_but_not_when_the_state_is_lost(tmp_path):
    habit = _Periodic(tmp_path, 10, 3, None, Version(14, samples=140))
    assert habit.is_due(Version(10, samples=300))
    assert not habit.is_due(Version())
    habit.seen = Version(8, samples=300)
    assert [habit.is_due(Version(epoch, samples=400)) for epoch in (9, 10)] == [False, True]


@pytest.mark.parametrize("moment", ["read_label", "read"])
def test_a_file_that_is_pruned_after_the_listing_gives_way_to_its_successor(tmp_path, monkeypatch, moment):
    save(tmp_path, 1, 10)
    original = getattr(checkpoint_folder, moment)

    def prune_first(path):
        monkeypatch.undo()
        save(tmp_path, 2, 20, keep=1)
        return original(path)

    monkeypatch.setattr(checkpoint_folder, moment, prune_first)
    assert checkpoint_folder.read_any(tmp_path)["epoch"] == 2


def test_a_changed_label_is_damage(tmp_path):
    path = save(tmp_path, 1, 1234)
    path.write_bytes(path.read_bytes().replace(b'"1234"', b'"9234"'))
    with pytest.raises(CheckpointError, match="is damaged"):
        checkpoint_format.read(path)


def test_a_full_disk_costs_the_oldest_files_but_never_the_last_whole_one(tmp_path, monkeypatch):
    room, save_file = 2, safetensors.torch.save_file

    def save_if_there_is_room(*arguments):
        if len(epochs_in(tmp_path)) >= room:
            raise safetensors.SafetensorError("I/O error: No space left on device (os error 28)")
        save_file(*arguments)

    monkeypatch.setattr(safetensors.torch, "save_file", save_if_there_is_room)
    newest = [save(tmp_path, epoch, epoch) for epoch in range(1, 5)][-1]
    assert epochs_in(tmp_path) == [3, 4]
    os.truncate(newest, newest.stat().st_size - 1)
    with pytest.raises(CheckpointError, match="No space left"):
        save(tmp_path, 5, 5)
    assert checkpoint_folder.read_any(tmp_path)["epoch"] == 3


@pytest.mark.logs_errors
def test_a_failed_periodic_save_is_tried_again_soon(swarm, tmp_path):
    peer = Peer(swarm())
    peer.opt.save_periodically(tmp_path, every=5)
    for epoch in (5, 6):
        (tmp_path / f"epoch-{epoch:08d}.safetensors").mkdir()
    peer.train_until(9)
    assert [path.name for path in tmp_path.glob("epoch*") if path.is_file()] == ["epoch-00000008.safetensors"]


def test_peers_may_export_the_same_weights_to_one_place_at_once(swarm, tmp_path):
    peers = [Peer(swarm(), max_epochs=1) for _ in range(3)]
    train(peers, 1)
    path = tmp_path / "model" / "model.safetensors"
    for _ in range(5):
        shutil.rmtree(path.parent, ignore_errors=True)
        assert together(lambda peer: peer.opt.export(path.parent), peers) == 3 * [[path]]
        assert os.listdir(path.parent) == [path.name]
    with pytest.raises(CheckpointError, match="exists with other content"):
        Peer(swarm(), run_id="another").opt.export(path)
    assert_identical(weights_of(peers[0].model), safetensors.torch.load_file(path))
