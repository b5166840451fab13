"""Measure the share of time that peers spend computing, on links that make the default mode wait."""

import argparse
import statistics
import sys
import time

import torch
import xxhash

import covey
from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.process import call_all, serve
from benchmarks.systems import addresses_of, start_dht, workers

PEERS, BATCH_SIZE, BATCH_SECONDS, STEPS, EPOCHS = 4, 8, 0.1, 5, 14  # An epoch has `STEPS` batches for each peer.
MODES = {
    "default": {"target_batch_size": PEERS * BATCH_SIZE * STEPS},
    "delayed": {"target_batch_size": PEERS * BATCH_SIZE * STEPS, "delay_grad_averaging": True},
    "streaming": {"strategy": covey.optim.StreamingDiLoCo(STEPS)},
}
# A round of the model's 2.1 MB takes about 0.35 s and 0.9 s, against an epoch's 0.5 s.
CASES = {80: ["default", "delayed"], 30: ["default", "delayed", "streaming"]}


class Worker:
    def join(self, initial_peers=()):
        self.dht = start_dht("covey", initial_peers)
        return addresses_of(self.dht)

    def prepare(self, mode, run_id):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
        self.held_out = torch.randn(256, 256)
        self.opt = covey.Optimizer(
            dht=self.dht,
            run_id=run_id,
            model=self.model,
            optimizer=lambda parameters: torch.optim.Adam(parameters, lr=1e-4, fused=True),
            batch_size_per_step=BATCH_SIZE,
            **MODES[mode],
        )
        torch.seed()
        while self.opt.tracker.global_progress.num_peers < PEERS:
            time.sleep(0.05)

    def loss(self, inputs):
        return (self.model(inputs) - 1).square().mean()

    def train_until(self, epoch):
        """Return the share of the time that was spent outside the Optimizer's step."""
        started, computing = time.perf_counter(), 0.0
        while self.opt.local_epoch < epoch:
            batch_started = time.perf_counter()
            self.opt.zero_grad()
            self.loss(torch.randn(BATCH_SIZE, 256)).backward()
            time.sleep(BATCH_SECONDS)  # Stands for a GPU's work.
            computing += time.perf_counter() - batch_started
            self.opt.step()
        return computing / (time.perf_counter() - started)

    def train(self):
        before = self.loss(self.held_out).item()
        self.train_until(2)
        share = self.train_until(2 + EPOCHS)
        assert self.loss(self.held_out).item() < before, "it did not learn"
        weights = torch.cat([w.detach().flatten() for w in self.opt.state_averager.state.shared_weights.values()])
        report = self.opt.last_report
        return {"share": share, "round": report.transfer_seconds, "hash": xxhash.xxh3_64_hexdigest(weights.numpy())}

    def leave(self):
        self.opt.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", help="internal")
    if parser.parse_args().worker:
        serve(Worker())
        return
    if reason := why_unavailable():
        sys.exit(f"This benchmark {reason}.")
    with Namespaces(PEERS) as network, workers("benchmarks.overlap", "covey", PEERS, network) as children:
        call_all(children[1:], "join", initial_peers=children[0].call("join"))
        for mbit, modes in CASES.items():
            for host in range(PEERS):
                network.set_rate(host, mbit)
            for mode in modes:
                call_all(children, "prepare", mode=mode, run_id=f"{mode}{mbit}")
                results = call_all(children, "train")
                call_all(children, "leave")
                assert len({result["hash"] for result in results}) == 1, f"the peers differ: {results}"
                share, seconds = (statistics.mean(result[key] for result in results) for key in ("share", "round"))
                print(f"{mbit} Mbit/s, {mode:9}: {share:5.1%} computing; a round takes {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    main()
