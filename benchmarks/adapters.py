"""The other benchmarks' Hivemind code, through `covey.compat`, beside their covey code. The two take turns."""

import contextlib
import statistics

from benchmarks import optimizer, rounds
from benchmarks.systems import report, workers

SYSTEMS = "covey", "adapters"


def compare(title, turns, measure):
    times = {system: [] for system in SYSTEMS}
    for turn in range(1 + turns):
        for system in SYSTEMS[:: 1 if turn % 2 else -1]:
            times[system].append(measure(system, turn))
    report(title, {system: statistics.median(own[1:]) for system, own in times.items()})


def averaging(size, turns, each):
    with contextlib.ExitStack() as stack:
        swarms = {s: stack.enter_context(rounds.swarm_of(s, 4, rounds.parse_size(size), 4)) for s in SYSTEMS}
        compare(f"{size}, 4 peers", turns, lambda s, _: statistics.median(rounds.time_rounds(swarms[s], each)))


def records():
    with contextlib.ExitStack() as stack:
        nodes = {system: stack.enter_context(workers("benchmarks.dht", system, 1))[0] for system in SYSTEMS}
        for worker in nodes.values():
            worker.call("join", count=8)

        def measure(system, turn):
            return sum(nodes[system].call("measure", singles=10, many=32, name=turn).values())

        compare("Each of six kinds of store and get, 8 nodes", 30, measure)


if __name__ == "__main__":
    averaging("100MB", 20, 1)
    averaging("4kB", 40, 5)
    records()
    report("An epoch, 3 peers", {system: optimizer.measure_swarm(system, 3, 60) for system in SYSTEMS})
