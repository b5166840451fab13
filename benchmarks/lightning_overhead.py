"""What `SwarmStrategy` costs over the bare Optimizer. Four loops take turns at the same training, on one thread.

The peer is alone, so no wait for the network hides the cost.
"""

import argparse
import logging
import statistics
import time
import warnings

import lightning.pytorch as pl
import torch
from torch import nn

import covey
from covey.integrations.lightning import SwarmStrategy

WIDTH, BATCH_SIZE, BATCHES_PER_STEP, STEPS = 1024, 64, 4, 5


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - batch.sin()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=10.0, momentum=0.9)


class TimedBatches:
    """Every loop is timed alike: by when it fetches its batches."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self._batches = torch.randn(STEPS * BATCHES_PER_STEP, BATCH_SIZE, WIDTH, generator=generator)
        self._times = {}

    def __len__(self):
        return len(self._batches)

    def __iter__(self):
        for number, batch in enumerate(self._batches):
            self._times[number] = time.perf_counter()
            yield batch

    def seconds_per_batch(self):
        """Over whole steps, without the first and the last, which start and end the run."""
        first, last = BATCHES_PER_STEP, len(self) - BATCHES_PER_STEP
        return (self._times[last] - self._times[first]) / (last - first)


def plain_loop(model, batches):
    optimizer = model.configure_optimizers()
    for number, batch in enumerate(batches, 1):
        (model.training_step(batch, number) / BATCHES_PER_STEP).backward()
        if number % BATCHES_PER_STEP == 0:
            optimizer.step()
            optimizer.zero_grad()


def bare_optimizer(model, batches):
    dht = covey.DHT(start=True)
    options = {"run_id": "run", "target_batch_size": BATCHES_PER_STEP * BATCH_SIZE, "max_epochs": STEPS}
    with covey.Optimizer(dht=dht, model=model, optimizer=model.configure_optimizers(), **options) as optimizer:
        for number, batch in enumerate(batches):
            optimizer.zero_grad()
            model.training_step(batch, number).backward()
            optimizer.step(batch_size=BATCH_SIZE)
    dht.shutdown()


def fit(model, batches, **options):
    pl.Trainer(accelerator="cpu", max_steps=STEPS, barebones=True, **options).fit(model, batches)


def plain_lightning(model, batches):
    fit(model, batches, accumulate_grad_batches=BATCHES_PER_STEP)


def swarm_strategy(model, batches):
    fit(model, batches, strategy=SwarmStrategy(run_id="run", target_batch_size=BATCHES_PER_STEP * BATCH_SIZE))


LOOPS = [plain_loop, bare_optimizer, swarm_strategy, plain_lightning]


def measure(turns):
    seconds, expected = {loop: [] for loop in LOOPS}, Model()
    plain_loop(expected, TimedBatches())
    for turn in range(turns):
        for loop in LOOPS[:: -1 if turn % 2 else 1]:
            model, batches = Model(), TimedBatches()
            loop(model, batches)
            torch.testing.assert_close(model.state_dict(), expected.state_dict())
            seconds[loop].append(batches.seconds_per_batch())
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=60)
    turns = parser.parse_args().turns
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="lightning")
    for name in "lightning.pytorch", "covey":
        logging.getLogger(name).setLevel(logging.ERROR)

    seconds = measure(turns)
    print(f"A batch, as the median of {turns} turns. All loops reach the same weights")
    for loop, own in seconds.items():
        print(f"  {loop.__name__:16} {statistics.median(own) * 1e3:7.2f} ms")
    for loop, base in (bare_optimizer, plain_loop), (plain_lightning, plain_loop), (swarm_strategy, bare_optimizer):
        costs = [ours / theirs - 1 for ours, theirs in zip(seconds[loop], seconds[base], strict=True)]
        low, _, high = statistics.quantiles(costs)
        spread = f"half of the turns lie between {low:+.1%} and {high:+.1%}"
        print(f"{loop.__name__} over {base.__name__}: {statistics.median(costs):+.1%}; {spread}")


if __name__ == "__main__":
    main()
