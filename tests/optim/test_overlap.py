"""Gradients travel during the last backward pass, and whatever the program then does to them still counts."""

import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import covey
from covey.averaging.tensors.device_io import DeviceReader
from covey.compression import Float16Compression
from covey.optim.training import draft
from covey.tensors import devices, transfer
from tests.accelerator.devices import accelerator, on_any_device, on_standin
from tests.optim.helpers import PATIENCE, Odd, Peer, assert_equals_plain_torch, loss_of, mlp, sgd
from tests.support import eventually, together

WARM_UP = 3


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(draft, "PART_BYTES", 1)
    monkeypatch.setattr(transfer, "BUCKET_BYTES", 64)


def plain(peer):
    peer.backward()
    yield


def has_sent(runners):
    return any(runner.is_running and runner.meter.report.bytes_sent for runner in runners)


class Pair:
    """Two peers that take their batches in lockstep. A batch is a generator, which yields after its backward pass.

    It yields True afterwards if it has taken its own step.
    """

    def __init__(self, swarm, model=mlp, device="cpu", batches=1, usual=plain, **options):
        self._usual = usual
        self.model, self.batches = lambda: model().to(device), batches
        options = {"target_batch_size": 8 * batches, "optimizer": sgd, "part_size_bytes": 64} | options
        self.peers = [Peer(swarm(), self.model(), **options) for _ in range(2)]
        self._barrier = threading.Barrier(2)
        self.train(WARM_UP, awaits_bytes=False)

    def train(self, epochs=1, odd=None, *, awaits_bytes=True):
        """`odd` is the first peer's last batch of each epoch. Return the reports of the last round."""

        def run(peer, last_batch):
            for epoch in range(peer.opt.local_epoch, peer.opt.local_epoch + epochs):
                while peer.opt.local_epoch == epoch:
                    is_last = awaits_bytes and peer.opt.local_progress.steps == self.batches - 1
                    self._take(peer, last_batch if is_last and last_batch else self._usual, is_last)
                    if awaits_bytes and not is_last:
                        eventually(lambda: peer.opt.tracker.global_progress.samples_accumulated >= 8)
                        self._barrier.wait(PATIENCE)
                peer.record()
            return peer.opt.last_report

        return together(lambda pair: run(*pair), zip(self.peers, (odd, None), strict=True))

    def _take(self, peer, batch, awaits_bytes):
        work = batch(peer)
        next(work)
        if awaits_bytes:
            rounds = peer.opt._peer.service.rounds
            eventually(lambda: not rounds.of_epoch or rounds.of_epoch.is_done or has_sent(rounds.peer._runners))
            self._barrier.wait(PATIENCE)
        if not next(work, False):
            peer.opt.step(batch_size=peer.batch_size)

    def check(self, **options):
        assert_equals_plain_torch(self.peers, self.model(), sgd, **options)


@on_any_device
@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("model", [mlp, Odd])
def test_the_last_batch_travels_early_and_equals_plain_torch(swarm, device, model, batches):
    pair = Pair(swarm, model, device, batches)
    for _ in range(3):
        assert all(report.is_standing and report.early_bytes for report in pair.train())
        assert list(pair.peers[0].opt.last_round.values()) == [4 * batches] * 2
    pair.check()


@on_any_device
def test_a_codec_and_clipping_by_the_optimizer(swarm, device):
    pair = Pair(swarm, lambda: mlp().float(), device, 2, grad_compression=Float16Compression(), max_grad_norm=0.1)
    assert all(report.early_bytes for report in pair.train(2))
    model = pair.model()
    assert_equals_plain_torch(
        pair.peers, model, sgd, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1), tolerance=1e-4
    )


def edited_through_data(factor):
    def batch(peer):
        peer.backward(lambda loss: loss / factor)
        yield
        for parameter in peer.model.parameters():
            parameter.grad.data.mul_(factor)

    return batch


def edited_and_restored(peer):
    """The round reads while the edit lasts."""
    with peer.model[2].bias.register_hook(lambda gradient: 4 * gradient):
        peer.backward()
    yield
    peer.model[2].bias.grad.div_(4)


def replaced(peer):
    peer.backward(lambda loss: 3 * loss)
    yield
    for parameter in peer.model.parameters():
        parameter.grad = parameter.grad / 3


def in_two_passes(peer):
    peer.backward(lambda loss: loss / 2)
    yield
    (loss_of(peer.model, peer.batches[peer.opt.local_epoch][-1]) / 2).backward()


def discarded(peer):
    peer.backward(lambda loss: loss * torch.inf)
    yield
    peer.batches[peer.opt.local_epoch].pop()
    peer.backward()


@on_any_device
@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize(
    "batch", [edited_through_data(2), edited_through_data(-1), edited_and_restored, replaced, in_two_passes, discarded],
    ids=["doubled", "negated", "restored", "replaced", "two passes", "discarded"],
)  # fmt: skip
def test_a_wrong_guess_costs_only_time(swarm, device, batch, batches):
    pair = Pair(swarm, mlp, device, batches)
    assert not any(report.is_standing for report in pair.train(1, batch))
    assert list(pair.peers[0].opt.last_round.values()) == [4 * batches] * 2
    pair.train(2, awaits_bytes=False)
    assert all(report.early_bytes for report in pair.train())
    pair.check()


class Peculiar(nn.Module):
    """Its gradients have odd strides."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.ones(1, dtype=torch.float64)) for _ in range(2))
        self.net = mlp()
        self.net[0].weight.data = self.net[0].weight.data.T.contiguous().T

    def forward(self, x):
        return self.net(x * torch.stack([self.a, self.b], -1).repeat(1, 2))


class Split(nn.Module):
    """Its middle is on the host."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(4, width).double() for width in (4, 4, 1))

    def to(self, device):
        self.layers[::2].to(device)
        return self

    def forward(self, x):
        for layer in self.layers:
            x = layer(x.to(layer.weight)).tanh()
        return x


@on_any_device
@pytest.mark.parametrize("model", [Peculiar, Split])
def test_unusual_models(swarm, monkeypatch, device, model):
    monkeypatch.setattr(transfer, "BUCKET_BYTES", 128)
    pair = Pair(swarm, model, device)
    assert all(report.early_bytes for report in pair.train(2))
    pair.check()


def test_a_gradient_of_zeros_that_has_no_memory(swarm):
    def signed():
        model = mlp()
        model.sign = nn.Parameter(torch.ones(16, dtype=torch.float64))
        model.register_forward_hook(lambda module, _, output: output * module.sign.sgn().mean())
        return model

    pair = Pair(swarm, signed)
    assert all(report.is_standing and report.early_bytes for report in pair.train(2))
    assert pair.peers[0].model.sign.eq(1).all()


def test_a_bucket_is_not_offered_while_it_reaches_beyond_the_draft():
    chunks = [SimpleNamespace(accelerator=place, wire_bytes=16) for place in ("gpu", None, None, "gpu", None)]
    assert list(map(DeviceReader(chunks, set()).in_whole_buckets, range(6))) == [0, 0, 0, 0, 4, 5]


def test_a_step_that_raises_leaves_no_draft_for_the_next_batch(swarm, monkeypatch):
    def interrupted(peer):
        peer.backward()
        yield
        with monkeypatch.context() as patches:
            patches.setattr(peer.opt._guard, "check_step", lambda epoch: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                peer.opt.step(batch_size=4)
        peer.backward()

    pair = Pair(swarm)
    pair.train(1, interrupted)
    pair.check()


def test_another_batch_size_has_its_own_weight(swarm):
    def larger(peer):
        peer.batch_size = 8
        yield from plain(peer)

    pair = Pair(swarm)
    pair.train(1, larger)
    first = pair.peers[0]
    assert first.opt.last_round[first.opt.peer_id] == 8
    first.batch_size, first.batches[WARM_UP] = 4, first.batches[WARM_UP][-1].split(4)
    pair.check()


def test_a_parameter_that_was_taken_for_unused_counts(swarm):
    class Late(Odd):
        is_used = False

        def forward(self, x):
            return super().forward(self.unused(x) if self.is_used else x)

    pair = Pair(swarm, Late)
    for peer in pair.peers:
        peer.model.is_used = True
    pair.train(1, awaits_bytes=False)
    model, epochs = pair.model(), iter(range(1, WARM_UP + 2))
    assert_equals_plain_torch(
        pair.peers, model, sgd, before_step=lambda: setattr(model, "is_used", next(epochs) >= WARM_UP)
    )


@on_any_device
def test_scaled_gradients_travel_early_without_their_scale(swarm, device):
    scalers = {}

    def scaled(peer):
        scaler = scalers.setdefault(peer, covey.GradScaler(device, init_scale=8.0 ** (len(scalers) + 1)))
        peer.backward(scaler.scale)
        yield
        scaler.step(peer.opt, batch_size=4)
        scaler.update()
        yield True

    pair = Pair(swarm, lambda: mlp().float(), device, 2, scaled)
    assert all(report.is_standing and report.early_bytes for report in pair.train())
    pair.check(tolerance=1e-5)


def test_a_peer_that_dies_halfway_leaves_nothing_behind(swarm):
    pair = Pair(swarm)
    survivor, victim = pair.peers
    for peer in pair.peers:
        peer.backward()
    eventually(lambda: survivor.opt._peer.service.rounds.peer._runners[-1].meter.report.bytes_received)
    victim.opt.dht.shutdown()
    eventually(lambda: survivor.opt.tracker.global_progress.num_peers == 1)
    survivor.opt.step(batch_size=4)
    survivor.train_until(WARM_UP + 1)
    assert survivor.opt.last_round == {survivor.opt.peer_id: 8}
    pair.check()


def test_a_peer_that_resumes_is_in_the_next_round(swarm):
    stayer, pauser = peers = Pair(swarm).peers
    with pauser.opt.paused():
        stayer.train_until(WARM_UP + 2)
        eventually(lambda: pauser.opt.tracker.global_epoch == WARM_UP + 2)
    membership = stayer.opt._peer.service.membership
    eventually(lambda: membership.in_step() and membership.others()[0].occupation == "training")
    together(lambda peer: peer.train_until(WARM_UP + 3), peers)
    assert len(stayer.opt.last_round) == 2


@on_standin
def test_a_draft_must_wait_for_its_backward_pass(swarm, monkeypatch):
    pair = Pair(swarm, mlp, accelerator(), 2)
    monkeypatch.setattr(draft, "Events", lambda _: devices.Events())
    assert not any(report.is_standing for report in pair.train())  # It reads too soon, which its checksums show.
    pair.check()
