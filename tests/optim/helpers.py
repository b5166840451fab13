"""A peer that records what it trained on, and the plain PyTorch loop that it must equal."""

import collections
import copy
import functools
import itertools

import torch
from torch import nn

import covey
from covey.run.progress import Activity
from tests.support import eventually, together

PATIENCE = 60  # Only a failing test waits this long.

adam = functools.partial(torch.optim.Adam, lr=0.01)
sgd = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: min((epoch + 1) / 20, 1))


def mlp(seed=0, *, norm=False, dtype=torch.float64):
    torch.manual_seed(seed)
    first = [nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8)] if norm else [nn.Linear(4, 8)]
    return nn.Sequential(*first, nn.Tanh(), nn.Linear(8, 1)).to(dtype)


class Odd(nn.Module):
    """Has a frozen layer, two that are tied, one that is never used, and one that only batches of three use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen, self.a, self.b, self.unused, self.rare = (nn.Linear(4, 4).double() for _ in range(5))
        self.frozen.requires_grad_(False)
        self.b.weight = self.a.weight

    def forward(self, x):
        x = self.b(self.a(self.frozen(x)).tanh())
        return (self.rare(x) if len(x) == 3 else x).mean(1, keepdim=True)


def loss_of(model, batch):
    batch = batch.to(next(model.parameters()))
    return (model(batch) - batch.sum(1, keepdim=True).sin()).square().mean()


def weights_of(model):
    return copy.deepcopy(model.state_dict())


def assert_identical(first, *others):
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


class Peer:
    _seeds = itertools.count()

    def __init__(self, dht, model=None, *, batch_size=4, **options):
        self.model, self.batch_size = mlp() if model is None else model, batch_size
        defaults = {"run_id": "run", "target_batch_size": 16, "optimizer": adam, "matchmaking_time": PATIENCE}
        self.opt = covey.Optimizer(dht=dht, model=self.model, **defaults | options)
        self.batches = collections.defaultdict(list)  # By the epoch in which their gradients were computed.
        self.rounds, self.weights = {}, {}  # By the epoch that they began.
        self._generator = torch.Generator().manual_seed(next(self._seeds))

    def backward(self, scale=lambda loss: loss):
        batch = torch.randn(self.batch_size, 4, generator=self._generator)
        self.batches[self.opt.local_epoch].append(batch)
        self.opt.zero_grad()
        scale(loss_of(self.model, batch)).backward()

    def step(self):
        self.backward()
        before = self.opt.local_epoch
        self.opt.step(batch_size=self.batch_size)
        if self.opt.local_epoch != before:
            self.record()

    def record(self):
        self.rounds[self.opt.local_epoch] = self.opt.last_round
        self.weights[self.opt.local_epoch] = weights_of(self.model)

    def train_until(self, epoch):
        while self.opt.local_epoch < epoch:
            self.step()

    def counted_batches(self, epoch, samples):
        """Batches from before a common start was agreed are dropped, so the last ones are those that count."""
        count, rest = divmod(samples, self.batch_size)
        assert not rest
        assert count <= len(self.batches[epoch])
        return self.batches[epoch][-count:] if count else []


def train(peers, until):
    together(lambda peer: peer.train_until(until), peers)
    await_news(peers)


def await_news(peers):
    """A peer may go on before it hears that another has ended the round too, was left out of it, or has paused."""
    here = [peer.opt for peer in peers if hasattr(peer, "opt")]  # A site's job runs in other processes.
    rosters = [opt._peer.leader.service.membership.roster for opt in here if opt.is_alive()]

    def has_heard(listener, speaker):
        entry = listener.members.get(speaker.me.id)
        return entry is None or news_in(entry.status) == news_in(speaker.status)

    def news_in(status):
        return status.version, status.fault, status.activity is Activity.PAUSED

    eventually(lambda: all(itertools.starmap(has_heard, itertools.permutations(rosters, 2))))


def has_heard_of_the_end(peer):
    service = peer.opt._peer.service
    return service.call(service.control.read).is_end


def rejoin(peer, run):
    """Nobody waits for a peer that downloads, so let `run` hear that `peer` has caught up and counts again."""
    eventually(lambda: peer.opt.tracker.global_epoch == run.opt.local_epoch)
    peer.opt.load_state_from_peers()
    peer.step()
    eventually(lambda: run.opt.tracker.global_progress.samples_accumulated)


def assert_equals_plain_torch(peers, model, optimizer=adam, scheduler=None, *, before_step=None, tolerance=1e-9):
    """Train `model` on the batches that the first peer saw counted. Every peer must match it at every epoch."""
    optimizer = optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    scheduler = scheduler and scheduler(optimizer)
    assert peers[0].rounds
    for epoch in range(max(peers[0].rounds)):
        counts = peers[0].rounds[epoch + 1]
        batches = [batch for peer in peers for batch in peer.counted_batches(epoch, counts.get(peer.opt.peer_id, 0))]
        assert sum(map(len, batches)) == sum(counts.values())
        optimizer.zero_grad()
        for batch in batches:
            (loss_of(model, batch) * len(batch) / sum(counts.values())).backward()
        if before_step:
            before_step()
        optimizer.step()
        if scheduler:
            scheduler.step()
        for name, parameter in model.named_parameters():
            found = peers[0].weights[epoch + 1][name]
            torch.testing.assert_close(found, parameter.detach(), rtol=tolerance, atol=tolerance)
        assert_identical(*(peer.weights[epoch + 1] for peer in peers if epoch + 1 in peer.weights))
