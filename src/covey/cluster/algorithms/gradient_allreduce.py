"""Synchronous data parallelism, as in torch's DistributedDataParallel."""

import dataclasses

from covey.cluster.algorithms.base import Algorithm, AlgorithmImpl, EngineView
from covey.cluster.buckets.bucket import Bucket
from covey.cluster.comm.groups import ProcessGroup
from covey.compression import DeviceCodec


@dataclasses.dataclass
class GradientAllReduceAlgorithm(Algorithm):
    """When backward returns, gradients hold the mean over all ranks, or the sum."""

    hierarchical: bool = False
    average: bool = True

    def reify(self, process_group: ProcessGroup) -> AlgorithmImpl:
        return GradientAllReduce(process_group, self.hierarchical, self.average)


class GradientAllReduce(AlgorithmImpl):
    is_tunable = keeps_ranks_equal = allows_join = True

    def __init__(
        self, group: ProcessGroup, hierarchical: bool, average: bool, codec: DeviceCodec | None = None
    ) -> None:
        super().__init__(group)
        self.hierarchical, self.average, self._codec = hierarchical, average, codec

    def init_operations(self, engine: EngineView, bucket: Bucket) -> None:
        bucket.append_centralized_synchronous_op(self.hierarchical, self.average, compression=self._codec)
