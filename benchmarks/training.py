"""Train two small models in every mode, on four peers with links of 100 Mbit/s and equal budgets of samples."""

import argparse
import contextlib
import itertools
import json
import secrets
import statistics
import sys
from pathlib import Path

from benchmarks.learner import PEERS
from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.plots import figure
from benchmarks.process import call_all
from benchmarks.systems import workers
from benchmarks.tasks import FASHION_MNIST, TASKS

MBIT = 100
OUTER = {"outer_lr": 0.7, "outer_momentum": 0.7}  # Runs this short are over before a momentum of 0.9 settles.
SETTINGS = {
    "alone": {},
    "default": {},
    "delayed": {},
    "powersgd": {"rank": 4},
    "local": {"local_steps": 10},
    "diloco": {"inner_steps": 30, **OUTER},
    "streaming": {"inner_steps": 8, **OUTER},
    "sparse": {"inner_steps": 36, "top_k": 352, "outer_lr": 2.0, "error_decay": 0.9, "head_start": 0.5},
    "hivemind": {
        "target_batch_size": 128,
        "matchmaking_time": 1.0,
        "averager_opts": {"request_timeout": 0.4, "target_group_size": PEERS},
    },
}
RATES = {  # Where 0.01 was not the best.
    "language": {"powersgd": 0.007},
    "images": {
        "alone": 0.007,
        "default": 0.007,
        "delayed": 0.007,
        "powersgd": 0.014,
        "diloco": 0.007,
        "hivemind": 0.02,
    },
}
MODES = list(SETTINGS)


@contextlib.contextmanager
def swarm_of(system, network):
    with workers("benchmarks.learner", system, PEERS, network) as children:
        call_all(children[1:], "join", initial_peers=children[0].call("join"))
        yield children


def run_hivemind(network, *case, tries=4):
    """In new processes each time, since its Optimizer sometimes never starts."""
    for _ in range(tries):
        with swarm_of("hivemind", network) as children, contextlib.suppress(ChildProcessError):
            return run(children, *case)
    sys.exit(f"Hivemind did not start in {tries} tries.")


def run(children, task, mode, seed, settings):
    children, run_id = children[: 1 if mode == "alone" else PEERS], secrets.token_hex(4)
    for peer, child in enumerate(children):
        child.begin("prepare", run_id=run_id, task=task, mode=mode, seed=seed, peer=peer, **settings)
    if not all(child.hear() for child in children):
        raise ChildProcessError("an Optimizer did not start")
    if mode != "alone":
        call_all(children, "meet")
    results = call_all(children, "train")
    call_all(children, "leave")
    assert mode == "hivemind" or len({result["hash"] for result in results}) == 1, f"the peers differ: {results}"
    curve = children[0].call("curve")
    assert curve[-1][1] < curve[0][1], f"{mode} did not learn: {curve}"
    return {**results[0], "bytes": statistics.mean(result["bytes"] for result in results), "curve": curve}


def seconds_to_reach(curve, loss):
    """The time of the first point that is as good, which can only overstate it."""
    return next((seconds for seconds, found in curve if found <= loss), float("inf"))


def print_table(task, runs):
    """The common loss is the worst with which Hivemind ends, so that it is sure to reach it."""
    common = max(run["curve"][-1][1] for run in runs.get("hivemind") or itertools.chain(*runs.values()))
    print(f"\n| {task} | Held-out loss | Range | Samples | MB sent | Fewer bytes | Seconds | Seconds to {common:.3f} |")
    usual_bytes = statistics.mean(run["bytes"] for run in runs["default"]) if "default" in runs else None
    for mode, seeds in runs.items():
        losses = [run["curve"][-1][1] for run in seeds]
        nbytes, samples = (statistics.mean(run[key] for run in seeds) for key in ("bytes", "samples"))
        seconds = statistics.mean(run["curve"][-1][0] for run in seeds)
        to_common = statistics.mean(seconds_to_reach(run["curve"], common) for run in seeds)
        fewer = f"{usual_bytes / nbytes:.1f}x" if usual_bytes and mode != "alone" else ""
        traffic = " | " if mode == "alone" else f"{nbytes / 1e6:.2f} | {fewer}"
        print(
            f"| {mode} | {statistics.mean(losses):.3f} | {min(losses):.3f}-{max(losses):.3f} | {samples:,.0f} | "
            f"{traffic} | {seconds:.1f} | {to_common:.1f} |"
        )


def plot(results, path):
    with figure(path, width=10, height=3.4 * len(results), rows=len(results), columns=2) as all_axes:
        for (task, runs), by_time, by_bytes in zip(results.items(), all_axes[::2], all_axes[1::2], strict=True):
            for mode, seeds in runs.items():
                colour = f"C{MODES.index(mode)}"
                for seed, run in enumerate(seeds):
                    by_time.plot(*zip(*run["curve"], strict=True), color=colour, lw=1, label=None if seed else mode)
                    if mode == "alone":
                        by_bytes.axhline(run["curve"][-1][1], color=colour, lw=1)
                    else:
                        by_bytes.plot(run["bytes"] / 1e6, run["curve"][-1][1], "o", color=colour, alpha=0.8)
            by_time.set(xlabel="Seconds", ylabel=f"Held-out loss, {task}")
            by_bytes.set(xlabel="MB that a peer sent", ylabel="Final held-out loss", xscale="log")
        all_axes[0].legend(frameon=False, ncols=2, fontsize=8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="settings were tuned on seed 0")
    parser.add_argument(
        "--try", nargs="+", type=json.loads, default=[{}], dest="trials", metavar="JSON", help="other settings"
    )
    parser.add_argument("--steps", type=int, default=300, help="the budget, in batches for each peer")
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="earlier output, whose runs are not repeated")
    arguments = parser.parse_args()
    if reason := why_unavailable():
        sys.exit(f"This benchmark {reason}.")
    if "images" in arguments.tasks and not FASHION_MNIST.is_dir():
        sys.exit("The images task needs Debian's dataset-fashion-mnist package.")
    results = {task: {} for task in arguments.tasks}
    lines = arguments.resume.read_text().splitlines() if arguments.resume else []
    earlier = [json.loads(line) for line in lines if line.startswith("{")]
    with Namespaces(PEERS) as network, swarm_of("covey", network) as children:
        for host in range(PEERS):
            network.set_rate(host, MBIT)
        for mode, task, trial, seed in itertools.product(arguments.modes, results, arguments.trials, arguments.seeds):
            settings = {"steps": arguments.steps, "lr": RATES[task].get(mode, 0.01), **SETTINGS[mode], **trial}
            case = {"task": task, "mode": mode, "seed": seed, **settings}
            result = next((result for result in earlier if case.items() <= result.items()), None)
            if result is None and mode == "hivemind":
                result = run_hivemind(network, task, mode, seed, settings)
            elif result is None:
                result = run(children, task, mode, seed, settings)
            results[task].setdefault(mode, []).append(result)
            print(json.dumps(case | result), flush=True)
    for task, runs in results.items():
        print_table(task, runs)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
