"""Time each codec's `compress` plus `extract` on one core, and measure the error of the result that was timed.

Many small tensors go through covey as they do in a round: as the rows of chunks of at most 2 MiB. The time includes
gathering them, getting the bytes, and splitting the result into tensors. Hivemind takes them one by one.

Hivemind 1.1.12's 8-bit decoders call `int` on an array of one element, which this numpy refuses. So its quantization
module gets an `int` that accepts one; nothing else of it is changed. Its blockwise codec needs bitsandbytes.
"""

import argparse
import importlib
import math
import statistics
import time
import types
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
SIZES = [(1, 1 << 13), (1, 1 << 16), (1, 1 << 19), (1, 5_000_000), (200, 4096)]
BATCH_VALUES = 1 << 18
CHUNK_VALUES = 1 << 19
GATHERED = torch.zeros(CHUNK_VALUES)  # A round, too, gathers its chunks in buffers that it reuses.


def load(system):
    if system == "hivemind":
        warnings.filterwarnings("ignore", module="hivemind")
        importlib.import_module("hivemind.compression.quantization").int = lambda value: int(np.asarray(value).item())
    return importlib.import_module(f"{system}.compression")


def one_by_one(codec, tensors, infos):
    messages = list(map(codec.compress, tensors, infos))
    return messages, list(map(codec.extract, messages))


def as_rows(codec, tensors, infos):
    count, messages, restored = len(tensors[0]), [], []
    step = max(CHUNK_VALUES // count, 1)
    for start in range(0, len(tensors), step):
        chunk = tensors[start : start + step]
        rows = torch.stack(chunk, out=GATHERED[: len(chunk) * count].view(len(chunk), count))
        messages.append(types.SimpleNamespace(buffer=codec.encode_rows(rows).view(-1).numpy().data))
        packed = torch.frombuffer(messages[-1].buffer, dtype=torch.uint8).view(len(chunk), -1)
        restored += codec.decode_rows(packed, count, torch.float32).unbind()
    return messages, restored


def run_batch(library, name, tensors):
    """Return the CPU seconds of one round trip, its relative squared error, and the bits that a value took."""
    codec, infos = getattr(library, name)(), list(map(library.CompressionInfo.from_tensor, tensors))
    round_trip = as_rows if len(tensors) > 1 and hasattr(codec, "encode_rows") else one_by_one
    values = sum(map(len, tensors))
    trips = math.ceil(BATCH_VALUES / values)
    start = time.process_time()
    for _ in range(trips):
        messages, restored = round_trip(codec, tensors, infos)
    seconds = (time.process_time() - start) / trips
    errors = []
    for before, after in zip(tensors, restored, strict=True):
        assert (after.shape, after.dtype) == (before.shape, before.dtype), f"{codec} changed the shape or dtype"
        errors.append(((after - before).square_().sum() / before.square().sum()).item())
        assert 0 < errors[-1] < 0.7, f"{codec} has a relative squared error of {errors[-1]}"
    return seconds, statistics.mean(errors), 8 * sum(len(message.buffer) for message in messages) / values


def measure(libraries, name, samples):
    """Systems take turns, so that both meet the same noise. The first turn only warms up."""
    names = {"covey": name, "hivemind": COUNTERPARTS[name]}
    runs = {system: [] for system in libraries if names[system]}
    for tensors in [samples[0], *samples]:
        for system, batches in runs.items():
            batches.append(run_batch(libraries[system], names[system], tensors))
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


def parse_size(text):
    """`4096` is one tensor, and `200x4096` is 200 of them."""
    number, _, size = text.rpartition("x")
    return int(number or 1), int(size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=["covey", "hivemind"], default=["covey", "hivemind"])
    parser.add_argument("--codecs", nargs="+", choices=COUNTERPARTS, default=list(COUNTERPARTS))
    parser.add_argument("--data", nargs="+", choices=DISTRIBUTIONS, default=["normal", "student-3"])
    parser.add_argument("--sizes", nargs="+", type=parse_size, default=SIZES, help="values, as 8192 or 200x4096")
    parser.add_argument("--repeats", type=int, default=7, help="samples of each size and kind")
    options = parser.parse_args()

    torch.set_num_threads(1)
    libraries = {system: load(system) for system in options.systems}
    for data in options.data:
        for number, size in options.sizes:
            random = np.random.default_rng(0)
            samples = [
                [torch.from_numpy(DISTRIBUTIONS[data](random, size)).float() for _ in range(number)]
                for _ in range(options.repeats)
            ]
            print(f"{number} x {size} {data} values in fp32: median CPU time, and squared error over squared input")
            for name in options.codecs:
                show(name, measure(libraries, name, samples))


if __name__ == "__main__":
    main()
