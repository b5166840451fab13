"""Time `strategy="auto"` and the fixed modes to one held-out loss, on four peers with links of three speeds."""

import argparse
import math
import secrets
import statistics
import sys
import time

import numpy as np
import torch

import covey
from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.process import call_all, serve
from benchmarks.systems import addresses_of, start_dht, workers
from benchmarks.tasks import Language
from covey.optim import DiLoCo, SparseLoCo, StreamingDiLoCo

PEERS, BATCH_SIZE, BATCH_SECONDS = 4, 16, 0.05
LOSS, POINT_SECONDS = 2.1, 0.5
BY_SAMPLES = {"target_batch_size": PEERS * BATCH_SIZE}
DELAYED = BY_SAMPLES | {"delay_grad_averaging": True}
EIGHT_BITS = covey.BlockwiseQuantization()
MODES = {
    "auto": BY_SAMPLES | {"strategy": "auto"},
    "default": BY_SAMPLES,
    "delayed": DELAYED,
    "delayed-8": DELAYED | {"grad_compression": EIGHT_BITS},
    "diloco-8": {"strategy": DiLoCo(10, compression=EIGHT_BITS)},
    "streaming-8": {"strategy": StreamingDiLoCo(3, compression=EIGHT_BITS)},
    "sparse": {"strategy": SparseLoCo(10)},
}
LINKS = {  # By Mbit/s: how many seconds a run lasts, and the modes that can be the best.
    1000: (11, ["auto", "default", "delayed"]),
    100: (13, ["auto", "delayed", "delayed-8", "diloco-8"]),
    10: (13, ["auto", "diloco-8", "streaming-8", "sparse"]),
}


class Learner:
    def __init__(self):
        self.task = Language()

    def join(self, initial_peers=()):
        self.dht = start_dht("covey", initial_peers)
        return addresses_of(self.dht)

    def prepare(self, run_id, mode, seed, peer):
        torch.manual_seed(seed)
        self.model, self.generator = self.task.new_model(), torch.Generator().manual_seed(1000 * seed + peer)
        self.opt = covey.Optimizer(
            dht=self.dht,
            run_id=run_id,
            model=self.model,
            optimizer=torch.optim.AdamW(self.model.parameters(), 0.01, (0.9, 0.98), weight_decay=0.05, fused=True),
            scheduler=lambda inner: torch.optim.lr_scheduler.LambdaLR(inner, lambda step: min((step + 1) / 20, 1)),
            batch_size_per_step=BATCH_SIZE,
            **MODES[mode],
        )
        while self.opt.tracker.global_progress.num_peers < PEERS:
            time.sleep(0.05)

    def train(self, seconds):
        """Return the mode that the run ended with, and its fingerprint. The weights are judged afterwards."""
        started, self.points, fingerprint = time.perf_counter(), [], None
        while (now := time.perf_counter()) < started + seconds and not self.opt.finished:
            self.opt.zero_grad()
            self.task.loss(self.model, BATCH_SIZE, self.generator).backward()
            time.sleep(max(now + BATCH_SECONDS - time.perf_counter(), 0))
            self.opt.step()
            elapsed = time.perf_counter() - started
            if self.opt.fingerprint != fingerprint and elapsed >= POINT_SECONDS * len(self.points):
                fingerprint = self.opt.fingerprint
                self.points.append((elapsed, self.opt.state_averager.state.shared_weights))
        self.opt.finish()
        config, fingerprint = self.opt.config, self.opt.fingerprint
        self.opt.shutdown()
        return [f"{config.strategy!r}, delayed: {config.delay_grad_averaging}, {config.grad_compression}", fingerprint]

    def seconds_to_the_loss(self):
        model, before = self.task.new_model(), None
        for seconds, weights in self.points:
            model.load_state_dict(weights, strict=False)
            if (loss := self.task.held_out_loss(model)) <= LOSS:
                return float(np.interp(LOSS, [loss, before[0]], [seconds, before[1]]))
            before = loss, seconds
        return math.inf


def run(children, mode, seed, seconds):
    run_id = secrets.token_hex(4)
    for peer, child in enumerate(children):
        child.begin("prepare", run_id=run_id, mode=mode, seed=seed, peer=peer)
    for child in children:
        child.hear()
    results = call_all(children, "train", seconds=seconds)
    assert all(result == results[0] for result in results), f"the peers differ: {results}"
    if mode == "auto":
        print(f"It chose {results[0][0]}", flush=True)
    return children[0].call("seconds_to_the_loss")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", nargs="+", type=int, choices=LINKS, default=list(LINKS))
    parser.add_argument("--modes", nargs="+", choices=MODES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    arguments = parser.parse_args()
    if reason := why_unavailable():
        sys.exit(f"This benchmark {reason}.")
    with Namespaces(PEERS) as network, workers("benchmarks.automatic", "covey", PEERS, network) as children:
        call_all(children[1:], "join", initial_peers=children[0].call("join"))
        for mbit in arguments.mbit:
            for host in range(PEERS):
                network.set_rate(host, mbit)
            seconds, modes = LINKS[mbit]
            for mode in arguments.modes or modes:
                times = [run(children, mode, seed, seconds) for seed in arguments.seeds]
                each = ", ".join(f"{own:.1f}" for own in times)
                print(f"| {mbit} Mbit/s | {mode} | {statistics.mean(times):.1f} s | {each} |", flush=True)


if __name__ == "__main__":
    serve(Learner()) if sys.argv[-1] == "covey" else main()
