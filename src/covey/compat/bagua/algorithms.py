"""The `...Impl` classes of Bagua's algorithms, with its arguments, for programs that construct or extend them."""

from typing import Any

from covey import cluster
from covey.cluster.algorithms.async_model_average import AsyncModelAverage
from covey.cluster.algorithms.decentralized import Decentralized
from covey.cluster.algorithms.low_precision_decentralized import LowPrecisionDecentralized
from covey.cluster.algorithms.q_adam import QAdam
from covey.compat.bagua.bucket import BaguaBucket
from covey.compat.bagua.extension import AlgorithmImpl


class GradientAllReduceAlgorithmImpl(AlgorithmImpl):
    def __init__(self, process_group: cluster.ProcessGroup, hierarchical: bool = False, average: bool = True) -> None:
        super().__init__(process_group)
        self.hierarchical, self.average = hierarchical, average

    def init_operations(self, bagua_ddp: Any, bucket: BaguaBucket) -> None:
        bucket.clear_ops().append_centralized_synchronous_op(self.hierarchical, self.average)


class ByteGradAlgorithmImpl(AlgorithmImpl):
    def __init__(self, process_group: cluster.ProcessGroup, hierarchical: bool = True, average: bool = True) -> None:
        super().__init__(process_group)
        self.hierarchical, self.average = hierarchical, average

    def init_operations(self, bagua_ddp: Any, bucket: BaguaBucket) -> None:
        bucket.clear_ops().append_centralized_synchronous_op(self.hierarchical, self.average, compression="MinMaxUInt8")


class DecentralizedAlgorithmImpl(Decentralized):
    def __init__(self, process_group: cluster.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        super().__init__(process_group, cluster.DecentralizedAlgorithm(*args, **kwargs))


class LowPrecisionDecentralizedAlgorithmImpl(LowPrecisionDecentralized):
    def __init__(self, process_group: cluster.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        settings = cluster.LowPrecisionDecentralizedAlgorithm(*args, **kwargs)
        super().__init__(process_group, settings.hierarchical, settings.communication_interval)


class QAdamAlgorithmImpl(QAdam):
    def __init__(self, process_group: cluster.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        settings = cluster.QAdamAlgorithm(*args, **kwargs)
        super().__init__(process_group, settings.q_adam_optimizer, settings.hierarchical)


class AsyncModelAverageAlgorithmImpl(AsyncModelAverage):
    def __init__(self, process_group: cluster.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        super().__init__(process_group, cluster.AsyncModelAverageAlgorithm(*args, **kwargs))
