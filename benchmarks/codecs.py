"""Time each codec's `compress` plus `extract` on one core, and measure the error of the result that was timed.

Hivemind 1.1.12's 8-bit decoders call `int` on an array of one element, which this numpy refuses. So its quantization
module gets an `int` that accepts one; nothing else of it is changed. Its blockwise codec needs bitsandbytes.
"""

import argparse
import importlib
import math
import statistics
import time
import warnings

import numpy as np
import torch

# Hivemind has no min-max codec, so that one is shown beside its other codec with even levels.
COUNTERPARTS = {
    "Uniform8BitQuantization": "Uniform8BitQuantization",
    "Quantile8BitQuantization": "Quantile8BitQuantization",
    "BlockwiseQuantization": "BlockwiseQuantization",
    "MinMax8BitQuantization": "Uniform8BitQuantization",
    "Float16Compression": "Float16Compression",
    "ScaledFloat16Compression": "ScaledFloat16Compression",
    "BFloat16Compression": None,
    "Blockwise4BitQuantization": None,
}
DISTRIBUTIONS = {
    "normal": lambda random, size: random.standard_normal(size),
    "laplace": lambda random, size: random.laplace(size=size),
    "student-3": lambda random, size: random.standard_t(3, size),
}
BATCH_VALUES = 1 << 18


def load(system):
    if system == "hivemind":
        warnings.filterwarnings("ignore", module="hivemind")
        importlib.import_module("hivemind.compression.quantization").int = lambda value: int(np.asarray(value).item())
    return importlib.import_module(f"{system}.compression")


def run_batch(library, name, tensor):
    """Return the CPU seconds of one round trip, its relative squared error, and the bits that a value took."""
    codec, info = getattr(library, name)(), library.CompressionInfo.from_tensor(tensor)
    trips = math.ceil(BATCH_VALUES / len(tensor))
    start = time.process_time()
    for _ in range(trips):
        message = codec.compress(tensor, info)
        restored = codec.extract(message)
    seconds = (time.process_time() - start) / trips
    assert (restored.shape, restored.dtype) == (tensor.shape, tensor.dtype), f"{codec} changed the shape or dtype"
    error = ((restored - tensor).square_().sum() / tensor.square().sum()).item()
    assert 0 < error < 0.7, f"{codec} has a relative squared error of {error}"
    return seconds, error, 8 * len(message.buffer) / len(tensor)


def measure(libraries, name, tensors):
    """Systems take turns, so that both meet the same noise. The first turn only warms up."""
    names = {"covey": name, "hivemind": COUNTERPARTS[name]}
    runs = {system: [] for system in libraries if names[system]}
    for tensor in [tensors[0], *tensors]:
        for system, batches in runs.items():
            batches.append(run_batch(libraries[system], names[system], tensor))
    results = {}
    for system, batches in runs.items():
        seconds, errors, bits = zip(*batches[1:], strict=True)
        results[system] = statistics.median(seconds), statistics.mean(errors), bits[0]
    return results


def show(name, results):
    line = f"  {name:26}"
    for system, (seconds, error, bits) in results.items():
        line += f" | {system} {seconds * 1e3:8.3f} ms, error {error:.2e}, {bits:5.2f} bits"
    if len(results) == 2:
        line += f" | {results['hivemind'][0] / results['covey'][0]:5.2f}x covey's time"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=["covey", "hivemind"], default=["covey", "hivemind"])
    parser.add_argument("--codecs", nargs="+", choices=COUNTERPARTS, default=list(COUNTERPARTS))
    parser.add_argument("--data", nargs="+", choices=DISTRIBUTIONS, default=["normal", "student-3"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[1 << 13, 1 << 16, 1 << 19, 5_000_000], help="values")
    parser.add_argument("--repeats", type=int, default=7, help="tensors of each size and kind")
    options = parser.parse_args()

    torch.set_num_threads(1)
    libraries = {system: load(system) for system in options.systems}
    for data in options.data:
        for size in options.sizes:
            random = np.random.default_rng(0)
            tensors = [torch.from_numpy(DISTRIBUTIONS[data](random, size)).float() for _ in range(options.repeats)]
            print(f"{size} {data} values in fp32: median CPU time, and squared error over squared input")
            for name in options.codecs:
                show(name, measure(libraries, name, tensors))


if __name__ == "__main__":
    main()
