"""Time rounds on slow, uneven, distant and capped links between network namespaces, and check every result."""

import argparse
import dataclasses
import statistics
import sys

from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.rounds import swarm_of, time_rounds

SYSTEMS = ("covey", "hivemind", "gloo")


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    nbytes: int
    rates: tuple  # Mbit/s of each host, or None for no limit.
    systems: tuple = SYSTEMS
    codec: str = "NoCompression"
    bits: int = 32
    tolerance: float = 1e-5
    round_trip_ms: float = 0
    flow_rate: float | None = None
    streams: int | None = None
    congestion_control: str | None = None  # By default, the system's.
    warm_up: int = 1
    rounds: int = 5

    @property
    def limit(self):
        """The least time for the payload alone. A member sends 2 - 2/n vectors, or one if it owns no slice."""
        if None in self.rates:
            return None
        megabits, peers = self.nbytes * self.bits / 32 * 8e-6, len(self.rates)
        return max(megabits * (2 * peers - 2) / sum(self.rates), megabits / min(self.rates))


MB = 10**6
EVEN = (100,) * 4
CASES = {
    "even": Case("20 MB, 4 x 100 Mbit/s", 20 * MB, EVEN),
    "fp16": Case("The same, fp16", 20 * MB, EVEN, SYSTEMS[:2], "Float16Compression", bits=16, tolerance=0.02),
    "8bit": Case(
        "The same, blockwise 8-bit", 20 * MB, EVEN, SYSTEMS[:1], "BlockwiseQuantization", 8, tolerance=0.3, rounds=11
    ),
    "gigabit": Case("100 MB, 4 x 1 Gbit/s", 100 * MB, (1000,) * 4),
    "uneven": Case("20 MB, 3 x 400 and 1 x 20 Mbit/s", 20 * MB, (400, 400, 400, 20), warm_up=2, rounds=3),
    "capped": Case("20 MB, 2 x 100 Mbit/s, 25 a flow", 20 * MB, (100, 100), flow_rate=25, rounds=3),
    "single": Case("The same, one stream", 20 * MB, (100, 100), SYSTEMS[:1], flow_rate=25, streams=1, rounds=3),
    "distant": Case("20 MB, 4 x 100 Mbit/s, 20 ms", 20 * MB, EVEN, round_trip_ms=20, warm_up=4),
    "far": Case("The same, 100 ms", 20 * MB, EVEN, ("covey", "gloo"), round_trip_ms=100, warm_up=5),
    # Hivemind forms short groups here, and a peer that is left over waits for ever.
    "latency": Case("4 kB, 4 peers, 100 ms", 4000, (None,) * 4, ("covey", "gloo"), round_trip_ms=100, rounds=9),
}
CASES |= {
    f"{name}-cubic": dataclasses.replace(
        CASES[name],
        title=f"{CASES[name].round_trip_ms} ms, with CUBIC",
        systems=("covey", "gloo"),
        congestion_control="cubic",
    )
    for name in ("distant", "far")
}


def measure(case, system):
    """Return the slowest peer's time in each round, the warm-up included."""
    with Namespaces(len(case.rates)) as network:
        for host, rate in enumerate(case.rates):
            if rate:
                network.set_rate(host, rate)
            if case.congestion_control:
                network.set_congestion_control(host, case.congestion_control)
            if case.flow_rate:
                network.cap_flows(host, case.flow_rate)
            if case.round_trip_ms:
                network.add_delay(host, case.round_trip_ms / 4)
        options = {"codec": case.codec, "dht_options": {"parallel_streams": case.streams} if case.streams else {}}
        with swarm_of(system, len(case.rates), case.nbytes, len(case.rates), network, **options) as children:
            return time_rounds(children, case.warm_up + case.rounds, tolerance=case.tolerance)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    arguments = parser.parse_args()
    cases = [CASES[name] for name in arguments.cases]
    if reason := why_unavailable():
        sys.exit(f"This benchmark {reason}.")
    for case in cases:
        print(case.title + (f" (the wire's limit is {case.limit:.2f} s)" if case.limit else ""))
        for system in [system for system in case.systems if system in arguments.systems]:
            times = measure(case, system)
            seconds = statistics.median(times[case.warm_up :])
            share = f"  {case.limit / seconds:6.1%} of the limit" if case.limit else ""
            print(f"  {system:9} {seconds:7.3f} s{share}  rounds: {' '.join(f'{t:.2f}' for t in times)}", flush=True)


if __name__ == "__main__":
    main()
