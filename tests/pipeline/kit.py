"""Peers of a small pipeline, and the plain loop on the batches that they counted."""

import collections
import copy
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import covey
from covey.run.progress import Activity
from tests.support import eventually, together

PATIENCE = 60  # Only a failing test waits this long.

adam = functools.partial(torch.optim.Adam, lr=0.01)


class Middle(nn.Module):
    """It passes a mask on beside its activations, and begins in place."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 6))

    def forward(self, values):
        return {"states": self.layers(values), "extras": (values > 0, 2, None)}


class Back(nn.Linear):
    def forward(self, parts):
        mask, factor, _ = parts["extras"]
        return super().forward(parts["states"] * mask * factor)


def seeded(make, seed=0):
    def factory():
        module, generator = make().double(), torch.Generator().manual_seed(seed)  # Peers share torch's own generator.
        for weight in module.parameters():
            weight.detach().uniform_(-0.5, 0.5, generator=generator)
        return module

    return factory


def stages(seed=0):
    return [seeded(make, seed) for make in (lambda: nn.Linear(4, 6), Middle, lambda: Back(6, 1))]


def whole(factories=None):
    return nn.Sequential(*(make() for make in factories or stages()))


def batches_of(seed, size=None):
    generator = torch.Generator().manual_seed(seed)
    while True:
        inputs = torch.randn(size or 2 + seed % 3, 4, generator=generator, dtype=torch.float64)
        yield inputs, inputs.sum(1, keepdim=True).sin()


class Peer:
    _seeds = itertools.count()

    def __init__(self, dht, stage, *, batches=batches_of, **options):
        defaults = {"run_id": "run", "stages": stages(), "loss": nn.functional.mse_loss, "optimizer": adam}
        defaults |= {"target_batch_size": 12, "matchmaking_time": PATIENCE, "shutdown_timeout": 0}
        self.dht, self.pipeline = dht, covey.Pipeline(dht=dht, stage=stage, **defaults | options)
        self.batches = functools.partial(batches, next(self._seeds))
        self.rounds, self.weights, self.acts = {}, {}, collections.defaultdict(list)
        self.pipeline.add_epoch_callback(self._record)

    def _record(self, previous, epoch):
        self.rounds[epoch], self.weights[epoch] = self.pipeline.last_round, weights_of(self.pipeline.module)
        for act in self.acts.pop(epoch, []) + self.acts.pop(None, []):
            act()

    def fit(self):
        return self.pipeline.fit(self.batches())

    def finish_soon(self):
        self.acts.setdefault(None, []).append(self.pipeline.finish)

    def start(self):
        return ThreadPoolExecutor().submit(self.fit)


def weights_of(module):
    return {name: tensor.cpu() for name, tensor in copy.deepcopy(module.state_dict()).items()}


def make_peers(swarm, places=(0, 0, 1, 1, 2), **options):
    return [Peer(swarm(), stage, **options) for stage in places]


def fit_all(peers):
    """All are in the first plan, so that none can miss a short run."""
    for peer in peers:
        peer.pipeline._peer.service.membership.publish(activity=Activity.TRAINING)
    await_news(peers)
    together(Peer.fit, peers)


def await_news(peers):
    rosters = [peer.pipeline._peer.service.membership.roster for peer in peers]
    pairs = list(itertools.permutations(rosters, 2))
    eventually(lambda: all(b.me.id in a.members and a.members[b.me.id].status == b.status for a, b in pairs))


def counted_batches(streams, rounds, size_of=lambda inputs, targets: len(inputs)):
    """For each epoch. No batch may be skipped, so each source's samples are the next ones of its stream."""
    for epoch in sorted(rounds):
        batches = []
        for source, samples in rounds[epoch].items():
            while samples > 0:
                batches.append(batch := next(streams[source]))
                samples -= size_of(*batch)
            assert samples == 0
        yield batches


def train_plainly(model, epochs, optimizer=adam, *, scheduler=None, clip=None, before=lambda epoch, optimizer: None):
    """Yield after each step."""
    optimizer = optimizer([weight for weight in model.parameters() if weight.requires_grad])
    scheduler = scheduler and scheduler(optimizer)
    for epoch, batches in enumerate(epochs):
        before(epoch, optimizer)
        optimizer.zero_grad()
        inputs, targets = map(torch.cat, zip(*batches, strict=True))
        nn.functional.mse_loss(model(inputs), targets).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
        if scheduler:
            scheduler.step()
        yield epoch + 1


def assert_equals_one_process(peers, model=None, *, streams=None, **options):
    model, rounds = model or whole(), {epoch: own for peer in peers for epoch, own in peer.rounds.items() if own}
    assert sorted(rounds) == list(range(1, max(peer.pipeline.local_epoch for peer in peers) + 1))
    streams = {peer.pipeline.peer_id: iter(peer.batches()) for peer in peers} | (streams or {})
    for epoch in train_plainly(model, counted_batches(streams, rounds), **options):
        for stage, module in enumerate(model):
            found = [peer.weights[epoch] for peer in peers if peer.pipeline.stage == stage and epoch in peer.weights]
            for weights in found:
                torch.testing.assert_close(weights, module.state_dict(), rtol=1e-9, atol=1e-9)
                torch.testing.assert_close(weights, found[0], rtol=0, atol=0)
    return model
