"""Peers that read one data set through a SwarmLoader, and what their rounds have counted of it."""

import collections
import operator

import torch

import covey
from covey.data import SwarmLoader
from tests.optim.helpers import PATIENCE, adam, mlp
from tests.support import together


class Reader:
    """Its samples are whole numbers. `counted` has them by epoch."""

    def __init__(self, dht, dataset, batch_size=4, loading=(), model=None, **options):
        self.model, self.loader = model or mlp(), SwarmLoader(dataset, batch_size, **dict(loading))
        defaults = {"run_id": "run", "optimizer": adam, "matchmaking_time": PATIENCE}
        self.opt = covey.Optimizer(dht=dht, model=self.model, data=self.loader, **defaults | options)
        self.counted, self._taken, self._batches = {}, collections.defaultdict(list), iter(self.loader)

    def step(self):
        samples, opt = next(self._batches), self.opt
        self._taken[opt.local_progress.epoch + opt.local_progress.has_offered] += samples.tolist()
        opt.zero_grad()
        self.model(samples.double().sin()[:, None].expand(-1, 4)).square().mean().backward()
        opt.step(batch_size=len(samples))
        self._note_round()

    def train_until(self, epoch):
        while self.opt.local_epoch < epoch:
            while self.opt.local_progress.epoch + self.opt.local_progress.has_offered < epoch:
                self.step()
            self.opt.wait_for_delayed_updates()
            self._note_round()

    def _note_round(self):
        """Batches from before a download are dropped, so the last ones are those that count."""
        if (count := self.opt.last_round.get(self.opt.peer_id)) and self.opt.local_epoch - 1 in self._taken:
            self.counted.setdefault(self.opt.local_epoch - 1, self._taken[self.opt.local_epoch - 1][-count:])


def counted_in_order(readers):
    epochs = sorted({epoch for reader in readers for epoch in reader.counted})
    return [sample for epoch in epochs for reader in readers for sample in reader.counted.get(epoch, ())]


def one_pass_with_churn(join, peers=3, every=10):
    """Every few epochs the oldest peer dies, some batches into an epoch, and one with an empty disk takes its place."""
    everyone, epoch = [join() for _ in range(peers)], 0
    while True:
        epoch += every
        together(operator.methodcaller("train_until", epoch), everyone[-peers:])
        if (oldest := everyone[-peers]).loader.position.passes:
            return counted_in_order(everyone)
        oldest.step()
        oldest.opt.dht.shutdown()
        everyone.append(join())


def numbers(count):
    return torch.arange(count)
