"""One model and one training loop, on torch DDP, on torchft or on covey's default mode. `benchmarks.step` drives it."""

import contextlib
import copy
import datetime
import os
import socket
import statistics
import sys
import time

import torch
import torch.distributed as dist
import xxhash
from torch import nn

import covey
from benchmarks.process import serve
from benchmarks.systems import addresses_of, start_dht

LAYERS, WIDTH = 8, 1024
RATES = {"SGD": 0.05, "AdamW": 1e-4}
ADDRESS = os.environ.get("BENCHMARK_ADDRESS", "127.0.0.1")


class DeviceTime(torch.autograd.Function):
    """Stands for a GPU, which computes while the processor is free. A backward pass takes twice the forward's time."""

    @staticmethod
    def forward(ctx, values, seconds):
        ctx.seconds = seconds
        time.sleep(seconds / 3)
        return values.view_as(values)

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(2 * ctx.seconds / 3)
        return gradient, None


class Model(nn.Module):
    def __init__(self, device_seconds):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.device_seconds = device_seconds

    def forward(self, inputs):
        values = inputs
        for layer in self.layers:
            values = values + layer(values).tanh() / LAYERS
            values = DeviceTime.apply(values, self.device_seconds / LAYERS) if self.device_seconds else values
        return (values - inputs.flip(1)).square().mean()


class Trainer:
    """A subclass has `connect`, and a `take_batch` that returns the batches of each rank if it ended a step."""

    def prepare(self, rank, ranks, optimizer, batch_size, device_seconds):
        self.rank, self.ranks, self.batch_size = rank, ranks, batch_size
        self.model = Model(device_seconds)
        self.optimizer = self.inner = getattr(torch.optim, optimizer)(self.model.parameters(), RATES[optimizer])
        self.data = torch.randn(4096 + batch_size, WIDTH)
        self.step = 0

    def batch(self, step, rank, number=0):
        start = (step * 997 + rank * 499 + number * 101) % 4096
        return self.data[start : start + self.batch_size]

    def compute_alone(self):
        """Return the seconds of a batch's two passes."""
        times = []
        for _ in range(4):
            start = time.monotonic()
            self.model(self.batch(0, 0)).backward()
            self.optimizer.zero_grad()
            times.append(time.monotonic() - start)
        return statistics.median(times[1:])

    def remember_weights(self):
        model = copy.deepcopy(self.model)
        optimizer = type(self.inner)(model.parameters())
        optimizer.load_state_dict(copy.deepcopy(self.inner.state_dict()))
        self.before = model, optimizer

    def train(self, last_step=None, deadline=None):
        """Return the number, the end, the batches and a sample of the weights of each step."""
        log = []
        while self.step != last_step and not (deadline and time.monotonic() > deadline):
            if batches := self.take_batch():
                sample = xxhash.xxh3_64_hexdigest(self.model.layers[0].weight[:16].detach().numpy())
                log.append({"step": self.step, "at": time.monotonic(), "batches": batches, "sample": sample})
        if deadline:
            self.leave()
        return log

    def leave(self):
        pass

    def digest(self):
        return xxhash.xxh3_64_hexdigest(nn.utils.parameters_to_vector(self.model.parameters()).detach().numpy())

    def error(self, log):
        """The distance from one process that repeats these steps, relative to the distance that they cover."""
        (model, optimizer), vector = self.before, nn.utils.parameters_to_vector
        model.device_seconds, start = 0, vector(model.parameters()).detach()
        for entry in log:
            counts = enumerate(entry["batches"])
            batches = [self.batch(entry["step"] - 1, rank, number) for rank, count in counts for number in range(count)]
            optimizer.zero_grad()
            model(torch.cat(batches)).backward()
            optimizer.step()
        expected = vector(model.parameters())
        return ((vector(self.model.parameters()) - expected).norm() / (expected - start).norm()).item()


class Ddp(Trainer):
    def connect(self, meeting_point, bucket_mb):
        dist.init_process_group("gloo", meeting_point, rank=self.rank, world_size=self.ranks)
        self.wrapped = nn.parallel.DistributedDataParallel(
            self.model, gradient_as_bucket_view=True, bucket_cap_mb=bucket_mb
        )

    def take_batch(self):
        self.optimizer.zero_grad()
        self.wrapped(self.batch(self.step, self.rank)).backward()
        self.optimizer.step()
        self.step += 1
        return [1] * self.ranks


class Torchft(Trainer):
    def connect(self, lighthouse, timeout, min_replicas):
        socket.gethostname = lambda: ADDRESS  # It tells the others to fetch its checkpoints from that name.
        import torchft

        self.store = dist.TCPStore(ADDRESS, 0, is_master=True, wait_for_workers=False)
        seconds = datetime.timedelta(seconds=timeout)
        self.manager = manager = torchft.Manager(
            torchft.ProcessGroupGloo(timeout=seconds),
            self.model.load_state_dict,
            self.model.state_dict,
            min_replica_size=min_replicas,
            timeout=seconds,
            rank=0,
            world_size=1,
            store_addr=ADDRESS,
            store_port=self.store.port,
            lighthouse_addr=lighthouse,
            replica_id=str(self.rank),
            hostname=ADDRESS,
            init_sync=False,
        )

        class Wrapper(torchft.DistributedDataParallel):
            @staticmethod
            def _comm_hook(manager, bucket):
                """torchft's own waits in the same way, but fails an assertion after any error in gloo."""
                manager.allreduce(bucket.buffer()).wait()
                (future := torch.futures.Future()).set_result(bucket.buffer())
                return future

        self.wrapped = Wrapper(manager, self.model, gradient_as_bucket_view=True)
        self.optimizer = torchft.Optimizer(manager, self.optimizer)

    def take_batch(self):
        before = self.step
        with contextlib.suppress(TimeoutError):  # As after a freeze. The next quorum heals it.
            self.optimizer.zero_grad()
            self.wrapped(self.batch(self.step, self.rank)).backward()
            self.optimizer.step()
        self.step = self.manager.current_step()
        return [1] * self.manager.num_participants() if self.step != before else None


class Covey(Trainer):
    def join(self, initial_peers=()):
        self.dht = start_dht("covey", initial_peers)
        self.optimizer = covey.Optimizer(
            dht=self.dht,
            run_id="step",
            model=self.model,
            optimizer=self.optimizer,
            target_batch_size=self.ranks * self.batch_size,
            batch_size_per_step=self.batch_size,
        )
        self.ids = []
        return {"addresses": addresses_of(self.dht), "id": str(self.optimizer.peer_id)}

    def connect(self, ids):
        self.ids = ids
        roster = self.optimizer._peer.service.membership.roster
        assert self.dht.run_coroutine(lambda *_: roster.changed.until(lambda: len(roster.members) == len(ids) - 1, 60))

    def take_batch(self):
        optimizer, before = self.optimizer, self.step
        optimizer.zero_grad()
        self.model(self.batch(self.step, self.rank, optimizer.local_progress.steps)).backward()
        optimizer.step()
        self.step = optimizer.local_epoch
        if self.step == before:
            return None
        counts = {str(id_): samples // self.batch_size for id_, samples in optimizer.last_round.items()}
        return [counts.pop(id_, 0) for id_ in self.ids] + list(counts.values())

    def leave(self):
        self.optimizer.shutdown()


if __name__ == "__main__":
    serve({"ddp": Ddp, "torchft": Torchft, "covey": Covey}[sys.argv[1]]())
