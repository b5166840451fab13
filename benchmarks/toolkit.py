"""The fused optimizer on many small tensors, and the load-balancing sampler on sequences of skewed length."""

import functools
import statistics
import sys
import time

import torch
from torch import nn
from torch.utils.data import DistributedSampler

from benchmarks.cluster import ranks_on
from benchmarks.process import call_all, serve
from benchmarks.rank import Rank
from covey import cluster
from covey.data import LoadBalancingDistributedSampler

OPTIMIZERS = {"Adam": torch.optim.Adam, "SGD with momentum": functools.partial(torch.optim.SGD, momentum=0.9)}
WAYS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "torch's fused": {"fused": True}, "fuse_step": {}}


def fusing(make, steps=40):
    torch.manual_seed(0)
    start = [torch.randn((16, 16) if number % 2 else 16) for number in range(1000)]
    weights = {way: [nn.Parameter(tensor.clone()) for tensor in start] for way in WAYS}
    optimizers = {way: make(weights[way], 1e-3, **options) for way, options in WAYS.items()}
    cluster.fuse_optimizer(optimizers["fuse_step"])
    seconds = {way: [] for way in WAYS}
    for _ in range(steps):
        gradients = list(map(torch.randn_like, start))
        for way, optimizer in optimizers.items():
            for weight, gradient in zip(weights[way], gradients, strict=True):
                weight.grad = gradient.clone()
            started = time.perf_counter()
            getattr(optimizer, "fuse_step", optimizer.step)()
            seconds[way].append(time.perf_counter() - started)
    torch.testing.assert_close(weights["fuse_step"], weights["loop"])
    return {way: statistics.median(times) for way, times in seconds.items()}


class Reader(Rank):
    def epoch(self, is_balanced):
        """Return the seconds of a step, and the indices. Lengths are log-normal, with a median of 90."""
        torch.manual_seed(0)
        lengths = (90 * torch.randn(400).exp()).clamp(4, 1024).int().tolist()
        model = cluster.DistributedDataParallel(nn.TransformerEncoderLayer(128, 4, 512, dropout=0))
        indices = list(LoadBalancingDistributedSampler(lengths, float) if is_balanced else DistributedSampler(lengths))
        started = time.perf_counter()
        for index in indices:
            model(torch.randn(lengths[index], 1, 128)).square().mean().backward()
        return (time.perf_counter() - started) / len(indices), indices


def sampling(children, is_balanced):
    seconds, indices = zip(*call_all(children, "epoch", is_balanced=is_balanced), strict=True)
    assert sorted(index for own in indices for index in own) == list(range(400))
    return max(seconds)


def main():
    torch.set_num_threads(1)
    for name, make in OPTIMIZERS.items():
        seconds = fusing(make)
        print(f"{name} on 1,000 tensors of 16 and 256 values")
        for way, median in seconds.items():
            print(f"  {way:14} {median * 1e3:6.2f} ms  {seconds['loop'] / median:.1f}x")
    with ranks_on(2, module="benchmarks.toolkit") as children:
        turns = [[sampling(children, is_balanced) for is_balanced in (False, True)] for _ in range(3)]
    plain, balanced = map(statistics.median, zip(*turns, strict=True))
    print(f"A step on 2 ranks: {plain * 1e3:.1f} ms with torch's sampler, and {balanced * 1e3:.1f} ms balanced")


if __name__ == "__main__":
    serve(Reader()) if "--worker" in sys.argv else main()
