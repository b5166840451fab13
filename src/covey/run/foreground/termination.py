"""Ends a run, with the same state on every peer.

A peer that is to end completes its delayed work, and marks its state as final, under a history that is a hash of that
state. Those who hear of it do the same. Final states outrank one another like any others, so the peers whose states
differ download the best one. There is no vote to lose, so it needs no peer in particular to stay alive.

A stop ends the run on every side of a fork. Reaching the last epoch ends it only for peers with less training.
"""

import logging
import math

from covey.errors import AveragingError
from covey.net import PeerID
from covey.run.foreground.catch_up import CatchUp
from covey.run.foreground.epochs import EpochState
from covey.run.progress import Activity
from covey.run.service import RunService
from covey.run.version import Version, holds_against

logger = logging.getLogger(__name__)

_RECONNECT_SECONDS = 2.0


class Termination:
    def __init__(self, run: RunService, epochs: EpochState, catch_up: CatchUp) -> None:
        self._run, self._config, self._membership = run, run.config, run.membership
        self._epochs, self._catch_up = epochs, catch_up
        self._stopped = self._concluded = -1  # The latest generation that was stopped, and that this peer has ended.
        self._reached: list[Version] = []  # Final states that nobody asked for.
        self._told = -1  # The latest generation of whose stop we have told the others.
        self._stuck_at: Version | None = None  # If our state is still this one, an empty epoch has failed.

    def stop(self, generation: int) -> None:
        self._stopped = max(self._stopped, generation)

    @property
    def is_due(self) -> bool:
        peers, control = [self._membership.status, *self._membership.others()], self._run.control
        versions = [peer.version for peer in peers]
        self.stop(control.stopped)
        for version in (*versions, *control.known.finals):
            if version.is_stopped:
                self.stop(version.generation)
            elif version.is_final and version not in self._reached:
                self._reached = [*self._reached, version]
        if self._stopped >= max(version.generation for version in versions):
            return True
        at_the_end = [peer.version for peer in peers if peer.is_at_the_end]
        training = [version for version in versions if version not in at_the_end]
        return any(holds_against(end, training) for end in (*self._reached, *at_the_end))

    @property
    def is_over(self) -> bool:
        return self._concluded >= self._membership.version.generation

    def reconsider(self) -> None:
        """Our state has changed, perhaps to that of a larger side which has not finished."""
        if self.is_over and not self.is_due:
            self._concluded = -1

    def conclude(self) -> None:
        """Return with `is_over`, unless a rollback or a larger side has reopened the run meanwhile."""
        membership, before = self._membership, self._membership.version
        while self.is_due:
            if self._has_steps_to_share() and not membership.is_behind():
                self._share_local_steps()
                before = membership.version
                continue
            self._mark_unless_behind()
            if membership.is_behind():
                self._catch_up.run(self._mark_unless_behind)
                continue
            self._mark()
            self._await_the_others(before)
            if not membership.is_behind():
                self._concluded = max(
                    self._stopped, membership.version.generation, *(s.generation for s in self._reached)
                )
                logger.info(
                    "Run '%s' has finished, and this peer has epoch %d", self._config.run_id, membership.version.epoch
                )
                return

    def _has_steps_to_share(self) -> bool:
        version = self._membership.version
        return not version.is_final and version != self._stuck_at and self._run.learner.has_unshared_epochs(version)

    def _share_local_steps(self) -> None:
        """Where only some epochs exchange weights, we close empty ones up to the next that does."""
        run, version = self._run, self._membership.version
        if self._told < version.generation <= self._stopped:  # They would otherwise learn it from our final state.
            self._told = version.generation
            run.wait(lambda: run.control.tell_of_stop(version.generation))
        samples = max(self._membership.status.samples_accumulated, 1)
        self._membership.publish(activity=Activity.TRAINING, samples_accumulated=samples)
        try:
            self._epochs.send()
            self._epochs.flush()
        except AveragingError as error:
            logger.warning("The run ends without this peer's latest local steps: %s", error)
        self._epochs.abandon()
        self._stuck_at = version

    def _mark_unless_behind(self) -> None:
        """Behind by whole epochs, it may still apply kept results, which go by the history that it has now."""
        if self._membership.lag() <= 0 and not self._has_steps_to_share():
            self._mark()

    def _mark(self) -> None:
        if not (version := self._membership.version).is_final:
            self._epochs.restart(
                version.ended(self._run.learner.conclude(), is_stopped=self._stopped >= version.generation)
            )

    def _await_the_others(self, before: Version) -> None:
        """They may need our state, or be about to have a better one."""
        membership, started = self._membership, self._run.now()
        deadlines = self._deadlines(before, started)
        self._run.wait(lambda: self._run.control.announce(membership.version))

        def patience() -> float:
            nonlocal deadlines
            roster, now = membership.roster, self._run.now()
            # A link that was only reset is back at once, and its peer may be finishing a round.
            lost = deadlines.keys() - roster.members.keys() - set(roster.farewells)
            deadlines = {id_: min(deadlines[id_], now + _RECONNECT_SECONDS) for id_ in lost}
            deadlines |= self._deadlines(before, started)
            return 0 if membership.is_behind() else max(deadlines.values(), default=-math.inf) - now

        self._run.wait_while(patience)

    def _deadlines(self, before: Version, started: float) -> dict[PeerID, float]:
        """Until when each peer that lacks our final state is awaited."""
        config, deadlines = self._config, {}
        for id_, entry in self._membership.entries().items():
            theirs, is_alike = entry.status, entry.status.version.key == before.key
            has_ended = theirs.is_auxiliary or theirs.version.history == self._membership.version.history
            if has_ended or (is_alike and theirs.activity is Activity.PAUSED):
                continue
            deadlines[id_] = max(entry.updated_at, started) + config.matchmaking_time
            if not is_alike:  # It needs our state, and asks for it only after its batch.
                timeout = max(entry.updated_at, started) + config.averaging_timeout
                deadlines[id_] = max(deadlines[id_], timeout, self._run.timing.due_by(entry))
        return deadlines
