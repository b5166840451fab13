"""Which tensors share a bucket: as the options say, or as autotune finds best."""

import logging
from collections.abc import Sequence

from covey.cluster.algorithms.base import AlgorithmImpl
from covey.cluster.buckets.bucket import Bucket, BucketTensor
from covey.cluster.buckets.flat import split
from covey.cluster.engine.autotune import Autotuner
from covey.cluster.engine.search import Plan
from covey.cluster.options import Options, limits_for

logger = logging.getLogger(__name__)


class Layout:
    def __init__(self, algorithm: AlgorithmImpl, tensors: Sequence[BucketTensor], options: Options) -> None:
        if len({member.name for member in tensors}) < len(tensors):
            raise ValueError(f"{type(algorithm).__name__}.init_tensors gave two tensors the same name")
        self._algorithm, self._tensors, self._options = algorithm, tensors, options
        self.tuner: Autotuner | None = None
        if options.autotune and algorithm.is_tunable and tensors:
            group = algorithm.process_group
            self.tuner = Autotuner(
                options.autotune,
                group.get_global_communicator(),
                tensors[0].tensor.device,
                Plan(options.bucket_limits[-1], algorithm.hierarchical),
                sum(member.tensor.nbytes for member in tensors),
                1 < len(group.nodes) < len(group.ranks),
                lambda bucket_bytes: tuple(map(len, self._split(limits_for(bucket_bytes)))),
            )
        elif options.autotune:
            logger.warning("Autotune leaves %s alone, since it is not tunable", type(algorithm).__name__)

    def make_buckets(self) -> list[Bucket]:
        limits = self._options.bucket_limits
        if self.tuner:
            limits = limits_for(self.tuner.plan.bucket_bytes)
            self._algorithm.hierarchical = self.tuner.plan.hierarchical
        return self._algorithm.tensors_to_buckets(self._split(limits), self._options.flatten)

    def _split(self, limits: Sequence[int]) -> list[list[BucketTensor]]:
        """A tensor whose readiness was not observed goes last, where it holds up no other."""
        places = {name: place for place, name in enumerate(self.tuner.order if self.tuner else ())}
        ordered = sorted(self._tensors, key=lambda member: places.get(member.name, len(places)))
        return list(split(ordered, lambda member: member.tensor, limits))
