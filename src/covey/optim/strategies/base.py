"""The interface of a strategy."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence

import torch

from covey.compression import CompressionBase
from covey.optim.replica import Replica


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The tensors of one round, which replaces them with their weighted mean. A failed round leaves them alone."""

    tensors: Mapping[str, torch.Tensor]
    codec: CompressionBase | None = None  # By default, the one that the Optimizer was given.
    gather: bool = False  # Leave the tensors as they are, and hand every member's exact values to `update`.


@dataclasses.dataclass(frozen=True)
class Result:
    """What a finished round tells a strategy, beyond the means in its exchange."""

    is_ours: bool  # It includes our last contribution. It does not if we are catching up on a round that we missed.
    shares: Sequence[float]  # Each member's part of the samples.
    gathered: Sequence[torch.Tensor] = ()  # Each member's tensors, flattened and joined, on the CPU.


class Strategy(abc.ABC):
    """A training method. The Optimizer finds the peers, runs the rounds, and deals with faults and checkpoints.

    One rule keeps peers identical: `update` must change the shared weights and `shared_state` by the round's
    result alone. The Optimizer works on a shallow copy of its strategy, so create all state in `start`.
    """

    takes_local_steps: bool = False  # The optimizer steps after every batch, in place of accumulating gradients.
    inner_steps: int | None = None  # An epoch is this many steps for each peer, in place of `target_batch_size`.
    rounds_per_epoch: int = 1
    overlaps: bool = False  # Training goes on during a round, and `update` comes at a later step.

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
        """Peers compare this, as it is before `start`."""
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({settings})"
