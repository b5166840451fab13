"""One rank of the cluster benchmarks."""

import functools
import os
import time

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from benchmarks.process import reset_peak_memory, resources, serve
from benchmarks.tasks import Images
from covey import cluster

WIDTH, LAYERS, BATCH_SIZE = 1024, 8, 32


def wrap(system, model, make_optimizer, options):
    """`system` is torch, torch fp16, or one of covey's algorithms, perhaps with its way of choosing peers."""
    optimizer, (name, _, variant) = make_optimizer(model.parameters()), system.partition(" ")
    if name == "torch":
        model = nn.parallel.DistributedDataParallel(model, **options)
        if variant == "fp16":
            model.register_comm_hook(None, fp16_compress_hook)
        return model, optimizer
    settings = options.pop("settings", {}) | ({"peer_selection_mode": variant} if variant else {})
    algorithm = cluster.QAdamAlgorithm(optimizer) if name == "qadam" else cluster.Algorithm.init(name, **settings)
    if "autotune" in options:
        options["autotune"] = cluster.Autotune(**options["autotune"])
    return cluster.DistributedDataParallel(model, optimizers=optimizer, algorithm=algorithm, **options), optimizer


def mean_over_ranks(tensor):
    dist.all_reduce(tensor)
    return tensor / dist.get_world_size()


class Rank:
    def __init__(self):
        self.models, self.images = {}, functools.cache(Images)

    def join(self, rank, ranks, master, port):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR=master, MASTER_PORT=str(port))
        cluster.init_process_group(timeout=120)
        self.inputs = torch.randn(BATCH_SIZE, WIDTH, generator=torch.Generator().manual_seed(rank))

    def prepare(self, key, system, adam=False, width=WIDTH, layers=LAYERS, **options):
        def make_optimizer(parameters):
            if system == "qadam":
                return cluster.QAdamOptimizer(parameters, 1e-5, warmup_steps=1)
            return torch.optim.Adam(parameters, 1e-5) if adam else torch.optim.SGD(parameters, 0.01)

        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        options["init_sync"] = system == "low_precision_decentralized"  # The seed has done that, and links are slow.
        self.models[key] = wrap(system, model, make_optimizer, options)
        self.step(key)

    def forget(self):
        self.models.clear()

    def loss(self, model):
        return (model(self.inputs[:, : next(model.parameters()).shape[1]]) - 1).square().mean()

    def step(self, key, pause=0.0):
        model, optimizer = self.models[key]
        optimizer.zero_grad()
        loss = self.loss(model)
        time.sleep(pause)
        loss.backward()
        optimizer.step()

    def time_steps(self, key, steps):
        dist.barrier()
        started = time.perf_counter()
        for _ in range(steps):
            self.step(key)
        return (time.perf_counter() - started) / steps

    def steps_within(self, key, seconds, pause):
        """A synchronous rank must take as many steps as the others, so all stop by the slowest one's clock."""
        model, _ = self.models[key]
        abort, steps = getattr(getattr(model, "bagua_algorithm", None), "abort", None), 0
        dist.barrier()
        started, is_over = time.perf_counter(), torch.tensor(0)
        while not is_over:
            self.step(key, pause)
            steps, is_over = steps + 1, torch.tensor(int(time.perf_counter() - started > seconds))
            if not abort:
                dist.all_reduce(is_over)
        rate, rounds = (
            steps / (time.perf_counter() - started),
            model.bagua_algorithm.averaging.rounds if abort else steps,
        )
        if abort:
            abort()
        return {"steps_per_second": rate, "rounds": rounds}

    def tune(self, key):
        tuner, steps = self.models[key][0].inner.autotuner, 0
        while not tuner.is_done:
            self.step(key)
            steps += 1
        return {"bucket_bytes": tuner.plan.bucket_bytes, "steps": steps}

    def gradient_error(self, key):
        """Against the exact mean, relative to its norm."""
        model, optimizer = self.models[key]
        optimizer.zero_grad()
        with model.no_sync():
            self.loss(model).backward()
        exact = mean_over_ranks(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
        optimizer.zero_grad()
        self.loss(model).backward()
        found = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        return ((found - exact).norm() / exact.norm()).item()

    def fingerprint(self, key):
        return xxhash.xxh3_64_hexdigest(
            nn.utils.parameters_to_vector(self.models[key][0].parameters()).detach().numpy()
        )

    def peak_megabytes(self, system, adam=False, **options):
        """Of building, wrapping and training the model."""
        torch.optim.SGD([torch.zeros(1)]).step()  # torch imports much on first use.
        self.loss(nn.Linear(WIDTH, 1)).backward()
        reset_peak_memory()
        before = resources()["mb"]
        self.prepare("only", system, adam, **options)
        for _ in range(8):
            self.step("only")
        return resources()["peak_mb"] - before

    def learn(self, system, seed, steps, lr):
        """Return the held-out loss and accuracy of this rank's model."""
        task, betas = self.images(), (0.9, 0.98)

        def make_optimizer(parameters):
            if system == "qadam":
                return cluster.QAdamOptimizer(parameters, lr, warmup_steps=steps // 5, betas=betas)
            return torch.optim.Adam(parameters, lr, betas)

        torch.manual_seed(seed)
        settings = {"settings": {"sync_interval_ms": 50}} if system == "async" else {}
        model, optimizer = wrap(system, task.new_model(), make_optimizer, settings)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
        generator = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
        for _ in range(steps):
            optimizer.zero_grad()
            task.loss(model, BATCH_SIZE, generator).backward()
            optimizer.step()
            schedule.step()
        if system == "async":
            model.bagua_algorithm.abort()
        return [task.held_out_loss(model.module), task.held_out_accuracy(model.module)]


if __name__ == "__main__":
    serve(Rank())
