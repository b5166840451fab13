"""Takes rollouts for a trainer, and plays its part in the run while it waits for them."""

import functools
import logging
import time

from covey.errors import ProtocolError
from covey.follow.inbox import Inbox
from covey.follow.queue import Rollout, Turn, data_of
from covey.follow.rollouts import Item
from covey.net import PeerID
from covey.optim.peer import Peer

logger = logging.getLogger(__name__)

_TURN_SECONDS, _WARNING_SECONDS = 0.25, 60.0


class Intake:
    """It gives `count` items at a time, one for each rank of a site."""

    def __init__(self, peer: Peer, count: int, max_age: int, capacity: int) -> None:
        self._peer, self._service, self._count = peer, peer.service, count
        self.inbox = peer.service.call(lambda: Inbox.start(peer.service, max_age, capacity))
        self._held: list[tuple[Item, Rollout]] = []
        self._started, self._warn_after = 0.0, _WARNING_SECONDS
        peer.notice_loading()

    def turn(self, deadline: float, *, is_first: bool) -> Turn:
        """A short part of one wait. Between two, the Optimizer runs its callbacks, and may leave."""
        peer, counts = self._peer, self.inbox.counts
        if is_first:
            self._started, self._warn_after = time.monotonic(), _WARNING_SECONDS
            peer.notice_loading()  # Workers need those weights to make the first item.
        if not is_first or self._should_idle():
            peer.idle()
        if not peer.goes_on:
            return Turn([], counts)
        self._fill(min(deadline, time.monotonic() + min(_TURN_SECONDS, self._service.membership.heartbeat_seconds)))
        is_full, is_late = len(self._held) == self._count, time.monotonic() >= deadline
        if is_full or is_late:
            peer.stop_idling(has_batch=is_full)
        fresh = [(item, rollout) for item, rollout in self._held if self.inbox.is_fresh(item)]
        if dropped := len(self._held) - len(fresh):  # The run has gone on since.
            self._service.call(lambda: self.inbox.count_stale(dropped))
        if len(fresh) < self._count or not peer.goes_on:
            self._held = fresh
            self._warn_if_alone()
            return Turn([], counts, is_late)
        self._held, counts.taken = [], counts.taken + self._count
        return Turn([rollout for _, rollout in fresh], counts)

    def _should_idle(self) -> bool:
        """While an item is on its way, the others rightly count on our next batch."""
        return self._peer.needs_a_call() or (self.inbox.is_empty and not self._service.membership.status.is_idle)

    def _fill(self, deadline: float) -> None:
        while len(self._held) < self._count:
            take = functools.partial(self.inbox.take, max(deadline - time.monotonic(), 0), self._should_idle)
            with self._service.log.vitals.blocked():
                found = self._service.call(take)
            if not found:
                return
            self._open(*found)

    def _open(self, item: Item, worker: PeerID) -> None:
        try:
            self._held.append((item, Rollout(data_of(item, self._service.limits), item.epoch, worker)))
        except ProtocolError as error:
            self.inbox.counts.malformed += 1
            logger.warning("Dropped a rollout of worker %s: %s", worker, error)

    def _warn_if_alone(self) -> None:
        if time.monotonic() - self._started > self._warn_after and not self.inbox.report().workers:
            self._warn_after *= 10
            logger.warning("This trainer waits for rollouts, and no worker has put any")
