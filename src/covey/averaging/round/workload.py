"""What a round needs to know about the data that it carries. `averaging/tensors` provides it for torch."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from covey.averaging.round.group import Group, Seat
from covey.averaging.round.messages import View

NO_BYTES = memoryview(b"")

Screen = Callable[[Sequence[bytes]], Sequence[bool]]
"""Says from the contributors' claims whose input counts. Each chunk's owner asks it, so it may depend on no more."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A round's result: the published bytes of every chunk, and whose inputs they hold."""

    group: Group
    view: View
    weights: tuple[float, ...]  # One for each member of the view. It is zero if the screen has left that one out.
    chunks: Sequence[memoryview]  # An auxiliary member has none.
    claims: tuple[bytes, ...] = ()  # One for each contributor, if the round has a screen.

    @property
    def seats(self) -> list[Seat]:
        return [self.group.seats[position] for position in self.view]

    @property
    def contributions(self) -> list[tuple[Seat, float]]:
        """The members that are not auxiliaries, with their weights."""
        return [(seat, weight) for seat, weight in zip(self.seats, self.weights, strict=True) if not seat.auxiliary]


class Workload(Protocol):
    """The data of one round, cut into chunks that are the same for every member."""

    @property
    def costs(self) -> Sequence[int]:
        """The bytes of each chunk on the wire, as far as they are known in advance. There is at least one."""

    @property
    def is_quick(self) -> bool:
        """Whether `read`, `reduce` and `stage` are cheap enough to run on the loop."""

    @property
    def drafted(self) -> int:
        """How many of the first chunks can be read already, while the input is still being computed."""

    def allocate(self, nbytes: int) -> memoryview: ...

    def read(self, chunk: int, weight: float) -> memoryview:
        """Encode our input. Raising takes us out of the round."""

    def outgoing(self, chunk: int, data: memoryview) -> memoryview:
        """On the loop: the bytes that are to travel for an input or a published chunk."""

    def incoming(self, chunk: int, data: memoryview) -> memoryview:
        """On the loop: undo `outgoing`, if the sender has used it. A `ProtocolError` drops that sender."""

    def reduce(self, chunk: int, inputs: Sequence[memoryview], weights: Sequence[float]) -> memoryview:
        """Combine the contributors' inputs, given in member order, into the bytes to publish."""

    def stage(self, chunk: int, data: memoryview) -> None:
        """Get a published chunk ready while the others travel. It may never be applied, or be applied unstaged."""

    async def apply(self, outcome: Outcome, commit: Callable[[], object]) -> None:
        """Apply all of the result, or raise and change nothing. Call `commit` just before the first change."""

    def release(self) -> None:
        """Drop what was kept for `apply`."""


class Source(Protocol):
    """Where a member's input comes from, and where the result goes."""

    def workload(self, group: Group) -> Workload:
        """Return a new workload for each round."""

    def locked(self) -> AbstractAsyncContextManager[object]:
        """Keep the input still, from the first read until the result is applied."""
