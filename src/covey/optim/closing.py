"""One round of an epoch, from the request for a group to the result."""

import asyncio

from covey.averaging.step import AveragingStage, Step
from covey.averaging.workload import Outcome
from covey.net import PeerID
from covey.optim.company import Company
from covey.optim.errand import Errand
from covey.optim.progress import Activity, Stamp
from covey.optim.roles import EpochOptions, Trainee
from covey.utils.runtime import in_worker
from covey.utils.tasks import Tasks, uninterrupted


class Closing:
    """Make it, and `trigger` it, on the loop. It looks for a group at once, but sends nothing until the trigger.

    `lead` is how soon after the group has formed we expect to trigger it.
    """

    def __init__(
        self, company: Company, trainee: Trainee, options: EpochOptions, tasks: Tasks, *, rotates: bool, lead: float
    ) -> None:
        self.stamp, self.rotates = company.stamp, rotates
        self.has_group = self.has_result = False
        self.updates_in_background = options.delays_update and self.stamp.phase == options.rounds_per_epoch - 1
        self._company, self._trainee, self._options, self._lead = company, trainee, options, lead
        self._now = asyncio.get_running_loop().time
        self.step = Step(
            weight=0.0,
            tag=self.stamp.key,
            deadline=self._now() + options.averaging_timeout,
            is_triggered=False,
            awaited=None if rotates else company.awaited,
            excused=company.stopped_earlier,
            is_wanted=self.is_wanted,
            may_time_out=lambda: rotates or not company.is_anyone_on_the_way(),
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

    def trigger(self, weight: float) -> None:
        self.step.weight, self.step.is_triggered = weight, True
        self.step.deadline = self._now() + self._options.averaging_timeout
        self._show_activity()
        self.step.changed.notify()

    def after(self, outcome: Outcome) -> Stamp:
        return self.stamp.after(outcome, self._options.rounds_per_epoch, is_chained=not self.rotates)

    def absent(self, outcome: Outcome) -> list[PeerID]:
        """Those who did not ask in time, or asked ahead and then never had their data ready."""
        seats = outcome.group.seats
        dropped = [seat.member.id for position, seat in enumerate(seats) if position not in outcome.view]
        statuses = {id_: entry.status for id_, entry in self._company.awaited().items()}
        unready = [id_ for id_ in dropped if id_ in statuses and statuses[id_].activity is not Activity.AVERAGING]
        return [*self.step.absent, *unready]

    async def _run(self) -> Outcome:
        with self._company.roster.changed.listening(self.step.changed.notify):
            exchange = self._trainee.exchange(self.step, self.stamp)
            outcome = await self._company.while_moving(exchange, lambda: self.is_triggered)
        self.has_result = True
        self.errand.changed.notify()
        if self.updates_in_background:
            update = in_worker(self._trainee.update, outcome, self.stamp, self.after(outcome))
            await self._company.while_moving(uninterrupted(update))
        return outcome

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
