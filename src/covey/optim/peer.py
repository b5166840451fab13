"""One process as a peer of a run: what the Optimizer's methods do, once their arguments have been checked."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat, TypeVar

from covey.averaging.report import RoundReport
from covey.errors import AveragingError, CheckpointError, CoveyError, NonFiniteError, NotRunningError
from covey.follow.publisher import Publisher
from covey.net import PeerID
from covey.optim.changer import Changer
from covey.optim.checkpoint_content import Rollback, Saver
from covey.optim.checkpoint_policy import CheckpointPolicy, Scaler
from covey.optim.config import Config
from covey.optim.exports import Exports
from covey.optim.overlap import overlap_for
from covey.optim.training.display import Display
from covey.optim.training.hyperparameters import GivenOverrides, check_overrides, try_overrides
from covey.optim.training.learner import TorchLearner
from covey.optim.training.prediction import Prediction
from covey.optim.training.state import TrainingState
from covey.optim.views import TrackerView
from covey.run.background.control import Milestone
from covey.run.changes import Amendments, Change
from covey.run.foreground.participant import Participant
from covey.run.metrics import Mean
from covey.run.progress import Progress
from covey.run.saves import Save
from covey.run.service import LoopThread, Overdue, RunService
from covey.run.version import Version
from covey.tensors.devices import is_out_of_memory
from covey.tensors.norms import all_finite
from covey.utils.clock import get_dht_time
from covey.utils.performance_ema import PerformanceEMA

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REPORT_SECONDS = 2.0
# After a request to leave. Clouds give 30 s, and shutting down may take 5.
_LAST_ROUND_SECONDS, _HAND_OVER_SECONDS = 10.0, 17.0


class Status(NamedTuple):
    """Where a peer is in its run. The Optimizer's properties describe the fields."""

    local_epoch: int
    local_progress: Progress
    peer_id: PeerID
    last_round: dict[PeerID, int]
    last_report: RoundReport | None
    generation: int
    is_finished: bool
    has_left: bool
    save_failure: str | None  # Of the save at the run's end, or on leaving.
    amendments: Amendments


class Peer:
    """Making one joins the run. A `Site` has the same methods, for several processes."""

    place = 0, 1  # Its rank, and how many there are.

    def __init__(self, thread: LoopThread, config: Config, learner: TorchLearner) -> None:
        self.thread, self.config, self.learner, self._state = thread, config, learner, learner.state
        self.speed = PerformanceEMA(config.performance_ema_alpha, clock=thread.loop.time)
        self._reported_at = -_REPORT_SECONDS
        self._asked_to_leave_at: float | None = None
        self._has_left, self._on_shutdown = False, contextlib.ExitStack()
        self._warned_of: Milestone | None = None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.shutdown)
            thread.resources.callback(learner.release)
            self.service = service = RunService(thread, config, [*config.terms(), *learner.terms()], learner)
            self.tracker = TrackerView(service, thread, self.speed)
            self.participant = Participant(service, self._save_abandoned)
            self.changer, self.display = Changer(service, learner, self.participant), Display(learner)
            self.overlap = overlap_for(learner, self.participant)
            learner.on_new_layout = self._renew_overlap
            self._on_shutdown.callback(self._close_overlap)
            self._saver = Saver(config, learner, self.participant)
            self._checkpoints = CheckpointPolicy(self._saver, service)
            self._on_shutdown.callback(self._checkpoints.close)
            self.participant.join(self._state.digest())
            self._exports, self._publisher = Exports(learner, self._saver), None
            if not config.auxiliary:
                service.call(lambda: service.transfer.serve_exports(self._exports.snapshot))
                self._publisher = service.call(lambda: Publisher.start(service, self._exports.for_followers))
            self.end_if_due()
            on_failure.pop_all()
        self.speed.reset_timer()

    @property
    def leader(self) -> "Peer":
        return self

    @property
    def states(self) -> tuple[TrainingState, TrainingState]:
        """That of this process's model, and that of the optimizer that takes the steps."""
        return self._state, self._state

    @property
    def status(self) -> Status:
        epochs, termination = self.participant.epochs, self.participant.termination
        roster, version, is_auxiliary = self.service.membership.roster, self.participant.version, self.config.auxiliary
        own_epoch = version.epoch if epochs.is_exchanging else self._state.epoch
        return Status(
            local_epoch=self.tracker.global_epoch if is_auxiliary else own_epoch,
            local_progress=roster.status,
            peer_id=roster.me.id,
            last_round=epochs.last_round,
            last_report=self.service.rounds.peer.last_report if is_auxiliary else epochs.last_report,
            generation=version.generation,
            is_finished=termination.is_due if is_auxiliary else termination.is_over,
            has_left=self._has_left,
            save_failure=self._checkpoints.failure,
            amendments=self._state.amendments,
        )

    @property
    def fingerprint(self) -> str:
        """Apart from `status`, since it may wait for a device."""
        return self.learner.fingerprint.hex()

    def run(self, call: str, work: Callable[["Peer"], T]) -> T:
        """A site does this on its first rank, once all have made the `call`."""
        with self.display.suspended():
            return work(self)

    def end_batch(self, batch_size: int, loss_scale: float | None) -> None:
        """Before `step` unscales the gradients. `loss_scale` is None if the program has done so itself."""
        if self.overlap:
            self.overlap.end_batch(batch_size, loss_scale)

    def step(self, batch_size: int, loss_scale: float | None) -> bool:
        """`loss_scale` is the factor in the gradients, or None if they have overflowed.

        Return whether they have, which in a site the other ranks learn only from this.
        """
        self._saver.note_step()  # The program may have loaded other weights since the last call.
        participant, has_held_nan = self.participant, self._state.edits.are_spoilt
        if self.goes_on:
            self.service.log.count(batch_size)
            if is_usable := not has_held_nan and self._admit_gradients(loss_scale):
                self.speed.update(batch_size)
            with self._in_the_run(), self.learner.stepping():
                if is_usable:
                    participant.step(batch_size, self.speed.samples_per_second)
                elif has_held_nan or not all_finite(self._state.parameters.values()):
                    # Every batch would overflow, so no round would ever notice.
                    participant.recover(NonFiniteError("its weights held NaN or infinity"))
                else:
                    participant.end_if_due()
            self.roll_back_if_asked()
        if self.overlap:
            self.overlap.begin_batch()
        self._follow_up()
        return loss_scale is None

    def publish_metrics(self, metrics: Mapping[str, SupportsFloat], weight: float | None) -> None:
        self.service.log.add_metrics(metrics, weight)

    def report_metric(self, mean: Mean) -> None:
        self.changer.report(mean)

    def request(self, change: Change) -> None:
        """For an unfreezing that the program has made itself."""
        self.changer.request(change)

    def change(self, change: Change) -> None:
        if not self.config.auxiliary and self.participant.termination.is_due:
            self.catch_up()  # Another peer may have extended the run already.
        self.changer.request(change if change.unfreezing else self.learner.check_change(change))
        self._checkpoints.save_if_due()

    def catch_up(self) -> None:
        if not self.config.auxiliary:
            self._saver.notice_changes()
            with self._in_the_run():
                self.participant.catch_up()
            self._saver.expect_changes()
            if self.participant.termination.is_over:  # The program may exit without another step.
                self._follow_up()

    def finish(self) -> None:
        version = max(self.service.membership.versions(), key=lambda version: version.rank)
        self.participant.termination.stop(version.generation)
        if self.config.auxiliary:
            self._announce(version.ended(b"", is_stopped=True))
        self.end_if_due()

    def end_if_due(self) -> None:
        if not self.config.auxiliary and self.participant.termination.is_due:
            self._saver.notice_changes()
            with self._in_the_run():
                self.participant.end_if_due()
            self._follow_up()

    def pause(self) -> None:
        self.learner.collect()
        if not self.config.auxiliary:
            self._saver.notice_changes()
        with self._in_the_run():
            self.participant.pause()
        self.leave_if_asked()

    def go_on(self) -> None:
        """After a pause, whose time is no part of this peer's speed."""
        if self._asked_to_leave_at is None:
            self.catch_up()
        self.speed.reset_timer()
        self._follow_up()

    def show_shared_weights(self) -> None:
        self._saver.check_has_state()
        self._saver.notice_changes()
        self.flush()
        self.learner.show_shared_weights()

    def hide_shared_weights(self) -> None:
        self.learner.hide_shared_weights()

    def hide_prediction(self) -> None:
        self.learner.change_prediction(Prediction.hide)
        if self.learner.version.epoch > self.participant.version.epoch:  # A worker has taken the next step already.
            self.flush()

    def show_prediction(self) -> None:
        self.learner.change_prediction(Prediction.show)

    def export(self, output: Path, frozen: bool, ema: bool) -> list[Path]:
        self._saver.check_has_state()
        if self.is_alive():
            self._saver.notice_changes()
            self.flush()
        final = self.service.control.milestone
        generation, epoch = self.participant.version.generation, self._state.epoch
        if final.is_end and generation < final.generation:
            raise CheckpointError("the run was rolled back before it finished, and this peer has the abandoned weights")
        if final.is_end and (generation, epoch) < final:
            raise CheckpointError(f"the run finished at epoch {final.epoch}, and this peer has only epoch {epoch}")
        if not epoch and self.is_alive() and self.is_behind() and self.service.membership.lag() > 0:
            raise CheckpointError("this peer has none of the run's training yet; call load_state_from_peers() first")
        with self.learner.locked():
            files = self._exports.of(self.learner.finished_weights(), frozen=frozen, ema=ema).write(output)
        self.service.note_save(Save.at(output, generation, epoch, is_export=True))
        return files

    def request_leave(self) -> None:
        if self._asked_to_leave_at is None:
            self._asked_to_leave_at = self.service.now()
            self.service.set_deadline(self._asked_to_leave_at + _LAST_ROUND_SECONDS)

    def leave_if_asked(self) -> None:
        """Saving comes before handing over, since the others may be leaving too."""
        if self._asked_to_leave_at is None or self._has_left:
            return
        self._has_left = True
        self.run("leave", lambda _: self.display.show(None))
        if self.learner.hides_own_weights:  # The save would lack our local steps.
            self.learner.hide_shared_weights()
        with contextlib.suppress(AveragingError):
            self.flush()
        self.service.set_deadline(None)
        with self._in_the_run():
            self.participant.epochs.abandon()
            self.participant.pause()
        if not self.config.auxiliary:
            self._saver.notice_changes()
            self.learner.undo_edits()
        self._checkpoints.save_last()
        self.service.set_deadline(self._asked_to_leave_at + _HAND_OVER_SECONDS)
        with self._in_the_run():
            self.participant.hand_over()
        logger.info("Leaving run '%s' at epoch %d", self.config.run_id, self._state.epoch)

    def flush(self) -> None:
        self._state.finish_delayed_step()
        with self._in_the_run():
            self.participant.flush()
        if self._asked_to_leave_at is None:
            self._checkpoints.save_if_due()

    @property
    def goes_on(self) -> bool:
        return self._asked_to_leave_at is None and not self.participant.termination.is_over

    def needs_a_call(self) -> bool:
        """Whether `idle` would now do anything for the run, or leave it."""
        return self.participant.needs_a_call or self._asked_to_leave_at is not None

    def notice_loading(self) -> None:
        self._saver.notice_loading()

    def idle(self) -> None:
        """What a step would do, but for its batch."""
        if self.goes_on:
            before = self.participant.version
            with self._in_the_run():
                self.participant.idle()
            if self.participant.version != before:  # The model has the run's weights now, and not the program's.
                self._saver.note_download()
            self.roll_back_if_asked()
        self._follow_up()

    def stop_idling(self, *, has_batch: bool) -> None:
        if self.needs_a_call():
            self.idle()
        if self.goes_on and self.service.membership.status.is_idle:
            with self._in_the_run():
                self.participant.stop_idling(has_batch=has_batch)
            self.go_on()

    def is_behind(self) -> bool:
        return self.participant.is_behind

    def state_dict(self) -> dict[str, Any]:
        with self.display.suspended():
            return self._saver.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._restoring():
            self._saver.load_state_dict(state_dict)
            self.changer.extend_if_asked()

    def save_checkpoint(self, path: Path, scaler: Scaler | None, extra: Any, frozen: bool) -> None:
        with self.display.suspended():
            self._checkpoints.save(path, scaler, extra, frozen)

    def load_checkpoint(self, path: Path, scaler: Scaler | None, overrides: GivenOverrides | None = None) -> Any:
        """With `overrides`, which may be empty, roll the whole run back to it."""
        rollback = None
        if overrides is not None:
            changes = check_overrides(overrides, self._state.hyperparameters())
            try_overrides(self._state.optimizer, changes)
            recorded = self.service.call(self.service.control.read).generation
            rollback = Rollback(changes, max(recorded, *(v.generation for v in self.service.membership.versions())))
        with self._restoring():
            extra = self._checkpoints.load(path, scaler, rollback)
            if not rollback:
                self.changer.extend_if_asked()
        if rollback:
            self._announce(self.participant.version)
            self._checkpoints.save_if_due()
        return extra

    def roll_back_if_asked(self) -> None:
        """A failure is the asker's, and training goes on."""
        if order := self.service.rollbacks.take():
            try:
                with self._checkpoints.file_for(order) as path:
                    self.load_checkpoint(path, None, {})
            except CoveyError as error:
                order.settle(error)
            else:
                logger.info("Rolled run '%s' back to epoch %d, as a monitor asked", self.config.run_id, order.epoch)
                order.settle(None)

    def save_periodically(self, folder: Path, every: int, keep: int, scaler: Scaler | None) -> None:
        self._checkpoints.save_periodically(folder, every, keep, scaler)

    def prepare_to_resume(self) -> bool:
        return self._checkpoints.prepare_to_resume()

    def report_if_due(self) -> None:
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            swarm = self.tracker.global_progress
            logger.info(
                "%s: epoch %d, %d/%d samples, %d peers, %.1f samples/s, next epoch in %.1f s",
                self.config.run_id,
                swarm.epoch,
                swarm.samples_accumulated,
                swarm.target_batch_size,
                swarm.num_peers + swarm.num_clients,
                swarm.samples_per_second,
                max(swarm.eta_next_epoch - get_dht_time(), 0),
            )

    def is_alive(self) -> bool:
        return self.thread.is_alive()

    def check_alive(self) -> None:
        if not self.is_alive():
            raise NotRunningError("this Optimizer, or its DHT, was shut down")

    def shutdown(self) -> None:
        self._on_shutdown.close()
        self.thread.shutdown()

    def _follow_up(self) -> None:
        self._warn_if_stranded()
        if self._asked_to_leave_at is None:
            self._checkpoints.save_if_due()
        if self.participant.termination.is_over:
            with self._in_the_run():
                self.service.wait(self.service.telemetry.await_savers)
                if self._publisher:
                    self.service.wait(self._publisher.await_followers)
        self.leave_if_asked()

    def _warn_if_stranded(self) -> None:
        """The DHT knows of a state that no peer here has."""
        known, version = self.service.control.milestone, self.participant.version
        has_it = (version.generation, version.epoch) >= known
        if has_it or known == self._warned_of or self.service.membership.is_behind():
            return
        if self.participant.termination.is_over and known.is_end:
            course = "was rolled back, and finished" if version.generation < known.generation else "finished"
            logger.warning("The run %s at epoch %d, but no peer with those weights remains", course, known.epoch)
            self._warned_of = known
        elif version.generation < known.generation:
            logger.warning(
                "The run was rolled back. This peer's training will be lost once one with that state is back"
            )
            self._warned_of = known

    def _announce(self, version: Version) -> None:
        self.service.call(lambda: self.service.control.announce(version))

    def _save_abandoned(self) -> str | None:
        with self.learner.locked():
            path = self._checkpoints.save_abandoned(self._saver.shared_content)
        return str(path) if path else None

    def _renew_overlap(self) -> None:
        self._close_overlap()
        self.overlap = overlap_for(self.learner, self.participant)

    def _close_overlap(self) -> None:
        if self.overlap:
            self.overlap.close()

    def _admit_gradients(self, scale: float | None) -> bool:
        reuses_buffers, learner = self.config.reuse_grad_buffers, self.learner
        if reuses_buffers and self.service.membership.status.steps and scale != learner.loss_scale:
            scale = None  # The buffers hold a sum at two scales.
        if scale is None and reuses_buffers:
            self.participant.drop_batches()
        learner.loss_scale = scale or 1.0
        return scale is not None

    @contextlib.contextmanager
    def _in_the_run(self) -> Iterator[None]:
        """Around calls of the participant. They may wait for other peers, which is no part of this one's speed."""
        try:
            with self.speed.pause(), contextlib.suppress(Overdue):
                yield
        except AveragingError as error:
            if error.__cause__ and is_out_of_memory(error.__cause__):  # Programs catch torch's own error.
                raise error.__cause__ from None
            raise
        finally:
            if self.learner.is_torn and not self.participant.epochs.is_exchanging:
                # Ctrl-C or an error cut an update short. Under its old history, this state would take the same
                # step again and then be averaged into the others'. Under a new one it loses, and is replaced.
                with self.learner.locked():
                    self._state.set_epoch(self.participant.version.epoch)
                self._saver.start_over()
            self._follow_progress()

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        if self.config.auxiliary:
            raise ValueError("an auxiliary peer trains nothing, so it has no state to restore")
        try:
            with self.display.suspended():
                yield
        finally:
            self._follow_progress()

    def _follow_progress(self) -> None:
        progress = self.service.membership.status
        self._state.follow_inner_steps(progress.epoch + progress.has_offered, progress.steps)
