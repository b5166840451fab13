"""A program in Bagua's usual style. Each rank prints what it was given, and how far it ends from torch's DDP."""

import copy
import json
import sys

import bagua.torch_api as bagua
import torch
from bagua.torch_api.algorithms import gradient_allreduce

bagua.init_process_group()
torch.manual_seed(bagua.get_rank())
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
oracle = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
optimizers = [torch.optim.SGD(trained.parameters(), lr=0.1) for trained in (model, oracle)]
model = model.with_bagua(optimizers[:1], gradient_allreduce.GradientAllReduceAlgorithm())

for inputs in torch.randn(3, 8, 4):
    for trained, optimizer in zip((model, oracle), optimizers, strict=True):
        optimizer.zero_grad()
        trained(inputs).square().mean().backward()
        optimizer.step()

pairs = zip(model.parameters(), oracle.parameters(), strict=True)
report = {
    "error": max((ours - theirs).abs().max().item() for ours, theirs in pairs),
    "arguments": sys.argv[1:],
    "place": [bagua.get_rank(), bagua.env.get_node_rank(), bagua.get_local_rank(), bagua.get_world_size()],
    "buckets": len(model.bagua_buckets),
    "streams": model.bagua_ddp.options.streams,
}
print(json.dumps(report))
bagua.communication.barrier()
torch.distributed.destroy_process_group()
