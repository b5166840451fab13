"""Data-parallel training on fixed ranks, with algorithms that send less than torch's DistributedDataParallel."""

from covey.cluster import algorithms, env, functional
from covey.cluster.algorithms import (
    Algorithm,
    AlgorithmImpl,
    AsyncModelAverageAlgorithm,
    ByteGradAlgorithm,
    DecentralizedAlgorithm,
    GlobalAlgorithmRegistry,
    GradientAllReduceAlgorithm,
    LowPrecisionDecentralizedAlgorithm,
    QAdamAlgorithm,
    QAdamOptimizer,
)
from covey.cluster.buckets.bucket import Bucket, BucketTensor
from covey.cluster.checkpoint import load_checkpoint, save_checkpoint
from covey.cluster.collectives import (
    allgather,
    allreduce,
    alltoall,
    alltoall_v,
    barrier,
    broadcast,
    broadcast_object,
    gather,
    reduce,
    reduce_scatter,
    scatter,
)
from covey.cluster.comm.calls import ReduceOp
from covey.cluster.comm.groups import ProcessGroup, from_torch_group, init_process_group, is_initialized, new_group
from covey.cluster.data_parallel import DistributedDataParallel, with_bagua
from covey.cluster.env import get_local_rank, get_local_size, get_node_rank, get_rank, get_world_size, set_local_device
from covey.cluster.functional import all_reduce
from covey.cluster.fusing.optimizer import fuse_optimizer
from covey.cluster.inplace import (
    allgather_inplace,
    allreduce_inplace,
    alltoall_inplace,
    alltoall_v_inplace,
    gather_inplace,
    reduce_inplace,
    reduce_scatter_inplace,
    scatter_inplace,
)
from covey.cluster.moe import MoE, is_moe_param
from covey.cluster.options import Autotune
from covey.cluster.pairs import recv, send
from covey.cluster.sync_batchnorm import SyncBatchNorm

__all__ = [
    "Algorithm",
    "AlgorithmImpl",
    "AsyncModelAverageAlgorithm",
    "Autotune",
    "Bucket",
    "BucketTensor",
    "ByteGradAlgorithm",
    "DecentralizedAlgorithm",
    "DistributedDataParallel",
    "GlobalAlgorithmRegistry",
    "GradientAllReduceAlgorithm",
    "LowPrecisionDecentralizedAlgorithm",
    "MoE",
    "ProcessGroup",
    "QAdamAlgorithm",
    "QAdamOptimizer",
    "ReduceOp",
    "SyncBatchNorm",
    "algorithms",
    "all_reduce",
    "allgather",
    "allgather_inplace",
    "allreduce",
    "allreduce_inplace",
    "alltoall",
    "alltoall_inplace",
    "alltoall_v",
    "alltoall_v_inplace",
    "barrier",
    "broadcast",
    "broadcast_object",
    "env",
    "from_torch_group",
    "functional",
    "fuse_optimizer",
    "gather",
    "gather_inplace",
    "get_local_rank",
    "get_local_size",
    "get_node_rank",
    "get_rank",
    "get_world_size",
    "init_process_group",
    "is_initialized",
    "is_moe_param",
    "load_checkpoint",
    "new_group",
    "recv",
    "reduce",
    "reduce_inplace",
    "reduce_scatter",
    "reduce_scatter_inplace",
    "save_checkpoint",
    "scatter",
    "scatter_inplace",
    "send",
    "set_local_device",
    "with_bagua",
]
