"""ByteGrad (Gan et al., 2021): an all-reduce whose scatter and gather both carry one byte a value."""

import dataclasses

from covey.cluster.algorithms.base import Algorithm, AlgorithmImpl
from covey.cluster.algorithms.gradient_allreduce import GradientAllReduce
from covey.cluster.comm.groups import ProcessGroup
from covey.compression import DeviceCodec, MinMax8BitQuantization


@dataclasses.dataclass
class ByteGradAlgorithm(Algorithm):
    """Averages gradients in 8 bits, with the same result on all ranks.

    A bucket is cut into one chunk for each rank. Rank r receives chunk r from the others in 8 bits, averages those with
    its own exact one, and sends the result to everyone in 8 bits. On the CPU a chunk has at most 524,288 values, so a
    larger bucket goes in several pieces. There is no error feedback, so values far below their chunk's largest are
    lost.

    Attributes:
        hierarchical: Whether each node first reduces exactly, so that only one of its ranks talks to other nodes.
        average: Whether to take the mean, or else the sum.
        compression: Any `DeviceCodec`. The default is `MinMax8BitQuantization`.
    """

    hierarchical: bool = True
    average: bool = True
    compression: DeviceCodec = dataclasses.field(default_factory=MinMax8BitQuantization)

    def reify(self, process_group: ProcessGroup) -> AlgorithmImpl:
        return GradientAllReduce(process_group, self.hierarchical, self.average, self.compression)
