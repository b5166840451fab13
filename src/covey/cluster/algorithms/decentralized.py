"""Decentralized SGD (Lian et al., 2017): x ← mean(x) - η ∇f(x), with the mean taken while the gradient is computed."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch

from covey.cluster.algorithms.base import Algorithm, AlgorithmImpl, EngineView
from covey.cluster.buckets.bucket import Bucket, BucketTensor
from covey.cluster.comm.groups import ProcessGroup
from covey.cluster.comm.teams import Teams
from covey.tensors.devices import is_accelerator
from covey.utils.checks import check_count


@dataclasses.dataclass
class DecentralizedAlgorithm(Algorithm):
    """Averages the weights during the forward and backward passes. Each rank then steps on its own gradient.

    On an accelerator, the exchange overlaps only the backward pass.

    Attributes:
        hierarchical: Whether each node first averages exactly, so that only one of its ranks talks to other nodes.
        peer_selection_mode: `"all"` averages all ranks. `"shift_one"` pairs the lower half of the ranks with the upper
            half in rotation; if their number is odd, one sits out.
        communication_interval: Weights are exchanged, and buffers shared, once in this many steps, starting with the
            first.
    """

    hierarchical: bool = True
    peer_selection_mode: str = "all"
    communication_interval: int = 1

    def __post_init__(self) -> None:
        check_count("communication_interval", self.communication_interval)
        if self.peer_selection_mode not in ("all", "shift_one"):
            raise ValueError(f"peer_selection_mode must be 'all' or 'shift_one', not {self.peer_selection_mode!r}")

    def reify(self, process_group: ProcessGroup) -> AlgorithmImpl:
        return Decentralized(process_group, self)


class Periodic(AlgorithmImpl):
    """Exchanges its buckets during the forward and backward passes of every `interval`-th step.

    An accelerator starts with the backward pass. One rank may make a forward pass alone, and a collective that it
    launched then would be out of order with the program's next one.
    """

    def __init__(self, group: ProcessGroup, hierarchical: bool, interval: int) -> None:
        super().__init__(group)
        self.hierarchical, self._interval = hierarchical, interval
        self._unstarted: list[Bucket] = []

    def after_backward(self, engine: EngineView, has_exchanged: bool) -> None:
        """Called at the end of every step."""

    def init_forward_pre_hook(self, engine: EngineView) -> Callable[[Any], None]:
        def open_step(inputs: Any) -> None:
            self._unstarted = list(engine.buckets) if engine.steps % self._interval == 0 else []
            if not is_accelerator(engine.device):
                self._start()

        return open_step

    def init_backward_hook(self, engine: EngineView) -> Callable[[str, torch.Tensor], None]:
        return lambda name, parameter: self._start()

    def init_post_backward_hook(self, engine: EngineView) -> Callable[[], None]:
        def finish() -> None:
            if has_exchanged := engine.steps % self._interval == 0:
                engine.wait()
                engine.share_buffers()
            self.after_backward(engine, has_exchanged)

        return finish

    def _start(self) -> None:
        buckets, self._unstarted = self._unstarted, []
        for bucket in buckets:
            for member in bucket.tensors:
                member.mark_ready()


class Decentralized(Periodic):
    def __init__(self, group: ProcessGroup, settings: DecentralizedAlgorithm) -> None:
        super().__init__(group, settings.hierarchical, settings.communication_interval)
        self._is_pairwise = settings.peer_selection_mode == "shift_one"

    def init_tensors(self, engine: EngineView) -> list[BucketTensor]:
        """They have no setter, so their buckets average copies, and the model has the mean only after backward."""
        return [BucketTensor(name, parameter) for name, parameter in engine.parameters.items()]

    def init_operations(self, engine: EngineView, bucket: Bucket) -> None:
        if not self._is_pairwise:
            bucket.append_centralized_synchronous_op(self.hierarchical)
            return
        teams, exchanges = Teams.of(self.process_group, self.hierarchical), itertools.count()

        def average_with_partner(name: str) -> None:
            average_in_pairs(teams, bucket.flattened_tensor(), next(exchanges))

        bucket.append_python_op(average_with_partner)


def average_in_pairs(teams: Teams, weights: torch.Tensor, exchanges: int) -> None:
    """Collective. The number of earlier `exchanges` chooses the partner."""
    speakers, sizes = teams.speakers, teams.sizes
    partner = partner_of(speakers.rank(), len(sizes), exchanges)
    with teams.as_one(weights):
        if speakers.is_member and partner < len(sizes):
            theirs = torch.empty_like(weights)
            speakers.swap(weights, {partner: theirs})
            ours, others = sizes[speakers.rank()], sizes[partner]
            weights.mul_(ours / (ours + others)).add_(theirs.mul_(others / (ours + others)))
        elif speakers.is_member:
            speakers.swap(weights, {})


def partner_of(rank: int, ranks: int, exchanges: int) -> int:
    """The lower half meets the upper half in rotation. Of an odd number, one gets `ranks`, and sits this turn out."""
    half = (ranks + 1) // 2
    return half + (rank + exchanges) % half if rank < half else (rank - half - exchanges) % half
