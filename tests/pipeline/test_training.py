"""A pipeline on real sockets, against one process."""

import functools
import itertools
import threading

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import covey
from covey.errors import MismatchError, StageError
from covey.pipeline import Split
from tests.accelerator.devices import accelerator, on_accelerator
from tests.pipeline.kit import (
    Peer,
    assert_equals_one_process,
    batches_of,
    counted_batches,
    fit_all,
    make_peers,
    seeded,
    stages,
    weights_of,
    whole,
)
from tests.support import eventually, together

decay = functools.partial(lr_scheduler.ExponentialLR, gamma=0.9)


def squared_error(outputs, targets):
    """torch's own resizes its output, which the stand-in cannot do."""
    return (outputs - targets).square().mean()


@pytest.mark.parametrize("offloads", [False, True])
def test_replicas_with_unequal_batches_equal_one_process(swarm, offloads):
    peers = make_peers(swarm, max_epochs=6, scheduler=decay, max_grad_norm=0.01, offload_optimizer=offloads)
    peers[3].acts[2].append(lambda: peers[3].pipeline.change(lr=0.03, at_epoch=4))
    fit_all(peers)

    def change(epoch, optimizer):
        optimizer.param_groups[0]["lr"] *= 3 if epoch == 4 else 1

    assert_equals_one_process(peers, scheduler=decay, clip=0.01, before=change)
    assert all(peer.pipeline.finished and peer.pipeline.local_epoch == 6 for peer in peers)
    assert all(12 <= sum(counts.values()) < 16 for counts in peers[0].rounds.values())


@on_accelerator
def test_stages_on_an_accelerator_equal_one_process(swarm):
    device = accelerator(0)
    factories = [lambda make=make: make().to(device) for make in stages()]
    peers = make_peers(swarm, stages=factories, loss=squared_error, max_epochs=3)
    fit_all(peers)
    assert_equals_one_process(peers)


def test_replicas_begin_with_the_first_ones_weights_and_a_joiner_downloads_its_stage(swarm):
    peers = [*make_peers(swarm, (0, 1, 2)), *make_peers(swarm, (1, 2), stages=stages(seed=1))]
    fits = [peer.start() for peer in peers]
    eventually(lambda: peers[0].pipeline.local_epoch >= 2)
    peers.append(joiner := Peer(swarm(), 0, stages=stages(seed=2)))
    fits.append(joiner.start())
    eventually(lambda: any(joiner.pipeline.peer_id in counts for counts in list(peers[0].rounds.values())))
    joiner.finish_soon()
    for fit in fits:
        fit.result()
    assert_equals_one_process(peers)


def test_tied_weights_a_frozen_stage_and_one_without_parameters(swarm):
    factories = [seeded(lambda: nn.Linear(4, 4)), nn.Tanh, seeded(lambda: nn.Linear(4, 4).requires_grad_(False))]
    factories.append(seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), seed=1))
    split = Split(factories, tied=[{0: "weight", -1: "0.weight"}])
    peers = make_peers(swarm, (0, 0, 1, 2, 2, 3), stages=split, max_epochs=4, max_grad_norm=0.01)
    fit_all(peers)
    model = whole(factories)
    model[3][0].weight = model[0].weight
    assert_equals_one_process(peers, model, clip=0.01)
    assert torch.equal(peers[0].pipeline.module.weight, peers[-1].pipeline.module[0].weight)


def test_batches_count_by_their_tokens_and_the_run_ends_with_its_data(swarm):
    def tokens(inputs, targets):
        return targets.isfinite().sum()

    def masked_loss(outputs, targets):
        return nn.functional.mse_loss(outputs[targets.isfinite()], targets[targets.isfinite()])

    def masked(seed):
        for number, (inputs, targets) in enumerate(itertools.islice(batches_of(seed, 5), 9)):
            yield inputs, targets.index_fill(0, torch.arange(number % 4), torch.nan)

    peers = make_peers(swarm, batches=masked, loss=masked_loss, batch_size=tokens)
    for _ in range(2):
        fit_all(peers)
    streams = {peer.pipeline.peer_id: itertools.chain(peer.batches(), peer.batches()) for peer in peers}
    epochs = list(counted_batches(streams, peers[0].rounds, tokens))
    assert sum(map(len, epochs)) == 36
    optimizer = torch.optim.Adam((model := whole()).parameters(), 0.01)
    for batches in epochs:
        inputs, targets = map(torch.cat, zip(*batches, strict=True))
        optimizer.zero_grad()
        (loss := masked_loss(model(inputs), targets)).backward()
        optimizer.step()
    assert peers[2].pipeline.last_loss == pytest.approx(loss.item())
    for peer in peers:
        torch.testing.assert_close(weights_of(peer.pipeline.module), model[peer.pipeline.stage].state_dict())


def test_any_peer_evaluates_in_eval_mode_during_the_run_and_after_it(swarm):
    factories = stages()
    factories[0] = seeded(lambda: nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5)))
    peers, losses = make_peers(swarm, stages=factories, max_epochs=4), []
    held_out = [next(batches_of(1000 + size, size)) for size in (1, 5, 2)]
    for peer in (peers[0], peers[3]):
        peer.acts[2].append(lambda peer=peer: losses.append(peer.pipeline.evaluate(held_out)))
    fit_all(peers)

    def evaluate_and_leave(peer):
        with peer.pipeline:
            return peer.pipeline.evaluate(held_out * (1 + 10 * peer.pipeline.stage))

    losses += together(evaluate_and_leave, peers)

    def expected(epoch):
        model = whole(factories).eval()
        for peer in peers:
            model[peer.pipeline.stage].load_state_dict(peer.weights[epoch])
        inputs, targets = map(torch.cat, zip(*held_out, strict=True))
        return nn.functional.mse_loss(model(inputs), targets).item()

    assert losses == pytest.approx([expected(2)] * 2 + [expected(4)] * 5)
    torch.testing.assert_close(peers[0].weights[4], peers[1].weights[4], rtol=0, atol=0)
    assert peers[0].weights[4]["1.running_mean"].any()
    assert peers[0].pipeline.module.training


def test_a_stage_keeps_a_bounded_number_of_activations(swarm):
    class Counting(nn.Linear):
        held = most = 0

        def forward(self, inputs):
            self.held += 1
            self.most = max(self.most, self.held)
            outputs = super().forward(inputs)
            outputs.register_hook(lambda _: setattr(self, "held", self.held - 1))
            return outputs

    factories = [seeded(lambda: Counting(4, 6)), *stages()[1:]]
    peers = make_peers(swarm, (0, 1, 2), stages=factories, target_batch_size=100, max_epochs=2, max_in_flight=3)
    fit_all(peers)
    assert 1 < peers[0].pipeline.module.most <= 3


@pytest.mark.parametrize("way", ["bf16", "autocast", "8 bits"])
def test_narrow_numbers_stay_near_one_process(swarm, way):
    dtype, sgd = torch.bfloat16 if way == "bf16" else torch.float32, functools.partial(torch.optim.SGD, lr=0.1)
    options = {"optimizer": sgd, "max_epochs": 8, "offload_optimizer": way == "bf16"}
    options |= {"activation_compression": covey.BlockwiseQuantization()} if way == "8 bits" else {}
    factories = [lambda make=make: make().to(dtype) for make in stages()]
    peers = make_peers(swarm, (0, 1, 2), stages=factories, loss=squared_error, **options)

    def fit(peer):
        with torch.autocast("cpu", enabled=way == "autocast"):
            peer.pipeline.fit((inputs.to(dtype), targets) for inputs, targets in peer.batches())

    together(fit, peers)
    optimizer = sgd((model := whole()).parameters())
    for batches in counted_batches({peers[0].pipeline.peer_id: peers[0].batches()}, peers[0].rounds):
        inputs, targets = map(torch.cat, zip(*batches, strict=True))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    vector = nn.utils.parameters_to_vector
    found, moved = vector([w for peer in peers for w in peer.pipeline.module.parameters()]), vector(model.parameters())
    assert 1e-6 < (found - moved).norm() < 0.15 * (moved - vector(whole().parameters())).norm()


class FailsBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.is_marked = len(values) == 7
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        if context.is_marked:
            raise RuntimeError("no gradient for seven")
        return gradient


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda inputs, targets: (inputs[:, :3], targets), "stage 0 on peer"),
        (lambda inputs, targets: (inputs, targets * torch.nan), "stage 2 on peer"),
        (lambda inputs, targets: (inputs[:1].repeat(7, 1), targets[:1].repeat(7, 1)), "no gradient for seven"),
    ],
    ids=["forward", "loss", "backward"],
)
def test_one_bad_batch_is_skipped_by_all_stages(swarm, caplog, spoil, cause):
    def with_a_bad_one(seed):
        good = batches_of(seed)
        return itertools.chain(itertools.islice(good, 2), [spoil(*next(batches_of(seed)))], good)

    factories = stages()
    factories[1] = lambda: _failing_backward(stages()[1]())
    peers = make_peers(swarm, (0, 1, 1, 2), stages=factories, batches=with_a_bad_one, max_epochs=3)
    fit_all(peers)
    assert_equals_one_process(peers, streams={peers[0].pipeline.peer_id: batches_of(*peers[0].batches.args)})
    [said] = [record.message for record in caplog.records if "of this peer's batches" in record.message]
    assert cause in said


def test_a_backward_pass_that_fails_halfway_leaves_nothing_in_the_gradient(swarm):
    def with_a_bad_one(seed):
        return itertools.chain([next(batches_of(seed, 7))], batches_of(seed))

    def failing():
        _failing_backward((module := whole())[1])
        return module

    [peer] = make_peers(swarm, [0], stages=[failing], batches=with_a_bad_one, max_epochs=2)
    peer.fit()
    assert_equals_one_process([peer], whole([whole]), streams={peer.pipeline.peer_id: batches_of(*peer.batches.args)})


def _failing_backward(module):
    module.register_forward_pre_hook(lambda _, inputs: FailsBackward.apply(inputs[0]) * 1)
    return module


def test_a_peer_whose_data_is_all_bad_raises_and_the_others_train_on(swarm):
    peers = make_peers(swarm, (0, 1, 2))
    fits = [peer.start() for peer in peers]
    eventually(lambda: peers[0].pipeline.local_epoch)
    bad = Peer(swarm(), 0, batches=lambda seed: ((x, y[:, :0]) for x, y in batches_of(seed)))
    with pytest.warns(UserWarning, match="target size"), pytest.raises(StageError, match=r"because stage 2 .* is nan"):
        bad.fit()
    peers[0].finish_soon()
    for fit in fits:
        fit.result()
    assert_equals_one_process(peers)


@pytest.mark.parametrize("fault", ["output", "gradient"])
def test_a_replica_that_computes_nan_raises_and_the_others_train_on(swarm, fault):
    peers = make_peers(swarm, (0, 1, 2), target_batch_size=200)
    fits = [peer.start() for peer in peers]
    eventually(lambda: peers[0].pipeline.local_epoch)
    broken = Peer(swarm(), 1, target_batch_size=200)
    if fault == "output":
        broken.pipeline.module.layers.register_forward_hook(lambda _, inputs, output: output * torch.nan)
    else:
        broken.pipeline.module.layers[1].bias.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(StageError, match=r"stage 1 .*NaN"):
        broken.fit()
    peers[0].finish_soon()
    for fit in fits:
        fit.result()
    assert all(weight.isfinite().all() for peer in peers for weight in peer.pipeline.module.parameters())


def _with_a_frozen_head():
    *others, last = stages()
    return [*others, lambda: last().requires_grad_(False)]


def _with_a_norm():
    _, *others = stages()
    return [seeded(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 6))), *others]


def _scaled_loss(outputs, targets):
    return 65536 * nn.functional.mse_loss(outputs, targets)


def _scaled_batches(inputs, targets):
    return lambda seed: ((x * inputs, y * targets) for x, y in batches_of(seed))


@pytest.mark.parametrize(
    ("make", "stage", "mistake", "cause"),
    [
        (stages, 2, {"loss": _scaled_loss}, "any loss scale is undone"),
        (_with_a_frozen_head, 2, {"loss": _scaled_loss}, "any loss scale is undone"),
        (stages, 0, {"batches": _scaled_batches(1, 1e6)}, "and the data"),
        (_with_a_norm, 0, {"batches": _scaled_batches(1e4, 1)}, "inputs are normalised"),
    ],
    ids=["loss", "loss of a frozen stage", "targets", "buffers"],
)
def test_a_replica_with_absurd_gradients_raises_and_nothing_of_it_counts(swarm, make, stage, mistake, cause):
    options = {"stages": make(), "target_batch_size": 48, "optimizer": functools.partial(torch.optim.SGD, lr=0.01)}
    peers = make_peers(swarm, (0, 1, 1, 2), **options)
    fits = [peer.start() for peer in peers]
    eventually(lambda: peers[0].pipeline.local_epoch)
    broken = Peer(swarm(), stage, **options | mistake)
    with pytest.raises(StageError, match=f"replica of stage {stage} keeps getting absurd.*{cause}"):
        broken.fit()
    epoch = peers[0].pipeline.local_epoch
    eventually(lambda: peers[0].pipeline.local_epoch > epoch)
    peers[0].finish_soon()
    for fit in fits:
        fit.result()
    states = [peer.pipeline.module.state_dict() for peer in peers]
    assert max(values.abs().max() for state in states for values in state.values() if values.is_floating_point()) < 10


@pytest.mark.parametrize("batches", [1, 4])
def test_gradients_that_rise_on_all_replicas_count(swarm, batches):
    def rising(seed):
        return ((x, y * (1e6 if n >= 2 * batches else 1)) for n, (x, y) in enumerate(batches_of(seed, 3)))

    peers = make_peers(swarm, (0, 1, 1, 2, 2), batches=rising, target_batch_size=3 * batches, max_epochs=4)
    fit_all(peers)
    assert [peer.pipeline.local_epoch for peer in peers] == [4] * 5


def test_stages_that_do_not_meet_raise_where_they_can_be_mended(swarm):
    peers = make_peers(swarm, (0, 1), stages=[seeded(lambda: nn.Linear(4, 6)), seeded(lambda: nn.Linear(5, 1))])
    first, second = (peer.start() for peer in peers)
    with pytest.raises(StageError, match=r"stage 1 fails on every batch.*input was float64\[\d, 6\].*stage 0 returns"):
        second.result()
    with pytest.raises(StageError, match="because stage 1 on peer"):
        first.result()


def test_mistakes_are_named(swarm):
    dht = swarm()
    for options, error, cause in [
        ({"stage": 3}, ValueError, "no stage 3: the 3 stages are numbered 0 to 2"),
        ({"stages": [nn.Linear(1, 1)]}, TypeError, "functions that each build"),
        ({"stages": [int]}, TypeError, "stage 0 returned a int"),
        ({"optimizer": torch.optim.SGD(whole().parameters())}, TypeError, "must be functions"),
        ({"strategy": "auto"}, TypeError, "unexpected keyword argument 'strategy'"),
        ({"stages": Split(stages(), tied=[{0: "w", 1: "w"}])}, ValueError, "'w' in stage 0"),
    ]:
        with pytest.raises(error, match=cause):
            Peer(dht, **{"stage": 0} | options)
    with pytest.raises(ValueError, match="client mode"):
        Peer(swarm(client_mode=True), 0)
    peers = make_peers(swarm, (0, 1, 2))
    with pytest.raises(MismatchError, match="number of stages is 2 here and 3 there"):
        Peer(swarm(), 0, stages=stages()[:2])
    fits = [peer.start() for peer in peers]
    eventually(lambda: peers[0].pipeline.local_epoch)
    with pytest.raises(MismatchError, match=r"stage 0 differs.*weight is float64\[7, 4\] here"):
        Peer(swarm(), 0, stages=[seeded(lambda: nn.Linear(4, 7)), *stages()[1:]]).fit()
    with pytest.raises(TypeError, match="a pair of inputs and targets"):
        Peer(swarm(), 0).pipeline.fit([torch.zeros(2, 4)])
    with pytest.raises(StageError, match="could not be evaluated, because stage 0 on peer"):
        Peer(swarm(), 1).pipeline.evaluate([(torch.zeros(2, 9), torch.zeros(2))])
    Peer(swarm(), 2).pipeline.finish()
    for fit in fits:
        fit.result()


def test_tied_parameters_of_unlike_shapes_are_named(swarm):
    peers = make_peers(swarm, (0, 1, 2), stages=Split(stages(), tied=[{0: "weight", 2: "weight"}]))
    for peer in peers[:2]:
        peer.start()
    with pytest.raises(MismatchError, match=r"stage 2 is a trained float64\[1, 6\].*stage 0.*\[6, 4\]"):
        peers[2].fit()


def test_peers_that_choose_no_stage_fill_all_of_them(swarm):
    gate = threading.Barrier(4)

    def join(dht):
        gate.wait()
        return Peer(dht, None, max_epochs=3)

    peers = together(join, [swarm() for _ in range(4)])
    fit_all(peers)
    assert {peer.pipeline.stage for peer in peers} == {0, 1, 2}
    assert {peer.pipeline.local_epoch for peer in peers} == {3}
