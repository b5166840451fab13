"""Time covey on this machine's accelerator, beside plain PyTorch, and check each result."""

import argparse
import contextlib
import functools
import gc
import itertools
import statistics
import time

import torch
from torch import nn

import covey
from covey.compression import BlockwiseQuantization, Float16Compression, NoCompression
from covey.optim import DiLoCo
from covey.tensors.devices import default_device
from tests.accelerator import standin

STEPS, EPOCHS, LAYERS = 8, 4, 8
MODES = {
    "default": {"target_batch_size": STEPS},
    "offloaded": {"target_batch_size": STEPS, "offload_optimizer": True},
    "DiLoCo": {"strategy": DiLoCo(STEPS)},
}
CODECS = {NoCompression(): 1e-6, Float16Compression(): 2e-3, BlockwiseQuantization(): 5e-2}  # With their errors.
adamw = functools.partial(torch.optim.AdamW, lr=1e-4)


def now():
    torch.accelerator.synchronize()
    return time.perf_counter()


def train(width, options):
    """Return the median seconds of an epoch and the peak bytes. Without `options`, plain PyTorch accumulates."""
    torch.manual_seed(0)
    torch.accelerator.reset_peak_memory_stats()
    layers = [module for _ in range(LAYERS) for module in (nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())]
    model, batch = nn.Sequential(*layers).to(default_device()), torch.randn(width, width).to(default_device())
    with contextlib.ExitStack() as stack:
        if options:
            stack.callback((dht := covey.DHT(start=True)).shutdown)
            optimizer = covey.Optimizer(
                dht=dht, run_id="speed", model=model, optimizer=adamw, batch_size_per_step=1, **options
            )
        else:
            optimizer = adamw(model.parameters())
        losses, times = [], [now()]
        for step in range(1, STEPS * EPOCHS + 1):
            (loss := (model(batch) - batch).square().mean()).backward()
            losses.append(loss.detach())
            if options or step % STEPS == 0:
                optimizer.step()
                optimizer.zero_grad()
            times += [now()] if step % STEPS == 0 else []
        assert not options or optimizer.local_epoch == EPOCHS, "it did not close its epochs"
    assert losses[-1] < losses[0], "it did not learn"
    seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(times[1:]))
    return seconds, torch.accelerator.max_memory_allocated()


def average(values, codec, error):
    """Return the median seconds of a round of two peers in this process."""
    inputs = torch.randn(2, values, generator=torch.Generator().manual_seed(0))
    with contextlib.ExitStack() as stack:
        tensors, averagers, addresses, times = [], [], None, []
        for own in inputs:
            stack.callback((dht := covey.DHT(addresses, start=True)).shutdown)
            addresses = dht.get_visible_maddrs()
            tensors.append(own.to(default_device()))
            options = {"prefix": "speed", "target_group_size": 2, "compression": codec, "min_matchmaking_time": 60}
            averagers.append(covey.DecentralizedAverager(tensors[-1:], dht, start=True, **options))
        for _ in range(4):
            for tensor, own in zip(tensors, inputs, strict=True):
                tensor.copy_(own)
            start = now()
            for control in [averager.step(wait=False) for averager in averagers]:
                control.result()
            times.append(now() - start)
            found, mean = tensors[0].cpu(), inputs.mean(0)
            assert (found - mean).norm() <= error * mean.norm(), f"{codec} gave a wrong mean"
    return statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048, help="of the model's layers, and the batch's size")
    parser.add_argument("--standin", action="store_true", help="only to check this program; its times mean nothing")
    arguments = parser.parse_args()
    if arguments.standin:
        standin.install()
    values = LAYERS * arguments.width**2
    print(f"A lone peer's epoch of {STEPS} batches, with {values:,} parameters in fp32:")
    for name, options in {"plain PyTorch": None, **MODES}.items():
        gc.collect()
        seconds, peak = train(arguments.width, options)
        print(f"  {name:24}{seconds * 1e3:8.1f} ms, at most {peak / values:5.1f} bytes a parameter", flush=True)
    print(f"A round of two peers on loopback, of {values * 4 / 1e6:.0f} MB:")
    for codec, error in CODECS.items():
        print(f"  {type(codec).__name__:24}{average(values, codec, error) * 1e3:8.1f} ms", flush=True)


if __name__ == "__main__":
    main()
