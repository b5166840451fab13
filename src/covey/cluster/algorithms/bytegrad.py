"""ByteGrad (Gan et al., 2021): an all-reduce whose scatter and gather both carry one byte a value."""

import dataclasses

from covey.cluster.algorithms.base import Algorithm, AlgorithmImpl
from covey.cluster.algorithms.gradient_allreduce import GradientAllReduce
from covey.cluster.comm.groups import ProcessGroup
from covey.compression import DeviceCodec, MinMax8BitQuantization


@dataclasses.dataclass
class ByteGradAlgorithm(Algorithm):
    """Gradients are averaged in 8 bits, to the same result on all ranks. There is no error feedback."""

    hierarchical: bool = True
    average: bool = True
    compression: DeviceCodec = dataclasses.field(default_factory=MinMax8BitQuantization)

    def reify(self, process_group: ProcessGroup) -> AlgorithmImpl:
        return GradientAllReduce(process_group, self.hierarchical, self.average, self.compression)
