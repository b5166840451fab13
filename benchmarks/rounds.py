"""Time rounds of averaging between processes on loopback, and check every result."""

import argparse
import contextlib
import importlib
import itertools
import math
import statistics
import tempfile
import threading
import time

import torch
import torch.distributed

from benchmarks.floor import BareRound
from benchmarks.process import call_all, reset_peak_memory, resources, serve
from benchmarks.systems import add_common_options, addresses_of, report, start_dht, workers

BLOCK = 1 << 18
TURNS = itertools.count()  # Each round has other values.
FIXED_RANKS = "gloo", "floor"
UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}


def parse_size(text):
    return round(float(text[:-2]) * UNITS[text[-2:]]) if text[-2:] in UNITS else int(text)


class Worker:
    """Its input is a seeded pattern, shifted from block to block, so any peer can work out the true mean."""

    def __init__(self, system):
        self.system = system

    def join(self, initial_peers=(), **options):
        self.dht = start_dht(self.system, initial_peers, **options)
        return self.addresses()

    def addresses(self):
        return addresses_of(self.dht)

    def prepare(
        self, rank, nbytes, group_size, peers=None, meeting_point=None, bits="", codec="NoCompression", **options
    ):
        self.rank, self.tensor = rank, torch.zeros(nbytes // 4)
        self.mb_before = resources()["mb"]
        reset_peak_memory()
        if self.system == "gloo":
            torch.distributed.init_process_group("gloo", meeting_point, rank=rank, world_size=peers)
            return
        if self.system == "floor":
            self.bare = BareRound(
                rank, peers, meeting_point.removeprefix("file://").removesuffix("/store"), self.tensor.numpy()
            )
            self.members = list(range(peers))
            return
        library = importlib.import_module(self.system)
        self.averager = library.DecentralizedAverager(
            [self.tensor],
            self.dht,
            start=True,
            prefix="bench",
            target_group_size=group_size,
            initial_group_bits=bits,
            compression=getattr(importlib.import_module(f"{self.system}.compression"), codec)(),
            **options,
        )

    def keep_busy(self):
        """Run pure Python on another thread from now on, as a data loader might."""

        def spin():
            while True:
                sum(range(1000))

        threading.Thread(target=spin, daemon=True).start()

    def pattern(self, rank, turn):
        return torch.randn(min(BLOCK, len(self.tensor)), generator=torch.Generator().manual_seed(1000 * turn + rank))

    def fill(self, turn):
        self.turn, values = turn, self.pattern(self.rank, turn)
        for index, block in enumerate(self.tensor.split(BLOCK)):
            torch.add(values[: len(block)], index % 7, out=block)

    def average(self):
        start = time.perf_counter()
        if self.system == "gloo":
            torch.distributed.all_reduce(self.tensor, torch.distributed.ReduceOp.AVG)
            self.members = list(range(torch.distributed.get_world_size()))
        elif self.system == "floor":
            self.bare.average()
        else:
            self.members = sorted(self.averager.step(gather=self.rank).values())
        return time.perf_counter() - start

    def check(self):
        mean = torch.stack([self.pattern(rank, self.turn) for rank in self.members]).double().mean(0)
        blocks = enumerate(self.tensor.split(BLOCK))
        error = max((block - (mean[: len(block)] + index % 7)).abs().max().item() for index, block in blocks)
        return {"members": self.members, "error": error, "added_mb": resources()["peak_mb"] - self.mb_before}


def start_swarm(children, system, nbytes, group_size, dht_options=None, **options):
    if system not in FIXED_RANKS:
        addresses = children[0].call("join", **dht_options or {})
        call_all(children[1:], "join", initial_peers=addresses, **dht_options or {})
    groups = len(children) // group_size
    for rank, child in enumerate(children):
        bits = f"{rank % groups:0{math.ceil(math.log2(groups))}b}" if groups > 1 else ""
        child.begin(
            "prepare", rank=rank, nbytes=nbytes, group_size=group_size, peers=len(children), bits=bits, **options
        )
    for child in children:
        child.hear()


@contextlib.contextmanager
def swarm_of(system, peers, nbytes, group_size, network=None, **options):
    with workers("benchmarks.rounds", system, peers, network) as children, tempfile.TemporaryDirectory() as folder:
        start_swarm(children, system, nbytes, group_size, meeting_point=f"file://{folder}/store", **options)
        yield children


def time_rounds(children, rounds, group_size=None, tolerance=1e-5):
    """Return the slowest peer's time in each round. Hivemind may repeat a few that it gets wrong."""
    times, retries = [], 3 * ("hivemind" in children[0].args)
    while len(times) < rounds:
        call_all(children, "fill", turn=next(TURNS))
        seconds, results = max(call_all(children, "average")), call_all(children, "check")
        if all(r["error"] < tolerance and len(r["members"]) == (group_size or len(children)) for r in results):
            times.append(seconds)
        else:
            complaint = f"a round of {children[0].args[-1]} had a wrong mean or a short group: {results}"
            assert retries, complaint
            retries -= 1
            print(f"  Not counted: {complaint}")
    return times


def measure(systems, peers, nbytes, rounds, group_size, busy=0):
    """Return each system's median time, and the most memory that it added to a peer.

    They take turns round by round, after one to warm up, since a virtual machine's speed drifts.
    """
    with contextlib.ExitStack() as stack:
        swarms = {system: stack.enter_context(swarm_of(system, peers, nbytes, group_size)) for system in systems}
        times = {system: [] for system in systems}
        for children in swarms.values():
            call_all(children[:busy], "keep_busy")
        for _, (system, children) in itertools.product(range(rounds + 1), swarms.items()):
            times[system] += time_rounds(children, 1, group_size)
        return {
            system: (statistics.median(times[system][1:]), max(r["added_mb"] for r in call_all(children, "check")))
            for system, children in swarms.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=4)
    parser.add_argument("--size", default="100MB", help="of each peer's fp32 tensor, such as 4kB, 100MB or 1GB")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--group-size", type=int, help="by default, all peers; gloo and the floor run only then")
    parser.add_argument("--busy", type=int, default=0, help="how many peers also run a pure-Python thread")
    add_common_options(parser, ["covey", "hivemind", *FIXED_RANKS])
    arguments = parser.parse_args()
    if arguments.worker:
        serve(Worker(arguments.worker))
        return
    group_size = arguments.group_size or arguments.peers
    if arguments.peers % group_size:
        parser.error("--group-size must divide --peers")
    systems = [system for system in arguments.systems if system not in FIXED_RANKS or group_size == arguments.peers]
    nbytes = parse_size(arguments.size)
    options = (arguments.peers, nbytes, arguments.rounds, group_size, arguments.busy)
    turns = [[system] for system in systems] if arguments.busy else [systems]  # Busy threads would slow the others.
    results = {system: result for together in turns for system, result in measure(together, *options).items()}
    title = f"Average {arguments.size}, {arguments.peers} peers, groups of {group_size}, {arguments.busy} busy"
    report(title, {system: seconds for system, (seconds, _) in results.items()})
    if "covey" in results:
        print(f"  covey's rounds added at most {results['covey'][1]:.0f} MB to a peer")


if __name__ == "__main__":
    main()
