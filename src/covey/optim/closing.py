"""One round of an epoch, from the request for a group to the result."""

import asyncio
import functools

from covey.averaging.round.workload import Outcome
from covey.averaging.step import AveragingStage, Step
from covey.net import PeerID
from covey.optim.claimant import Claimant
from covey.optim.company import Company
from covey.optim.errand import Errand
from covey.optim.progress import Activity, Stamp
from covey.optim.roles import EpochOptions, Trainee
from covey.optim.screening import claims_of, screen
from covey.optim.waiting import Waiting
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import Tasks, uninterrupted


def stamp_after(stamp: Stamp, outcome: Outcome, options: EpochOptions, groups: int = 1) -> Stamp:
    """Each of several rotating `groups` takes the others for as large as itself."""
    samples = max(claim.samples for claim in claims_of(outcome)) + groups * round(sum(outcome.weights))
    return stamp.after(outcome, samples, options.rounds_per_epoch, is_chained=groups == 1)


class Closing:
    """Make it, and `trigger` it, on the loop. It looks for a group at once, but sends nothing until the trigger.

    `lead` is how soon after the group has formed we expect to trigger it.
    """

    def __init__(
        self,
        company: Company,
        waiting: Waiting,
        claimant: Claimant,
        trainee: Trainee,
        options: EpochOptions,
        tasks: Tasks,
        *,
        groups: int,
        lead: float,
    ) -> None:
        self.stamp, self.rotates = company.stamp, groups > 1
        self._waiting, self._claimant, self._groups = waiting, claimant, groups
        self.has_group = self.has_result = False
        self.updates_in_background = options.delays_update and self.stamp.phase == options.rounds_per_epoch - 1
        self._company, self._trainee, self._options, self._lead = company, trainee, options, lead
        self._now = asyncio.get_running_loop().time
        self.step = Step(
            weight=0.0,
            tag=self.stamp.key,
            screen=functools.partial(screen, options.target_batch_size),
            window_end=self._now() + waiting.window() if self.rotates else None,
            deadline=self._search_deadline(),
            is_triggered=False,
            awaited=None if self.rotates else waiting.awaited,
            excused=waiting.stopped_earlier,
            is_wanted=self.is_wanted,
            may_time_out=lambda: self.rotates or not waiting.is_anyone_on_the_way(),
            on_search=self._on_search,
            on_group=self._on_group,
        )
        self.errand = Errand(tasks, self._run())

    @property
    def is_triggered(self) -> bool:
        return self.step.is_triggered

    @property
    def is_over(self) -> bool:
        return self.errand.is_done or self.step.stage is AveragingStage.FINISHED

    def is_wanted(self) -> bool:
        """When a run outgrows one group or fits one again, its peers all move to other buckets."""
        return not self._company.is_behind() and self.rotates == self._company.rotates()

    def trigger(self, weight: float, claim: bytes) -> None:
        self.step.weight, self.step.claim, self.step.is_triggered = weight, claim, True
        self.step.deadline = self._search_deadline()
        self._show_activity()
        self.step.changed.notify()

    def after(self, outcome: Outcome) -> Stamp:
        return stamp_after(self.stamp, outcome, self._options, self._groups)

    def absent(self, outcome: Outcome) -> list[PeerID]:
        """Those who did not ask in time, or asked ahead and then never had their data ready."""
        seats = outcome.group.seats
        dropped = [seat.member.id for position, seat in enumerate(seats) if position not in outcome.view]
        statuses = {id_: entry.status for id_, entry in self._waiting.awaited().items()}
        unready = [id_ for id_ in dropped if id_ in statuses and statuses[id_].activity is not Activity.AVERAGING]
        return [*self.step.absent, *unready]

    async def _run(self) -> Outcome:
        with self._company.roster.changed.listening(self.step.changed.notify):
            exchange = self._trainee.exchange(self.step, self.stamp)
            outcome = await self._company.while_moving(exchange, lambda: self.is_triggered)
        self.has_result = True
        self.errand.changed.notify()
        if self.updates_in_background:
            fault = self._claimant.verdict_in(outcome).fault
            update = in_worker(self._trainee.update, outcome, self.stamp, self.after(outcome), fault)
            await self._company.while_moving(uninterrupted(update))
        return outcome

    def _search_deadline(self) -> float:
        """Slow batches do not use up the timeout."""
        options = self._options
        return self._now() + options.averaging_timeout + self._waiting.window() - options.matchmaking_time

    def _on_search(self) -> None:
        self.has_group = False
        self._show_activity()

    def _on_group(self) -> None:
        self.has_group = True
        if not self.is_triggered:
            # If our caller stops stepping, the others must not wait for our data longer than they would for our ask.
            self.step.deadline = self._now() + self._lead + self._options.matchmaking_time
        self._show_activity()
        self.errand.changed.notify()

    def _show_activity(self) -> None:
        if self.is_triggered:
            self._company.publish(activity=Activity.AVERAGING if self.has_group else Activity.CLOSING)
