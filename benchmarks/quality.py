"""Compare each mode's held-out loss with synchronous training's, on the same samples."""

import functools
import time

import torch

from benchmarks.fine_tuning import FineTuning
from benchmarks.swarm_in_memory import Recipe, delayed, local_steps, synchronous
from benchmarks.tasks import TASKS as SMALL_TASKS
from covey.optim import DiLoCo, MuLoCo, SparseLoCo, StreamingDiLoCo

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
    "diloco-unequal": locally(DiLoCo(), (4, 4, 1, 1)),
    "streaming": locally(StreamingDiLoCo(), lateness=10),
    "sparse": locally(SparseLoCo(20)),
    "synchronous-muon": synchronous,
    "muloco": locally(MuLoCo(80)),
}
WITH_MUON = {"synchronous-muon", "muloco"}
RATES = {}


@functools.cache
def task_named(name):
    torch.set_num_threads(1)
    return TASKS[name]()


def run(case):
    task, method = task_named(case["task"]), case["method"]
    started = time.perf_counter()
    loss, share = METHODS[method](Recipe(task, case["seed"], case["steps"], case["rate"], method in WITH_MUON))
    return case | {"loss": loss, "share of bytes": share, "seconds": round(time.perf_counter() - started)}
