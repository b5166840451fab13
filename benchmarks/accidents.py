"""What one peer's mistake costs the others, whether honest peers are ever left out, and what the checks cost.

Peers are threads of this process, on loopback, and train an MLP on Fashion-MNIST.
"""

import argparse
import collections
import contextlib
import functools
import logging
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import covey
from benchmarks.tasks import TASKS, read_images
from covey.errors import OriginError
from covey.optim import DiLoCo, LocalUpdates, PowerSGD, SparseLoCo, StreamingDiLoCo, guard
from covey.optim.training import agreed, edits
from covey.run import screening
from covey.tensors import norms

MODES = {
    "default": {"target_batch_size": 256},
    "DiLoCo": {"strategy": DiLoCo(20, outer_momentum=0.5)},
    "offloaded": {"target_batch_size": 256, "offload_optimizer": True},
    "delayed": {"target_batch_size": 256, "delay_grad_averaging": True},
    "PowerSGD": {"target_batch_size": 256, "strategy": PowerSGD()},
    "local": {"target_batch_size": 256, "strategy": LocalUpdates()},
    "streaming": {"strategy": StreamingDiLoCo(5, fragments=2, outer_momentum=0.5)},
    "sparse": {"strategy": SparseLoCo(5)},
}
EPOCHS = {"default": 400, "DiLoCo": 30}


@functools.cache
def data(part):
    images, labels = read_images(part)
    return nn.functional.avg_pool2d(images / 255, 2).flatten(1), labels


def mlp(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 10))


class Peer:
    def __init__(self, dht, seed, *, start=0, batch_size=32, classes=range(10), **options):
        self.dht, self.model, self.batch_size = dht, mlp(start), batch_size
        self.generator, self.factor, self.left_out = torch.Generator().manual_seed(seed), lambda: 1, 0
        self.rows = torch.isin(data("train")[1], torch.tensor(classes)).nonzero().flatten()
        self.relabel, self.after_step = (lambda labels: labels), lambda: None
        defaults = {"run_id": "run", "optimizer": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.5)}
        self.opt = covey.Optimizer(dht=dht, model=self.model, **defaults | options)

    def step(self):
        chosen = self.rows[torch.randint(len(self.rows), (self.batch_size,), generator=self.generator)]
        images, labels = (part[chosen] for part in data("train"))
        self.opt.zero_grad()
        (self.factor() * nn.functional.cross_entropy(self.model(images), self.relabel(labels))).backward()
        self.opt.step(batch_size=self.batch_size)
        self.left_out += self.opt.last_round.get(self.opt.peer_id) == 0
        self.after_step()

    def train_until(self, epoch):
        """Return the error that turned it out of the run, if any."""
        try:
            while self.opt.local_epoch < epoch:
                self.step()
        except (OriginError, RuntimeError) as error:
            self.opt.shutdown()
            return error
        return None

    @torch.no_grad()
    def accuracy(self):
        images, labels = data("t10k")
        with self.opt.shared_weights():
            return (self.model(images).argmax(1) == labels).float().mean().item()


class Swarm(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.door = self.enter_context(covey.DHT(start=True))

    def add(self, seed, **options):
        return Peer(self.enter_context(covey.DHT(self.door.get_visible_maddrs(), start=True)), seed, **options)


def train(peers, epoch):
    with ThreadPoolExecutor(len(peers)) as pool:
        return next(filter(None, list(pool.map(lambda peer: peer.train_until(epoch), peers))), None)


def bring_state(swarm, peers, options, epoch, *, is_same_run):
    """A peer brings more epochs than the run has, of labels that mean something else."""
    with Swarm() as elsewhere, tempfile.TemporaryDirectory() as folder:
        stray = elsewhere.add(9, start=1, **options | {"run_id": "run" if is_same_run else "another"})
        stray.relabel = lambda labels: (labels + 1) % 10
        stray.train_until(4 * epoch)
        stray.opt.save_checkpoint(Path(folder, "state"))
        peers.append(swarm.add(9, **options))
        peers[-1].opt.load_checkpoint(Path(folder, "state"))
    return peers[-1].train_until(4 * epoch + 1)


def swap_in_other_weights(swarm, peers, options, epoch):
    for peer in peers[1:]:
        peer.opt.shutdown()
    del peers[1:]
    with peers[0].opt.paused():
        own = {name: value.clone() for name, value in peers[0].model.state_dict().items()}
        peers[0].model.load_state_dict(mlp(1).state_dict())
        for seed in (7, 8):
            peers.append(swarm.add(seed, start=seed, **options))
            peers[-1].opt.load_state_from_peers()
        peers[0].model.load_state_dict(own)


def step_a_second_optimizer(swarm, peers, options, epoch):
    model = peers[-1].model.append(nn.Linear(10, 10))
    peers[-1].after_step = torch.optim.SGD(model[-1].parameters(), lr=0.1).step


MISTAKES = {
    "none": lambda *_: None,
    "a lone peer's state, of another start": functools.partial(bring_state, is_same_run=True),
    "another run's checkpoint": functools.partial(bring_state, is_same_run=False),
    "a loss scaled by 65,536": lambda _, peers, *__: setattr(peers[-1], "factor", lambda: 65536),
    "overwritten weights": lambda _, peers, *__: peers[-1].model.load_state_dict(mlp(1).state_dict()) and None,
    "other weights swapped in while peers join": swap_in_other_weights,
    "scheduler.step() left in": lambda _, peers, *__: setattr(peers[-1], "after_step", peers[-1].opt.scheduler.step),
    "a second optimizer": step_a_second_optimizer,
}


def measure_mistakes():
    """Each happens two epochs before the end, when nothing could make up for harm."""
    for mode, epochs in EPOCHS.items():
        steps = epochs * (getattr(MODES[mode].get("strategy"), "inner_steps", None) or 1)
        decay = functools.partial(torch.optim.lr_scheduler.LinearLR, start_factor=1, end_factor=0.1, total_iters=steps)
        options = MODES[mode] | {"scheduler": decay}
        for name, mistake in MISTAKES.items():
            with Swarm() as swarm:
                peers = [swarm.add(seed, **options) for seed in range(3)]
                train(peers, epochs - 2)
                error = mistake(swarm, peers, options, epochs) or train(peers, epochs)
                train([peer for peer in peers if peer.opt.is_alive()], epochs)
                remark = f"the peer got {type(error).__name__}" if error else ""
                print(f"{mode:8} {name:44} accuracy {peers[0].accuracy():.3f}  {remark}", flush=True)


def healthy_run(seed):
    """Peers have classes and batch sizes of their own, and one batch in 20 has a loss of 10 to 100 times the size."""
    rng = random.Random(seed)
    mode, size = list(MODES)[seed % len(MODES)], rng.randint(2, 4)
    rate = 10 ** rng.uniform(-3.5, -2)
    optimizer = functools.partial(rng.choice([torch.optim.SGD, torch.optim.Adam]), lr=rate)
    classes = rng.sample(range(10), 10)
    options = MODES[mode] | {"optimizer": optimizer} | ({"strategy": DiLoCo(5)} if mode == "DiLoCo" else {})
    with Swarm() as swarm:

        def add(index):
            own = {"classes": classes[index::size], "batch_size": rng.choice([1, 8, 32, 128])}
            peer, spikes = swarm.add(10 * seed + index, **options | own), random.Random(10 * seed + index)
            peer.factor = lambda: 10 ** spikes.uniform(1, 2) if spikes.random() < 0.05 else 1
            return peer

        peers = [add(index) for index in range(size - 1)]
        assert train(peers, 25) is None
        peers.append(add(size - 1))  # Its classes are new to the model.
        peers[-1].opt.load_state_from_peers()
        assert train(peers, 40) is None
        assert peers[-1].opt.peer_id in peers[0].opt.last_round
        return sum(peer.left_out for peer in peers)


def measure_healthy_runs(runs):
    failures = [seed for seed in range(runs) if healthy_run(seed)]
    print(f"Somebody was left out in {len(failures)} of {runs} healthy runs {failures or ''}")


def measure_slow_batches(seconds=30, epochs=4):
    with Swarm() as swarm:
        peers, counts = [swarm.add(seed, start=seed, target_batch_size=64) for seed in range(2)], {}
        for peer in peers:
            peer.factor = lambda: time.sleep(seconds * random.uniform(0.95, 1.05)) or 1
        peers[0].after_step = lambda: counts.update({peers[0].opt.local_epoch: list(peers[0].opt.last_round.values())})
        train(peers, epochs)
    print(f"Two peers with batches of {seconds} s. Their samples in each epoch: {[c for c in counts.values() if c]}")


CHECKS = [
    (edits.Edits, "enter"),
    (edits.Edits, "take"),
    (edits.Edits, "size"),
    (guard.Guard, "_leave"),
    (guard.Guard, "check_step"),
    (norms.Norm, "__init__"),
    (agreed.AgreedState, "_copy_weights"),
    (screening.Screener, "claim"),
    (screening.Screener, "learn"),
    (screening, "judge"),
]


def measure_cost(epochs=60, batches=8):
    """One peer, so that no wait for others makes the epoch longer."""
    spent = collections.Counter()

    def timed(function):
        def wrapper(*arguments, **options):
            start = time.perf_counter()
            result = function(*arguments, **options)
            spent["checks"] += time.perf_counter() - start
            return result

        return wrapper

    for name, task in ((name, task()) for name, task in TASKS.items()):
        for mode in ({"target_batch_size": 32 * batches}, {"strategy": DiLoCo(batches)}):
            with Swarm() as swarm, contextlib.ExitStack() as patches:
                for owner, attribute in CHECKS:
                    patches.enter_context(mock.patch.object(owner, attribute, timed(getattr(owner, attribute))))
                model, generator, shares = task.new_model(), torch.Generator().manual_seed(0), []
                opt = covey.Optimizer(dht=swarm.door, run_id="run", model=model, optimizer=torch.optim.Adam, **mode)
                while opt.local_epoch < epochs:
                    spent.clear()
                    start = time.perf_counter()
                    for _ in range(batches):
                        opt.zero_grad()
                        task.loss(model, 32, generator).backward()
                        opt.step(batch_size=32)
                    shares.append((spent["checks"], time.perf_counter() - start))
            checks, whole = map(statistics.median, zip(*shares, strict=True))
            method = type(opt.strategy).__name__
            print(f"{name:9} {method:17} checks {checks * 1e3:.2f} ms of {whole * 1e3:.1f} ms: {checks / whole:.1%}")


def main():
    trials = {
        "mistakes": measure_mistakes,
        "healthy": lambda: measure_healthy_runs(arguments.runs),
        "slow": measure_slow_batches,
        "cost": measure_cost,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=trials, default=list(trials))
    parser.add_argument("--runs", type=int, default=100, help="how many healthy runs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("covey").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["COVEY_ABANDONED"] = folder
        for name in arguments.trials:
            trials[name]()


if __name__ == "__main__":
    main()
