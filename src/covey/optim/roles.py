"""What the epoch logic needs from a model, and how it is set up. `trainee` provides the model's side for torch."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from covey.averaging.round.workload import Outcome
from covey.averaging.state.transfer import Snapshot
from covey.averaging.step import Step
from covey.optim.damage import Sketch
from covey.optim.progress import Fault, Stamp
from covey.optim.screening import Measures

DEFAULT_GROUP_SIZE = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpochOptions:
    run_id: str
    max_epochs: int | None = None
    target_batch_size: int | None = None  # An epoch is this many samples,
    inner_steps: int | None = None  # or this many steps for each peer.
    rounds_per_epoch: int = 1
    takes_local_steps: bool = False
    delays_round: bool = False
    delays_update: bool = False
    delays_weights: bool = False
    group_size: int = DEFAULT_GROUP_SIZE
    matchmaking_time: float = 15.0
    averaging_timeout: float
    load_state_timeout: float
    average_state_every: int = 1
    state_bytes: int = 0  # Roughly, to judge whether a download is worth several donors.

    @property
    def overlaps(self) -> bool:
        """Whether the next epoch's batches begin before this one's result is applied."""
        return self.delays_round or self.delays_update


class Trainee(Protocol):
    """Coroutines run on the loop, and plain methods on the trainer's thread. A stamp is the state before a round."""

    def accumulate(self, batch_size: int) -> None:
        """Count a batch: add its gradient to the others, or take a local step."""

    def discard(self) -> None:
        """Forget the accumulated gradients."""

    def set_aside(self) -> None:
        """Make what has been accumulated the basis of the epoch's rounds."""

    def contribute(self, stamp: Stamp) -> Measures:
        """Prepare the round's input, and describe what was set aside. May raise `NonFiniteError`."""

    async def visit(self, buckets: Sequence[str]) -> None:
        """Look for groups in the first bucket from now on, and be seen in all of them."""

    async def exchange(self, step: Step, stamp: Stamp) -> Outcome: ...

    async def adopt(self, outcome: Outcome, stamp: Stamp) -> None:
        """Take the result of a round that we were not in."""

    def update(self, outcome: Outcome, stamp: Stamp, after: Stamp, fault: Fault) -> None:
        """Advance the shared state. With `delays_update` this runs on a worker, and must leave the model alone.

        With a `fault`, the round has left our update out, and what led to that update must go.
        """

    def reject(self, fault: Fault) -> None:
        """The same, after a round that left everyone out."""

    def present(self) -> bool:
        """Bring the model up to the epoch that `update` ended. Return whether the members' weights had differed."""

    def offer_weights(self) -> Sketch: ...

    async def average_weights(self, step: Step) -> Outcome: ...

    def take_weights(self) -> None: ...

    def recover(self) -> bool:
        """Drop whatever local work held NaN or infinity, and return whether the shared weights are sound."""

    def conclude(self) -> bytes:
        """Drop whatever is this peer's alone, and return a hash of the shared state."""

    def restamp(self, stamp: Stamp) -> None: ...

    def save_abandoned(self) -> str | None:
        """Save the shared state, which is about to be given up. Return where, or None if that failed."""

    def snapshot_bytes(self) -> int:
        """Roughly."""

    async def snapshot(self) -> Snapshot | None: ...

    def load(self, snapshot: Snapshot, instead_of: Stamp) -> Stamp | None:
        """Take all of a donor's state if it may replace ours, and return its stamp; or else change nothing."""
