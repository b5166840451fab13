"""What a replica does once a plan has given it work: an attempt, and then the rounds that stage its gradient."""

import functools
import logging
import math
from collections.abc import Sequence

import msgspec

from covey.errors import AveragingError, NonFiniteError
from covey.net import PeerID
from covey.net.frames import decode
from covey.pipeline import balance
from covey.pipeline.attempt import Attempt, Rules
from covey.pipeline.failures import Failures
from covey.pipeline.feeder import Batch, Feeder
from covey.pipeline.packets import Header
from covey.pipeline.plan import Plan
from covey.pipeline.replica import Replica
from covey.pipeline.reports import Commit, Staged, Tally, Work
from covey.pipeline.screening import Screener
from covey.pipeline.service import PipelineService
from covey.run.screening import Measures
from covey.run.vitals import UPDATE

logger = logging.getLogger(__name__)

_SPEED_SMOOTHING = 0.5
_MICROBATCHES_BETWEEN_TRIALS = 50  # In time, so that a replica that is still slow costs the run about 2%.


class Worker:
    """It serves one stage, so a peer that moves makes another. `mover` is a peer that the plan sends elsewhere."""

    def __init__(self, service: PipelineService, replica: Replica, rules: Rules, feeder: Feeder) -> None:
        self._service, self._replica, self._rules, self._feeder = service, replica, rules, feeder
        self._id = service.membership.roster.me.id
        self.failures, self.speed, self.is_spoilt = Failures(), 0.0, False
        self.screener, self._trial_at = Screener(self._id), -math.inf

    @property
    def wants_a_trial(self) -> bool:
        """A replica that was slow once, as while it compiled, would otherwise never be measured again."""
        return self._service.now() >= self._trial_at

    def note_plan(self, plan: Plan) -> None:
        self.is_spoilt, self.screener.strikes = False, 0
        self._feeder.end_attempt(drops=plan.drops_batches)

    def note_new_version(self, commit: Commit | None) -> None:
        """With the `commit` that led to it, unless we have jumped there."""
        source = self._id.to_bytes()
        self._service.log.vitals.note_batch(0)  # A replica may have had none.
        self._feeder.drop_counted(functools.partial(self._replica.stage.counted.holds, source))
        if commit:
            self.screener.note_commit(commit.attempt)
        if commit and (samples := dict(commit.shares).get(source, 0)):
            self._service.log.add_metrics({"loss": commit.loss / commit.tally.samples}, samples)

    def train(self, plan: Plan, mover: PeerID | None) -> bool:
        """Return whether there were any batches."""
        service, stage, workers = self._service, self._replica.stage, _without(mover, plan.workers)
        if not (routes := balance.training_routes(plan, workers, service.config.target_batch_size or 1)):
            return False
        self._replica.staged = None
        stage.begin(max(1, *(report.batch_size for report in plan.reports.values())))
        attempt = Attempt(service, stage, self._rules, plan.name, routes)
        is_done = attempt.train(self._feeder, balance.in_flight_for(stage.index, workers))
        service.call(lambda: service.end(is_done=is_done))
        self._note_speed(attempt)
        spoilt = any(isinstance(error, FloatingPointError) for error in attempt.failures)
        number = ["loss" if stage.index == len(workers) - 1 else UPDATE]
        service.log.vitals.note_numbers([UPDATE, *number] * (not spoilt), number * spoilt)
        self.failures.note(attempt.work.tally.samples, attempt.failures, attempt.refusals)
        try:
            if is_done and not attempt.is_tainted:
                self._replica.staged = self._average(plan, attempt.work, _without(mover, plan.members))
        except NonFiniteError:
            logger.warning("Stage %d has a gradient with NaN or infinity, so this epoch's batches go", stage.index)
            self.is_spoilt = True
            service.log.vitals.note_numbers((), [UPDATE])
        except AveragingError as error:
            logger.debug("This replica has no gradient for epoch %d: %s", self._replica.version.epoch, error)
        return True

    def evaluate(self, plan: Plan, batches: Sequence[Batch]) -> list[Header] | None:
        service, stage = self._service, self._replica.stage
        stage.restore_buffers()
        routes = balance.evaluation_routes(plan, plan.workers)
        results = Attempt(service, stage, self._rules, plan.name, routes).evaluate(batches)
        service.call(lambda: service.end(is_done=results is not None))
        return results

    def _average(self, plan: Plan, work: Work, members: list[list[PeerID]]) -> Staged | None:
        """A tied parameter has a round of its own, which must count what each of its stages' rounds has."""
        service, stage = self._service, self._replica.stage
        stage.set_aside()
        measures = stage.measures(work.loss / work.tally.samples) if work.tally.samples else Measures(0.0)
        claim = self.screener.claim(measures, is_alone=len(plan.workers[stage.index]) == 1)
        work = msgspec.structs.replace(work, claim=claim)
        rounds = [(b"stage %d" % stage.index, stage.source, [stage.index])]
        rounds += [(b"tie %d" % n, source, list(stage.split.tied[n])) for n, source in stage.tie_sources.items()]
        works, tallies = {self._id: work}, set()
        for tag, source, stages in rounds:
            found, replicas = {self._id: work}, [id_ for each in stages for id_ in members[each] if id_ != self._id]
            if replicas:
                outcome = service.wait(functools.partial(service.average, tag, source, work, replicas))
                found = {seat.member.id: decode(seat.gather, Work) for seat in outcome.seats}
            works = found if source is stage.source else works
            tallies |= {sum((own.tally for own in found.values() if own.stage == each), Tally()) for each in stages}
        if len(tallies) > 1 or not (tally := tallies.pop()).samples:
            return None
        if not math.isfinite(squared_norm := stage.squared_norm()):
            raise NonFiniteError
        if not self.screener.admits(plan.name, {id_: own.claim for id_, own in works.items() if own.claim}):
            return None
        shares = tuple((id_.to_bytes(), own.tally.samples) for id_, own in works.items() if stage.index == 0)
        return Staged(plan.name, tally, squared_norm, math.fsum(own.loss for own in works.values()), shares)

    def _note_speed(self, attempt: Attempt) -> None:
        if samples := attempt.work.tally.samples:
            speed = samples / max(attempt.seconds, 1e-6)
            self.speed += (speed - self.speed) * (_SPEED_SMOOTHING if self.speed else 1)
            self._trial_at = self._service.now() + _MICROBATCHES_BETWEEN_TRIALS * attempt.longest_seconds
        membership = self._service.membership
        pace = attempt.longest_seconds or membership.status.batch_seconds
        membership.publish(samples_per_second=self.speed, batch_seconds=pace, samples_accumulated=0, steps=0)


def _without(mover: PeerID | None, stages: list[list[PeerID]]) -> list[list[PeerID]]:
    return [[id_ for id_ in own if id_ != mover] for own in stages]
