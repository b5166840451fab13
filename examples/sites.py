"""Clusters and single machines in one run. Start a lone peer, and then, in other terminals, the sites that it suggests.

python examples/sites.py

The lone peer repeats each epoch in plain torch, on all the batches that were counted, and prints how far apart the
results are. Kill a site's rank, and torchrun restarts the site, which then joins again.
"""

import argparse
import contextlib
import copy
import os
import shlex
import sys
import zlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import covey
from covey import cluster

BATCH_SIZE, RATE = 32, 0.1


def samples(peer, epoch, start, stop):
    """Anyone can work out which samples a peer has taken in an epoch."""
    blocks = [
        torch.randn(BATCH_SIZE, 2, generator=torch.Generator().manual_seed(zlib.crc32(f"{peer} {epoch} {n}".encode())))
        for n in range(start, stop, BATCH_SIZE)
    ]
    return torch.cat(blocks)


def loss_of(model, inputs):
    inputs = inputs.to(next(model.parameters()).device)
    return nn.functional.mse_loss(model(inputs), inputs.sin().prod(dim=1, keepdim=True))


def distance_from_one_process(before, after, epoch, counts):
    before.zero_grad()
    loss_of(before, torch.cat([samples(peer, epoch, 0, count) for peer, count in counts.items()])).backward()
    pairs = zip(before.parameters(), after.parameters(), strict=True)
    return max((old - RATE * old.grad - new).abs().max().item() for old, new in pairs)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--site", choices=["ddp", "fsdp"], help="how this job's ranks share the model")
parser.add_argument("--join", nargs="+", default=[], metavar="ADDRESS")
parser.add_argument("--samples", type=int, default=16384, help="in an epoch")
arguments = parser.parse_args()

torch.set_num_threads(1)  # The peers share this machine.
model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
rank = cluster.get_rank()
if arguments.site:
    model.to(cluster.set_local_device())
    cluster.init_process_group()
    model = fully_shard(model) if arguments.site == "fsdp" else nn.parallel.DistributedDataParallel(model)

# Only a site's first rank talks to the swarm. Across machines, --join the invitation that `covey dht` prints.
dht = covey.DHT(arguments.join, start=True) if rank == 0 else None
opt = covey.Optimizer(
    dht=dht,
    run_id="sites",
    model=model,
    optimizer=lambda parameters: torch.optim.SGD(parameters, RATE),
    batch_size_per_step=BATCH_SIZE,  # Of one rank.
    target_batch_size=arguments.samples,
    process_group=dist.group.WORLD if arguments.site else None,
)
if not arguments.site:
    command = f"covey run --standalone --nproc_per_node 2 --max_restarts 9 {shlex.quote(sys.argv[0])}"
    print(f"To add a site: {command} --site ddp (or fsdp) --join {dht.get_visible_maddrs()[0]}", flush=True)
elif rank == 0:
    print(f"The site has started. To interrupt it: kill -9 {os.getpid()}", flush=True)

with opt, contextlib.suppress(KeyboardInterrupt):
    while True:
        epoch, start = opt.local_epoch, opt.local_progress.samples_accumulated + rank * BATCH_SIZE
        before = None if arguments.site else copy.deepcopy(model)
        opt.zero_grad()
        loss = loss_of(model, samples(opt.peer_id, epoch, start, start + BATCH_SIZE))
        loss.backward()
        opt.step()
        if before and opt.local_epoch == epoch + 1 and opt.peer_id in opt.last_round:
            distance = distance_from_one_process(before, model, epoch, opt.last_round)
            progress = f"epoch {epoch}  loss {loss.item():.4f}  peers {len(opt.last_round)}"
            print(f"{progress}  from one process {distance:.0e}", flush=True)
