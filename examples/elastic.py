"""A cluster job that survives the loss of a worker: all restart, and resume from the last checkpoint.

covey run --nproc_per_node 2 --max_restarts 3 examples/elastic.py --lose_worker_at 25
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from torch import nn

from covey import cluster

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--checkpoint", type=Path, default=Path("elastic.pt"), help="on storage that outlives rank 0's node"
)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--lose_worker_at", type=int, metavar="STEP", help="kill the last rank there, once")
arguments = parser.parse_args()

cluster.init_process_group()
rank, ranks = cluster.get_rank(), cluster.get_world_size()
device = cluster.set_local_device()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

# Only rank 0 reads the file. Wrapping gives the others its weights and its optimizer's state.
first_step = 0
if rank == 0 and arguments.checkpoint.exists():
    saved = torch.load(arguments.checkpoint, map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"]
    print(f"resumed at step {first_step} on {ranks} ranks")
first_step = cluster.broadcast_object(first_step)
model = cluster.DistributedDataParallel(model, optimizers=[optimizer])

for step in range(first_step, arguments.steps):
    if step == arguments.lose_worker_at and rank == ranks - 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    inputs = torch.randn(96, 8, generator=torch.Generator().manual_seed(step))[rank::ranks].to(device)
    loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    if rank == 0 and (step + 1) % 10 == 0:
        draft = arguments.checkpoint.with_suffix(".draft")
        torch.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}, draft)
        draft.replace(arguments.checkpoint)  # A kill during the save leaves the last one whole.
        print(f"step {step + 1} loss {loss.item():.6f}")
