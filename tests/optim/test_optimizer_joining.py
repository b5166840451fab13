"""Joiners, laggards, checkpoints, and peers that do not belong."""

import functools
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.optim import lr_scheduler

from covey.averaging.state.snapshots import decode_state
from covey.compression import Float16Compression
from covey.errors import MismatchError
from covey.optim.training import snapshots
from tests.optim.helpers import (
    PATIENCE,
    Peer,
    adam,
    assert_equals_plain_torch,
    assert_identical,
    mlp,
    rejoin,
    sgd,
    train,
    warm_up,
    weights_of,
)
from tests.support import eventually, together


@pytest.fixture
def downloads(monkeypatch):
    """The tensors of each state that a peer has downloaded."""
    states = []

    def spy(*arguments):
        metadata, tensors = decode_state(*arguments)
        states.append([tensor.clone() for tensor in tensors])
        return metadata, tensors

    monkeypatch.setattr(snapshots, "decode_state", spy)
    return states


def everything_of(peer):
    return weights_of(peer.model), peer.opt.state_dict()["state"], [group["lr"] for group in peer.opt.param_groups]


def await_news(peer, epoch):
    eventually(lambda: peer.opt.tracker.global_epoch == epoch)


@pytest.mark.parametrize(
    ("optimizer", "dtype"), [(adam, torch.float64), (torch.optim.NAdam, torch.bfloat16)], ids=["Adam", "NAdam"]
)
def test_a_joiner_during_warm_up_equals_its_donor(swarm, optimizer, dtype):
    donor = Peer(swarm(), mlp(0, norm=True, dtype=dtype), optimizer=optimizer, scheduler=warm_up)
    donor.train_until(5)
    joiner = Peer(swarm(), mlp(1, norm=True, dtype=dtype), optimizer=optimizer, scheduler=warm_up)
    assert not joiner.opt.is_synchronized_with_peers()
    joiner.step()
    assert joiner.opt.is_synchronized_with_peers()
    assert joiner.opt.local_progress.samples_accumulated == 0
    assert_identical(everything_of(donor), everything_of(joiner))
    rejoin(joiner, donor)
    train([donor, joiner], 8)
    assert_identical(everything_of(donor), everything_of(joiner))
    assert joiner.opt.param_groups[0]["lr"] == pytest.approx(joiner.opt.defaults["lr"] * 9 / 20)
    assert joiner.opt.peer_id in donor.rounds[8]


def test_a_joiner_keeps_its_own_choice_of_kernel(swarm):
    Peer(swarm(), optimizer=functools.partial(adam, fused=True)).train_until(1)
    joiner = Peer(swarm(), mlp(1), optimizer=functools.partial(adam, foreach=False))
    joiner.opt.load_state_from_peers()
    group = joiner.opt.param_groups[0]
    assert (joiner.opt.local_epoch, group["fused"], group["foreach"]) == (1, None, False)


@pytest.mark.parametrize(("lag", "expected_downloads"), [(1, 0), (4, 1)])
def test_a_peer_that_stops_stepping_is_left_behind_and_catches_up(swarm, downloads, caplog, lag, expected_downloads):
    peers = runner, laggard = [Peer(swarm(), mlp(norm=True), matchmaking_time=1, scheduler=warm_up) for _ in range(2)]
    laggard.step()
    runner.train_until(lag)
    assert caplog.text.count(f"without peer {laggard.opt.peer_id}") == 1  # It is awaited only once.
    await_news(laggard, lag)
    laggard.step()
    assert len(downloads) == expected_downloads
    assert_identical(everything_of(runner), everything_of(laggard))
    rejoin(laggard, runner)
    train(peers, lag + 1)
    assert len(runner.rounds[lag + 1]) == 2
    assert_equals_plain_torch(peers, mlp(norm=True), adam, warm_up)


def test_a_download_that_lasts_five_epochs(swarm, monkeypatch):
    arrived, released, calls = threading.Event(), threading.Event(), []

    def slow(*arguments):
        calls.append(None)
        arrived.set()
        assert released.wait(PATIENCE)
        return decode_state(*arguments)

    monkeypatch.setattr(snapshots, "decode_state", slow)
    donor = Peer(swarm(), scheduler=warm_up)
    donor.train_until(2)
    joiner = Peer(swarm(), mlp(1), scheduler=warm_up)
    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit(joiner.opt.load_state_from_peers)
        assert arrived.wait(PATIENCE)
        donor.train_until(7)
        await_news(joiner, 7)
        released.set()
        joining.result()
    assert (joiner.opt.local_epoch, len(calls)) == (7, 1)
    rejoin(joiner, donor)
    train([donor, joiner], 9)
    assert joiner.opt.peer_id in donor.rounds[9]
    assert_equals_plain_torch([donor, joiner], mlp(), adam, warm_up)


@pytest.mark.parametrize("alone", [False, True])
def test_an_update_that_is_interrupted_is_never_taken_twice(swarm, alone):
    peers = [Peer(swarm(), scheduler=warm_up) for _ in range(1 if alone else 2)]
    train(peers, 1)

    def interrupt(*_):
        raise KeyboardInterrupt

    def run(peer):
        if peer is peers[-1]:
            with peer.opt.opt.register_step_post_hook(interrupt), pytest.raises(KeyboardInterrupt):
                peer.train_until(2)
        else:
            peer.train_until(2)

    together(run, peers)
    assert (peers[-1].opt.local_epoch, peers[-1].opt.local_progress.samples_accumulated) == (1, 0)
    rejoin(peers[-1], peers[0])
    train(peers, 4)
    assert peers[-1].opt.scheduler.last_epoch == peers[-1].opt.local_progress.epoch == 4
    if not alone:
        assert_equals_plain_torch(peers, mlp(), adam, warm_up)


def test_nobody_waits_for_a_peer_that_shut_down(swarm, caplog):
    stays, leaves = Peer(swarm()), Peer(swarm())
    train([stays, leaves], 1)
    leaves.opt.shutdown()
    stays.train_until(3)
    assert list(stays.rounds[3]) == [stays.opt.peer_id]
    assert "without peer" not in caplog.text


def test_min_group_size_keeps_an_epoch_open_with_its_gradients(swarm, caplog):
    first = Peer(swarm(), batch_size=16, min_group_size=2, averaging_timeout=1)
    first.step()
    assert (first.opt.local_epoch, first.opt.local_progress.samples_accumulated) == (0, 16)
    assert "Epoch 0 stays open" in caplog.text
    peers = [first, Peer(swarm(), min_group_size=2)]
    train(peers, 1)
    assert first.rounds[1][first.opt.peer_id] >= 32
    assert_equals_plain_torch(peers, mlp())


def checkpoint_of(peer):
    file = io.BytesIO()
    torch.save((peer.model.state_dict(), peer.opt.state_dict()), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("weights_first", [True, False])
def test_a_resumed_run_equals_an_unbroken_one(swarm, weights_first):
    before = Peer(swarm(), scheduler=warm_up)
    before.train_until(3)
    weights, state = checkpoint_of(before)
    before.opt.shutdown()
    after = Peer(swarm(), mlp(1), scheduler=warm_up)
    loads = [lambda: after.model.load_state_dict(weights), lambda: after.opt.load_state_dict(state)]
    for load in loads if weights_first else reversed(loads):
        load()
    assert state["state"]["local_epoch"] == after.opt.local_epoch == 3
    after.train_until(6)
    after.rounds |= before.rounds
    after.weights |= before.weights
    assert_equals_plain_torch([after, before], mlp(), adam, warm_up)


@pytest.mark.parametrize("restorer", [0, 1], ids=["restores first", "restores second"])
def test_a_checkpoint_wins_over_a_fresh_peer(swarm, restorer):
    old = Peer(swarm(), scheduler=warm_up)
    old.train_until(3)
    weights, state = checkpoint_of(old)
    old.opt.shutdown()
    peers = [Peer(swarm(), mlp(seed), scheduler=warm_up) for seed in (1, 2)]
    peers[restorer].model.load_state_dict(weights)
    peers[restorer].opt.load_state_dict(state)
    await_news(peers[1 - restorer], 3)
    peers[1 - restorer].step()
    assert_identical(everything_of(old), *map(everything_of, peers))


def test_a_broken_checkpoint_changes_nothing(swarm):
    peer = Peer(swarm(), scheduler=warm_up)
    peer.train_until(2)
    _, state = checkpoint_of(peer)
    peer.train_until(4)
    del state["state"][0]["step"]
    with pytest.raises(KeyError, match="step"):
        peer.opt.load_state_dict(state)
    peer.train_until(6)
    assert_equals_plain_torch([peer], mlp(), adam, warm_up)


def with_frozen_layer(seed=0):
    model = mlp()
    model[0] = mlp(seed)[0].requires_grad_(False)
    return model


def sequence(gamma=0.5, milestone=3):
    return lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.ConstantLR(opt), lr_scheduler.ExponentialLR(opt, gamma)], [milestone]
    )


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"optimizer": sgd, "scheduler": None}, "the optimizer class is SGD here and Adam there"),
        ({"optimizer": functools.partial(adam, lr=0.1)}, "lr is 0.1 here and 0.01 there"),
        ({"optimizer": functools.partial(adam, betas=(0.8, 0.999))}, r"betas is \(0.8, 0.999\) here"),
        ({"target_batch_size": 32}, "target_batch_size is 32 here and 16 there"),
        ({"grad_compression": Float16Compression()}, "grad_compression is Float16Compression"),
        ({"scheduler": None}, "the scheduler class is None here and SequentialLR there"),
        ({"scheduler": sequence(gamma=0.9)}, "gamma is 0.9 here and 0.5 there"),
        ({"scheduler": sequence(milestone=5)}, r"milestones is \(5\) here and \(3\) there"),
        ({"model": with_frozen_layer().float()}, r"parameter 2.weight is float32\[1, 8\] here and float64"),
        ({"model": with_frozen_layer(1)}, "frozen weight 0.weight is .* with hash"),
    ],
)
def test_a_joiner_with_other_settings_is_told_the_first_difference(swarm, options, difference):
    run = Peer(swarm(), with_frozen_layer(), scheduler=sequence())
    run.step()
    with pytest.raises(MismatchError, match=difference):
        Peer(swarm(), **{"model": with_frozen_layer(), "scheduler": sequence()} | options)
    run.train_until(2)
    assert_equals_plain_torch([run], with_frozen_layer(), adam, sequence())


def test_frozen_weights_are_never_sent(swarm, downloads):
    donor = Peer(swarm(), with_frozen_layer())
    donor.train_until(1)
    model = with_frozen_layer()
    model[2].reset_parameters()  # From an equal start, it would apply the kept result and download nothing.
    joiner = Peer(swarm(), model)
    rejoin(joiner, donor)
    train([donor, joiner], 2)
    (downloaded,) = downloads
    with joiner.opt.grad_averager.get_tensors() as gradients, joiner.opt.state_averager.get_tensors() as weights:
        assert {tuple(t.shape) for t in (*downloaded, *gradients, *weights)} == {(1, 8), (1,), ()}
    assert_equals_plain_torch([donor, joiner], with_frozen_layer())
