"""The interface of a strategy."""

import abc
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch

from covey.compression import CompressionBase
from covey.errors import NonFiniteError
from covey.tensors.norms import is_finite, norm_of
from covey.tensors.transfer import copy_all, fetch, scale_and_add


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The tensors of one round, which replaces them with their weighted mean. A failed round leaves them alone."""

    tensors: Mapping[str, torch.Tensor]
    codec: CompressionBase | None = None
    """By default, the one that the Optimizer was given."""
    gather: bool = False
    """Leave the tensors as they are, and hand every member's exact values to `update`."""
    changes_weights: bool = True
    """False if its `update` leaves the shared weights alone, which spares copying and hashing them."""


@dataclasses.dataclass(frozen=True)
class Result:
    """What a finished round tells a strategy, beyond the means in its exchange."""

    is_ours: bool
    """It includes our last contribution. It does not if we are catching up on a round that we missed."""
    shares: Sequence[float]
    """Each member's part of the samples."""
    gathered: Sequence[torch.Tensor] = ()
    """Each member's tensors, flattened and joined, on the CPU."""


class Replica:
    """One peer's copy of the model, as a strategy sees it.

    Tensors go by their parameters' names. Strategies are called without autograd.

    `weights` are what the optimizer steps. Without local steps they are also the `shared_weights`, and `gradients`
    hold this peer's mean gradient of the epoch. With local steps there are no `gradients`, and `shared_weights`
    are a copy on the CPU, in fp32 (fp64 for fp64).
    """

    def __init__(
        self,
        weights: Mapping[str, torch.Tensor],
        shared_weights: Mapping[str, torch.Tensor],
        gradients: Mapping[str, torch.Tensor],
        is_used: Callable[[str], bool],
        step: Callable[[], None],
    ) -> None:
        self.weights, self.shared_weights, self.gradients = weights, shared_weights, gradients
        self._is_used, self._step = is_used, step
        self.distances: dict[str, float] = {}
        """The norm of each displacement that `contribute` has asked for."""

    def step(self) -> None:
        """Step the optimizer on `gradients`, clipped if the user has asked for that."""
        self._step()

    def is_used(self, name: str) -> bool:
        """In an epoch's last `update`: whether any member had a gradient for this parameter."""
        return self._is_used(name)

    def zeros(self) -> dict[str, torch.Tensor]:
        """New tensors like the shared weights."""
        return {name: weight.new_zeros(weight.shape) for name, weight in self.shared_weights.items()}

    def displacement(self, name: str) -> torch.Tensor:
        """The shared weight less the local one, which points uphill like a gradient. It waits for the device."""
        return next(self.displacements([name]))

    def displacements(self, names: Collection[str]) -> Iterator[torch.Tensor]:
        """The `displacement` of each. It waits for the device once for each 32 MB, not for each name."""
        for name, local in zip(names, fetch(self.weights[name] for name in names), strict=True):
            displacement = self.rounded(name) - local.detach().to(self.shared_weights[name])
            self.distances[name] = distance = norm_of([displacement])
            if not (math.isfinite(distance) or is_finite(displacement)):
                raise NonFiniteError(f"parameter {name} holds NaN or infinity after this peer's local steps")
            yield displacement

    def rounded(self, name: str) -> torch.Tensor:
        """The shared weight as the local one would hold it, which is where local steps begin.

        Counting that rounding as progress would undo small outer steps.
        """
        shared = self.shared_weights[name]
        return shared.to(self.weights[name].dtype).to(shared.dtype)

    def restart(self, name: str, displacement: torch.Tensor | None = None) -> None:
        """Set the local weight to the shared one, or so that it has this `displacement`."""
        shared = self.shared_weights[name]
        copy_all([self.weights[name]], [shared if displacement is None else shared - displacement])

    def move(self, name: str, offset: torch.Tensor, *, keep: float = 1.0) -> None:
        """Set the local weight to `keep` times itself plus `offset`, without reading it. It may overwrite `offset`."""
        scale_and_add(self.weights[name], keep, offset)


class Strategy(abc.ABC):
    """A training method. The Optimizer finds the peers, runs the rounds, and deals with faults and checkpoints.

    One rule keeps peers identical: `update` must change the shared weights and `shared_state` by the round's
    result alone. The Optimizer works on a shallow copy of its strategy, so create all state in `start`.
    Peers compare its `repr`, which by default lists its public attributes.
    """

    takes_local_steps: bool = False
    """The optimizer steps after every batch, in place of accumulating gradients."""
    inner_steps: int | None = None
    """An epoch is this many steps for each peer, in place of `target_batch_size`."""
    rounds_per_epoch: int = 1
    overlaps: bool = False
    """Training goes on during a round, and `update` comes at a later step."""

    @abc.abstractmethod
    def start(self, replica: Replica) -> Sequence[Exchange]:
        """Create the state, and return the exchanges, which take turns round by round."""

    @abc.abstractmethod
    def contribute(self, turn: int) -> None:
        """Fill exchange number `turn`. Change nothing else, since the round may fail and be tried again."""

    @abc.abstractmethod
    def update(self, turn: int, result: Result) -> None:
        """Use the result of exchange number `turn`."""

    def shared_state(self) -> Mapping[str, torch.Tensor]:
        """Floating-point tensors that are the same on all peers. Joiners download them, and checkpoints hold them."""
        return {}

    def private_state(self) -> Mapping[str, torch.Tensor]:
        """This peer's own, such as error feedback. Checkpoints hold them, and a download sets them to zero."""
        return {}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({settings})"
