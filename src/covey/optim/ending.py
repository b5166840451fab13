"""Ends a run, with the same state on every peer. No torch here.

A peer that is to end completes its delayed work, and marks its state as final, under a history that is a hash of that
state. Those who hear of it do the same. Final states outrank one another like any others, so the peers whose states
differ download the best one. There is no vote to lose, so it needs no peer in particular to stay alive.

A stop ends the run on every side of a fork. Reaching the last epoch ends it only for peers with less training.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterable

from covey.averaging.round.workload import Outcome
from covey.net import PeerID
from covey.optim.catching_up import Follower
from covey.optim.closer import Closer
from covey.optim.company import Company
from covey.optim.errand import OnLoop
from covey.optim.progress import Activity, Stamp
from covey.optim.roles import EpochOptions, Trainee
from covey.optim.waiting import Waiting

logger = logging.getLogger(__name__)

_RECONNECT_SECONDS = 2.0


def holds_against(end: Stamp, live: Iterable[Stamp]) -> bool:
    """Whether a state at the run's last epoch is the end for peers with these states too."""
    return not any(
        stamp.training > end.training or stamp.is_rival_of(end)
        for stamp in live
        if not stamp.is_final or stamp.generation > end.generation
    )


class Ending:
    """Make it on the loop. `announce` is awaited there with each final stamp that this peer takes."""

    def __init__(
        self,
        company: Company,
        waiting: Waiting,
        closer: Closer,
        follower: Follower,
        trainee: Trainee,
        options: EpochOptions,
        on_loop: OnLoop,
    ) -> None:
        self.announce: Callable[[Stamp], Awaitable[None]] = lambda _: asyncio.sleep(0)
        self._company, self._closer, self._follower, self._trainee = company, closer, follower, trainee
        self._options, self._on_loop, self._now = options, on_loop, asyncio.get_running_loop().time
        self._waiting = waiting
        self._stopped = self._concluded = -1  # The latest generation that was stopped, and that this peer has ended.
        self._reached: list[Stamp] = []  # Final states that nobody asked for.

    def hear(self, end: int | Stamp) -> None:
        """That a generation was stopped, or of a state in which the run has ended. Any thread may call this."""
        if isinstance(end, int) or end.is_stopped:
            self._stopped = max(self._stopped, end if isinstance(end, int) else end.generation)
        elif end not in self._reached:
            self._reached = [*self._reached, end]

    @property
    def is_due(self) -> bool:
        stamps, last = self._company.stamps(), self._options.max_epochs
        for stamp in stamps:
            if stamp.is_final:
                self.hear(stamp)
        if self._stopped >= max(stamp.generation for stamp in stamps):
            return True
        at_the_end = [stamp for stamp in stamps if last is not None and stamp.epoch >= last]
        training = [stamp for stamp in stamps if stamp not in at_the_end]
        return any(holds_against(end, training) for end in (*self._reached, *at_the_end))

    @property
    def is_over(self) -> bool:
        return self._concluded >= self._company.stamp.generation

    def reconsider(self) -> None:
        """Our state has changed, perhaps to that of a larger side which has not finished."""
        if self.is_over and not self.is_due:
            self._concluded = -1

    async def conclude(self) -> None:
        """Return with `is_over`, unless a rollback or a larger side has reopened the run meanwhile."""
        company, before = self._company, self._company.stamp
        while self.is_due:
            self._mark_unless_behind()
            if company.is_behind():
                await self._follower.catch_up(self._replay)
                continue
            self._mark()
            await self._on_loop(lambda: self._await_the_others(before))
            if not company.is_behind():
                self._concluded = max(self._stopped, company.stamp.generation, *(s.generation for s in self._reached))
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
            self._closer.become(stamp.ended(self._trainee.conclude(), is_stopped=self._stopped >= stamp.generation))

    async def _await_the_others(self, before: Stamp) -> None:
        """They may need our state, or be about to have a better one."""
        company, started = self._company, self._now()
        deadlines = self._deadlines(before, started)
        await self.announce(company.stamp)
        while not company.is_behind():
            roster = company.roster
            # A link that was only reset is back at once, and its peer may be finishing a round.
            back_by = self._now() + _RECONNECT_SECONDS
            lost = deadlines.keys() - roster.members.keys() - set(roster.farewells)
            deadlines = {id_: min(deadlines[id_], back_by) for id_ in lost} | self._deadlines(before, started)
            if (patience := max(deadlines.values(), default=-math.inf) - self._now()) <= 0:
                return
            await roster.changed.wait(patience)

    def _deadlines(self, before: Stamp, started: float) -> dict[PeerID, float]:
        """Until when each peer that lacks our final state is awaited."""
        options, deadlines = self._options, {}
        for id_, entry in self._company.entries().items():
            theirs, is_alike = entry.status, entry.status.stamp.key == before.key
            has_ended = theirs.is_auxiliary or theirs.stamp.history == self._company.stamp.history
            if has_ended or (is_alike and theirs.activity is Activity.PAUSED):
                continue
            deadlines[id_] = max(entry.updated_at, started) + options.matchmaking_time
            if not is_alike:  # It needs our state, and asks for it only after its batch.
                timeout = max(entry.updated_at, started) + options.averaging_timeout
                deadlines[id_] = max(deadlines[id_], timeout, self._waiting.due_by(entry))
        return deadlines
