"""A peer on a test internet, for the benchmark and the tests of NAT. It loads torch only to train or average."""

import contextlib
import itertools
import time

import covey
from benchmarks.process import Child, serve


def start_roamer(network, host):
    return Child("-m", "benchmarks.roamer", prefix=network.prefix(host) if network else ())


class Roamer:
    def __init__(self):
        self._services, self.averagers = contextlib.ExitStack(), {}

    def join(self, initial_peers=None, **options):
        """Return its addresses."""
        self.dht = self._services.enter_context(covey.DHT(initial_peers, start=True, **options))
        return self.addresses()

    def leave(self):
        self._services.close()

    def addresses(self):
        return [str(address) for address in self.dht.get_visible_maddrs()]

    def peer_id(self):
        return str(self.dht.peer_id)

    def invitation(self):
        return self.dht.get_invitation()

    def bytes_relayed(self):
        return self.dht.node.host.relay.bytes_forwarded

    def ways(self):
        """For each linked peer, how its data connections came about."""

        async def ways(dht, node):
            return {
                str(link.peer_id): sorted({connection.route.way.value for connection in link.data_connections.channels})
                for link in node.host.links
                if link.data_connections.channels
            }

        return self.dht.run_coroutine(ways)

    def start_training(self, seed):
        import torch

        torch.manual_seed(seed)
        self.model = torch.nn.Linear(512, 256)
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.opt = covey.Optimizer(
            dht=self.dht, run_id="run", optimizer=optimizer, target_batch_size=8, matchmaking_time=60
        )
        self._services.enter_context(self.opt)

    def train_with(self, peers, epochs=2):
        """Until so many epochs in a row have had all the peers. Return each one's fingerprint."""
        import torch

        fingerprints = {}
        while len(fingerprints) < epochs:
            self.opt.zero_grad()
            (self.model(torch.randn(4, 512)) - 1).square().mean().backward()
            before = self.opt.local_epoch
            self.opt.step(batch_size=4)
            if self.opt.local_epoch > before:
                is_full = len(self.opt.last_round) == peers and self.opt.peer_id in self.opt.last_round
                fingerprints = fingerprints | {self.opt.local_epoch: self.opt.fingerprint} if is_full else {}
        return fingerprints

    def publish(self, values):
        import torch

        model = torch.nn.Linear(values, 1)
        self.opt = covey.Optimizer(
            dht=self.dht, run_id="followed", model=model, optimizer=torch.optim.SGD, target_batch_size=1
        )

    def step(self):
        """Return the sum of the weights."""
        weight, _ = self.opt.param_groups[0]["params"]
        weight.grad = weight.new_ones(weight.shape)
        self.opt.step(batch_size=1)
        return weight.sum().item()

    def follow(self, values):
        import torch

        self.follower = covey.Follower(self.dht, "followed", torch.nn.Linear(values, 1), shutdown_timeout=0)
        self.follower.sync()
        self.follower.put("hello")

    def neighbours(self):
        return len(self.follower._subscriber._neighbours.members)

    def sync(self):
        self.follower.sync()
        return self.follower.model.weight.sum().item()

    def bytes_sent(self):
        return self.dht.node.host.bytes_sent

    def rollouts(self, count):
        return [rollout.data for rollout in itertools.islice(self.opt.rollouts(), count)]

    def train_stage(self, stages, epochs):
        """In whichever stage is free. Return that, and the last epoch's loss."""
        import torch

        options = {"loss": torch.nn.functional.mse_loss, "optimizer": torch.optim.SGD, "target_batch_size": 8}
        factories = [lambda: torch.nn.Linear(512, 512)] * stages
        with covey.Pipeline(dht=self.dht, run_id="stages", stages=factories, max_epochs=epochs, **options) as pipeline:
            pipeline.fit([torch.randn(2, 4, 512).unbind()])
        return pipeline.stage, pipeline.last_loss

    def start_averager(self, key, megabytes, peers):
        import torch

        tensor = torch.zeros(round(megabytes * 250_000))
        averager = covey.DecentralizedAverager(
            [tensor], self.dht, start=True, prefix=key, target_group_size=peers, min_group_size=peers
        )
        self.averagers[key] = tensor, self._services.enter_context(averager)

    def average(self, key, value):
        """Return the seconds, the members' values, and the least and greatest result."""
        tensor, averager = self.averagers[key]
        tensor.fill_(value)
        started = time.perf_counter()
        values = averager.step(gather=value, timeout=120).values()
        return time.perf_counter() - started, sorted(values), [bound.item() for bound in tensor.aminmax()]


if __name__ == "__main__":
    serve(Roamer())
