"""Bytes for each parameter, in each mode: while training, while saving, and while serving a joiner.

Two peers train with Adam in fp32. Linux's anonymous memory is polled from outside, so spooled files do not count.
"""

import argparse
import contextlib
import functools
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

import covey
from benchmarks.process import Child, call_all, serve
from benchmarks.systems import addresses_of, start_dht
from tests.accelerator import standin

WIDTH, BATCH_SIZE = 2048, 2
BY_SAMPLES = {"target_batch_size": 4 * BATCH_SIZE}
MODES = {
    "default": lambda: BY_SAMPLES,
    "reused buffers": lambda: BY_SAMPLES | {"reuse_grad_buffers": True},
    "offloaded": lambda: BY_SAMPLES | {"offload_optimizer": True},
    "delayed": lambda: BY_SAMPLES | {"delay_grad_averaging": True},
    "PowerSGD": lambda: BY_SAMPLES | {"strategy": covey.optim.PowerSGD()},
    "local updates": lambda: BY_SAMPLES | {"use_local_updates": True},
    "DiLoCo": lambda: {"strategy": covey.optim.DiLoCo(2)},
    "streaming": lambda: {"strategy": covey.optim.StreamingDiLoCo(2, fragments=2)},
    "sparse": lambda: {"strategy": covey.optim.SparseLoCo(2)},
}
adam = functools.partial(torch.optim.Adam, lr=1e-5, fused=True)


class Worker:
    def warm_up(self, device):
        """So that what torch and covey load on first use is not counted."""
        if device != "cpu":
            standin.install()
        self.device, self.dht, self.model = device, start_dht("covey"), torch.nn.Linear(WIDTH, 1).to(device)
        self.opt = covey.Optimizer(dht=self.dht, run_id="warm", model=self.model, optimizer=adam, target_batch_size=1)
        self.train(1)
        self.dht.shutdown()

    def build(self, layers):
        self.model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
        self.model.to(self.device)

    def train_plainly(self):
        optimizer = adam(self.model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            self._backward()
            optimizer.step()
        time.sleep(0.1)

    def join(self, mode, initial_peers=()):
        self.dht = start_dht("covey", initial_peers)
        options = {"optimizer": adam, "batch_size_per_step": BATCH_SIZE, "matchmaking_time": 120, **MODES[mode]()}
        self.opt = covey.Optimizer(dht=self.dht, run_id="memory", model=self.model, **options)
        return addresses_of(self.dht)

    def catch_up(self):
        self.opt.load_state_from_peers()
        return self.opt.fingerprint

    def train(self, epochs):
        while self.opt.local_progress.epoch + self.opt.local_progress.has_offered < epochs:
            if not self.opt.reuse_grad_buffers:
                self.opt.zero_grad()
            self._backward()
            self.opt.step(batch_size=BATCH_SIZE)
        self.opt.wait_for_delayed_updates()
        return self.opt.fingerprint, len(self.opt.last_round)

    def save(self):
        with tempfile.TemporaryDirectory() as folder:
            self.opt.save_checkpoint(Path(folder, "checkpoint"))

    def device_bytes(self):
        torch.accelerator.synchronize()
        return torch.accelerator.memory_allocated()

    def _backward(self):
        self.model(torch.randn(BATCH_SIZE, WIDTH, device=self.device)).sub(1).square().mean().backward()


def anonymous_bytes(process):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024


@contextlib.contextmanager
def polling(look, seconds):
    """Call `look` at once, and then at this interval until the block ends."""

    def poll():
        look()
        while not is_over.wait(seconds):
            look()

    is_over = threading.Event()
    (poller := threading.Thread(target=poll)).start()
    try:
        yield
    finally:
        is_over.set()
        poller.join()


class Gauge:
    """The most that some processes have held, beyond what they did at first, for each parameter."""

    def __init__(self, processes, parameters):
        self.peaks, self.seconds, self._parameters = {}, {}, parameters
        self._before = {process: anonymous_bytes(process) for process in processes}

    @contextlib.contextmanager
    def __call__(self, name, processes):
        def look():
            most = max(anonymous_bytes(process) - self._before[process] for process in processes)
            self.peaks[name] = max(self.peaks.get(name, 0), most / self._parameters)

        started = time.perf_counter()
        with polling(look, 0.002):
            yield
        self.seconds[name] = time.perf_counter() - started


@contextlib.contextmanager
def workers(count, layers, device="cpu"):
    # The stand-in's memory is the host's, so what it frees must go back to the system.
    env = {} if device == "cpu" else {"MALLOC_MMAP_THRESHOLD_": "131072"}
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child("-m", "benchmarks.memory", "--worker", env=env)) for _ in range(count)]
        call_all(children, "warm_up", device=device)
        yield children, Gauge(children, layers * WIDTH**2)


def measure_plain(layers):
    with workers(1, layers) as (alone, gauge), gauge("training", alone):
        call_all(alone, "build", layers=layers)
        call_all(alone, "train_plainly")
    return gauge


def train(peers, mode, layers):
    call_all(peers, "build", layers=layers)
    addresses = peers[0].call("join", mode=mode)
    peers[1].call("join", mode=mode, initial_peers=addresses)
    peers[1].call("catch_up")
    (fingerprint, members), other = call_all(peers, "train", epochs=3)
    assert [fingerprint, members] == other, "the peers differ"
    assert members == 2, "they did not train together"
    return addresses, fingerprint


def measure_apart(mode, layers):
    """Return the bytes for each parameter on the stand-in accelerator and on the host, between two epochs."""
    with workers(2, layers, standin.NAME) as (peers, _):
        before = anonymous_bytes(peers[0])
        train(peers, mode, layers)
        device = peers[0].call("device_bytes")
        return [nbytes / (layers * WIDTH**2) for nbytes in (device, anonymous_bytes(peers[0]) - before - device)]


def measure(mode, layers):
    with workers(3, layers) as ((*peers, joiner), gauge):
        with gauge("training", peers):
            addresses, fingerprint = train(peers, mode, layers)
        with gauge("saving", peers[:1]):
            peers[0].call("save")
        joiner.call("build", layers=layers)
        with gauge("donating", peers), gauge("joining", [joiner]):
            joiner.call("join", mode=mode, initial_peers=addresses)
            assert joiner.call("catch_up") == fingerprint, "the joiner has other weights"
    return gauge


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=67, help="of parameters")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--standin", action="store_true", help="tell a device's memory from the host's")
    arguments = parser.parse_args()
    layers = round(arguments.millions * 1e6 / WIDTH**2)
    if arguments.standin:
        for mode in arguments.modes:
            print("  {:15}  device {:4.1f}  host {:4.1f}".format(mode, *measure_apart(mode, layers)), flush=True)
        return
    print(f"{layers * WIDTH**2:,} parameters; plain training takes {measure_plain(layers).peaks['training']:.1f} bytes")
    for mode in arguments.modes:
        gauge = measure(mode, layers)
        phases = (f"{name} {peak:4.1f} ({gauge.seconds[name]:.1f} s)" for name, peak in gauge.peaks.items())
        print(f"  {mode:15}", *phases, sep="  ", flush=True)


if __name__ == "__main__":
    serve(Worker()) if "--worker" in sys.argv else main()
