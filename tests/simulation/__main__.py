"""Run many seeds of a scenario, or replay one with its log: `python -m tests.simulation --help`."""

import argparse
import ast
import functools
import gc
import multiprocessing
import sys

import torch

from tests.simulation import (
    accidents,
    changes,
    clients,
    crowds,
    followers,
    monitors,
    paces,
    pipelines,
    rounds,
    silences,
    swarms,
    training,
    turnover,
)
from tests.simulation.interleavings import interleaving
from tests.simulation.loop import BrokenPromise
from tests.simulation.world import simulate

MODULES = [
    rounds,
    training,
    paces,
    crowds,
    swarms,
    clients,
    accidents,
    turnover,
    silences,
    changes,
    pipelines,
    followers,
    monitors,
]


def find(name):
    return next(getattr(module, name) for module in MODULES if hasattr(module, name))


def run(name, seed, **options):
    return interleaving(seed) if name == "interleaving" else simulate(find(name), seed, **options)


def attempt(name, options, seed):
    try:
        run(name, seed, **options)
    except BrokenPromise as error:
        return str(error)
    return None


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario")
    parser.add_argument("--seed", type=int, help="replay this seed alone, with its log")
    parser.add_argument("--quiet", action="store_true", help="print only that seed's result")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--option", action="append", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args(argv)
    torch.set_num_threads(1)
    gc.set_threshold(200_000, 50, 50)  # With a thousand nodes, the default spends most of the time collecting.
    options = {name: ast.literal_eval(value) for name, value in (text.split("=", 1) for text in arguments.option)}
    if arguments.scenario == "every_crash":
        print(f"{rounds.every_crash(simulate, arguments.first, **options)} passed, 0 failed")
        return
    if arguments.seed is not None:
        print(run(arguments.scenario, arguments.seed, verbose=not arguments.quiet, **options))
        return
    seeds, failures = range(arguments.first, arguments.first + arguments.seeds), 0
    with multiprocessing.Pool(arguments.jobs) as pool:
        batch = max(5, len(seeds) // 10_000)
        for failure in pool.imap_unordered(functools.partial(attempt, arguments.scenario, options), seeds, batch):
            if failure:
                failures += 1
                print(failure, flush=True)
    print(f"{len(seeds) - failures} passed, {failures} failed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
