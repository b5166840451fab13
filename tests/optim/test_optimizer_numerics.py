"""A swarm trains like one machine."""

import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from covey.compression import Float16Compression
from covey.errors import NonFiniteError
from tests.accelerator.devices import on_any_device
from tests.optim.helpers import (
    Odd,
    Peer,
    adam,
    assert_equals_plain_torch,
    assert_identical,
    loss_of,
    mlp,
    rejoin,
    sgd,
    train,
    warm_up,
    weights_of,
)
from tests.support import together

SCHEDULERS = {
    "lambda": warm_up,
    "step": lambda opt: lr_scheduler.StepLR(opt, 2, 0.5),
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=20),
    "restarts": lambda opt: lr_scheduler.CosineAnnealingWarmRestarts(opt, 2, 2),
    "sequence": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt, total_iters=4), lr_scheduler.ExponentialLR(opt, 0.7)], [4]
    ),
}


def test_alone_an_epoch_ends_at_the_target(swarm):
    peer = Peer(swarm(), batch_size=5)
    peer.train_until(6)
    assert list(peer.rounds.values()) == [{peer.opt.peer_id: 20}] * 6
    assert_equals_plain_torch([peer], mlp())


def test_alone_with_one_batch_an_epoch_is_plain_torch_bit_for_bit(swarm):
    peer = Peer(swarm(), mlp(dtype=torch.float32), batch_size=16, grad_compression=Float16Compression())
    peer.train_until(6)
    assert_equals_plain_torch([peer], mlp(dtype=torch.float32), tolerance=0)


def test_batches_of_changing_size_count_by_sample(swarm):
    peer, plain = Peer(swarm(), optimizer=sgd), mlp()
    for peer.batch_size in (1, 10, 2, 7):
        peer.step()
    loss_of(plain, torch.cat(peer.batches[0])).backward()
    sgd(plain.parameters()).step()
    torch.testing.assert_close(peer.weights[1], weights_of(plain))


@on_any_device
@pytest.mark.parametrize("client_mode", [False, True])
def test_three_peers_with_unequal_batches(swarm, device, client_mode):
    peers = [
        Peer(swarm(client_mode=client_mode and size == 7), mlp().to(device), batch_size=size, target_batch_size=40)
        for size in (2, 3, 7)
    ]
    train(peers, 8)
    assert all(len(counts) == 3 and sum(counts.values()) >= 40 for counts in peers[0].rounds.values())
    assert len({peer.opt.fingerprint for peer in peers}) == 1
    assert_equals_plain_torch(peers, mlp().to(device))


def test_different_random_starts_adopt_the_first_peers(swarm):
    peers = [Peer(swarm(), mlp(seed)) for seed in (1, 2, 3)]
    train(peers, 3)
    assert_equals_plain_torch(peers, mlp(1))


def test_peers_that_start_at_once_agree_on_one_start(swarm):
    peers = together(lambda pair: Peer(*pair, optimizer=sgd), [(swarm(), mlp(seed)) for seed in range(3)])
    train(peers, 3)
    assert_identical(*(peer.weights[3] for peer in peers))
    peers.sort(key=lambda peer: peer.opt.peer_id not in peer.rounds.get(1, {}))  # Some download past epoch 1.
    start = min(range(3), key=lambda seed: (mlp(seed)[0].weight - peers[0].weights[1]["0.weight"]).norm())
    assert_equals_plain_torch(peers, mlp(start), sgd)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_follows_epochs_on_a_joiner_too(swarm, name):
    first = Peer(swarm(), scheduler=SCHEDULERS[name])
    first.train_until(3)
    peers = [first, Peer(swarm(), mlp(1), scheduler=SCHEDULERS[name])]
    rejoin(peers[1], first)
    train(peers, 8)
    assert_equals_plain_torch(peers, mlp(), adam, SCHEDULERS[name])


def test_float_buffers_take_the_mean_and_integer_ones_the_maximum(swarm):
    peers = [Peer(swarm(), mlp(norm=True), batch_size=size) for size in (3, 5)]
    train(peers, 3)
    assert_equals_plain_torch(peers, mlp(norm=True))
    counts, norms = [peers[0].rounds[1][peer.opt.peer_id] for peer in peers], []
    for peer in peers:
        alone = mlp(norm=True)
        for batch in peer.batches[0]:
            loss_of(alone, batch)
        norms.append(alone[1])
    expected = sum(count * norm.running_var for count, norm in zip(counts, norms, strict=True)) / sum(counts)
    torch.testing.assert_close(peers[0].weights[1]["1.running_var"], expected)
    assert peers[0].weights[1]["1.num_batches_tracked"] == max(norm.num_batches_tracked for norm in norms)


def test_constant_buffers_stay_exact(swarm):
    def model():
        result = mlp()
        result.register_buffer("table", torch.linspace(0.1, 7, 999))
        result.register_buffer("mask", torch.tensor([0, -torch.inf]))
        result.register_buffer("graph", torch.eye(3).to_sparse())
        result.register_buffer("positions", torch.arange(3).expand(2, 3))
        result.register_buffer("flags", torch.tensor([True, False]))
        return result

    peers = [Peer(swarm(), model(), batch_size=size) for size in (3, 5, 7)]
    train(peers, 3)
    assert_identical(dict(model().named_buffers(recurse=False)), dict(peers[0].model.named_buffers(recurse=False)))


def test_unused_frozen_and_tied_parameters_in_several_groups(swarm):
    def optimizer(parameters):
        groups = [[p for p in parameters if p.dim() == dim] for dim in (1, 2)]
        return torch.optim.AdamW([{"params": groups[0], "lr": 0.1}, {"params": groups[1]}], lr=0.01, weight_decay=0.5)

    peers = [Peer(swarm(), Odd(), batch_size=size, optimizer=optimizer) for size in (3, 4)]
    train(peers, 4)
    assert_equals_plain_torch(peers, Odd(), optimizer)
    assert torch.equal(peers[0].model.unused.weight, Odd().unused.weight)


def test_bfloat16_gradients_accumulate_in_float32(swarm):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.zeros_(model.weight)
    opt = Peer(swarm(), model, optimizer=functools.partial(torch.optim.SGD, lr=1), target_batch_size=1024).opt
    for index in range(1024):  # A sum or a mean in bfloat16 would stop moving after some 256 batches.
        model.weight.grad = torch.full_like(model.weight, 1 if index < 512 else 2)
        opt.step(batch_size=1)
    assert (model.weight.item(), model.weight.dtype) == (-1.5, torch.bfloat16)


@pytest.mark.parametrize(("dtype", "codec"), [(torch.bfloat16, None), (torch.float32, Float16Compression())], ids=str)
def test_peers_stay_identical_in_low_precision(swarm, dtype, codec):
    peers = [Peer(swarm(), mlp(dtype=dtype), optimizer=sgd, grad_compression=codec) for _ in range(2)]
    train(peers, 4)
    assert_equals_plain_torch(peers, mlp(dtype=dtype), sgd, tolerance=1e-3 if codec else 2e-2)


def test_loss_scaling_accumulation_and_clipping_together(swarm):
    peers = [Peer(swarm(), mlp(dtype=torch.float32), batch_size=size, optimizer=sgd) for size in (2, 3)]

    def clip(model):
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01

    def run(peer):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (peer.batch_size * 3), growth_interval=3)
        peer.opt.opt.register_step_pre_hook(lambda *_: clip(peer.model))
        peer.backward(lambda loss: scaler.scale(loss) * torch.inf)  # An overflow: the scaler skips this batch.
        while peer.opt.local_epoch < 4:
            before = peer.opt.local_epoch
            scaler.step(peer.opt, batch_size=peer.batch_size)
            scaler.update()
            if peer.opt.local_epoch != before:
                peer.record()
            peer.backward(scaler.scale)

    together(run, peers)
    plain = mlp(dtype=torch.float32)
    assert_equals_plain_torch(peers, plain, sgd, before_step=lambda: clip(plain), tolerance=1e-6)


@pytest.mark.parametrize(("error", "share"), [(1e-6, 0.5), (0.5, 0)], ids=["rounding", "damage"])
@pytest.mark.parametrize("culprit", [0, 1])
def test_rounding_is_averaged_away_and_damage_is_never_averaged_in(swarm, culprit, error, share):
    peers = [Peer(swarm(), optimizer=functools.partial(torch.optim.SGD, lr=0)) for _ in range(2)]
    train(peers, 1)

    def drift(*_):
        peers[culprit].model[0].bias.data += error

    with peers[culprit].opt.opt.register_step_post_hook(drift):
        train(peers, 2)
    assert peers[0].opt.fingerprint != peers[1].opt.fingerprint
    train(peers, 3)
    assert_identical(*(peer.weights[3] for peer in peers))
    assert peers[0].opt.fingerprint == peers[1].opt.fingerprint
    torch.testing.assert_close(peers[0].model[0].bias, mlp()[0].bias + share * error, rtol=0, atol=1e-12)


def test_nan_gradients_stay_out_of_the_run(swarm, caplog):
    peers = [Peer(swarm(), mlp(norm=True)) for _ in range(3)]
    train(peers, 1)
    with peers[2].model[0].register_forward_hook(lambda _, __, output: output * torch.nan):
        train(peers, 2)
    train(peers, 4)
    assert [peers[2].opt.peer_id in peers[0].rounds[epoch] for epoch in (1, 2, 4)] == [True, False, True]
    assert "gradient 3.bias holds NaN" in caplog.text
    assert_equals_plain_torch(peers, mlp(norm=True))


def test_nan_weights_are_replaced_by_a_peers(swarm):
    peers = [Peer(swarm()) for _ in range(2)]
    train(peers, 1)
    peers[1].model[0].weight.data.fill_(torch.nan)
    train(peers, 2)
    rejoin(peers[1], peers[0])
    train(peers, 4)
    assert len(peers[0].rounds[4]) == 2
    assert_equals_plain_torch(peers, mlp())


def test_alone_nan_is_dropped_or_undone_and_raises_only_if_a_step_made_it(swarm):
    peer = Peer(swarm(), batch_size=16)
    peer.backward(lambda loss: loss * torch.nan)
    peer.opt.step(batch_size=16)
    assert_identical(weights_of(mlp()), weights_of(peer.model))
    peer.train_until(2)
    assert_equals_plain_torch([peer], mlp())
    peer.model[0].weight.data.fill_(torch.nan)
    peer.step()
    assert_identical(peer.weights[2], weights_of(peer.model))
    with peer.opt.opt.register_step_post_hook(lambda *_: peer.model[0].weight.data.fill_(torch.nan)):
        peer.step()
    with pytest.raises(NonFiniteError, match="no other peer has a copy"):
        peer.step()
