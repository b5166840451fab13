"""Train on four real processes under random faults, and report what they cost."""

import argparse
import collections
import contextlib
import itertools
import math
import random
import signal
import statistics
import sys
import time

from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.process import resources
from benchmarks.swarm import Swarm

PEERS = 4
FAULTS = ["kill", "leave", "freeze", "reset", "poison", "clock jump", "partition"]


def strike(swarm, fault, rng, longest):
    """The first peer is never replaced, so that its memory can be watched for the whole run."""
    victim = rng.choice(swarm.peers[fault in ("kill", "leave") :])
    match fault:
        case "kill" | "leave":
            (swarm.kill if fault == "kill" else swarm.dismiss)(victim)
            swarm.add(clock_offset=rng.choice([-600, 0, 600]))
        case "freeze":
            victim.send_signal(signal.SIGSTOP)
            time.sleep(rng.uniform(0, longest))
            victim.send_signal(signal.SIGCONT)
        case "partition":
            swarm.network.partition({peer.host for peer in rng.sample(swarm.peers, rng.choice([1, 2]))})
            time.sleep(rng.uniform(0, longest))
            swarm.network.heal()
        case "clock jump":
            victim.tell(["jump", rng.choice([-600, 600])])
        case _:
            victim.tell(fault)


def stalls(times):
    """Return the usual gap between these moments, the time lost in longer ones, and the longest."""
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    usual = statistics.median(gaps)
    return usual, sum(gap - usual for gap in gaps if gap > 2 * usual), max(gaps)


def lasting_steps(swarm, last):
    """When any peer first took each of the steps that led to this one. The losing side of a fork counts for nothing."""
    parents, times = {}, {}
    for peer in swarm.everyone:
        for earlier, later in itertools.pairwise(list(peer.reports)):
            if later["epoch"] == earlier["epoch"] + 1 and later["at"] < times.get(later["history"], math.inf):
                parents[later["history"]], times[later["history"]] = earlier["history"], later["at"]
    history, steps = last["history"], []
    while history in parents:
        steps.append(times[history])
        history = parents[history]
    return steps[::-1]


def soak(swarm, minutes, period, rng):
    for _ in range(PEERS):
        swarm.add()
    swarm.train(10)
    witness, faults, samples = swarm.peers[0], collections.Counter(), []
    first_report, start = len(witness.reports) - 1, time.monotonic()
    for turn in range(round(60 * minutes / period)):
        swarm.until(lambda: all(peer.address for peer in swarm.peers))
        samples.append(resources(witness.pid))
        faults[fault := rng.choice(FAULTS if swarm.network else FAULTS[:-1])] += 1
        strike(swarm, fault, rng, longest=period)
        time.sleep(max(start + (turn + 1) * period - time.monotonic(), 0))
    reports = witness.reports[first_report:]
    swarm.train(3)

    seconds = reports[-1]["at"] - reports[0]["at"]
    usual, lost, longest = stalls([report["at"] for report in reports])
    steps = [at for at in lasting_steps(swarm, reports[-1]) if at >= start]
    print(
        f"{seconds / 60:.1f} minutes, {reports[-1]['epoch'] - reports[0]['epoch']} rounds, usually {usual:.2f} s apart"
    )
    print(f"{faults.total()} faults: {', '.join(f'{count} {fault}' for fault, count in faults.most_common())}")
    print(f"{swarm.disagreements()} disagreements; all {PEERS} peers end with one model")
    print(f"the oldest peer lost {lost:.0f} s, at most {longest:.1f} s; so {1 - lost / seconds:.1%} spent training")
    print(f"the run as a whole trained for {1 - stalls(steps)[1] / (span := steps[-1] - steps[0]):.1%} of {span:.0f} s")
    print(f"time spent computing batches: {(reports[-1]['computing'] - reports[0]['computing']) / seconds:.1%}")
    quarter, is_flat = max(len(samples) // 4, 1), True
    for name, slack in [("mb", 32), ("threads", 3), ("descriptors", 8)]:
        medians = [
            statistics.median(s[name] for s in samples[at : at + quarter]) for at in range(0, len(samples), quarter)
        ]
        print(f"{name} of the oldest peer, by quarter of the run: {', '.join(f'{value:.0f}' for value in medians[:4])}")
        is_flat &= medians[-1] <= medians[0] + slack
    return is_flat and not swarm.disagreements()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument(
        "--period", type=float, default=10, help="seconds between faults, and the longest that one lasts"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if reason := why_unavailable():
        print(f"Running without partitions, since making them {reason}")
    with (
        contextlib.nullcontext() if reason else Namespaces(PEERS) as network,
        Swarm(network, batch_seconds=0.05, target_batch_size=1280) as swarm,
    ):
        sys.exit(0 if soak(swarm, arguments.minutes, arguments.period, random.Random(arguments.seed)) else 1)


if __name__ == "__main__":
    main()
