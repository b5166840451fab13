"""Difference compression on a ring (Tang et al., 2018).

Each rank has its published weights w, and exact copies L and R of its neighbours'. After the optimizer has made x, it
publishes d = x + L/3 + R/3 - 5w/3 in 8 bits, and sets x = w = w + d. The neighbours need d only at their next
publication, so it travels during the passes before that.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from covey.cluster.algorithms.base import Algorithm, AlgorithmImpl, EngineView
from covey.cluster.algorithms.decentralized import Periodic
from covey.cluster.buckets.bucket import Bucket, BucketTensor
from covey.cluster.buckets.flat import Flat, flats_of
from covey.cluster.comm.communicator import Communicator
from covey.cluster.comm.groups import ProcessGroup
from covey.cluster.comm.overflow import overflow_together
from covey.cluster.comm.teams import Teams
from covey.cluster.replicas import parameters_of
from covey.compression import MinMax8BitQuantization
from covey.utils.checks import check_count

_CODEC = MinMax8BitQuantization()
_PART_BYTES = 4 << 20  # Larger temporaries cost more in page faults than in arithmetic.


@dataclasses.dataclass
class LowPrecisionDecentralizedAlgorithm(Algorithm):
    """Mixes each rank's weights with those of its two neighbours on a ring, and sends only the changes, in 8 bits.

    Each rank holds its published weights w, and exact copies L and R of its neighbours'. After the optimizer has made
    x, the rank publishes `x + L/3 + R/3 - 5w/3` in 8 bits and adds that to w, which becomes its weights. The message
    travels during the next passes. If a neighbouring node has fewer ranks than this one, its third shrinks in
    proportion. Every parameter's optimizer must be among the wrapper's `optimizers`.

    Attributes:
        hierarchical: Whether each node first averages exactly, and takes one place on the ring.
        communication_interval: Changes are exchanged, and buffers shared, once in this many steps, starting with the
            first.
    """

    hierarchical: bool = True
    communication_interval: int = 1

    def __post_init__(self) -> None:
        check_count("communication_interval", self.communication_interval)

    def reify(self, process_group: ProcessGroup) -> AlgorithmImpl:
        return LowPrecisionDecentralized(process_group, self.hierarchical, self.communication_interval)


class RingPlace:
    """One rank's w, L and R, for a part of the weights."""

    def __init__(self, weights: torch.Tensor, ring: Communicator, sizes: Sequence[int]) -> None:
        self.published, self._ring, own = weights.clone(), ring, sizes[ring.rank()]
        self._pulls: dict[int, float] = {}
        for peer in ((ring.rank() + side) % len(sizes) for side in (-1, 1)):
            # A third between equal nodes. Otherwise this is what keeps the mean over all ranks.
            self._pulls[peer] = self._pulls.get(peer, 0) + min(own, sizes[peer]) / (3 * own)
        self.copies = {peer: weights.clone() for peer in self._pulls}
        self._wide = torch.promote_types(weights.dtype, torch.float32)
        self.message = _CODEC.encode(torch.zeros_like(weights, dtype=self._wide))
        self._is_delivered = True

    def publish(self, weights: torch.Tensor) -> None:
        if not self._is_delivered:  # The rank keeps its progress for the next time.
            return
        self._is_delivered = False
        difference = weights.to(self._wide).sub_(self.published, alpha=1 + sum(self._pulls.values()))
        for peer, pull in self._pulls.items():
            difference.add_(self.copies[peer], alpha=pull)
        self.message.copy_(_CODEC.encode(difference))
        weights.copy_(self._add(self.published, self.message))

    def deliver(self, message: torch.Tensor) -> None:
        received = {peer: torch.empty_like(message) for peer in self.copies}
        self._ring.swap(message, received)
        for peer, theirs in received.items():
            self._add(self.copies[peer], theirs)
        message.zero_()  # That decodes to no change, in case the next optimizer step is skipped.
        self._is_delivered = True

    def _add(self, weights: torch.Tensor, message: torch.Tensor) -> torch.Tensor:
        return weights.add_(_CODEC.decode(message, len(weights), self._wide))


class LowPrecisionDecentralized(Periodic):
    def check(self, engine: EngineView) -> None:
        if not engine.options.init_sync:
            raise ValueError("low_precision_decentralized needs init_sync: neighbours must start from equal weights")
        optimized = {id(parameter) for optimizer in engine.optimizers for parameter in parameters_of(optimizer)}
        for name, parameter in engine.parameters.items():
            if id(parameter) not in optimized:
                raise ValueError(f"low_precision_decentralized needs the optimizer of {name} among its optimizers")
            if parameter.is_complex():
                raise ValueError(f"low_precision_decentralized cannot compress {name}, a complex parameter")

    def init_tensors(self, engine: EngineView) -> list[BucketTensor]:
        self._teams = Teams.of(self.process_group, self.hierarchical)
        ring, sizes = self._teams.speakers, self._teams.sizes
        self._flats: list[Flat] = list(flats_of(engine.parameters.values(), _PART_BYTES))
        is_on_ring = ring.is_member and len(sizes) > 1
        self.places = [RingPlace(flat.read(), ring, sizes) for flat in self._flats] if is_on_ring else []
        self._is_due = False
        self._stepped: set[int] = set()
        return [BucketTensor(f"changes of part {number}", place.message) for number, place in enumerate(self.places)]

    def tensors_to_buckets(self, tensors: Sequence[Sequence[BucketTensor]], do_flatten: bool) -> list[Bucket]:
        return [Bucket([member], member.name) for group in tensors for member in group]

    def init_operations(self, engine: EngineView, bucket: Bucket) -> None:
        place = next(place for place in self.places if place.message is bucket.tensors[0].tensor)

        def swap_with_neighbours(name: str) -> None:
            place.deliver(bucket.flattened_tensor())

        bucket.append_python_op(swap_with_neighbours)

    def after_backward(self, engine: EngineView, has_exchanged: bool) -> None:
        self._is_due |= has_exchanged  # It stays due over skipped steps.
        if self._is_due and self._teams.own:  # The node meets after the optimizer's step, so all or none must take it.
            overflow_together(self._teams.own, engine.parameters.values(), engine.device)

    def init_post_optimizer_step_hook(self, engine: EngineView) -> Callable[[torch.optim.Optimizer], None]:
        def publish(optimizer: torch.optim.Optimizer) -> None:
            self._stepped.add(id(optimizer))
            if self._is_due and len(self._stepped) == len(engine.optimizers):
                self._is_due = False
                self._publish()
            if len(self._stepped) == len(engine.optimizers):
                self._stepped.clear()

        return publish

    def _publish(self) -> None:
        for number, flat in enumerate(self._flats):
            with self._teams.as_one(weights := flat.read()):
                if self.places:
                    self.places[number].publish(weights)
            flat.write()
