"""The queue of rollouts, as a trainer's program sees it."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from covey.averaging.state.transfer import Snapshot
from covey.checkpoint.export import snapshot_of, value_of
from covey.errors import LimitError, ProtocolError
from covey.follow.inbox import Inbox
from covey.follow.rollouts import Item
from covey.net import Limits, PeerID
from covey.run.service import Waiter
from covey.run.version import Version
from covey.tensors.nested import find_unplain, tensors_in
from covey.utils.checks import check_amount

logger = logging.getLogger(__name__)

_TURN_SECONDS, _WARNING_SECONDS = 0.25, 60.0
_ENVELOPE_BYTES = 64 << 10


class Rollout(NamedTuple):
    """What a worker has put, with the epoch of the weights that made it."""

    data: Any
    epoch: int
    worker: PeerID


class RolloutQueue:
    """One trainer's share of the workers' rollouts. `Optimizer.rollouts` makes it.

    Iterating over it yields what `get` returns, until the run ends.
    """

    def __init__(self, service: Waiter, inbox: Inbox, keep_up: Callable[[bool], bool]) -> None:
        """`keep_up(has_waited)` follows the run while the program is here, and returns whether the run goes on."""
        self._service, self._inbox, self._keep_up = service, inbox, keep_up

    @property
    def taken(self) -> int:
        return self._inbox.counts.taken

    @property
    def stale(self) -> int:
        """How many items this trainer has dropped for their age, or for being from before a rollback."""
        return self._inbox.counts.stale

    @property
    def malformed(self) -> int:
        return self._inbox.counts.malformed

    def get(self, timeout: float | None = None) -> Rollout | None:
        """Return the next item, which no other trainer gets; or None if the run has ended.

        While it waits, this peer keeps up with the run, so the model may have a later epoch's weights afterwards.

        Raises:
            TimeoutError: None has come within `timeout` seconds.
        """
        service, started = self._service, self._service.now()
        deadline, warn_at = (
            started + (math.inf if timeout is None else check_amount("timeout", timeout)),
            _WARNING_SECONDS,
        )
        while self._keep_up(service.now() - started >= _TURN_SECONDS):
            turn = min(max(deadline - service.now(), 0), _TURN_SECONDS)
            with service.log.vitals.blocked():
                found = service.call(functools.partial(self._inbox.take, turn))
            if found:
                if rollout := self._opened(*found):
                    return rollout
            elif service.now() >= deadline:
                raise TimeoutError(f"no rollout came within {timeout} s")
            elif service.now() - started > warn_at and not self._inbox.report().workers:
                warn_at *= 10
                logger.warning("This trainer waits for rollouts, and no worker has put any")
        return None

    def __iter__(self) -> Iterator[Rollout]:
        return iter(self.get, None)

    def _opened(self, item: Item, worker: PeerID) -> Rollout | None:
        snapshot = Snapshot(item.header, [memoryview(chunk) for chunk in item.chunks], ())
        try:
            data = value_of(snapshot, self._service.node.host.limits.message_bytes)
        except ProtocolError as error:
            self._inbox.counts.malformed += 1
            logger.warning("Dropped a rollout of worker %s: %s", worker, error)
            return None
        self._inbox.counts.taken += 1
        return Rollout(data, item.epoch, worker)


def item_of(data: object, version: Version, limits: Limits) -> Item:
    """On a worker. It copies the tensors."""
    if problem := find_unplain(data, "the item"):
        raise TypeError(f"{problem}; a rollout holds tensors, text and numbers, in lists, tuples and dicts")
    most, nbytes = limits.message_bytes - _ENVELOPE_BYTES, sum(tensor.nbytes for tensor in tensors_in(data))
    if nbytes <= most:
        snapshot = snapshot_of(data)
        if (nbytes := nbytes + len(snapshot.header) + 8 * len(snapshot.chunks)) <= most:
            return Item(0, version.generation, version.epoch, snapshot.header, list(map(bytes, snapshot.chunks)))
    raise LimitError(f"the item takes {nbytes:,} bytes, and one may have {most:,} (Limits.message_bytes); split it")
