"""Train one model with one global batch on torch DDP, torchft and covey: a step's time, and the work under faults."""

import argparse
import contextlib
import itertools
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.process import Child, call_all
from benchmarks.systems import report

RANKS, WARM_UP, TURNS = 4, 4, 3
LINKS = {"loopback": (None, 0), "gigabit": (1000, 0), "distant": (100, 50)}  # Mbit/s, and ms of round trip.
# The processor's batch takes about as long as a round at 1 Gbit/s, where four ranks share two cores. So does the sleep.
COMPUTING = {"processor": {"batch_size": 192, "device_seconds": 0}, "device": {"batch_size": 8, "device_seconds": 0.4}}
OPTIMIZERS = ["SGD", "AdamW"]
# torchft's timeouts, in seconds. Under faults they are as short as a healthy step allows.
STEADY_TIMEOUT, FAULT_TIMEOUT, HEARTBEAT_TIMEOUT, JOIN_TIMEOUT = 60, 2, 1, 1
FAULT_PERIOD = 10
TUNED_BUCKET_MB = 4  # One layer, so that DDP too begins to send as soon as it can.
SYSTEMS = ["covey", "ddp", "ddp-tuned", "torchft"]


class Job(contextlib.ExitStack):
    """The ranks of one system, in namespaces of their own. On loopback they share one."""

    def __init__(self, system, link, computing, optimizer="SGD", *, has_faults=False):
        super().__init__()
        self.system, self._computing, self._has_faults = system, COMPUTING[computing], has_faults
        rate, round_trip, self._optimizer = *LINKS[link], optimizer
        self._network = self.enter_context(Namespaces(RANKS if rate else 1))
        self._hosts = list(range(RANKS)) if rate else [0] * RANKS
        for host in self._hosts if rate else ():
            self._network.set_rate(host, rate)
            if round_trip:
                self._network.add_delay(host, round_trip / 4)

    def start(self):
        self.ranks = [self.spawn(rank) for rank in range(RANKS)]
        for rank in self.ranks:
            rank.hear()
        self.computing_seconds = statistics.median(call_all(self.ranks, "compute_alone"))
        match self.system:
            case "ddp" | "ddp-tuned":
                self._options = {"meeting_point": f"file://{self.enter_context(tempfile.TemporaryDirectory())}/store"}
                self._options["bucket_mb"] = None if self.system == "ddp" else TUNED_BUCKET_MB
            case "torchft":
                self._options = self._start_lighthouse()
            case "covey":
                first = self.ranks[0].call("join")
                self._addresses = first["addresses"]
                others = call_all(self.ranks[1:], "join", initial_peers=self._addresses)
                self._options = {"ids": [peer["id"] for peer in (first, *others)]}
        call_all(self.ranks, "connect", **self._options)
        call_all(self.ranks, "train", last_step=WARM_UP)

    def spawn(self, rank):
        """Its answer to `prepare` has yet to be heard."""
        host, is_shared = self._hosts[rank], len(set(self._hosts)) == 1
        child = Child(
            *("-m", "benchmarks.step_worker", self.system.removesuffix("-tuned")),
            prefix=self._network.prefix(host),
            env={
                "BENCHMARK_ADDRESS": self._address(host),
                "GLOO_SOCKET_IFNAME": "lo" if is_shared else "eth0",
                "COVEY_LOGLEVEL": "ERROR",
            },
            stderr=subprocess.DEVNULL if self.system == "torchft" else None,
        )
        child.begin("prepare", rank=rank, ranks=RANKS, optimizer=self._optimizer, **self._computing)
        return self.enter_context(child)

    def bring_back(self, child):
        """Let a new process take a dead rank's place."""
        if self.system == "covey":
            child.call("join", initial_peers=self._addresses)
        else:
            child.call("connect", **self._options)

    def _address(self, host):
        return "127.0.0.1" if len(set(self._hosts)) == 1 else self._network.address(host)

    def _start_lighthouse(self):
        address, least = f"{self._address(0)}:29510", 1 if self._has_faults else RANKS
        command = [Path(sys.executable).with_name("torchft_lighthouse"), "--bind", address, "--min_replicas", least]
        command += ["--join_timeout_ms", JOIN_TIMEOUT * 1000, "--heartbeat_timeout_ms", HEARTBEAT_TIMEOUT * 1000]
        lighthouse = subprocess.Popen([*self._network.prefix(0), *map(str, command)], stderr=subprocess.DEVNULL)
        self.enter_context(lighthouse)
        self.callback(lighthouse.kill)
        timeout = FAULT_TIMEOUT if self._has_faults else STEADY_TIMEOUT
        return {"lighthouse": f"http://{address}", "timeout": timeout, "min_replicas": least}


def gaps_in(log):
    return [later["at"] - earlier["at"] for earlier, later in itertools.pairwise(log)]


def time_steps(systems, link, computing, optimizer, steps):
    """Print each system's mean time for a step. They take turns, since a virtual machine's speed drifts."""
    with contextlib.ExitStack() as stack:
        jobs = {system: stack.enter_context(Job(system, link, computing, optimizer)) for system in systems}
        logs = {system: [] for system in systems}
        for job in jobs.values():
            job.start()
            job.ranks[0].call("remember_weights")
        for turn, (system, job) in itertools.product(range(1, TURNS + 1), jobs.items()):
            logs[system].append(call_all(job.ranks, "train", last_step=WARM_UP + turn * (steps // TURNS + 1))[0])
        for system, job in jobs.items():
            assert len(set(call_all(job.ranks, "digest"))) == 1, f"the ranks of {system} have different weights"
            job.ranks[0].begin("error", log=[entry for log in logs[system] for entry in log])
        for system, job in jobs.items():
            assert (error := job.ranks[0].hear()) < 1e-3, f"{system} is {error:.1e} of its progress from one process"
    seconds = {system: statistics.mean(gap for log in logs[system] for gap in gaps_in(log)) for system in systems}
    alone = statistics.median(job.computing_seconds for job in jobs.values())
    report(f"A step of {optimizer}, {link}, {alone:.2f} s on the {computing}", seconds)
    if batches := [sum(entry["batches"]) for log in logs.get("covey", ()) for entry in log]:
        print(f"  covey's steps had {statistics.mean(batches) / RANKS:.1%} of the target's samples")


def schedule(seed, count):
    """Kills and freezes in turn, each with its victim and its length. Rank 0 is spared, so that it sees every step."""
    rng = random.Random(seed)
    kinds = itertools.islice(itertools.cycle(["kill", "freeze"]), count)
    return [(kind, rng.randrange(1, RANKS), rng.uniform(0, 1), rng.uniform(2, 6)) for kind in kinds]


def endure(system, faults):
    """Print the share of the time, and of the samples, that is left of what a run without faults has."""
    with Job(system, "loopback", "device", has_faults=True) as job:
        spares = {number: job.spawn(rank) for number, (kind, rank, *_) in enumerate(faults) if kind == "kill"}
        for spare in spares.values():
            spare.hear()
        job.start()
        calm_until = time.monotonic() + FAULT_PERIOD
        deadline, moments = calm_until + FAULT_PERIOD * len(faults), []
        for rank in job.ranks:
            rank.begin("train", deadline=deadline)
        for number, (kind, rank, delay, seconds) in enumerate(faults):
            time.sleep(max(calm_until + number * FAULT_PERIOD + delay - time.monotonic(), 0))
            job.ranks[rank].send_signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
            moments.append((kind, time.monotonic()))
            time.sleep(seconds)
            moments.append((f"return after a {kind}", time.monotonic()))
            if kind == "kill":
                job.ranks[rank] = spares[number]
                job.bring_back(job.ranks[rank])
                job.ranks[rank].begin("train", deadline=deadline)
            else:
                job.ranks[rank].send_signal(signal.SIGCONT)
        log, *others = [rank.hear() for rank in job.ranks]
    log = [entry for entry in log if entry["at"] < deadline]
    last = {(entry["step"], entry["sample"]) for entry in log[-3:]}
    assert all(last & {(e["step"], e["sample"]) for e in other} for other in others), f"{system} ends with two models"
    show_losses(system, log, job.computing_seconds, calm_until, [*moments, ("end", deadline)])


def show_losses(system, log, batch_seconds, calm_until, moments):
    usual = statistics.mean(gaps_in([entry for entry in log if entry["at"] < calm_until][1:]))
    log = log[sum(entry["at"] < calm_until for entry in log) - 1 :]
    seconds = log[-1]["at"] - log[0]["at"]
    # A step that three ranks make with four batches is longer, but wastes nothing.
    delays = [
        (entry["at"], gap - usual - batch_seconds * (max(entry["batches"]) - 1))
        for entry, gap in zip(log[1:], gaps_in(log), strict=True)
    ]
    stalled = sum(delay for _, delay in delays if delay > usual / 4)
    batches = sum(sum(entry["batches"]) for entry in log[1:])
    busy, samples = 1 - stalled / seconds, batches * usual / RANKS / seconds
    print(f"  {system:9} trains {busy:.1%} of the time, on {samples:.1%} of the samples")
    losses = {}
    for (kind, start), (_, stop) in itertools.pairwise(moments):
        losses.setdefault(kind, []).append(max([0, *(delay for at, delay in delays if start < at <= stop)]))
    for kind, found in losses.items():
        print(f"    a {kind} costs the others {statistics.median(found):.2f} s, and at most {max(found):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--links", nargs="*", choices=LINKS, default=list(LINKS))
    parser.add_argument("--computing", nargs="+", choices=COMPUTING, default=list(COMPUTING))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS)
    parser.add_argument("--steps", type=int, default=15, help=f"on the distant link, {TURNS}")
    parser.add_argument("--faults", type=int, default=10, help=f"one in every {FAULT_PERIOD} s")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if reason := why_unavailable():
        sys.exit(f"This benchmark {reason}")
    for link, computing, optimizer in itertools.product(arguments.links, arguments.computing, arguments.optimizers):
        if link == "gigabit" or (computing, optimizer) == ("device", "SGD"):
            time_steps(arguments.systems, link, computing, optimizer, TURNS if link == "distant" else arguments.steps)
    if arguments.faults:
        print(f"{arguments.faults} kills and freezes, none of which DDP would survive")
        for system in [system for system in arguments.systems if "ddp" not in system]:
            endure(system, schedule(arguments.seed, arguments.faults))


if __name__ == "__main__":
    main()
