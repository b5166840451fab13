"""A site as a member of a test's run, and a handle through which a test drives all its ranks."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import traceback
from types import SimpleNamespace

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import covey
from covey import cluster
from covey.tensors.kinds import local_part
from tests.cluster.ranks import launched
from tests.optim.helpers import loss_of
from tests.optim.runs import METHODS, Member, net
from tests.support import eventually


def sharded(model, **options):
    for layer in model.children():
        if isinstance(model, nn.Sequential) and isinstance(layer, nn.Linear) and layer is not model[-1]:
            fully_shard(layer, **options)
    return fully_shard(model, **options)


WRAPPERS = {"ddp": nn.parallel.DistributedDataParallel, "covey": cluster.DistributedDataParallel, "fsdp": sharded}
CASES = list(itertools.product(["ddp", "fsdp"], ["default", "DiLoCo"]))


def whole_weights(model):
    weights = getattr(model, "module", model).state_dict()
    return {name: getattr(weight, "full_tensor", weight.clone)() for name, weight in weights.items()}


class SiteMember(Member):
    """Every rank records the site's whole batch and its loss, but trains on its own rows."""

    def __init__(self, kind, method="default", model=None, addresses=None, **options):
        self.ranks, model = dist.get_world_size(), net() if model is None else model
        model = (WRAPPERS[kind] if isinstance(kind, str) else kind)(model)
        dht = None if dist.get_rank() else covey.DHT(addresses, start=True)
        super().__init__(dht, METHODS[method], model, process_group=dist.group.WORLD, **options)
        self.loss_of = self._loss_of_all

    def catch_up(self):
        eventually(lambda: not self.opt.is_synchronized_with_peers())
        self.opt.load_state_from_peers()
        self.step()

    def samples_in_the_run(self):
        return self.dht and self.opt.tracker.global_progress.samples_accumulated

    def record(self):
        """What the references need of a member."""
        model = net()
        model.load_state_dict(whole_weights(self.model))
        known = {name: getattr(self, name) for name in ("name", "steps", "rounds", "fingerprints")}
        return SimpleNamespace(**known, model=model, opt=SimpleNamespace(local_epoch=self.opt.local_epoch))

    def leave(self):
        self.opt.shutdown()
        if self.dht:
            self.dht.shutdown()

    def overwrite(self):
        """On the last rank alone."""
        for parameter in self.model.parameters() if dist.get_rank() == self.ranks - 1 else ():
            local_part(parameter).normal_()

    def misscale(self, factor=65536):
        self.loss_of = lambda model, batch: factor * self._loss_of_all(model, batch).clamp(max=1e6)

    def lose_a_rank(self, rank):
        """Return the error that the others get, and whether their Optimizer still lives."""
        if dist.get_rank() == rank:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            self.opt.wait_for_delayed_updates()
        except covey.errors.RankError as error:
            return str(error), self.opt.is_alive()

    def _loss_of_all(self, model, batch):
        loss = loss_of(model, batch.chunk(self.ranks)[dist.get_rank()])
        total = loss.detach().clone()
        dist.all_reduce(total)
        return loss + (total / self.ranks - loss.detach())


class Job:
    """Ranks that can join one run after another. Messages are pickled plainly, so that tensors are copied."""

    def __init__(self, kind, pipes):
        self.kind, self._pipes = kind, pipes

    def join(self, dht, method, **options):
        self.call(
            "join", self.kind, method, addresses=[str(address) for address in dht.get_visible_maddrs()], **options
        )

    def train_until(self, epoch):
        self.call("train_until", epoch)

    def call(self, name, /, *arguments, lost=None, **options):
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((name, arguments, options)))
        answers = [pickle.loads(pipe.recv_bytes()) for rank, pipe in enumerate(self._pipes) if rank != lost]
        assert not any(failure for failure, _ in answers), "\n".join(str(failure) for failure, _ in answers)
        return [result for _, result in answers]


@contextlib.contextmanager
def job(kind, ranks=2):
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(ranks)), strict=True)
    with launched((ranks,), serve, pipes=theirs):
        yield Job(kind, ours)


def serve(pipes):
    pipe, member = pipes[dist.get_rank()], None
    while True:
        name, arguments, options = pickle.loads(pipe.recv_bytes())
        try:
            if name == "join":
                member, result = SiteMember(*arguments, **options), None
            else:
                result = getattr(member, name)(*arguments, **options)
            pipe.send_bytes(pickle.dumps((None, result)))
        except Exception:
            pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))
