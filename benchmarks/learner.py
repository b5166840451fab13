"""One peer of the training benchmark."""

import functools
import importlib
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import xxhash

import covey
import covey.optim
from benchmarks.process import serve
from benchmarks.systems import addresses_of, start_dht
from benchmarks.tasks import TASKS

PEERS, BATCH_SIZE = 4, 16
WARM_UP_STEPS, POINTS = 20, 15
START_SECONDS = 40


def options_of(mode, settings):
    """With a target of one batch, an epoch is one batch from every peer, as in DDP."""
    eight_bits = covey.BlockwiseQuantization()
    match mode:
        case "default":
            return {"target_batch_size": BATCH_SIZE}
        case "delayed":
            return {"target_batch_size": BATCH_SIZE, "delay_grad_averaging": True, "delay_optimizer_step": False}
        case "powersgd":
            return {"target_batch_size": BATCH_SIZE, "strategy": covey.optim.PowerSGD(**settings)}
        case "local":
            return {"target_batch_size": PEERS * BATCH_SIZE * settings["local_steps"], "use_local_updates": True}
        case "diloco":
            return {"strategy": covey.optim.DiLoCo(compression=eight_bits, **settings)}
        case "streaming":
            return {"strategy": covey.optim.StreamingDiLoCo(compression=eight_bits, **settings)}
        case "sparse":
            return {"strategy": covey.optim.SparseLoCo(**settings)}
        case "hivemind":  # With its default timeout, it stalls for a minute at a time in so short a window.
            return {"averaging_timeout": 3.0, **settings}


def rate_factor(step, steps):
    return min((step + 1) / WARM_UP_STEPS, max(1 - step / steps, 0.0))


def bytes_sent():
    """By this host, with all headers and acknowledgements."""
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


class Learner:
    def __init__(self, system):
        self.system, self.task_named = system, functools.cache(lambda name: TASKS[name]())

    def join(self, initial_peers=()):
        self.dht = start_dht(self.system, initial_peers)
        return addresses_of(self.dht)

    def prepare(self, **case):
        """Return whether the Optimizer started in time."""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(START_SECONDS)
        try:
            self._prepare(**case)
        except KeyboardInterrupt:
            return False
        signal.alarm(0)
        return True

    def _prepare(self, run_id, task, mode, seed, peer, steps, lr, **settings):
        self.task, self.mode, self.batches = self.task_named(task), mode, 0
        self.budget = PEERS * BATCH_SIZE * steps
        torch.manual_seed(seed)
        self.model, self.generator = self.task.new_model(), torch.Generator().manual_seed(1000 * seed + peer)
        self.opt = torch.optim.AdamW(self.model.parameters(), lr, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
        # Where an epoch is not a step, the schedule follows this peer's batches or the swarm's samples.
        by_batches = mode in ("hivemind", "local")
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.opt, lambda n: rate_factor(self.batches if by_batches else n, steps)
        )
        if mode != "alone":
            self.opt = importlib.import_module(self.system).Optimizer(
                dht=self.dht,
                run_id=run_id,
                optimizer=self.opt,
                scheduler=None if by_batches else self.scheduler,
                batch_size_per_step=BATCH_SIZE,
                **options_of(mode, settings),
            )
        self.steps_own_schedule = by_batches or mode == "alone"

    def meet(self):
        while self.system == "covey" and self.opt.tracker.global_progress.num_peers < PEERS:
            time.sleep(0.05)

    def step(self):
        self.opt.zero_grad()
        self.task.loss(self.model, BATCH_SIZE * (PEERS if self.mode == "alone" else 1), self.generator).backward()
        self.opt.step()
        self.batches += 1
        if self.steps_own_schedule:
            self.scheduler.step()

    def progress(self):
        """The samples behind the agreed weights, and those weights."""
        if self.mode in ("alone", "hivemind"):
            return self.batches * BATCH_SIZE * PEERS, list(self.model.parameters())
        return self.opt.local_progress.version.samples, list(self.opt.state_averager.state.shared_weights.values())

    def train(self):
        """Stop at the epoch's end that is nearest to the budget. The weights along the way are judged afterwards."""
        started, sent, samples, self.points = time.perf_counter(), bytes_sent(), 0, []
        while True:
            self.step()
            before, (samples, weights) = samples, self.progress()
            is_last = samples + (samples - before) / 2 >= self.budget
            if is_last or samples * POINTS // self.budget > before * POINTS // self.budget:
                self.points.append((time.perf_counter() - started, [weight.detach().clone() for weight in weights]))
            if is_last:
                break
        result = {
            "bytes": bytes_sent() - sent,
            "samples": samples,
            "epochs": getattr(self.opt, "local_epoch", self.batches),
        }
        self.stopping = threading.Event()
        self.afterwards = threading.Thread(target=self.keep_stepping)
        self.afterwards.start()
        return {
            **result,
            "hash": xxhash.xxh3_64_hexdigest(torch.cat([w.flatten() for w in self.points[-1][1]]).numpy()),
        }

    def keep_stepping(self):
        """Hivemind's peers end at different times, and the last would wait for the others."""
        while self.mode == "hivemind" and not self.stopping.is_set():
            self.step()

    def leave(self):
        self.stopping.set()
        self.afterwards.join()
        if self.mode != "alone":
            self.opt.shutdown()

    def curve(self):
        """Return seconds and held-out loss at each point."""
        model, losses = self.task.new_model(), []
        for seconds, weights in self.points:
            torch.nn.utils.vector_to_parameters(torch.cat([w.flatten() for w in weights]), model.parameters())
            losses.append((seconds, self.task.held_out_loss(model)))
        return losses


if __name__ == "__main__":
    serve(Learner(sys.argv[-1]))
