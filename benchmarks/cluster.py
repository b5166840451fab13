"""A training step under each of covey.cluster's algorithms, beside torch's DistributedDataParallel."""

import argparse
import contextlib
import os
import socket
import statistics
import sys
from unittest import mock

from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.process import call_all
from benchmarks.rank import BATCH_SIZE
from benchmarks.systems import workers

ALGORITHMS = [
    "gradient_allreduce",
    "bytegrad",
    "qadam",
    "decentralized",
    "decentralized shift_one",
    "low_precision_decentralized",
    "async",
]
ACCURACY_MARGIN = 0.015
GRADIENT_ERRORS = {"torch": 1e-5, "gradient_allreduce": 1e-5, "torch fp16": 0.05, "bytegrad": 0.25}


@contextlib.contextmanager
def ranks_on(count, mbit=None, flow_mbit=None, module="benchmarks.rank"):
    """Each rank is a node. Without a rate they share the loopback interface."""
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Namespaces(count)) if mbit else None
        for host in range(count) if network else ():
            network.set_rate(host, mbit)
            if flow_mbit:
                network.cap_flows(host, flow_mbit)
        children = stack.enter_context(workers(module, "covey", count, network))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for rank, child in enumerate(children):
            child.begin(
                "join", rank=rank, ranks=count, master=network.address(0) if network else "127.0.0.1", port=port
            )
        for child in children:
            child.hear()
        yield children


def compare(title, children, contenders, turns, steps):
    """The contenders take turns, so that a change in the machine's speed hits all. The first is the baseline."""
    for key, options in contenders.items():
        call_all(children, "prepare", key=key, **{"system": key} | options)
    seconds = {key: [] for key in contenders}
    for _ in range(turns + 1):
        for key in contenders:
            seconds[key].append(max(call_all(children, "time_steps", key=key, steps=steps)))
    print(f"\n{title}")
    medians = {key: statistics.median(times[1:]) for key, times in seconds.items()}
    for key, (_, *times) in seconds.items():
        system, note = contenders[key].get("system", key), ""
        if system in GRADIENT_ERRORS:
            error = max(call_all(children, "gradient_error", key=key))
            assert error < GRADIENT_ERRORS[system], f"{key}'s gradient is off by {error}"
            note = f"gradient off by {error:.1e}"
        if "decentralized" not in system:
            assert len(set(call_all(children, "fingerprint", key=key))) == 1, f"the ranks differ under {key}"
        speed = next(iter(medians.values())) / medians[key]
        print(f"  {key:28} {medians[key]:.3f} s ({min(times):.3f}-{max(times):.3f})  {speed:.2f}x  {note}", flush=True)
    call_all(children, "forget")
    return medians


def unshaped():
    with ranks_on(2) as children:
        views = {"system": "torch", "gradient_as_bucket_view": True}
        contenders = {"torch": {}, "torch, bucket views": views, "gradient_allreduce": {}}
        compare("2 ranks, loopback", children, contenders, 21, 5)


def gigabit():
    with ranks_on(4, 1000) as children:
        contenders = {system: {} for system in ("torch", "torch fp16", "gradient_allreduce", "bytegrad")}
        compare("4 ranks, 1 Gbit/s", children, contenders, 15, 5)


def decentralized():
    contenders = {"torch": {}} | {name: {} for name in ALGORITHMS if "decentralized" in name}
    with ranks_on(4, 1000) as children:
        compare("4 ranks, 1 Gbit/s", children, contenders, 7, 3)


def slow():
    with ranks_on(4, 100) as children:
        compare("4 ranks, 100 Mbit/s", children, {"torch": {}, "bytegrad": {}}, 3, 2)
        contenders = {"torch with Adam": {"system": "torch", "adam": True}, "qadam": {}}
        compare("4 ranks, 100 Mbit/s, Adam", children, contenders, 3, 2)


def straggler(pause=0.2, seconds=12):
    print(f"\n4 ranks, loopback, sleeping {pause} s in each step, but one {3 * pause:.1f} s")
    with ranks_on(4) as children:
        for system in ("torch", "async"):
            call_all(children, "prepare", key=system, system=system)
            for rank, child in enumerate(children):
                child.begin("steps_within", key=system, seconds=seconds, pause=pause if rank else 3 * pause)
            results = [child.hear() for child in children]
            assert len(set(call_all(children, "fingerprint", key=system))) == 1, "the ranks differ"
            samples = BATCH_SIZE * sum(result["steps_per_second"] for result in results)
            print(f"  {system:28} {samples:.0f} samples a second, {results[0]['rounds']} exchanges", flush=True)


def autotune():
    """With eight tensors any bucket size does well, so this model has its weights in 256."""
    model = {"system": "gradient_allreduce", "width": 128, "layers": 128}
    with ranks_on(4, 1000) as children:
        call_all(children, "prepare", key="tuned", bucket_cap_mb=2**-10, autotune={"sample_seconds": 1}, **model)
        result = call_all(children, "tune", key="tuned")[0]
        sweep = {f"{1 << power} bytes": {**model, "bucket_cap_mb": 2 ** (power - 20)} for power in (10, *range(17, 25))}
        chosen = {"chosen": {**model, "bucket_cap_mb": result["bucket_bytes"] / 2**20}}
        medians = compare("4 ranks, 1 Gbit/s, 128 layers of width 128", children, sweep | chosen, 7, 3)
    print(f"  autotune: {result}, {medians['chosen'] / min(medians[key] for key in sweep):.3f}x the best time")


def streams():
    contenders = {f"{count} streams": {"system": "gradient_allreduce", "streams": count} for count in (1, 4)}
    with ranks_on(4, 1000, flow_mbit=250) as children:
        compare("4 ranks, 1 Gbit/s, 250 Mbit/s a flow", children, contenders | {"torch": {}}, 3, 2)


def memory():
    print("\nPeak MB that building and training the model of 34 MB adds, on 3 ranks")
    views = {"system": "torch", "gradient_as_bucket_view": True}
    cases = {"torch": {}, "torch, bucket views": views, "torch with Adam": {"system": "torch", "adam": True}}
    for key, options in (cases | {name: {} for name in ALGORITHMS}).items():
        # glibc then returns each freed tensor to the system, so that the peak is that of what is in use.
        with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="131072"), ranks_on(3) as children:
            print(
                f"  {key:28} {max(call_all(children, 'peak_megabytes', **{'system': key} | options)):.0f}", flush=True
            )


def accuracy(seeds=(1, 2, 3)):
    print("\nFashion-MNIST on 4 ranks after 600 steps: held-out loss, and accuracy with its range over ranks and seeds")
    with ranks_on(4) as children:
        means = {}
        for system in ("torch", *ALGORITHMS):
            runs = [call_all(children, "learn", system=system, seed=s, steps=600, lr=0.005) for s in seeds]
            losses, shares = zip(*(result for run in runs for result in run), strict=True)
            means[system] = statistics.mean(shares)
            spread = f"{min(shares):.1%}-{max(shares):.1%}"
            print(f"  {system:28} {statistics.mean(losses):.3f}  {statistics.mean(shares):.1%} ({spread})", flush=True)
    assert min(means.values()) > means["torch"] - ACCURACY_MARGIN, "an algorithm fell behind torch"


CASES = {
    case.__name__: case
    for case in (unshaped, gigabit, decentralized, slow, straggler, autotune, streams, memory, accuracy)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    cases = parser.parse_args().cases
    if {"gigabit", "decentralized", "slow", "autotune", "streams"} & set(cases) and (reason := why_unavailable()):
        sys.exit(f"Shaping links {reason}.")
    for case in cases:
        CASES[case]()


if __name__ == "__main__":
    main()
