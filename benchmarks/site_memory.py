"""The host memory of a sharded site's leader, in copies of the fp32 model, and what its temporary files cost in time.

Two FSDP ranks train with AdamW, beside a lone peer. Linux's counters are polled from outside. Each figure is the most
that the leader held beyond the other rank at the same moment, which leaves out the shard that a GPU would hold.
"Memory" is anonymous memory. "Files" are the mapped temporary files, which the system caches while it has room.
"""

import argparse
import collections
import contextlib
import ctypes
import functools
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import covey
from benchmarks.memory import BATCH_SIZE, WIDTH, anonymous_bytes, polling
from benchmarks.process import Child, call_all, serve
from benchmarks.systems import addresses_of, start_dht
from covey.optim.site.spooling import Spooling

RANKS = 2
MODES = {
    "default": lambda: {"target_batch_size": 4 * BATCH_SIZE},
    "DiLoCo": lambda: {"strategy": covey.optim.DiLoCo(2)},
}
adamw = functools.partial(torch.optim.AdamW, lr=1e-5)

# glibc would keep freed tensors of up to 32 MB, by chance more on one rank than on the other.
_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_THRESHOLD_": str(4 << 20)}
_MS_SYNC, _MADV_PAGEOUT = 4, 21


class Worker:
    group = None

    def connect(self, rank, file):
        dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=RANKS)
        self.group = dist.group.WORLD

    def warm_up(self):
        """So that what torch and covey load on first use is not counted."""
        self.build(1, width=8)
        self.join("default", run_id="warm")
        self.train(1)
        self.opt.shutdown()
        if self.dht:
            self.dht.shutdown()

    def build(self, layers, width=WIDTH):
        self.model, self.width = torch.nn.Sequential(), width
        for _ in range(layers):
            layer = torch.nn.Linear(width, width, bias=False)
            self.model.append(fully_shard(layer) if self.group else layer)
        if self.group:
            fully_shard(self.model)

    def join(self, mode, initial_peers=(), run_id="memory"):
        self.dht = None if self.group and dist.get_rank() else start_dht("covey", initial_peers)
        options = {"optimizer": adamw, "batch_size_per_step": BATCH_SIZE, "matchmaking_time": 120, **MODES[mode]()}
        self.opt = covey.Optimizer(dht=self.dht, run_id=run_id, model=self.model, process_group=self.group, **options)
        self.opt.load_state_from_peers()
        return self.dht and addresses_of(self.dht)

    def train(self, until):
        while self.opt.local_epoch < until:
            self.opt.zero_grad()
            self.model(torch.randn(BATCH_SIZE, self.width)).sub(1).square().mean().backward()
            self.opt.step()
        return self.opt.fingerprint

    def drift(self):
        """As unlike hardware would, by too little to pass for the program's edit."""
        next(iter(self.opt._peer.learner.state.shared_weights.values())).data.view(-1)[1] += 1e-4

    def members(self):
        return len(self.opt.last_round)

    def save(self, path):
        self.opt.save_checkpoint(path)

    def load(self, path):
        self.opt.load_checkpoint(path)


def mapped_files(pid):
    """The address and the size of each."""
    found = re.findall(r"^(\w+)-(\w+) rw-s .* \(deleted\)$", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    return [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in found]


class Gauge:
    def __init__(self, model_bytes):
        self.memory, self.files = collections.defaultdict(float), collections.defaultdict(float)
        self._model_bytes = model_bytes

    def __call__(self, name, site):
        def look():
            memory = anonymous_bytes(leader) - anonymous_bytes(other)
            files = sum(size for _, size in mapped_files(leader.pid))
            self.memory[name] = max(self.memory[name], memory / self._model_bytes)
            self.files[name] = max(self.files[name], files / self._model_bytes)

        leader, other = site
        return polling(look, 0.02)


@contextlib.contextmanager
def workers(count, layers):
    """One is a lone peer, and more are a site."""
    with contextlib.ExitStack() as stack:
        folder, arguments = stack.enter_context(tempfile.TemporaryDirectory()), ("-m", __spec__.name, "--worker")
        children = [stack.enter_context(Child(*arguments, env=_ENVIRONMENT)) for _ in range(count)]
        if count > 1:
            for rank, child in enumerate(children):
                child.begin("connect", rank=rank, file=f"{folder}/store")
            for child in children:
                child.hear()
        call_all(children, "warm_up")
        call_all(children, "build", layers=layers)
        yield children


def measure(mode, layers):
    gauge = Gauge(4 * layers * WIDTH**2)
    with workers(1, layers) as (lone,), tempfile.TemporaryDirectory() as folder:
        with workers(RANKS, layers) as site:
            with gauge("starting, and the first epoch", site):
                addresses, _ = call_all(site, "join", mode=mode)
                call_all(site, "train", until=1)
            with gauge("serving a joiner", site):
                addresses = lone.call("join", mode=mode, initial_peers=addresses)
            call_all([*site, lone], "train", until=3)
            with gauge("ordinary epochs", site):
                fingerprints = call_all([*site, lone], "train", until=5)
            assert len(set(fingerprints)) == 1, "the peers differ"
            assert lone.call("members") == 2, "they did not train together"
            lone.call("drift")
            with gauge("averaging drifted weights", site):
                fingerprints = call_all([*site, lone], "train", until=7)
            assert len(set(fingerprints)) == 1, "the drift is still there"
            with gauge("saving", site):
                call_all(site, "save", path=f"{folder}/checkpoint")
            with gauge("loading", site):
                call_all(site, "load", path=f"{folder}/checkpoint")
        with workers(RANKS, layers) as site, gauge("joining", site):
            call_all(site, "join", mode=mode, initial_peers=addresses)
            assert call_all(site, "train", until=0) == fingerprints[:RANKS], "the joiner has other weights"
    return gauge


def unhindered_clock():
    """It stands still while this thread waits for a core, so other programs matter less. Waiting for a disk counts."""
    return time.perf_counter() - int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def write_out(*, evicts):
    """What the system does to the files every half minute, and then to their cache if it is short of memory."""
    libc = ctypes.CDLL(None)
    for start, size in mapped_files(os.getpid()):
        span = ctypes.c_void_p(start), ctypes.c_size_t(size)
        assert libc.msync(*span, _MS_SYNC) == 0
        assert not evicts or libc.madvise(*span, _MADV_PAGEOUT) == 0


def time_updates(layers):
    """The passes that a leader makes over its state in an epoch. Each time is the median of five."""

    def build(spooling):
        with spooling:
            weights = [torch.nn.Parameter(weight.clone()) for weight in agreed]
            for weight in weights:
                weight.grad = torch.ones_like(weight)
            (optimizer := adamw(weights)).step()
        return optimizer

    @torch.no_grad()
    def update(optimizer, before):
        before()
        started, weights = unhindered_clock(), optimizer.param_groups[0]["params"]
        for weight, copy in zip(weights, agreed, strict=True):
            weight.grad.copy_(copy)
            weight.copy_(copy)
        optimizer.step()
        for weight, copy in zip(weights, agreed, strict=True):
            copy.copy_(weight)
        return unhindered_clock() - started

    def write_back(optimizer):
        update(optimizer, lambda: None)
        started = unhindered_clock()
        write_out(evicts=False)
        return unhindered_clock() - started

    torch.set_num_threads(1)
    agreed = [torch.randn(WIDTH, WIDTH) for _ in range(layers)]
    in_memory, in_files = build(contextlib.nullcontext()), build(Spooling(agreed))
    for name, work in {
        "in memory": lambda: update(in_memory, lambda: None),
        "in cached files": lambda: update(in_files, lambda: None),
        "in cached files, written out": lambda: update(in_files, lambda: write_out(evicts=False)),
        "in evicted files": lambda: update(in_files, lambda: write_out(evicts=True)),
        "(the system's writing out)": lambda: write_back(in_files),
    }.items():
        yield name, statistics.median(work() for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=67, help="of parameters")
    parser.add_argument("--modes", nargs="*", choices=MODES, default=list(MODES))
    arguments = parser.parse_args()
    layers = round(arguments.millions * 1e6 / WIDTH**2)
    for mode in arguments.modes:
        print(f"{mode}, {layers * WIDTH**2:,} parameters")
        gauge = measure(mode, layers)
        for name, memory in gauge.memory.items():
            print(f"  {name:30}  memory {memory:4.1f}  files {gauge.files[name]:4.1f}", flush=True)
    print("The leader's update in the default mode, with its state")
    for name, seconds in time_updates(layers):
        print(f"  {name:30}  {seconds:5.2f} s")


if __name__ == "__main__":
    serve(Worker()) if "--worker" in sys.argv else main()
