"""The save at a run's end and on leaving: it happens whatever ends the loop, and its failure is raised."""

import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from covey.data import SwarmLoader
from covey.errors import CheckpointError, RankError
from covey.optim import Left
from tests.cluster.ranks import on_ranks, rank
from tests.optim.helpers import Peer, assert_identical, mlp, weights_of
from tests.optim.sites import SiteMember, whole_weights
from tests.support import ROOT, eventually


def block(folder):
    """Not even root can write below a file."""
    folder.rename(folder.with_name(f"{folder.name}, moved"))
    folder.touch()


def test_a_failed_save_at_the_end_raises_once_and_the_state_can_go_elsewhere(swarm, tmp_path):
    peer, epochs = Peer(swarm(), max_epochs=2), []
    peer.opt.resume(tmp_path / "full")
    peer.opt.add_epoch_callback(lambda _, epoch: epochs.append(epoch))
    block(tmp_path / "full")
    with pytest.raises(CheckpointError, match="of epoch 2, is not saved: could not write"):
        peer.train_until(2)
    peer.step()
    assert (peer.opt.finished, epochs) == (True, [1, 2])
    peer.opt.save_checkpoint(tmp_path / "elsewhere")
    other = Peer(swarm(), mlp(1), max_epochs=2)
    other.opt.load_checkpoint(tmp_path / "elsewhere")
    assert_identical(weights_of(peer.model), weights_of(other.model))


def test_a_peer_that_cannot_save_on_leaving_hands_over_and_then_raises(swarm, tmp_path):
    first = Peer(swarm())
    first.opt.resume(tmp_path / "full")
    first.train_until(3)
    block(tmp_path / "full")
    second = Peer(swarm(), mlp(1))
    eventually(lambda: first.opt.tracker.global_progress.num_peers == 2)

    def take_over():
        eventually(lambda: first.opt.local_progress.activity.name == "PAUSED")
        second.opt.load_state_from_peers()

    (taking := threading.Thread(target=take_over)).start()
    first.opt.request_leave()
    with pytest.raises(CheckpointError, match="is not saved"), first.opt:
        first.step()
    taking.join()
    assert not first.opt.is_alive()
    assert_identical(first.weights[3], weights_of(second.model))
    first.opt.save_checkpoint(tmp_path / "elsewhere")


CRASH_AFTER_A_SIGNAL = """
import signal, sys, covey
from tests.optim.helpers import Peer
peer = Peer(covey.DHT(start=True))
peer.opt.resume(sys.argv[1])
peer.opt.leave_on_signal()
peer.train_until(1)
signal.raise_signal(signal.SIGTERM)
raise RuntimeError("a worker was killed")
"""


def test_a_program_that_crashes_after_a_signal_still_saves(tmp_path):
    done = subprocess.run([sys.executable, "-c", CRASH_AFTER_A_SIGNAL, tmp_path], cwd=ROOT, capture_output=True)
    assert b"RuntimeError: a worker was killed" in done.stderr
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["epoch-00000001.safetensors"]


@on_ranks(2)
def test_all_ranks_hear_of_a_failed_last_save_and_can_save_elsewhere(tmp_path):
    for kind, leaves in [("ddp", False), ("fsdp", True)]:
        site = SiteMember(kind, "DiLoCo")
        site.opt.resume(tmp_path / kind)
        site.train_until(1)
        if not rank():
            block(tmp_path / kind)
        if leaves:
            site.opt.request_leave()
        with pytest.raises(CheckpointError, match="is not saved"):
            site.step() if leaves else site.opt.finish()
        assert (site.opt.finished, site.opt.is_alive()) == (not leaves, not leaves)
        site.opt.save_checkpoint(tmp_path / f"{kind} elsewhere")
        resumed = SiteMember(kind, "DiLoCo")
        resumed.opt.load_checkpoint(tmp_path / f"{kind} elsewhere")
        assert_identical(whole_weights(site.model), whole_weights(resumed.model))


@on_ranks(2)
def test_a_site_saves_though_the_loader_of_some_rank_fails_after_a_signal(tmp_path):
    for number, (kind, name, failing) in enumerate(
        [("ddp", "default", {0, 1}), ("fsdp", "DiLoCo", {0, 1}), ("ddp", "DiLoCo", {0}), ("fsdp", "default", {1})]
    ):
        samples = list(torch.arange(99))
        site = SiteMember(kind, name, data=(loader := SwarmLoader(samples, 2)))
        site.opt.resume(tmp_path / str(number))
        site.train_until(1)
        weights = whole_weights(site.model)
        if kind == "fsdp":
            site.step()
        if rank() in failing:
            samples.clear()
            site.opt.request_leave()
            with pytest.raises(Left):
                next(iter(loader))
        else:
            next(iter(loader))
            with pytest.raises(RankError), mock.patch("covey.cluster.comm.failures._DIAGNOSIS_SECONDS", 0.1):
                site.opt.step(batch_size=2)
        assert not site.opt.is_alive()
        dist.barrier()
        resumed = SiteMember(kind, name)
        resumed.opt.resume(tmp_path / str(number))
        assert resumed.opt.local_epoch == 1
        assert_identical(weights, whole_weights(resumed.model))
