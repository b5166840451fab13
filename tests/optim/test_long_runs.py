"""Evaluating, leaving and resuming, and rolling back."""

import io
import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest
import safetensors.torch
import torch

from covey.errors import CheckpointError
from covey.optim import Left
from covey.optim.training.learner import TorchLearner
from covey.utils import spool
from tests.optim.helpers import (
    Odd,
    Peer,
    assert_identical,
    await_news,
    loss_of,
    mlp,
    rejoin,
    train,
    warm_up,
    weights_of,
)
from tests.optim.readers import Reader, numbers
from tests.optim.runs import METHODS, Member, assert_equals_reference, net, start
from tests.optim.runs import train as train_members
from tests.support import eventually, together


@pytest.fixture
def downloads(monkeypatch):
    """The epochs of the peers that have downloaded a state."""
    epochs, load = [], TorchLearner.load
    monkeypatch.setattr(
        TorchLearner,
        "load",
        lambda self, snapshot, ours, limit: epochs.append(ours.epoch) or load(self, snapshot, ours, limit),
    )
    return epochs


@pytest.fixture
def handlers():
    """Put the signal handlers back afterwards."""
    names = "SIGTERM", "SIGCHLD", "SIGBREAK"
    before = {number: signal.getsignal(number) for number in signal.Signals if number.name in names}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", ["default", "local", "DiLoCo", "DiLoCo, offloaded", "streaming", "sparse"])
def test_shared_weights_are_the_same_on_all_peers_and_training_goes_on_untouched(swarm, name):
    members, shown = start(swarm, METHODS[name], sizes=(3, 4)), []
    train_members(members, 2)
    for member in members:
        member.step()
        own = weights_of(member.model)
        with member.opt.shared_weights():
            shown.append(weights_of(member.model))
            with pytest.raises(RuntimeError, match="inside shared_weights"):
                member.opt.step(batch_size=1)
        assert_identical(own, weights_of(member.model))
        assert torch.equal(own["0.weight"], shown[-1]["0.weight"]) == (name == "default")
    assert_identical(*shown)
    train_members(members, 4)
    assert_equals_reference(members, METHODS[name].reference)


def test_shared_weights_and_exports_have_the_agreed_buffers(swarm, tmp_path):
    peer = Peer(swarm(), mlp(norm=True))
    peer.train_until(1)
    peer.step()
    own = weights_of(peer.model)
    with peer.opt.shared_weights():
        assert_identical(peer.weights[1], weights_of(peer.model))
    assert_identical(dict(peer.weights[1]), safetensors.torch.load_file(*peer.opt.export(tmp_path)))
    assert_identical(own, weights_of(peer.model))


@pytest.mark.parametrize(("missed", "replays"), [(1, True), (2, True), (9, False)])
def test_a_pause_delays_nobody_and_ends_in_the_cheaper_way_to_catch_up(swarm, downloads, monkeypatch, missed, replays):
    monkeypatch.setattr(spool, "LEAST_SPOOLED_BYTES", 1)
    first, second = peers = [Peer(swarm(), matchmaking_time=3600) for _ in range(2)]
    train(peers, 2)
    changes = []
    second.opt.add_epoch_callback(lambda *change: changes.append(change))
    second.opt.add_epoch_callback(lambda *change: changes.append(("tenth", *change)), every=10)
    second.step()
    with second.opt.paused():
        await_news(peers)
        first.train_until(2 + missed)
        assert first.rounds[3] == {first.opt.peer_id: 16}
        eventually(lambda: second.opt.tracker.global_epoch == 2 + missed)
    assert_identical(weights_of(first.model), weights_of(second.model))
    assert downloads == ([] if replays else [2])
    assert changes == [(2, 2 + missed), *[("tenth", 2, 11)] * (not replays)]
    rejoin(second, first)
    train(peers, 3 + missed)
    assert second.opt.peer_id in first.opt.last_round


def step_until_left(member):
    try:
        while True:
            member.step()
    except Left as leaving:
        return leaving.code


@pytest.mark.parametrize("name", ["default", "delayed averaging", "PowerSGD", "local, delayed", "DiLoCo", "streaming"])
def test_every_peer_leaves_at_once_and_the_run_resumes_within_an_epoch(swarm, tmp_path, name):
    def join():
        members = start(swarm, METHODS[name])
        for number, member in enumerate(members):
            member.opt.resume(tmp_path / str(number), every=1000)
        return members

    swarm()
    members, reached = join(), []

    def pre_empt(previous, epoch):
        reached.append(max(member.sent for member in members))
        for member in members:
            member.opt.request_leave()

    members[0].opt.add_epoch_callback(pre_empt, every=3)
    assert together(step_until_left, members) == [143] * 3
    assert not any(member.opt.is_alive() for member in members)
    furthest = max(member.opt.local_epoch for member in members)
    assert furthest >= max(reached[0] - 1, 3)

    members = join()
    assert max(member.opt.local_epoch for member in members) == furthest
    train_members(members, furthest + 2)
    together(lambda member: member.opt.finish(), members)
    assert_identical(*(weights_of(member.model) for member in members))


def test_a_peer_that_waits_for_a_silent_one_still_leaves_in_time(swarm, tmp_path, monkeypatch):
    monkeypatch.setattr("covey.optim.peer._LAST_ROUND_SECONDS", 0.05)
    first, _ = peers = [Peer(swarm(), matchmaking_time=3600, averaging_timeout=3600) for _ in range(2)]
    first.opt.resume(tmp_path)
    train(peers, 1)

    def pre_empt():
        eventually(lambda: first.opt.local_progress.activity.name == "CLOSING")
        first.opt.request_leave()

    threading.Thread(target=pre_empt).start()
    assert step_until_left(first) == 143
    assert os.listdir(tmp_path) == ["epoch-00000001.safetensors"]


def test_the_only_peer_with_the_state_stays_until_another_has_it(swarm):
    first = Peer(swarm())
    first.train_until(3)
    second = Peer(swarm(), mlp(1))
    eventually(lambda: first.opt.tracker.global_progress.num_peers == 2)
    first.opt.request_leave()
    leaving = threading.Thread(target=step_until_left, args=[first])
    leaving.start()
    eventually(lambda: first.opt.local_progress.activity.name == "PAUSED")
    second.opt.load_state_from_peers()
    leaving.join()
    assert_identical(first.weights[3], weights_of(second.model))


@pytest.mark.usefixtures("handlers")
@pytest.mark.parametrize("comes_early", [False, True])
def test_a_signal_cuts_an_evaluation_short_and_the_local_steps_are_saved(swarm, tmp_path, monkeypatch, comes_early):
    member, show = Member(swarm(), METHODS["DiLoCo"]), TorchLearner.show_shared_weights
    if comes_early:
        monkeypatch.setattr(
            TorchLearner, "show_shared_weights", lambda self: signal.raise_signal(signal.SIGTERM) or show(self)
        )
    member.opt.resume(tmp_path)
    member.train_until(1)
    member.step()
    own = weights_of(member.model)

    def evaluate():
        with member.opt.paused(), member.opt.shared_weights():
            if not comes_early:
                signal.raise_signal(signal.SIGTERM)
            pytest.fail("the evaluation went on")

    member.opt.leave_on_signal()
    with pytest.raises(Left):
        evaluate()
    resumed = Member(swarm(), METHODS["DiLoCo"], net(1))
    resumed.opt.resume(tmp_path)
    assert_identical(own, weights_of(resumed.model))


@pytest.mark.usefixtures("handlers")
@pytest.mark.posix("fork")
def test_a_signal_that_also_ends_the_loaders_workers_still_saves(swarm, tmp_path):
    others = set(multiprocessing.active_children())
    loading = {"num_workers": 1, "multiprocessing_context": "fork"}  # Only our own child's end is signalled to us.
    reader = Reader(swarm(), numbers(99), 4, loading, target_batch_size=4)
    reader.opt.resume(tmp_path)
    reader.opt.leave_on_signal()
    reader.step()
    [worker] = set(multiprocessing.active_children()) - others
    signal.raise_signal(signal.SIGTERM)
    worker.kill()
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGCHLD)  # The system's own may still be on its way.
    with pytest.raises(Left):
        reader.opt.step(batch_size=4)
    worker.join()
    assert os.listdir(tmp_path) == ["epoch-00000001.safetensors"]


def test_a_peer_that_is_to_leave_saves_though_its_loader_fails(swarm, tmp_path):
    samples = list(range(99))
    reader = Reader(swarm(), samples, target_batch_size=4)
    reader.opt.resume(tmp_path)
    reader.step()
    samples.clear()
    reader.opt.request_leave()
    assert step_until_left(reader) == 143
    assert os.listdir(tmp_path) == ["epoch-00000001.safetensors"]


@pytest.mark.usefixtures("handlers")
def test_after_a_shutdown_a_signal_goes_to_its_earlier_handler(swarm):
    heard = []
    signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    with Peer(swarm()).opt as opt:
        opt.leave_on_signal()
    signal.raise_signal(signal.SIGTERM)
    assert heard == [signal.SIGTERM]


def test_a_rollback_refuses_what_would_break_every_peer_and_takes_any_kind_of_number(swarm, tmp_path):
    peer = Peer(swarm())
    peer.opt.save_checkpoint(path := tmp_path / "start")
    for bad in [{"betas": 0.9}, {"betas": [0.9]}, {"lr": [0.1]}]:
        with pytest.raises(ValueError, match="must be like its present value"):
            peer.opt.roll_back(path, bad)
    for bad in [0.1, "lr", [0.1]]:
        with pytest.raises(TypeError, match="hyperparameters must be a dict"):
            peer.opt.roll_back(path, bad)
    peer.opt.roll_back(path, {"lr": torch.tensor(0.5), "betas": [np.float32(0.5), 0.75]})
    joiner = Peer(swarm(), mlp(1))
    joiner.opt.load_state_from_peers()
    assert [joiner.opt.param_groups[0][name] for name in ("lr", "betas")] == [0.5, (0.5, 0.75)]


def test_an_export_has_weights_that_were_loaded_late_and_never_a_joiners_untrained_ones(swarm, tmp_path):
    member = Member(swarm(), METHODS["DiLoCo"])
    member.model.load_state_dict(pretrained := weights_of(net(1)))
    assert_identical(pretrained, safetensors.torch.load_file(*member.opt.export(tmp_path / "start.safetensors")))
    member.train_until(1)
    with pytest.raises(CheckpointError, match="call load_state_from_peers"):
        Member(swarm(), METHODS["DiLoCo"]).opt.export(tmp_path / "untrained.safetensors")


@pytest.mark.parametrize("is_closed", [False, True])
def test_saving_needs_no_real_stderr(swarm, tmp_path, monkeypatch, is_closed):
    peer, closed = Peer(swarm()), io.StringIO()
    closed.close()
    with monkeypatch.context() as redirected:
        redirected.setattr("sys.stderr", closed if is_closed else object())
        peer.opt.save_checkpoint(tmp_path / "file")


@pytest.mark.parametrize("name", ["default", "delayed averaging", "PowerSGD", "local, delayed", "DiLoCo", "sparse"])
def test_all_peers_adopt_a_rollback_even_one_that_returns_with_more_training(swarm, tmp_path, name):
    def join(number, seed=0):
        member = Member(swarm(), METHODS[name], net(seed), seed=number, scheduler=warm_up)
        member.opt.resume(tmp_path / str(number), every=1, keep=9)
        return member

    first, second, absent = members = [join(number) for number in range(3)]
    train_members(members, 2)
    with first.opt.shared_weights():
        earlier = weights_of(first.model)
    first.opt.save_checkpoint(tmp_path / "good")
    train_members(members, 6)
    absent.opt.shutdown()

    changes = []
    second.opt.add_epoch_callback(lambda *change: changes.append(change), every=100)
    first.opt.roll_back(tmp_path / "good", {"lr": 0.5, "eps": 0.25})
    for member in (second, absent := join(2, seed=1)):
        eventually(lambda member=member: not member.opt.is_synchronized_with_peers())
        member.opt.load_state_from_peers()
        assert (member.opt.generation, member.opt.local_epoch) == (1, 2)
        assert_identical(earlier, weights_of(member.model))
    assert changes == [(6, 2)]

    train_members(members := [first, second, absent], 4)
    for member in members:
        member.opt.shutdown()
    for member in [*members, join(1)]:
        position, group = member.opt.scheduler.last_epoch, member.opt.param_groups[0]
        assert (member.opt.generation, member.opt.local_epoch, group["eps"]) == (1, 4, 0.25)
        assert group["lr"] == pytest.approx(0.5 * min((position + 1) / 20, 1))


@pytest.mark.parametrize("scheduler", [None, lambda inner: torch.optim.lr_scheduler.CosineAnnealingLR(inner, 9)])
def test_after_a_rollback_a_finished_run_trains_as_plain_torch_does_at_the_new_rate(swarm, tmp_path, scheduler):
    peer = Peer(
        swarm(), optimizer=lambda params: torch.optim.SGD(params, 0.1), scheduler=scheduler, target_batch_size=4
    )
    peer.opt.save_checkpoint(tmp_path / "start")
    peer.train_until(2)
    peer.opt.finish()
    for bad, cause in [({"rate": 1}, "no hyperparameter 'rate'"), ({"lr": -1}, "lr must be"), ([{}, {}], "2 entries")]:
        with pytest.raises(ValueError, match=cause):
            peer.opt.roll_back(tmp_path / "start", bad)
    assert peer.opt.finished
    peer.opt.roll_back(tmp_path / "start", {"lr": 0.02})
    peer.train_until(4)

    sgd = torch.optim.SGD((model := mlp()).parameters(), 0.02)
    schedule = scheduler and scheduler(sgd)
    for epoch in range(4):
        sgd.zero_grad()
        loss_of(model, peer.batches[epoch][-1]).backward()
        sgd.step()
        schedule and schedule.step()
    torch.testing.assert_close(weights_of(peer.model), weights_of(model))
    assert not Peer(
        swarm(), optimizer=lambda params: torch.optim.SGD(params, 0.1), scheduler=scheduler, target_batch_size=4
    ).opt.finished


def test_a_checkpoint_leaves_frozen_weights_out_and_refuses_another_base(swarm, tmp_path):
    def with_base(seed):
        model = Odd()
        model.base = torch.nn.Embedding.from_pretrained(torch.full((1000, 100), float(seed)))
        return Peer(swarm(), model, run_id=f"base {seed}")

    peer, other = with_base(0), with_base(1)
    peer.train_until(1)
    peer.opt.save_checkpoint(path := tmp_path / "small")
    assert path.stat().st_size < peer.model.base.weight.nbytes / 20
    before = weights_of(other.model)
    with pytest.raises(CheckpointError, match=r"another frozen base: base\.weight is .* here and .* there"):
        other.opt.load_checkpoint(path)
    assert_identical(before, weights_of(other.model))


def test_a_spool_that_finds_the_disk_full_gives_memory(monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", full)
    own = spool.Spool(1 << 40)
    assert [bytes(own.keep(data)) for data in (b"one", b"two")] == [b"one", b"two"]
    assert caplog.text.count("No space left") == 1
