"""One process as a peer of a pipeline. It pools reports with the others, and does its part of the plan, in turns."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence

import msgspec

from covey.errors import CheckpointError, StageError
from covey.net import PeerID
from covey.optim.training.change_checks import check_change
from covey.pipeline import balance
from covey.pipeline.attempt import Rules
from covey.pipeline.feeder import Batch, Feeder, Sizer
from covey.pipeline.packets import Header
from covey.pipeline.plan import Plan, last_epoch_in, plain
from covey.pipeline.replica import Replica
from covey.pipeline.reports import Report
from covey.pipeline.service import PipelineService
from covey.pipeline.stage import Recipe
from covey.pipeline.worker import Worker
from covey.run.background.changing import read_extensions
from covey.run.changes import Amendments, Change, Setting, fitting_a_claim
from covey.run.progress import Activity, stages_of
from covey.run.service import LoopThread, Overdue
from covey.run.version import Version

logger = logging.getLogger(__name__)

_EPOCHS_BETWEEN_COMPARISONS = 100  # Replicas on unlike hardware then become identical again.
_IDLE_SECONDS, _WARNING_SECONDS = 1.0, 30.0
# After a request to leave. Clouds give 30 s, and shutting down may take 5.
_LAST_ATTEMPT_SECONDS, _HAND_OVER_SECONDS = 10.0, 17.0


class Peer:
    """Making one joins the run. `on_version` is called with the last version whenever the stage has a new one."""

    def __init__(
        self, thread: LoopThread, recipe: Recipe, rules: Rules, stage: int | None, size_of: Sizer | None
    ) -> None:
        self._rules, self._may_move, config = rules, stage is None, recipe.config
        self._split, self.feeder = recipe.split, Feeder(size_of)
        self.on_version: Callable[[Version], None] = lambda before: None
        self.is_finished = self.has_left = False
        self._plan: Plan | None = None
        self._stopped, self._warned_at = -1, math.inf
        self._asked_to_leave_at: float | None = None
        self._evaluated: Sequence[Batch] = ()
        self._results: list[Header] | None = None
        self._rollback: Version | None = None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(thread.shutdown)
            terms = [*recipe.split.terms(), *config.terms()]
            self.service = PipelineService(thread, config, terms, len(recipe.split), self)
            self._membership, self.id = self.service.membership, self.service.membership.roster.me.id
            self._membership.check_settings()
            self.replica = Replica(self.service, recipe, self._slowest_stage() if stage is None else stage)
            on_failure.pop_all()
        self._worker = Worker(self.service, self.replica, rules, self.feeder)

    @property
    def amendments(self) -> Amendments:
        return self.replica.stage.state.amendments

    def check_change(self, change: Change) -> Change:
        with self.replica.stage.lock:
            return check_change(self.replica.stage.state, change)

    def follow_checkpoints(self) -> None:
        """Before any training: a peer that may go anywhere goes where its folder can bring a stage back."""
        saved, replica = self.replica.checkpoints.saved(), self.replica
        if self._may_move and saved and not replica.version.epoch and replica.stage.index not in saved[0].stages:
            replica.become(self._split.index_of(saved[0].stages[0]))

    def fit(self) -> None:
        self.is_finished, self._plan = False, None
        self._follow_extension()
        self._run(lambda: self.is_finished)

    def finish(self) -> None:
        self._stopped = max(version.generation for version in self._membership.versions())
        self._run(lambda: self.is_finished)

    def evaluate(self, batches: Sequence[Batch]) -> list[Header]:
        self._evaluated, self._results = batches, None
        try:
            self._run(lambda: self._results is not None, may_wait=False)
        finally:
            self._evaluated = ()
        if self.is_finished:  # No `fit` goes on to serve the others, whose batches may still need our stage.
            self._run(lambda: self._plan is None or not self._plan.evaluates)
        return self._results or []

    def roll_back(self, epoch: int, generation: int | None = None) -> None:
        self.replica.checkpoints.refresh()
        saved = [each.version for each in self.replica.checkpoints.saved()]
        fitting = (each for each in saved if each.epoch == epoch and generation in (None, each.generation))
        if not (version := next(fitting, None)):
            epochs = sorted({version.epoch for version in saved})
            raise CheckpointError(f"this peer's folder has no checkpoint of epoch {epoch}, only of {epochs}")
        known = [each.generation for each in (*saved, *self._membership.versions())]
        generation = max([self.service.control.milestone.generation, *known]) + 1
        self._rollback = msgspec.structs.replace(version, generation=generation)
        try:
            self._run(lambda: self._rollback is None)
        finally:
            self._rollback = None

    def request_leave(self) -> None:
        """Safe in a signal handler."""
        if self._asked_to_leave_at is None:
            self._asked_to_leave_at = self.service.now()
            self.service.set_deadline(self._asked_to_leave_at + _LAST_ATTEMPT_SECONDS)

    def _follow_extension(self) -> None:
        """That of `covey change`, which no peer was there to take."""
        service, end = self.service, self.service.control.milestone
        extensions = service.call(lambda: read_extensions(service.node, service.config.run_id)) if end.is_end else {}
        if (last := extensions.get(end.generation)) and last > end.epoch:
            service.requests.add(Change((Setting("max_epochs", last),), id=b"extension %d" % last))

    def _has_ended_before(self, plan: Plan) -> bool:
        """Whether the swarm remembers an end that our settings and requests do not go beyond."""
        end, service = self.service.control.milestone, self.service
        asked = last_epoch_in(service.requests.open(self.amendments.log, plan.best.generation))
        return end.is_end and end >= (plan.best.generation, max(service.config.max_epochs or 0, asked))

    def _slowest_stage(self) -> int:
        stages = stages_of(self._membership.others())
        return min(stages, key=lambda stage: (stage.samples_per_second, stage.replicas)).stage if stages else 0

    def _run(self, is_done: Callable[[], bool], *, may_wait: bool = True) -> None:
        """A callback may call this again, and so take the outer call's plan away."""
        if not self.replica.version.epoch and self._plan is None:
            self.replica.stage.note_start()
        with self._taking_part():
            waits_until = math.inf if may_wait else self.service.now() + self.service.config.averaging_timeout
            while not (is_done() or self.has_left):
                try:
                    self._take_turn(waits_until)
                except Overdue:
                    self._hurry_to_leave()

    @contextlib.contextmanager
    def _taking_part(self) -> Iterator[None]:
        """Those who evaluate after the end wait for a finished peer, which may be about to do so too."""
        was_paused = self._membership.status.activity is Activity.PAUSED
        self._membership.publish(activity=Activity.TRAINING)
        try:
            yield
        finally:
            self.replica.restore_buffers()
            if was_paused and not self.is_finished:
                self._membership.publish(activity=Activity.PAUSED)

    def _take_turn(self, waits_until: float) -> None:
        service = self.service
        self._membership.check_settings()
        if self._rollback is None and (order := service.rollbacks.take()):
            try:
                self.roll_back(order.epoch, order.generation)
            except CheckpointError as error:  # That is the asker's, and training goes on.
                order.settle(error)
            else:
                order.settle(None)
            return
        report = self._report()
        service.telemetry.restorable = [(each.version.generation, each.version.epoch) for each in report.saved]
        if (plan := service.wait(lambda: service.plan(report))) is None:
            return
        self._plan = plan
        self._worker.note_plan(plan)
        has_reached_it = self._reach(plan)
        if plan is not self._plan:
            return
        self._worker.failures.check(plan, self.id)
        self._worker.screener.check(plan)
        if report.is_leaving:
            self._leave_unless_needed(plan)
        elif not self._evaluated and (plan.is_over or (not plan.best.epoch and self._has_ended_before(plan))):
            self._conclude(plan)
        elif (move := balance.choose_move(plan)) and move[0] == self.id:
            self._move(move[1])
        elif plan.missing and not plan.awaits_spare_copies:
            self._await_missing(plan, waits_until, is_moving=move is not None)
        elif not has_reached_it:
            service.wait(lambda: service.idle(_IDLE_SECONDS))
        elif not plan.missing:
            self._work(plan, move[0] if move else None)

    def _work(self, plan: Plan, mover: PeerID | None) -> None:
        is_due = not plan.is_ending and (plan.is_extended or not self._is_at_the_end())
        if plan.evaluates:
            results = self._worker.evaluate(plan, self._evaluated)
            self._results = results if self._evaluated else self._results
        elif is_due and not self._worker.train(plan, mover):
            self._wait_because("no peer of stage 0 has batches; pass them to fit()")
            return
        self._warned_at = math.inf

    def _report(self) -> Report:
        replica, service, stage = self.replica, self.service, self.replica.stage
        version = replica.version
        stopped = max([self._stopped, service.control.stopped, *(v.generation for v in self._finals() if v.is_stopped)])
        is_ending = self._is_at_the_end() or (self._plan is not None and self._plan.is_ending)
        with service.busy():
            compares = is_ending or version.epoch % _EPOCHS_BETWEEN_COMPARISONS == 0
            fingerprint, tied = stage.fingerprints() if compares else (b"", {})
        is_wanted = stage.index == 0 and stopped < version.generation  # Also at the end, which someone may extend.
        return Report(
            stage=stage.index,
            version=version,
            terms=stage.terms_digest,
            fingerprint=fingerprint,
            tied=tied,
            staged=replica.staged,
            commit=replica.commit,
            saved=replica.checkpoints.saved(),
            is_spoilt=self._worker.is_spoilt,
            strikes=self._worker.screener.strikes,
            speed=self._worker.speed,
            wants_a_trial=self._worker.wants_a_trial,
            batch_size=self.feeder.usual_size() if is_wanted else 0.0,
            has_batches=self.feeder.has_batches,
            is_exhausted=stage.index == 0 and self.feeder.is_exhausted,
            evaluations=len(self._evaluated),
            rollback=self._rollback,
            changes=fitting_a_claim(service.requests.open(self.amendments.log, version.generation)),
            may_move=self._may_move,
            is_leaving=self._asked_to_leave_at is not None,
            is_at_the_end=self._is_at_the_end(),
            stopped=stopped,
        )

    def _is_at_the_end(self) -> bool:
        return self.replica.version.epoch >= (self.service.config.max_epochs or math.inf)

    def _finals(self) -> list[Version]:
        return [final for final in self.service.control.known.finals if final.origin == self.replica.version.origin]

    def _reach(self, plan: Plan) -> bool:
        replica, before = self.replica, self.replica.version
        with self.service.reaching():
            has_reached_it = replica.reach(plan)
        if (version := replica.version).history != before.history:
            is_next = plan.commit is not None and plan.commit.before.history == before.history
            self._worker.note_new_version(plan.commit if is_next else None)
        if version != before and replica.checkpoints.is_due(before, version):
            replica.try_to_save()
        if self._rollback and not plan.missing:
            wanted, self._rollback = self._rollback, None
            if plan.target != plain(wanted):
                raise CheckpointError(f"no peer of stage {plan.stages_without(wanted)} has saved epoch {wanted.epoch}")
            self.service.call(lambda: self.service.control.announce(version))
        if version != before:
            self.on_version(before)
        return has_reached_it

    def _move(self, stage: int) -> None:
        logger.info("This peer moves from stage %d to stage %d, which needs it more", self.replica.stage.index, stage)
        self._worker = Worker(self.service, self.replica, self._rules, self.feeder)
        with self.service.busy():
            self.replica.become(stage)

    def _await_missing(self, plan: Plan, waits_until: float, *, is_moving: bool) -> None:
        """We save, since a stage that comes back from a checkpoint of this epoch then costs the run nothing."""
        service, names = self.service, ", ".join(map(str, plan.missing))
        self.replica.try_to_save()
        self.replica.checkpoints.refresh()
        if is_moving:
            return
        problem = f"no peer has stage {names}" + (f" as of epoch {plan.best.epoch}" if plan.best.epoch else "")
        if service.now() >= waits_until:
            raise StageError(f"the pipeline cannot evaluate: {problem}, or is in fit() or evaluate() to serve it")
        service.wait(service.control.read)
        if self._has_ended_before(plan) and not self._evaluated:
            self._conclude(plan)
            return
        remedy = "Start a peer for it" + ", and let it resume from a checkpoint" * (plan.best.epoch > 0)
        self._wait_because(f"{problem}. {remedy}")

    def _wait_because(self, problem: str) -> None:
        """Peers that start together need a moment, and no warning."""
        now = self.service.now()
        if self._warned_at == math.inf:
            self._warned_at = now - _WARNING_SECONDS + 3 * _IDLE_SECONDS * (not self._worker.speed)
        if now >= self._warned_at + _WARNING_SECONDS:
            self._warned_at = now
            logger.warning("Run '%s' waits, because %s", self.service.config.run_id, problem)
        self.service.wait(lambda: self.service.idle(_IDLE_SECONDS))

    def _conclude(self, plan: Plan) -> None:
        service, self.is_finished = self.service, True
        if plan.missing:
            self.replica.reach_the_end()
            service.wait(service.control.read)
        final = msgspec.structs.replace(self.replica.version, is_final=True, is_stopped=plan.is_stopped)
        self._membership.publish(version=final)
        if plan.target and plan.is_over:
            service.wait(lambda: service.control.announce(final))
        if (end := service.control.milestone).is_end and end > (final.generation, final.epoch):
            logger.warning("The run finished at epoch %d, but not all of its stages remain", end.epoch)
        logger.info("Run '%s' has finished, and this peer has epoch %d", service.config.run_id, final.epoch)
        self.replica.save()
        service.wait(service.telemetry.await_savers)
        service.wait(self.replica.publisher.await_followers)

    def _leave_unless_needed(self, plan: Plan) -> None:
        """We stay while our stage's other members still download it from us."""
        stage = self.replica.stage.index
        if plan.members[stage] and not plan.workers[stage] and self.id in plan.holders[stage]:
            self.replica.try_to_save()
        else:
            self._leave()

    def _hurry_to_leave(self) -> None:
        deadline = (self._asked_to_leave_at or 0.0) + _HAND_OVER_SECONDS
        if self.service.now() >= deadline:
            self._leave()
        else:
            self.service.set_deadline(deadline)

    def _leave(self) -> None:
        self.has_left = True
        self.service.set_deadline(None)
        self._membership.publish(activity=Activity.AWAY)
        logger.info("Leaving run '%s' at epoch %d", self.service.config.run_id, self.replica.version.epoch)
        self.replica.save()
