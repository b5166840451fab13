"""The queue of rollouts, as a trainer's program sees it."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from covey.averaging.state.transfer import Snapshot
from covey.checkpoint.export import snapshot_of, value_of
from covey.errors import LimitError
from covey.follow.rollouts import Item, most_item_bytes
from covey.net import Limits, PeerID
from covey.run.audience import QueueStatus
from covey.run.version import Version
from covey.tensors.nested import find_unplain, tensors_in
from covey.utils.checks import check_amount


class Rollout(NamedTuple):
    """What a worker has put, with the epoch of the weights that made it."""

    data: Any
    epoch: int
    worker: PeerID


class Turn(NamedTuple):
    """The outcome of a part of one wait."""

    rollouts: list[Rollout]  # None yet, or one for each rank of a site.
    counts: QueueStatus
    is_late: bool = False


class RolloutQueue:
    """One trainer's share of the workers' rollouts. `Optimizer.rollouts` makes it.

    Iterating over it yields what `get` returns, until the run ends.
    """

    def __init__(self, take_turn: Callable[[float, bool], Turn | None], rank: int, counts: QueueStatus) -> None:
        """`take_turn(deadline, is_first)` returns None once the run has ended."""
        self._take_turn, self._rank, self._counts = take_turn, rank, counts

    @property
    def taken(self) -> int:
        return self._counts.taken

    @property
    def stale(self) -> int:
        """How many items this trainer has dropped for their age, or for being of weights that the run has given up."""
        return self._counts.stale

    @property
    def malformed(self) -> int:
        """How many it has dropped for being damaged, or too large for it."""
        return self._counts.malformed

    def get(self, timeout: float | None = None) -> Rollout | None:
        """Return the next item, which no other trainer or rank gets; or None if the run has ended.

        While it waits, this peer keeps up with the run, so the model may have a later epoch's weights afterwards. Call
        it on the thread that calls `step`, and in a site on all ranks.

        Raises:
            TimeoutError: None has come within `timeout` seconds.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else check_amount("timeout", timeout))
        is_first = True
        while turn := self._take_turn(deadline, is_first):
            self._counts, is_first = turn.counts, False
            if turn.rollouts:
                return turn.rollouts[self._rank]
            if turn.is_late:
                raise TimeoutError(f"no rollout came within {timeout} s")
        return None

    def __iter__(self) -> Iterator[Rollout]:
        return iter(self.get, None)


def item_of(data: object, version: Version, limits: Limits) -> Item:
    """On a worker. It copies the tensors."""
    if problem := find_unplain(data, "the item"):
        raise TypeError(f"{problem}; a rollout holds tensors, text and numbers, in lists, tuples and dicts")
    most, nbytes = most_item_bytes(limits), sum(tensor.nbytes for tensor in tensors_in(data))
    if nbytes <= most:
        snapshot = snapshot_of(data)
        item = Item(0, version.generation, version.epoch, snapshot.header, list(map(bytes, snapshot.chunks)))
        if (nbytes := item.nbytes) <= most:
            return item
    raise LimitError(f"the item takes {nbytes:,} bytes, and one may have {most:,} (Limits.message_bytes); split it")


def data_of(item: Item, limits: Limits) -> Any:
    """Undo `item_of`, or raise `ProtocolError`."""
    return value_of(Snapshot(item.header, [memoryview(chunk) for chunk in item.chunks], ()), limits.message_bytes)
