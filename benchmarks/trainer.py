"""A training peer that reports each epoch as a JSON line, and suffers the faults that it is told to."""

import contextlib
import ctypes
import json
import os
import socket
import sys
import threading
import time

import torch

import covey
from benchmarks.process import say

BATCH_SIZE = 16


class Faults:
    def __init__(self, clock_offset):
        self.clock_offset, self.poison, self.is_leaving = clock_offset, False, False
        true_time = time.time
        time.time = lambda: true_time() + self.clock_offset

    def listen(self):
        for line in sys.stdin:
            match json.loads(line):
                case "poison":
                    self.poison = True
                case "reset":
                    reset_connections()
                case ["jump", seconds]:
                    self.clock_offset += seconds
                case "leave":
                    break
        self.is_leaving = True


def reset_connections():
    """Make Linux reset every TCP connection of this process, which connecting to AF_UNSPEC does."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as connection:
                    if connection.family == socket.AF_INET and connection.getpeername():
                        ctypes.CDLL(None).connect(connection.fileno(), bytes(16), 16)


def train(initial_peers, host, clock_offset, batch_seconds, target_batch_size):
    faults = Faults(clock_offset)
    threading.Thread(target=faults.listen, daemon=True).start()
    layers = torch.nn.Linear(256, 1024), torch.nn.BatchNorm1d(1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1)
    model = torch.nn.Sequential(*layers)
    with (
        covey.DHT(initial_peers, host_maddrs=f"{host}:0", start=True) as dht,
        covey.Optimizer(
            dht=dht,
            run_id="faults",
            model=model,
            optimizer=lambda parameters: torch.optim.Adam(parameters, lr=1e-3),
            target_batch_size=target_batch_size,
            batch_size_per_step=BATCH_SIZE,
        ) as optimizer,
    ):
        say({"id": str(optimizer.peer_id), "address": str(dht.get_visible_maddrs()[0])})
        history, computing = optimizer.local_progress.version.history, 0.0
        while not faults.is_leaving:
            start = time.monotonic()
            inputs = torch.randn(BATCH_SIZE, 256)
            loss = (model(inputs) - inputs[:, :1]).square().mean()
            optimizer.zero_grad()
            (loss * (torch.nan if faults.poison else 1)).backward()
            faults.poison = False
            time.sleep(batch_seconds)  # Stands for a GPU's work.
            computing += min(time.monotonic() - start, 2 * batch_seconds)  # A freeze is not work.
            optimizer.step()
            if history != (history := optimizer.local_progress.version.history):
                report = {
                    "epoch": optimizer.local_epoch,
                    "history": history.hex(),
                    "fingerprint": optimizer.fingerprint,
                }
                members = sorted(map(str, optimizer.last_round))
                say({**report, "members": members, "loss": loss.item(), "computing": computing, "at": time.monotonic()})


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
