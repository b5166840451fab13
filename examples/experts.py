"""Train a classifier whose experts are on two servers. One is killed on the way, and learning goes on.

apt install dataset-fashion-mnist
python examples/experts.py
"""

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import torch
from mnist import read
from torch import nn

import covey

WIDTH, GRID = 64, (2, 4)


@contextlib.contextmanager
def server(row, dht):
    """On another machine, this would be the same command with that machine's addresses."""
    words = ["--num_experts", GRID[1], "--expert_pattern", f"ffn.{row}.[0:{GRID[1]}]", "--hidden_dim", WIDTH]
    words += ["--initial_peers", dht.get_visible_maddrs()[0], "--host_maddrs", "127.0.0.1:0"]
    command = [sys.executable, "-m", "covey", "server", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        try:
            yield process
        finally:
            process.terminate()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--kill_at", type=int, default=50, metavar="STEP")
arguments = parser.parse_args()

torch.set_num_threads(1)  # The trainer and the servers share this machine.
torch.manual_seed(0)
(images, labels), (test_images, test_labels) = read(arguments.data, "train", None), read(arguments.data, "t10k", 2000)

with covey.DHT(start=True) as dht, server(0, dht) as first, server(1, dht) as second:
    for process in (first, second):
        print(process.stdout.readline().decode().partition(". To")[0])
    experts = covey.RemoteMixtureOfExperts(in_features=WIDTH, grid_size=GRID, dht=dht, uid_prefix="ffn.", k_best=2)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, WIDTH), nn.ReLU(), experts, nn.Linear(WIDTH, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)  # The servers step the experts.

    for step in range(1, arguments.steps + 1):
        batch = torch.randint(len(images), (128,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        if step % 50 == 0 or step in (arguments.kill_at, arguments.steps):
            with torch.no_grad():
                accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
            print(f"step {step}  accuracy {accuracy:.3f}", flush=True)
        if step == arguments.kill_at:
            first.kill()
            print("Killed the first server")
