"""Ends a run, with the same state on every peer. No torch here.

A peer that is to end completes its delayed work, and marks its state as final, under a history that is a hash of that
state. Those who hear of it do the same. Final states outrank one another like any others, so the peers whose states
differ download the best one. There is no vote to lose, so it needs no peer in particular to stay alive.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable

from covey.averaging.workload import Outcome
from covey.optim.catching_up import Follower
from covey.optim.closer import Closer
from covey.optim.company import Company
from covey.optim.errand import OnLoop
from covey.optim.progress import Activity, Stamp
from covey.optim.roles import EpochOptions, Trainee

logger = logging.getLogger(__name__)


class Ending:
    """Make it on the loop. `announce` is awaited there with each final stamp that this peer takes."""

    def __init__(
        self,
        company: Company,
        closer: Closer,
        follower: Follower,
        trainee: Trainee,
        options: EpochOptions,
        on_loop: OnLoop,
    ) -> None:
        self.announce: Callable[[Stamp], Awaitable[None]] = lambda _: asyncio.sleep(0)
        self._company, self._closer, self._follower, self._trainee = company, closer, follower, trainee
        self._options, self._on_loop, self._now = options, on_loop, asyncio.get_running_loop().time
        self._ended = self._concluded = -1  # The latest generation that has ended, and that has for this peer.

    def hear(self, generation: int) -> None:
        """That it ends. Any thread may call this."""
        self._ended = max(self._ended, generation)

    @property
    def is_due(self) -> bool:
        stamps, last = self._company.stamps(), self._options.max_epochs
        for stamp in stamps:
            if stamp.is_final or (last is not None and stamp.epoch >= last):
                self.hear(stamp.generation)
        return self._ended >= max(stamp.generation for stamp in stamps)

    @property
    def is_over(self) -> bool:
        return self._concluded >= self._company.stamp.generation

    async def conclude(self) -> None:
        """Return with `is_over`, unless a rollback has reopened the run meanwhile."""
        company, before = self._company, self._company.stamp
        while self.is_due:
            self._mark_unless_behind()
            if company.is_behind():
                await self._follower.catch_up(self._replay, self._closer.become)
                continue
            self._mark()
            await self._on_loop(lambda: self._await_the_others(before))
            if not company.is_behind():
                self._concluded = self._ended
                logger.info(
                    "Run '%s' has finished, and this peer has epoch %d", self._options.run_id, company.stamp.epoch
                )
                return

    def _replay(self, outcome: Outcome) -> None:
        self._closer.replay(outcome)
        self._mark_unless_behind()

    def _mark_unless_behind(self) -> None:
        """Behind by whole epochs, it may still apply kept results, which go by the history that it has now."""
        if self._company.lag() <= 0:
            self._mark()

    def _mark(self) -> None:
        if not (stamp := self._company.stamp).is_final:
            self._closer.become(stamp.ended(self._trainee.conclude()))

    async def _await_the_others(self, before: Stamp) -> None:
        """They may need our state, or be about to have a better one."""
        company, started = self._company, self._now()
        await self.announce(company.stamp)
        while not company.is_behind() and (patience := self._waits_until(before, started) - self._now()) > 0:
            await company.roster.changed.wait(patience)

    def _waits_until(self, before: Stamp, started: float) -> float:
        options, moments = self._options, [-math.inf]
        for entry in self._company.roster.members.values():
            theirs, is_alike = entry.status, entry.status.stamp.key == before.key
            has_ended = theirs.is_auxiliary or theirs.stamp.history == self._company.stamp.history
            if not has_ended and not (is_alike and theirs.activity is Activity.PAUSED):
                patience = (
                    options.matchmaking_time if is_alike else max(options.matchmaking_time, options.averaging_timeout)
                )
                moments.append(max(entry.updated_at, started) + patience)
        return max(moments)
