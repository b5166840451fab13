"""A run's rounds, each from the search for a group to the result. `averaging/` carries them out."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any

from covey.averaging.grouping.matchmaking import Fallback
from covey.averaging.membership.terms import Terms
from covey.averaging.peer import AveragingPeer
from covey.averaging.round.workload import Outcome, Source
from covey.averaging.step import AveragingStage, Step
from covey.dht import DHTNode
from covey.errors import AveragingError
from covey.net import PeerID
from covey.net.frames import encode
from covey.run.config import RunConfig
from covey.run.learner import Learner, Update
from covey.run.membership import WHOLE_RUN, Membership, groups_beside
from covey.run.progress import Activity
from covey.run.screening import Screener, Sketch, find_sound, screen, version_after
from covey.run.timing import Timing
from covey.run.version import Version
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import Signal, Tasks, uninterrupted

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Rounds:
    """The training thread starts a round at one step, and collects it at the same or a later one.

    A round is stored here before the call that starts it returns, so Ctrl-C cannot lose it. Collecting clears it.
    """

    def __init__(
        self,
        node: DHTNode,
        terms: Terms,
        membership: Membership,
        timing: Timing,
        screener: Screener,
        learner: Learner,
    ) -> None:
        self.membership, self.timing, self.screener, config = membership, timing, screener, membership.config
        self.learner, self.tasks = learner, Tasks()
        self.peer = AveragingPeer(node, f"{config.run_id}.rounds", membership.roster.me, terms, config.round_options())
        self.of_epoch: EpochRound | None = None
        self.of_weights: PendingRound | None = None
        self.group_keys: list[str] = []

    @property
    def config(self) -> RunConfig:
        return self.membership.config

    async def aclose(self) -> None:
        await self.tasks.aclose()

    def follow(self, fallback: Fallback) -> None:
        self.peer.matchmaker.follow(fallback)

    async def visit(self, group_keys: list[str]) -> None:
        """Look for groups under the first key from now on, and be seen under all of them."""
        self.peer.matchmaker.visit(group_keys)
        self.group_keys = group_keys

    async def ask(self, lead: float = 0.0) -> "EpochRound":
        """See to it that we are looking for the epoch's group, or have it."""
        if self.of_epoch is None or self.of_epoch.is_over:
            self.of_epoch = EpochRound(self, groups=groups_beside(self.group_keys[0]), lead=lead)
        return self.of_epoch

    async def send_draft(self, samples: int) -> "EpochRound":
        """Let the standing group have each part of the learner's draft, until `end_draft`."""
        self.of_epoch = EpochRound(self, groups=1, lead=0.0, drafted_samples=samples)
        return self.of_epoch

    async def end_draft(self) -> None:
        if self.of_epoch:
            await self.peer.end_draft(self.of_epoch.step)

    async def decline(self) -> None:
        """We will not come to the standing group."""
        self.peer.matchmaker.decline()

    async def send(self, samples: int, claim: bytes) -> "EpochRound":
        """Ask for the group if we have not yet, and let our input go to it. Wait for a result that is not delayed."""
        round_ = await self.ask()
        round_.trigger(samples, claim)
        if not self.config.mode.delays_round:
            await round_.wait(lambda: round_.updates_in_background and round_.has_result)
        return round_

    async def average_weights(self, source: Source, sketch: Sketch, members: Sequence[PeerID], rotates: bool) -> None:
        membership = self.membership
        step = Step(
            weight=1.0,
            tag=membership.version.key + b"weights",
            claim=encode(sketch),
            screen=find_sound,
            deadline=asyncio.get_running_loop().time() + self.config.averaging_timeout,
            awaited=lambda: members if rotates else [id_ for id_ in members if id_ in membership.roster.members],
            is_wanted=lambda: not membership.is_behind(),
            may_stand=True,
        )
        self.of_weights = PendingRound(self.tasks, self.average(step, source))

    async def average(self, step: Step, source: Source) -> Outcome:
        step.is_informed = lambda: not self.membership.roster.is_in_doubt
        with (
            self.membership.roster.changed.listening(step.changed.notify),
            heartbeats(self.membership, lambda: step.is_triggered and not step.is_passive),
        ):
            return await self.peer.average(step, source)

    async def start_assisting(self) -> None:
        """For an auxiliary peer: ask for each of the run's rounds beforehand, so that nobody ever waits for us."""
        await self.visit([WHOLE_RUN])
        self.tasks.spawn(self._keep_assisting())

    async def _keep_assisting(self) -> None:
        while True:
            lacks_layout = self._lacks_layout()
            self.membership.publish(activity=Activity.PAUSED if lacks_layout else Activity.TRAINING)
            if version := self._next_version():
                await self._assist(version)
            elif lacks_layout:
                await self.decline()
            if self._next_key() == (version and version.key):
                await self.membership.roster.changed.wait(_RETRY_SECONDS)

    async def _assist(self, version: Version) -> None:
        step = Step(
            weight=0.0,
            tag=version.key,
            screen=screen,
            awaited=lambda: (),
            may_stand=True,
            is_wanted=lambda: self._next_key() == version.key,
            is_passive=True,
        )
        try:
            await self.average(step, self.learner.source(version))
        except AveragingError as error:
            logger.debug("Did not assist epoch %d: %s", version.epoch, error)

    def _next_version(self) -> Version | None:
        """Rotating groups meet under keys of their own, and go unassisted."""
        best = self.membership.furthest_trainer()
        return best.status.version if best and not (self.membership.rotates() or self._lacks_layout()) else None

    def _lacks_layout(self) -> bool:
        """Our next step fetches it, and nobody is to wait for us until then."""
        best = self.membership.furthest_trainer()
        return best is not None and best.status.layout != self.learner.amendments.layout.name

    def _next_key(self) -> bytes | None:
        return version.key if (version := self._next_version()) else None


class PendingRound:
    """Any thread may read `is_done`, and then the `result`."""

    def __init__(self, tasks: Tasks, work: Coroutine[Any, Any, Outcome]) -> None:
        self._changed = Signal()
        self._outcome: Outcome | Exception | None = None
        self._task = tasks.spawn(self._keep_outcome(work))
        self._task.add_done_callback(lambda _: work.close())  # A task that is cancelled at once never starts it.
        self._task.add_done_callback(lambda _: self._changed.notify())

    @property
    def is_done(self) -> bool:
        return self._task.done()

    def result(self) -> Outcome | None:
        """Raise the round's error, or return its result, which is None if it was cancelled."""
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def wait(self, condition: Callable[[], bool] = lambda: False, timeout: float | None = None) -> None:
        """Wait for the end, or for `condition`. If the wait is cancelled, as by Ctrl-C, so is the round."""
        with contextlib.ExitStack() as unless_over:
            unless_over.callback(self._task.cancel)
            await self._changed.until(lambda: self.is_done or condition(), timeout)
            unless_over.pop_all()

    async def cancel(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _keep_outcome(self, work: Awaitable[Outcome]) -> None:
        try:
            self._outcome = await work
        except Exception as error:
            self._outcome = error


class EpochRound(PendingRound):
    """It looks for a group at once, but sends nothing until it is triggered, which we expect `lead` seconds later.

    It is one of this many `groups` that share the epoch. With `drafted_samples` it sends the learner's draft meanwhile.
    """

    def __init__(self, rounds: Rounds, *, groups: int, lead: float, drafted_samples: int = 0) -> None:
        self._rounds, self._config, self._groups, self._lead = rounds, rounds.config, groups, lead
        self._membership, self._timing, self._loop = rounds.membership, rounds.timing, asyncio.get_running_loop()
        self._now = self._loop.time
        self.version, self.rotates = self._membership.version, groups > 1
        self.has_group = self.has_result = False
        self.has_draft = drafted_samples > 0
        mode, timing = self._config.mode, self._timing
        self.updates_in_background = mode.delays_update and self.version.phase == mode.rounds_per_epoch - 1
        self.step = Step(
            weight=drafted_samples,
            tag=self.version.key,
            screen=screen,
            window_end=self._now() + timing.window() if self.rotates else None,
            deadline=self._search_deadline(),
            is_triggered=False,
            may_stand=not (self.rotates or lead),
            is_drafted=self.has_draft,
            awaited=None if self.rotates else timing.awaited,
            excused=timing.stopped_earlier,
            is_wanted=self.is_wanted,
            may_time_out=lambda: self.rotates or not timing.is_anyone_on_the_way(),
            on_search=self._on_search,
            on_group=self._on_group,
        )
        super().__init__(rounds.tasks, self._run())

    @property
    def is_triggered(self) -> bool:
        return self.step.is_triggered

    @property
    def is_over(self) -> bool:
        return self.is_done or self.step.stage is AveragingStage.FINISHED

    def is_wanted(self) -> bool:
        """When a run outgrows one group or fits one again, its peers all move to other group keys."""
        return not self._membership.is_behind() and self.rotates == self._membership.rotates()

    def trigger(self, weight: float, claim: bytes) -> None:
        self.step.weight, self.step.claim, self.step.is_triggered = weight, claim, True
        self.step.deadline = self._search_deadline()
        self._show_activity()
        self.step.changed.notify()

    def note_draft(self) -> None:
        """More of it is ready. Any thread may say so."""
        self._loop.call_soon_threadsafe(self.step.changed.notify)

    def update_of(self, outcome: Outcome) -> Update:
        after = version_after(self.version, outcome, self._config, self._groups)
        fault = self._rounds.screener.verdict_in(outcome).fault
        return Update(outcome, self.version, after, fault, groups=self._groups)

    def absent(self, outcome: Outcome) -> list[PeerID]:
        """Those who did not ask in time, or asked and then never had their data ready."""
        if not self._config.mode.takes_local_steps:  # Only those ask ahead. Anyone else has left for another reason.
            return list(self.step.absent)
        seats = outcome.group.seats
        dropped = [seat.member.id for position, seat in enumerate(seats) if position not in outcome.view]
        statuses = {id_: entry.status for id_, entry in self._timing.awaited().items()}
        unready = [id_ for id_ in dropped if id_ in statuses and statuses[id_].activity is not Activity.AVERAGING]
        return [*self.step.absent, *unready]

    async def _run(self) -> Outcome:
        learner = self._rounds.learner
        outcome = await self._rounds.average(self.step, learner.source(self.version))
        self.has_result = True
        self._changed.notify()
        if self.updates_in_background:
            with heartbeats(self._membership):
                await uninterrupted(in_worker(learner.update, self.update_of(outcome)))
        return outcome

    def _search_deadline(self) -> float:
        """Slow batches do not use up the timeout."""
        config = self._config
        return self._now() + config.averaging_timeout + self._timing.window() - config.matchmaking_time

    def _on_search(self) -> None:
        self.has_group = False
        self._show_activity()

    def _on_group(self) -> None:
        self.has_group = True
        if not self.is_triggered:
            # If our caller stops stepping, the others must not wait for our data longer than they would for our ask.
            self.step.deadline = self._now() + self._lead + self._config.matchmaking_time
        self._show_activity()
        self._changed.notify()

    def _show_activity(self) -> None:
        if self.is_triggered:
            self._membership.publish(activity=Activity.AVERAGING if self.has_group else Activity.CLOSING)


@contextlib.contextmanager
def heartbeats(membership: Membership, is_moving: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Around a transfer, which may outlast the time for which the others wait for a silent peer."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        if is_moving():
            membership.send_heartbeat()
        timer = loop.call_later(membership.heartbeat_seconds, beat)

    timer = loop.call_later(membership.heartbeat_seconds, beat)
    try:
        yield
    finally:
        timer.cancel()
