"""Weights are stepped while a round still carries others, and end exactly as if they had waited for it."""

import asyncio
import collections
import functools

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from covey.averaging.round.attempt import Attempt
from covey.averaging.tensors.layout import Layout, segment_of
from covey.averaging.tensors.preview import Preview
from covey.averaging.tensors.workload import TensorWorkload
from covey.compression import Float16Compression
from covey.compression.raw import from_bytes, to_bytes
from covey.optim.training import draft, early_step
from tests.optim.helpers import Peer, adam, assert_equals_plain_torch, assert_identical, mlp, sgd, train, warm_up
from tests.support import eventually, together

EPOCHS = 5
OPTIMIZERS = sorted(name for name in early_step._SEPARABLE if hasattr(torch.optim, name))


class Watch:
    """A round's result waits until all that has arrived is stepped, so that no test depends on a race."""

    def __init__(self, monkeypatch):
        self.peers, self.taken = [], collections.Counter()
        take_over, apply = early_step._take_over, TensorWorkload.apply

        def count(own, copy):
            self.taken[own.values] += 1
            take_over(own, copy)

        async def apply_later(workload, outcome, commit):
            for index, data in enumerate(outcome.chunks):
                if index not in workload._staged and workload._preview:  # A codec's worker had not come to it.
                    workload.stage(index, data)
            await asyncio.to_thread(eventually, lambda: self._has_stepped(workload._preview))
            await apply(workload, outcome, commit)

        monkeypatch.setattr(early_step, "_take_over", count)
        monkeypatch.setattr(TensorWorkload, "apply", apply_later)
        monkeypatch.setattr(early_step, "LEAST_WEIGHT_BYTES", 1)
        monkeypatch.setattr(draft, "PART_BYTES", 1)

    def _has_stepped(self, preview):
        steps = [step for peer in self.peers if (step := early_step_of(peer)) and step._source.preview is preview]
        if not (preview and preview._is_open and steps):
            return True
        return (
            steps[0]._stepped.keys() >= steps[0]._tasks.keys()
            and not (steps[0]._tasks and steps[0]._arrivals)
            and not steps[0]._busy.locked()
        )

    def start(self, swarm, model=mlp, count=2, **options):
        options = {"target_batch_size": 4 * count, "part_size_bytes": 64} | options
        self.peers = [Peer(swarm(), model(), **options) for _ in range(count)]
        return self.peers

    def names(self, peer):
        """Of the weights that it has taken over from an early step."""
        return {name for name, weight in peer.opt._peer.learner.state.trained.items() if self.taken[weight]}


def early_step_of(peer):
    return peer.opt._peer.learner._early_step


def names_of(model):
    return set(dict(model.named_parameters()))


@pytest.fixture
def watch(monkeypatch):
    return Watch(monkeypatch)


def matrices():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 40, bias=False), nn.Tanh(), nn.Linear(40, 1, bias=False))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_peer_that_steps_early_has_the_bits_of_one_that_waits(swarm, watch, name):
    options = {"momentum": 0.9, "nesterov": True, "foreach": True} if name == "SGD" else {}  # It changes its gradients.
    optimizer = functools.partial(getattr(torch.optim, name), lr=0.01, **options)
    early, late = watch.start(swarm, matrices, optimizer=optimizer, scheduler=warm_up)
    late.opt._peer.learner._early_step = None
    for epoch in range(1, EPOCHS):
        train([early, late], epoch)
        assert early.opt._peer.learner.fingerprint == late.opt._peer.learner.fingerprint
        assert_identical(*(peer.opt._peer.learner.state.optimizer.state_dict()["state"] for peer in (early, late)))
    assert (watch.names(early), watch.names(late)) == (names_of(early.model), set())
    assert not early.opt._peer.learner._drift.was_found


@pytest.mark.parametrize(
    "options",
    [{}, {"offload_optimizer": True}, {"max_grad_norm": 1000.0}, {"grad_compression": Float16Compression()}],
    ids=str,
)
def test_it_equals_plain_torch(swarm, watch, options):
    peers = watch.start(swarm, optimizer=sgd, scheduler=warm_up, **options)
    train(peers, EPOCHS)
    assert all(watch.names(peer) == names_of(peer.model) for peer in peers)
    assert_equals_plain_torch(peers, mlp(), sgd, warm_up, tolerance=1e-4 if "grad_compression" in options else 1e-9)


class Intermittent(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes, self.epoch = mlp(), mlp(1), 0

    def forward(self, x):
        return self.always(x) + (self.sometimes(x) if self.epoch != 3 else 0)

    def advance(self):
        self.epoch += 1


def test_a_weight_that_no_batch_used_takes_no_step(swarm, watch):
    peers, model = watch.start(swarm, Intermittent), Intermittent()
    for epoch in range(EPOCHS):
        train(peers, epoch + 1)
        for peer in peers:
            peer.model.advance()
    assert watch.names(peers[0]) == names_of(model)
    assert_equals_plain_torch(peers, model, before_step=model.advance)


def test_two_weights_in_one_memory_both_take_their_step(swarm, watch):
    def aliased():
        model = nn.Sequential(mlp()[0], nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), mlp()[2]).double()
        model[4].weight.data = model[2].weight.data
        return model

    train(peers := watch.start(swarm, aliased, optimizer=sgd), EPOCHS)
    assert_equals_plain_torch(peers, aliased(), sgd)
    assert watch.names(peers[0]) == names_of(aliased()) - {"2.weight", "4.weight"}


def test_a_gradient_that_turns_out_to_need_clipping(swarm, watch):
    def louder(epoch):
        return 30 if epoch == 3 else 1

    def step(peer):
        peer.backward(lambda loss: loss * louder(peer.opt.local_epoch))
        before = peer.opt.local_epoch
        peer.opt.step(batch_size=4)
        if peer.opt.local_epoch != before:
            peer.record()

    peers, model, norms = watch.start(swarm, optimizer=sgd, max_grad_norm=4.0), mlp(), []
    for peer in peers:
        peer.step = functools.partial(step, peer)
    train(peers, 7)

    def clip():
        for parameter in model.parameters():
            parameter.grad *= louder(len(norms))
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 4.0))

    assert_equals_plain_torch(peers, model, sgd, before_step=clip)
    assert norms[2] < 3.9 < 4 < norms[3]
    assert watch.names(peers[0])


def test_a_member_that_dies_after_some_weights_were_stepped_leaves_no_trace(swarm, watch, monkeypatch):
    *survivors, victim = peers = watch.start(swarm, count=3)
    train(peers, 3)
    send_next = Attempt._send_next

    def hold_back_the_last_chunk(attempt, owner):
        is_last = list(attempt._unsent[owner]) == [attempt._last_chunk]
        return not (is_last and len(attempt.view) == 3) and send_next(attempt, owner)

    def act(peer):
        if peer is victim:
            with pytest.raises(Exception, match="shut down"):
                victim.train_until(4)
        elif peer:
            peer.train_until(5)
        else:
            eventually(lambda: all(early_step_of(peer)._stepped for peer in survivors))
            victim.opt.dht.shutdown()

    monkeypatch.setattr(Attempt, "_send_next", hold_back_the_last_chunk)
    together(act, [*peers, None])
    assert victim.opt.peer_id not in survivors[0].rounds[4]
    assert_equals_plain_torch(peers, mlp())


def test_a_change_that_comes_with_the_round_counts_for_all_weights(swarm, watch):
    early, late = peers = watch.start(swarm)
    late.opt._peer.learner._early_step = None
    train(peers, 3)
    late.opt.change(lr=0.3)
    for epoch in range(4, 7):
        train(peers, epoch)
        assert_identical(early.weights[epoch], late.weights[epoch])
    assert early.opt.param_groups[0]["lr"] == 0.3
    assert watch.names(early)


def test_a_peer_whose_weights_were_overwritten_steps_the_restored_ones(swarm, watch):
    *_, spoilt = peers = watch.start(swarm, count=3)
    train(peers, 3)
    for parameter in spoilt.model.parameters():
        parameter.data.normal_()
    train(peers, 4)
    assert peers[0].rounds[4][spoilt.opt.peer_id] == 0
    assert_equals_plain_torch(peers, mlp())


@pytest.mark.parametrize("ending", ["as shown", "restarted", "fetched"])
def test_a_preview_is_right_only_if_the_result_has_its_very_chunks(ending):
    tensors, arrivals = {"a": torch.zeros(24), "b": torch.zeros(8)}, []
    preview = Preview(Layout([segment_of("mean", tensors)], 64, 2), arrivals.append)
    chunks, others = ([to_bytes(part) for part in values.split(16)] for values in (torch.arange(32.0), torch.ones(32)))
    for index in (1, 0):
        preview.add(index, chunks[index], chunks[index])
    shown = [
        (each.tensor, from_bytes(b"".join(each.parts), torch.float32, len(tensor)).tolist())
        for each, tensor in zip(arrivals, [tensors["b"], tensors["a"]], strict=True)
    ]
    assert shown == [(1, list(range(24, 32))), (0, list(range(24)))]
    if ending == "restarted":
        for index, chunk in enumerate(others):
            preview.add(index, chunk, chunk)
    preview.conclude(chunks if ending == "as shown" else others)
    assert preview.was_right == (ending == "as shown")


def halve_gradients(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.grad is not None:
            parameter.grad /= 2


class Subclass(torch.optim.SGD):
    def step(self):
        halve_gradients(self)
        super().step()


def hooked(parameters):
    (optimizer := sgd(parameters)).register_step_pre_hook(halve_gradients)
    return optimizer


def wrapped(parameters):
    step = (optimizer := sgd(parameters)).step
    optimizer.step = functools.wraps(step)(lambda: [halve_gradients(optimizer), step()])
    return optimizer


@pytest.mark.parametrize("optimizer", [functools.partial(Subclass, lr=0.05, momentum=0.9), hooked, wrapped])
def test_an_optimizer_that_may_look_at_all_gradients_waits_for_them(swarm, watch, optimizer):
    peers = watch.start(swarm, optimizer=optimizer)
    train(peers, EPOCHS)
    assert_equals_plain_torch(peers, mlp(), optimizer)


def test_a_global_hook_sees_only_real_steps(swarm, watch):
    stepped = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer)):
        train(peers := watch.start(swarm), EPOCHS)
    assert set(stepped) - {peer.opt for peer in peers} == {peer.opt._peer.learner.state.optimizer for peer in peers}


def test_copies_stay_within_their_limit(swarm, watch, monkeypatch):
    monkeypatch.setattr(early_step, "MOST_COPIED_BYTES", 3 * mlp()[2].weight.nbytes + 40)
    train(peers := watch.start(swarm, optimizer=adam), EPOCHS)
    assert watch.names(peers[0]) == {"2.bias", "2.weight"}
    assert_equals_plain_torch(peers, mlp())
