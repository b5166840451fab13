"""Compare each mode's held-out loss with synchronous training's, on the same samples."""

import argparse
import functools
import itertools
import json
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.fine_tuning import FineTuning
from benchmarks.swarm_in_memory import Recipe, delayed, local_steps, synchronous
from benchmarks.tasks import TASKS as SMALL_TASKS
from covey import BlockwiseQuantization
from covey.optim import DiLoCo, MuLoCo, StreamingDiLoCo

TASKS = SMALL_TASKS | {"distilgpt2": FineTuning}
FOUR = (1, 1, 1, 1)


def locally(strategy, speeds=FOUR, lateness=0):
    return functools.partial(local_steps, strategy=strategy, speeds=speeds, lateness=lateness)


METHODS = {
    "synchronous": synchronous,
    "delayed": functools.partial(delayed, peers=4),
    "diloco-2": locally(DiLoCo(), (1, 1)),
    "diloco-4": locally(DiLoCo()),
    "diloco-8": locally(DiLoCo(), FOUR * 2),
    "diloco-25-steps": locally(DiLoCo(25, compression=BlockwiseQuantization())),
    "diloco-unequal": locally(DiLoCo(), (4, 4, 1, 1)),
    "streaming": locally(StreamingDiLoCo(), lateness=10),
    "synchronous-muon": synchronous,
    "muloco": locally(MuLoCo(80)),
}
WITH_MUON = {"synchronous-muon", "muloco"}
RATES = {  # The best on seed 0, among rates a factor of 2 or 3 apart: for synchronous AdamW, Muon, and local steps.
    "language": (0.01, 0.01, 0.005),
    "images": (0.01, 0.005, 0.005),
    "distilgpt2": (0.003, 0.003, 0.003),
}


def rate_for(task, method):
    adamw, muon, local = RATES[task]
    if method in ("synchronous", "delayed", "diloco-25-steps"):
        return adamw
    return muon if method == "synchronous-muon" else local


@functools.cache
def task_named(name):
    torch.set_num_threads(1)
    return TASKS[name]()


def run(case):
    task, method = task_named(case["task"]), case["method"]
    started = time.perf_counter()
    loss, share = METHODS[method](Recipe(task, case["seed"], case["steps"], case["rate"], method in WITH_MUON))
    return case | {"loss": loss, "share of bytes": share, "seconds": round(time.perf_counter() - started)}


def print_table(results):
    """A loss is the mean over seeds, beside how far that lies above synchronous AdamW's."""
    tasks, methods = (list(dict.fromkeys(result[key] for result in results)) for key in ("task", "method"))

    def mean(key, task, method):
        own = [result[key] for result in results if (result["task"], result["method"]) == (task, method)]
        return statistics.mean(own or [float("nan")])

    print(f"\n| Method | Fewer bytes | {' | '.join(tasks)} |")
    for method in methods:
        losses = [(mean("loss", task, method), mean("loss", task, "synchronous")) for task in tasks]
        cells = " | ".join(f"{loss:.3f}, {loss / usual - 1:+.1%}" for loss, usual in losses)
        print(f"| {method} | {1 / mean('share of bytes', tasks[0], method):,.0f}x | {cells} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=1600)
    parser.add_argument("--rate", type=float, help="in place of the tuned ones")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--resume", type=Path, metavar="FILE", help="earlier output, whose runs are not repeated")
    arguments = parser.parse_args()
    lines = arguments.resume.read_text().splitlines() if arguments.resume else []
    earlier = [json.loads(line) for line in lines if line.startswith("{")]
    results, cases = [], []
    for seed, task, method in itertools.product(arguments.seeds, arguments.tasks, arguments.methods):
        rate = arguments.rate or rate_for(task, method)
        case = {"task": task, "method": method, "seed": seed, "steps": arguments.steps, "rate": rate}
        known = next((result for result in earlier if case.items() <= result.items()), None)
        (results if known else cases).append(known or case)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for result in pool.map(run, cases):
            results.append(result)
            print(json.dumps(result), flush=True)
    print_table(results)


if __name__ == "__main__":
    main()
