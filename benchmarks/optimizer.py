"""Time the Optimizer's epochs on a small MLP, in a swarm and alone, and check that it learned."""

import argparse
import importlib
import itertools
import statistics
import threading
import time

import torch

from benchmarks.process import call_all, serve
from benchmarks.systems import add_common_options, addresses_of, report, start_dht, workers

BATCH_SIZE, TARGET_BATCH_SIZE, BATCH_SECONDS, WARM_UP_EPOCHS = 32, 256, 0.02, 3


class Worker:
    def __init__(self, system):
        self.system = system
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.5)
        self.held_out = torch.randn(1024, 64)

    def join(self, initial_peers=()):
        self.dht = start_dht(self.system, initial_peers)
        self.optimizer = importlib.import_module(self.system).Optimizer(
            dht=self.dht,
            run_id="bench",
            optimizer=self.optimizer,
            target_batch_size=TARGET_BATCH_SIZE,
            batch_size_per_step=BATCH_SIZE,
            matchmaking_time=1.0,
            averaging_timeout=3.0,  # With the default, Hivemind stalls for a minute at a time in so short a window.
        )
        return addresses_of(self.dht)

    def loss(self, inputs):
        return (self.model(inputs) - inputs[:, :4].sum(1, keepdim=True)).square().mean()

    def step(self):
        self.optimizer.zero_grad()
        self.loss(torch.randn(BATCH_SIZE, 64)).backward()
        time.sleep(BATCH_SECONDS)  # Stands for a GPU's work.
        self.optimizer.step()

    def train(self, peers, epochs):
        """Return the time and the held-out loss at the end of each epoch, once the peers have met and warmed up."""
        torch.seed()
        ends, loss_before = {}, self.loss(self.held_out).item()
        while self.optimizer.tracker.global_progress.num_peers < peers:
            self.step()
        while len(ends) <= WARM_UP_EPOCHS + epochs:
            self.step()
            if self.optimizer.local_epoch not in ends:
                ends[self.optimizer.local_epoch] = (time.perf_counter(), self.loss(self.held_out).item() / loss_before)
        threading.Thread(target=self.keep_stepping, daemon=True).start()
        return dict(list(ends.items())[WARM_UP_EPOCHS:])

    def keep_stepping(self):
        """Or a peer that is an epoch behind would wait for this one."""
        while True:
            self.step()

    def time_steps(self, steps):
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        return (time.perf_counter() - start) / steps

    def held_out_loss(self):
        return self.loss(self.held_out).item()


def measure_swarm(system, peers, epochs):
    with workers("benchmarks.optimizer", system, peers) as children:
        call_all(children[1:], "join", initial_peers=children[0].call("join"))
        results = call_all(children, "train", peers=peers, epochs=epochs)
    last = max(set.intersection(*map(set, results)), key=int)
    losses = [ends[last][1] for ends in results]
    assert max(losses) < 0.25, f"{system} did not learn: {losses}"
    assert max(losses) <= min(losses) * (1.1 if system == "hivemind" else 1), f"{system}'s peers differ: {losses}"
    times = [[time for time, _ in ends.values()] for ends in results]
    return statistics.median(later - earlier for row in times for earlier, later in itertools.pairwise(row))


def measure_alone(steps):
    with workers("benchmarks.optimizer", "covey", 2) as (plain, peer):
        peer.call("join")
        loops, before = {"covey": peer, "plain": plain}, peer.call("held_out_loss")
        turns = [{name: loop.call("time_steps", steps=16) for name, loop in loops.items()} for _ in range(steps // 16)]
        assert max(call_all([plain, peer], "held_out_loss")) < before / 4, "it did not learn"
        return {name: statistics.median(turn[name] for turn in turns) for name in loops}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=20)
    add_common_options(parser, ["covey", "hivemind"])
    arguments = parser.parse_args()
    if arguments.worker:
        serve(Worker(arguments.worker))
        return
    seconds = {system: measure_swarm(system, arguments.peers, arguments.epochs) for system in arguments.systems}
    report(f"An epoch of {TARGET_BATCH_SIZE} samples, {arguments.peers} peers", seconds)
    alone = measure_alone(steps=400)
    report("A step of one peer alone, beside a plain loop", alone)
    print(f"  covey adds {alone['covey'] / alone['plain'] - 1:.1%}")


if __name__ == "__main__":
    main()
