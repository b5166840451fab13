"""Every mode and method with its reference, and a peer that records enough for the reference to follow it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import covey
from covey.optim import DiLoCo, MuLoCo, PowerSGD, PowerSGDGradientAverager, SparseLoCo, StreamingDiLoCo
from tests.accelerator.devices import accelerator
from tests.optim import references
from tests.optim.helpers import PATIENCE, await_news, loss_of
from tests.optim.references import Step, diloco, gradient_descent, local_sgd, local_steps, muloco, sparse_loco
from tests.support import eventually, together

# With the usual epsilon, Adam's first step moves all weights equally far. Any k of them would then be the top k.
adam = partial(torch.optim.Adam, lr=0.01, eps=1e-3)


class Method(NamedTuple):
    options: dict
    reference: Callable = gradient_descent


def by_samples(reference=gradient_descent, **options):
    return Method({"target_batch_size": 24, **options}, reference)


def by_steps(strategy, outer, **options):
    return Method({"strategy": strategy, **options}, partial(local_steps, outer=outer))


low_rank = partial(gradient_descent, rank=2)
averaged = partial(local_steps, outer=local_sgd)
FRAGMENTS = [[2], [0, 1, 3, 4, 5]]  # The 12 x 12 matrix outweighs the rest of `net`.
METHODS = {
    "default": by_samples(),
    "offloaded": by_samples(offload_optimizer=True),
    "delayed step": by_samples(delay_optimizer_step=True),
    "delayed averaging": by_samples(delay_grad_averaging=True),
    "delayed averaging in place": by_samples(delay_grad_averaging=True, offload_optimizer=False),
    "reused buffers": by_samples(reuse_grad_buffers=True),
    "reused buffers, delayed": by_samples(reuse_grad_buffers=True, delay_grad_averaging=True),
    "accumulated elsewhere": by_samples(accumulate_grads_on="cpu"),
    "local": by_samples(averaged, use_local_updates=True, delay_state_averaging=False),
    "local, delayed": by_samples(averaged, use_local_updates=True),
    "local, every 2": by_samples(
        partial(local_steps, outer=partial(local_sgd, every=2)), use_local_updates=True, average_state_every=2
    ),
    "local, delayed step": by_samples(partial(averaged, lags=True), use_local_updates=True, delay_optimizer_step=True),
    "PowerSGD": by_samples(low_rank, strategy=PowerSGD(2)),
    "PowerSGD by factory": by_samples(
        low_rank, grad_averager_factory=partial(PowerSGDGradientAverager, averager_rank=2)
    ),
    "PowerSGD, delayed": by_samples(low_rank, strategy=PowerSGD(2), delay_grad_averaging=True),
    "DiLoCo": by_steps(DiLoCo(3), diloco),
    "DiLoCo, offloaded": by_steps(DiLoCo(3), diloco, offload_optimizer=True),
    "streaming": by_steps(StreamingDiLoCo(3, fragments=2), partial(diloco, fragments=FRAGMENTS, mixing=None)),
    "MuLoCo": by_steps(MuLoCo(3), muloco),
    "sparse": by_steps(SparseLoCo(3, top_k=32), partial(sparse_loco, k=32)),
    "sparse, head start": by_steps(SparseLoCo(3, top_k=32, head_start=0.5), partial(sparse_loco, k=32, head_start=0.5)),
}


def net(seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 1)).to(dtype)


class Member:
    ranks = 1  # That share each batch.

    def __init__(self, dht, method, model=None, *, seed=0, batch_size=4, scaler=None, **options):
        self.dht, self.model, self.batch_size, self.scaler = dht, net() if model is None else model, batch_size, scaler
        defaults = {"run_id": "run", "optimizer": adam, "matchmaking_time": PATIENCE}
        self.opt = covey.Optimizer(dht=dht, model=self.model, **defaults | method.options | options)
        self.name, self.generator = self.opt.peer_id, torch.Generator().manual_seed(seed)
        self.steps, self.rounds, self.fingerprints = [], {}, {}
        self.loss_of = loss_of

    @property
    def sent(self):
        return self.opt.local_progress.epoch + self.opt.local_progress.has_offered

    def step(self, factor=1.0):
        """`factor` multiplies the gradient. A step that a scaler is to skip is not recorded."""
        batch = torch.randn(self.batch_size, 4, generator=self.generator)
        if not self.opt.reuse_grad_buffers:
            self.opt.zero_grad()
        loss = self.loss_of(self.model, batch)
        if factor == 1:
            self.steps.append(Step(batch, loss.item(), self.opt.local_epoch, self.sent))
        if self.scaler:
            self.scaler.scale(loss * factor).backward()
            self.scaler.step(self.opt, batch_size=self.batch_size // self.ranks)
            self.scaler.update()
        else:
            (loss * factor).backward()
            self.opt.step(batch_size=self.batch_size // self.ranks)
        self._record()

    def flush(self):
        self.opt.wait_for_delayed_updates()
        self._record()

    def train_until(self, epoch):
        while self.opt.local_epoch < epoch:
            while self.sent < epoch:
                self.step()
            self.flush()
            if self.opt.local_epoch < epoch <= self.sent:  # Its round has failed, and only a step sends it again.
                self.step()

    def catch_up_with(self, donor):
        """Nobody waits for a peer that downloads, so go on until the donor has heard of a batch."""
        eventually(lambda: not self.opt.is_synchronized_with_peers())
        self.opt.load_state_from_peers()
        self.step()
        eventually(lambda: donor.opt.tracker.global_progress.samples_accumulated)

    def _record(self):
        epoch = self.opt.local_epoch
        self.rounds.setdefault(epoch, self.opt.last_round)
        is_updating_in_background = self.sent > epoch and not self.opt.strategy.takes_local_steps
        if not is_updating_in_background:
            self.fingerprints[epoch] = self.opt.fingerprint


def start(swarm, method, sizes=(3, 4, 5), model=net, device=None, **options):
    models = [model() if device in (None, "cpu") else model().to(accelerator(number)) for number in range(len(sizes))]
    pairs = zip(models, sizes, strict=True)
    return [Member(swarm(), method, model, seed=size, batch_size=size, **options) for model, size in pairs]


def train(members, until):
    together(lambda member: member.train_until(until), members)
    await_news(members)


def assert_agree(members):
    last = members[0].opt.local_epoch
    assert all(last in member.fingerprints for member in members)
    for epoch in range(1, last + 1):
        assert len({member.fingerprints[epoch] for member in members if epoch in member.fingerprints}) <= 1, epoch


def rounds_of(members):
    """As the first member saw them. Each must have counted exactly the batches that its members took for it."""
    steps, rounds = {member.name: member.steps for member in members}, []
    for number in range(members[0].opt.local_epoch):
        counts = {name: count for name, count in members[0].rounds[number + 1].items() if name in steps}
        rounds.append([(name, [step for step in steps[name] if step.sent == number]) for name in counts])
        assert {name: sum(len(step.batch) for step in own) for name, own in rounds[-1]} == counts
    return rounds


def assert_equals_reference(members, reference, model=None, optimizer=adam, *, gone=(), **options):
    expected = reference(rounds_of([*members, *gone]), net() if model is None else model, optimizer, **options)
    for member in members:
        found = references.values(member.model)
        torch.testing.assert_close(found, expected[member.name], rtol=1e-7, atol=1e-8, check_device=False)
    assert_agree(members)
