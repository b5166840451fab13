"""What the ranks exchange, and when."""

from covey.cluster.algorithms.async_model_average import AsyncModelAverageAlgorithm
from covey.cluster.algorithms.base import Algorithm, AlgorithmImpl, GlobalAlgorithmRegistry
from covey.cluster.algorithms.bytegrad import ByteGradAlgorithm
from covey.cluster.algorithms.decentralized import DecentralizedAlgorithm
from covey.cluster.algorithms.gradient_allreduce import GradientAllReduceAlgorithm
from covey.cluster.algorithms.low_precision_decentralized import LowPrecisionDecentralizedAlgorithm
from covey.cluster.algorithms.q_adam import QAdamAlgorithm, QAdamOptimizer

__all__ = [
    "Algorithm",
    "AlgorithmImpl",
    "AsyncModelAverageAlgorithm",
    "ByteGradAlgorithm",
    "DecentralizedAlgorithm",
    "GlobalAlgorithmRegistry",
    "GradientAllReduceAlgorithm",
    "LowPrecisionDecentralizedAlgorithm",
    "QAdamAlgorithm",
    "QAdamOptimizer",
]

GlobalAlgorithmRegistry.register("gradient_allreduce", GradientAllReduceAlgorithm)
GlobalAlgorithmRegistry.register("bytegrad", ByteGradAlgorithm)
GlobalAlgorithmRegistry.register("decentralized", DecentralizedAlgorithm)
GlobalAlgorithmRegistry.register("low_precision_decentralized", LowPrecisionDecentralizedAlgorithm)
GlobalAlgorithmRegistry.register("qadam", QAdamAlgorithm)
GlobalAlgorithmRegistry.register("async", AsyncModelAverageAlgorithm)
