"""covey run --nproc_per_node 3 examples/collectives.py"""

import torch

from covey import cluster

cluster.init_process_group()
rank, ranks = cluster.get_rank(), cluster.get_world_size()


def show(name, value):
    if rank == ranks - 1:
        print(name, value.tolist() if isinstance(value, torch.Tensor) else value)


ours = torch.arange(ranks) + 10 * rank
whole, one = torch.empty_like(ours), torch.empty(1, dtype=torch.int64)

cluster.allreduce(ours, whole, cluster.ReduceOp.SUM)
show("allreduce", whole)
cluster.reduce_scatter(ours, one)
show("reduce_scatter", one)
cluster.allgather(ours[:1], whole)
show("allgather", whole)
cluster.alltoall(ours, whole)
show("alltoall", whole)
cluster.scatter(ours, one, src=0)
show("scatter", one)
show("broadcast_object", cluster.broadcast_object({"from": rank}, src=0))

# All ranks make a subgroup. Its collectives do nothing on the others.
ends = cluster.new_group({0, ranks - 1})
cluster.allreduce_inplace(ours, cluster.ReduceOp.MIN, comm=ends)
show("allreduce_inplace", ours)

weight = torch.tensor(float(rank), requires_grad=True)
cluster.all_reduce(weight.square()).backward()
show("gradient", weight.grad)
