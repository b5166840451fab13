"""Two FSDP sites whose ranks each have a link of 100 Mbit/s: an epoch over all links, and over the leaders' alone."""

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import covey
from benchmarks.learner import bytes_sent
from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.process import Child, call_all, serve
from benchmarks.systems import addresses_of

MBIT, LAYERS = 100, 4

sgd = functools.partial(torch.optim.SGD, lr=0.1)


def new_model(width):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS)))


def loss_of(model, site, epoch):
    """A site's ranks all have this batch."""
    generator = torch.Generator().manual_seed(2 * epoch + site)
    return model(torch.randn(1, model[0].in_features, generator=generator)).square().mean()


class SiteRank:
    def connect(self, site, rank, sizes, master):
        os.environ.update(MASTER_ADDR=master, MASTER_PORT="29500", GLOO_SOCKET_IFNAME="lan0")  # The namespace is ours.
        dist.init_process_group("gloo", rank=rank, world_size=sizes[site])
        self.site, self.sizes, self.dht = site, sizes, None

    def join(self, initial_peers=()):
        if self.dht:
            self.dht.shutdown()
        self.dht = covey.DHT(initial_peers, start=True, host_maddrs=["/ip4/0.0.0.0/tcp/0"])
        return addresses_of(self.dht)

    def train(self, width, epochs, use_all_links):
        """Return each epoch's seconds, the bytes that left this machine's link, and the distance from one process."""
        model, seconds = fully_shard(new_model(width)), []
        options = {"target_batch_size": 1, "batch_size_per_step": 1, "use_all_links": use_all_links}
        with covey.Optimizer(
            dht=self.dht, run_id="run", model=model, optimizer=sgd, process_group=dist.group.WORLD, **options
        ) as opt:
            while self.dht and opt.tracker.global_progress.num_peers < len(self.sizes):
                time.sleep(0.05)
            opt.load_state_from_peers()
            before = bytes_sent()
            while opt.local_epoch < epochs:
                opt.zero_grad()
                loss_of(model, self.site, opt.local_epoch).backward()
                started = time.perf_counter()
                opt.step()
                seconds.append(time.perf_counter() - started)
        return seconds, bytes_sent() - before, self._error_of(model, width, epochs)

    def _error_of(self, model, width, epochs):
        plain = new_model(width)
        optimizer = sgd(plain.parameters())
        for epoch in range(epochs):
            optimizer.zero_grad()
            losses = [loss_of(plain, site, epoch) * size for site, size in enumerate(self.sizes)]
            (sum(losses) / sum(self.sizes)).backward()
            optimizer.step()
        pairs = zip(model.parameters(), plain.parameters(), strict=True)
        return max((ours.full_tensor() - theirs).abs().max().item() for ours, theirs in pairs)


@contextlib.contextmanager
def sites_of(sizes, mbit=MBIT):
    """Yield a function that trains them, and returns each rank's result."""
    with contextlib.ExitStack() as stack:
        network, children = stack.enter_context(Namespaces(sum(sizes))), []
        firsts = list(itertools.accumulate(sizes[:-1], initial=0))
        for site, first in enumerate(firsts):
            master, *_ = network.add_lan(range(first, first + sizes[site]))
            for rank in range(sizes[site]):
                network.set_rate(first + rank, mbit)
                child = Child("-m", "benchmarks.site_links", "--worker", prefix=network.prefix(first + rank))
                children.append(stack.enter_context(child))
                child.begin("connect", site=site, rank=rank, sizes=sizes, master=master)
        for child in children:
            child.hear()

        def train(**arguments):
            addresses = [address for address in children[0].call("join") if network.address(0) in address]
            call_all([children[first] for first in firsts[1:]], "join", initial_peers=addresses)
            return call_all(children, "train", **arguments)

        yield train


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs=2, type=int, default=[4, 4])
    parser.add_argument("--width", type=int, default=1448, help="the default gives 34 MB")
    arguments = parser.parse_args()
    if reason := why_unavailable():
        sys.exit(f"This benchmark {reason}.")
    with sites_of(arguments.ranks) as train:
        medians = []
        for use_all_links in (False, True):
            seconds, nbytes, errors = zip(
                *train(width=arguments.width, epochs=8, use_all_links=use_all_links), strict=True
            )
            assert max(errors) < 1e-6, f"the weights are {max(errors)} from one process's"
            medians.append(max(statistics.median(own[2:]) for own in seconds))
            print(f"use_all_links={use_all_links}: {medians[-1]:.2f} s a step; MB sent: {[n // 10**6 for n in nbytes]}")
        print(f"All links are {medians[0] / medians[1]:.2f}x as fast")


if __name__ == "__main__":
    serve(SiteRank()) if "--worker" in sys.argv else main()
