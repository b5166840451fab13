"""Takes a due epoch through its rounds, to the next stamp.

| Stage | `_closing` | Entered by | Left by |
|---|---|---|---|
| Counting | None | | `ask` or `send` |
| Asked | Not triggered | `ask`, while batches go on | `send`; or `collect`, if the search has ended |
| Exchanging | Triggered | `send`, which sets the batches aside | `collect` |

After a result, `collect` sends the epoch's next round if it has one, and otherwise starts any averaging of weights.
After a failed round the epoch stays open, and keeps its batches.
"""

import logging

from covey.averaging.report import RoundReport
from covey.averaging.round.workload import Outcome
from covey.errors import AveragingError, EvictedError, GroupingError, TooSlowError
from covey.net import PeerID
from covey.optim.ancestry import Ancestry
from covey.optim.claimant import Claimant
from covey.optim.closing import Closing, stamp_after
from covey.optim.company import Company
from covey.optim.drift import DriftRepair
from covey.optim.errand import OnLoop
from covey.optim.journal import Journal
from covey.optim.progress import Activity, Fault, Progress, Stamp
from covey.optim.results import ResultLog
from covey.optim.roles import EpochOptions, Trainee
from covey.optim.rotation import bucket_of, groups_beside
from covey.optim.waiting import Waiting
from covey.utils.concurrency.tasks import Tasks

logger = logging.getLogger(__name__)


class Closer:
    """Make it on the loop. Like `Epochs`, it then runs on the trainer's thread."""

    def __init__(
        self,
        company: Company,
        waiting: Waiting,
        trainee: Trainee,
        options: EpochOptions,
        tasks: Tasks,
        on_loop: OnLoop,
    ) -> None:
        self.last_round: dict[PeerID, int] = {}
        self.last_report: RoundReport | None = None
        self.journal = Journal()
        self.claimant, self.ancestry = Claimant(company, options), Ancestry()
        self.results = ResultLog(options.rounds_per_epoch, trainee.snapshot_bytes)
        self.offered = Progress()  # Its counts are those of the batches that are set aside.
        self._company, self._trainee, self._options = company, trainee, options
        self._waiting, self._tasks, self._on_loop = waiting, tasks, on_loop
        self._publish = company.publish
        self._drift = DriftRepair(company, trainee, options, tasks, on_loop, self.become)
        self._closing: Closing | None = None
        self._buckets: list[str] = []

    @property
    def is_idle(self) -> bool:
        return self._closing is None and not self._drift.is_running

    @property
    def has_asked(self) -> bool:
        return self._closing is not None

    @property
    def has_group(self) -> bool:
        return self._closing is not None and self._closing.has_group

    @property
    def is_exchanging(self) -> bool:
        return self._closing is not None and self._closing.is_triggered

    async def visit_buckets(self) -> None:
        """Being seen in the next epoch's bucket already makes its members wait for us."""
        if self.is_idle:
            company, size = self._company, self._options.group_size
            me, epoch, population = company.roster.me.id, company.stamp.epoch, company.population()
            buckets = [bucket_of(me, epoch + ahead, population, size) for ahead in (0, 1)]
            if buckets != self._buckets:
                await self._on_loop(lambda: self._trainee.visit(buckets))
                self._buckets = buckets

    async def ask(self, lead: float = 0.0, claim: bytes | None = None) -> Closing:
        """See to it that we are looking for a group, or have one. With a `claim`, let the data go."""
        await self.visit_buckets()

        async def ask() -> Closing:
            if self._closing is None or self._closing.is_over:
                parts = self._company, self._waiting, self.claimant, self._trainee, self._options, self._tasks
                self._closing = Closing(*parts, groups=groups_beside(self._buckets[0]), lead=lead)
            if claim is not None:
                self._closing.trigger(self.offered.samples_accumulated, claim)
            return self._closing

        return await self._on_loop(ask)

    async def send(self) -> None:
        """Offer the epoch's batches, and wait for as much of the rest as the mode does not delay."""
        status = self._company.roster.status
        if not status.has_offered:
            self.results.trim(self._company.others())
            self._trainee.set_aside()
            self.offered = status
            if self._options.overlaps:
                self._trainee.discard()
                self._publish(has_offered=True, samples_accumulated=0, steps=0)
        await self._run_round()

    async def collect(self) -> None:
        """Apply whatever has ended in the background."""
        if self._closing and self._closing.errand.is_done:
            await self._finish_round(self._closing)
        await self._drift.finish(wait=False)

    async def flush(self) -> None:
        while self._closing and self._closing.is_triggered:
            await self._finish_round(self._closing)
        await self._drift.finish(wait=True)

    async def abandon(self) -> None:
        if self._closing:
            await self._on_loop(self._closing.errand.cancel)
            await self._finish_round(self._closing, goes_on=False)
        await self._drift.cancel()

    def replay(self, outcome: Outcome) -> None:
        """Apply the result of a round that went on without us."""
        stamp = self._company.stamp
        after = stamp_after(stamp, outcome, self._options)
        self._trainee.update(outcome, stamp, after, self.claimant.verdict_in(outcome).fault)
        self._apply(outcome, after, is_chained=True)
        self.become(after)

    def become(self, stamp: Stamp) -> None:
        """Start counting afresh, from the state of this name."""
        self._trainee.restamp(stamp)
        self._trainee.discard()
        activity = self._company.roster.status.activity
        activity = Activity.TRAINING if activity is Activity.AVERAGING else activity
        self._publish(stamp=stamp, activity=activity, samples_accumulated=0, steps=0, has_offered=False)

    async def _run_round(self) -> None:
        measures = self._trainee.contribute(self._company.stamp)
        closing = await self.ask(claim=self.claimant.claim(measures, self.offered))
        if self._options.delays_round:
            return
        if closing.updates_in_background:
            await self._on_loop(lambda: closing.errand.wait(lambda: closing.has_result))
        if not (closing.updates_in_background and closing.has_result):
            await self._finish_round(closing)

    async def _finish_round(self, closing: Closing, *, goes_on: bool = True) -> None:
        outcome = await self._outcome_of(closing)
        if outcome is None:
            return
        self._waiting.note_absent(closing.absent(outcome))
        after, verdict = closing.after(outcome), self.claimant.verdict_in(outcome)
        self.claimant.accept(verdict)
        if not closing.updates_in_background:
            self._trainee.update(outcome, closing.stamp, after, verdict.fault)
        has_drifted = self._apply(outcome, after, is_chained=not closing.rotates)
        self._publish(activity=Activity.TRAINING)
        if not (after.phase or has_drifted):
            self._drift.note_agreement()
        if goes_on and after.phase:
            await self._run_round()
        elif goes_on and has_drifted and after.epoch % self._options.average_state_every == 0:
            await self._drift.start([s.member.id for s in outcome.seats if not s.auxiliary], rotates=closing.rotates)
            await self._drift.finish(wait=not self._options.delays_weights)

    async def _outcome_of(self, closing: Closing) -> Outcome | None:
        outcome = None
        try:
            if not closing.errand.is_done:
                await self._on_loop(closing.errand.wait)
            outcome = closing.errand.result()
        except TooSlowError:
            raise
        except AveragingError as error:
            if closing.is_triggered and not isinstance(error, GroupingError | EvictedError):
                raise
            if closing.is_triggered and closing.is_wanted():
                logger.warning("Epoch %d stays open, and keeps its gradients: %s", closing.stamp.epoch, error)
        finally:
            if closing.errand.is_done:
                self._closing = None
            if closing.is_triggered:
                self.last_report = closing.step.report or self.last_report
            if closing.is_triggered and closing.errand.is_done and closing.step.report:
                fault = self.claimant.verdict_in(outcome).fault if outcome else Fault.NONE
                absent = closing.absent(outcome) if outcome else ()
                self.journal.add_round(closing.stamp, closing.step.report, absent, fault)
            if outcome is None:
                self._publish(activity=Activity.TRAINING)
        return outcome

    def _apply(self, outcome: Outcome, after: Stamp, *, is_chained: bool) -> bool:
        """Finish what `update` began, and return whether the members' weights had differed."""
        if is_chained:
            self.results.add(self._company.stamp.key, outcome)
        if after.phase:
            self._trainee.restamp(after)
            self._publish(stamp=after)
            return False
        self.claimant.learn(outcome)
        self.ancestry.extend(after)
        has_drifted = self._trainee.present()
        self.last_round = {seat.member.id: round(n) for seat, n in zip(outcome.seats, outcome.weights, strict=True)}
        status = self._company.roster.status
        if status.has_offered and not status.fault:  # What has been counted since belongs to the next epoch.
            self._trainee.restamp(after)
            self._publish(stamp=after, has_offered=False, activity=Activity.TRAINING)
        else:
            self.become(after)
        return has_drifted
