"""Two sites of two ranks, joined at 100 Mbit/s: DiLoCo between the sites, beside torch DDP over all four ranks."""

import argparse
import contextlib
import functools
import os
import secrets
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import covey
from benchmarks.learner import BATCH_SIZE, bytes_sent, rate_factor
from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.process import Child, call_all, serve
from benchmarks.systems import addresses_of, start_dht
from benchmarks.tasks import Images, Language

MBIT, SITES, RANKS = 100, 2, 2
TASKS = {"images": functools.partial(Images, hidden=1024), "language": Language}
RATES = {"images": 0.01, "language": 0.01}
BUDGETS = 1, 1.25, 1.5, 2, 3  # DiLoCo's, as multiples of DDP's steps.


class SiteRank:
    def __init__(self):
        self.task_named = functools.cache(lambda name: TASKS[name]())

    def connect(self, rank, master):
        os.environ.update(MASTER_ADDR=master, MASTER_PORT="29500")  # The namespace is ours.
        dist.init_process_group("gloo", rank=rank, world_size=SITES * RANKS)
        self.site, _ = dist.new_subgroups(RANKS)
        self.dht = None

    def join(self, initial_peers=()):
        self.dht = start_dht("covey", initial_peers)
        return addresses_of(self.dht)

    def prepare(self, run_id, task, mode, seed, steps, lr, fsdp=False):
        """In mode "lone", each site's first rank is a peer by itself, and the others idle."""
        self.task, self.mode = self.task_named(task), mode
        self.generator = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
        torch.manual_seed(seed)
        self.module, self.opt = self.task.new_model(), None
        self.model = WithLoss(self.module, self.task)
        if fsdp:
            fully_shard(self.model, mesh=dist.DeviceMesh.from_group(self.site, "cpu"))
        elif mode != "lone":
            self.model = DistributedDataParallel(self.model, process_group=None if mode == "flat" else self.site)
        optimizer = functools.partial(torch.optim.AdamW, lr=lr, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
        scheduler = functools.partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda n: rate_factor(n, steps))
        if mode == "flat":
            self.opt = optimizer(self.model.parameters())
            self.scheduler = scheduler(self.opt)
        elif self.dht or mode != "lone":
            strategy = covey.optim.DiLoCo(25, outer_momentum=0.7, compression=covey.BlockwiseQuantization())
            self.opt = covey.Optimizer(
                dht=self.dht,
                run_id=run_id,
                model=self.model,
                optimizer=optimizer,
                scheduler=scheduler,
                batch_size_per_step=BATCH_SIZE,
                process_group=None if mode == "lone" else self.site,
                **{"strategy": strategy} if mode == "diloco" else {"target_batch_size": BATCH_SIZE},
            )
        while self.dht and mode != "flat" and self.opt.tracker.global_progress.num_peers < SITES:
            time.sleep(0.05)

    def train(self, steps):
        """Return the seconds, and the bytes that left this site."""
        dist.barrier()
        started, sent, step = time.perf_counter(), bytes_sent(), 0
        while self.opt and step < steps:
            self.opt.zero_grad()
            self.model(self.generator).backward()
            self.opt.step()
            if self.mode == "flat":
                self.scheduler.step()
            step = step + 1 if self.mode == "flat" else self.opt.local_epoch * (self.opt.strategy.inner_steps or 1)
        return time.perf_counter() - started, bytes_sent() - sent

    def finish(self):
        """Return the held-out loss."""
        if self.opt and self.mode != "flat":
            self.opt.shutdown()
        model, weights = self.task.new_model(), self.module.state_dict()
        model.load_state_dict({name: getattr(value, "full_tensor", value.clone)() for name, value in weights.items()})
        return self.task.held_out_loss(model) if self.opt else None


class WithLoss(torch.nn.Module):
    """DDP and FSDP act when their module is called, which the language model's `loss` would bypass."""

    def __init__(self, model, task):
        super().__init__()
        self.model, self.task = model, task

    def forward(self, generator):
        return self.task.loss(self.model, BATCH_SIZE, generator)


@contextlib.contextmanager
def two_sites():
    with contextlib.ExitStack() as stack:
        network, children = stack.enter_context(Namespaces(SITES)), []
        for rank in range(SITES * RANKS):
            site = rank // RANKS
            env = {"BENCHMARK_ADDRESS": network.address(site), "GLOO_SOCKET_IFNAME": "eth0"}
            child = Child("-m", "benchmarks.sites", "--worker", prefix=network.prefix(site), env=env)
            children.append(stack.enter_context(child))
            child.begin("connect", rank=rank, master=network.address(0))
        for child in children:
            child.hear()
        call_all(children[RANKS::RANKS], "join", initial_peers=children[0].call("join"))
        for site in range(SITES):
            network.set_rate(site, MBIT)
        yield children


def run(children, steps, **case):
    call_all(children, "prepare", run_id=secrets.token_hex(4), steps=steps, **case)
    seconds, nbytes = zip(*call_all(children, "train", steps=steps), strict=True)
    losses = set(call_all(children, "finish")) - {None}
    assert len(losses) == 1, f"the ranks differ: {losses}"
    loss, seconds, megabytes = losses.pop(), max(seconds), statistics.mean(nbytes[::RANKS]) / 1e6
    title = ", ".join(f"{name} {value}" for name, value in case.items())
    print(f"  {title}, {steps} steps: loss {loss:.3f}, {seconds:.1f} s, {megabytes:.2f} MB from a site", flush=True)
    return loss, seconds, megabytes


def race(children, steps, **case):
    """Each run has a whole schedule, so DiLoCo starts anew with more steps until it ends as low as DDP."""
    goal, flat_seconds, _ = run(children, steps, mode="flat", **case)
    for budget in BUDGETS:
        loss, seconds, _ = run(children, round(budget * steps), mode="diloco", **case)
        if loss <= goal:
            print(f"DiLoCo reaches DDP's loss {flat_seconds / seconds:.1f}x as fast", flush=True)
            return
    print("DiLoCo did not reach DDP's loss", flush=True)


def traffic(children):
    case = {"steps": 20, "task": "images", "seed": 1, "lr": RATES["images"]}
    *_, lone = run(children, mode="lone", **case)
    for fsdp in (False, True):
        *_, site = run(children, mode="default", fsdp=fsdp, **case)
        print(f"A site sends {site / lone:.3f}x what a lone peer does", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="rates were tuned on seed 0")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    if reason := why_unavailable():
        sys.exit(f"This benchmark {reason}.")
    with two_sites() as children:
        traffic(children)
        for task in arguments.tasks:
            for seed in arguments.seeds:
                race(children, arguments.steps, task=task, seed=seed, lr=RATES[task])


if __name__ == "__main__":
    serve(SiteRank()) if "--worker" in sys.argv else main()
