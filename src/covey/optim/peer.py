"""One process as a peer of a run: what the Optimizer's methods do, once their arguments have been checked."""

import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler

from covey.averaging.report import RoundReport
from covey.averaging.state.transfer import Snapshot
from covey.averaging.tensors.reduction import is_finite
from covey.errors import AveragingError, CheckpointError, NonFiniteError, NotRunningError
from covey.net import PeerID
from covey.optim import abandoned, fetching
from covey.optim.assembly import Parts
from covey.optim.checkpoints import Checkpoints, Scaler
from covey.optim.driver import Overdue, run_here
from covey.optim.exporting import Export
from covey.optim.front_desk import Milestone
from covey.optim.groups import model_groups
from covey.optim.progress import Progress
from covey.optim.rollback import Rollback
from covey.optim.saving import Saver
from covey.optim.training_state import TrainingState
from covey.utils.clock import get_dht_time
from covey.utils.concurrency.runtime import in_worker

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REPORT_SECONDS = 2.0
# After a request to leave. Clouds give 30 s, and shutting down may take 5.
_LAST_ROUND_SECONDS, _HAND_OVER_SECONDS = 10.0, 17.0


class Standing(NamedTuple):
    """Where a peer is in its run. The Optimizer's properties describe the fields."""

    local_epoch: int
    local_progress: Progress
    peer_id: PeerID
    last_round: dict[PeerID, int]
    last_report: RoundReport | None
    fingerprint: str
    generation: int
    is_finished: bool
    has_left: bool
    save_failure: str | None  # Of the save at the run's end, or on leaving.


class Peer:
    """Making one joins the run."""

    place = 0, 1  # Its rank, and how many there are.

    def __init__(self, parts: Parts) -> None:
        self.parts, self._tracker, self._trainee, self._state = parts, parts.tracker, parts.trainee, parts.state
        self._reported_at = -_REPORT_SECONDS
        self._asked_to_leave_at: float | None = None
        self._has_left, self._on_shutdown = False, contextlib.ExitStack()
        self._warned_of: Milestone | None = None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.shutdown)
            self._epochs = parts.start(self._give)
            self._saver = Saver(parts.mode, parts.run_state, self._trainee, self._epochs)
            self._checkpoints = Checkpoints(self._saver)
            self._on_shutdown.callback(self._checkpoints.close)
            self._trainee.save_abandoned = self._save_abandoned
            self.end_if_due()
            on_failure.pop_all()
        self._tracker.performance_ema.reset_timer()

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._state.optimizer

    @property
    def states(self) -> tuple[TrainingState, TrainingState]:
        """That of this process's model, and that of `optimizer`."""
        return self._state, self._state

    @property
    def scheduler(self) -> LRScheduler | None:
        return self.parts.run_state.scheduler

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return model_groups(self._state, self._state.parameters)

    @property
    def standing(self) -> Standing:
        epochs, rounds = self._epochs, self.parts.rounds
        epoch, report = epochs.stamp.epoch if epochs.is_exchanging else self._state.epoch, epochs.last_report
        if self.parts.is_auxiliary:
            epoch, report = self._tracker.global_epoch, rounds.last_report
        progress, fingerprint = self._tracker.local_progress, self._trainee.fingerprint.hex()
        is_finished = epochs.ending.is_due if self.parts.is_auxiliary else epochs.ending.is_over
        course = epochs.stamp.generation, is_finished, self._has_left, self._checkpoints.failure
        return Standing(epoch, progress, rounds.peer_id, epochs.last_round, report, fingerprint, *course)

    def run(self, call: str, work: Callable[["Peer"], T]) -> T:
        """A site does this on its first rank, once all have made the `call`."""
        return work(self)

    def step(self, batch_size: int, loss_scale: float | None) -> bool:
        """`loss_scale` is the factor in the gradients, or None if they have overflowed. Return whether they have."""
        self._saver.note_step()
        if self._asked_to_leave_at is None and not self._epochs.ending.is_over:
            self._epochs.journal.count(batch_size)
            if self._state.edits.are_spoilt:
                self._synchronize(self._epochs.recover(NonFiniteError("its weights held NaN or infinity")))
            elif self._admit_gradients(loss_scale):
                speed = self._tracker.performance_ema.update(batch_size)
                self._synchronize(self._epochs.step(batch_size, speed))
            elif all(map(is_finite, self._state.parameters.values())):
                self._synchronize(self._epochs.end_if_due())
            else:  # Every batch would overflow, so no round would ever notice.
                self._synchronize(self._epochs.recover(NonFiniteError("its weights hold NaN or infinity")))
        self._follow_up()
        return loss_scale is None

    def publish_metrics(self, metrics: Mapping[str, SupportsFloat], weight: float | None) -> None:
        self._epochs.journal.add_metrics(metrics, weight)

    def catch_up(self) -> None:
        if not self.parts.is_auxiliary:
            self._saver.notice_changes()
            self._synchronize(self._epochs.catch_up())
            self._saver.expect_changes()
            if self._epochs.ending.is_over:  # The program may exit without another step.
                self._follow_up()

    def finish(self) -> None:
        stamp = max(self._epochs.company.stamps(), key=lambda stamp: stamp.rank)
        self._epochs.ending.hear(stamp.generation)
        if self.parts.is_auxiliary:
            self._tracker.announce(stamp.ended(b"", is_stopped=True))
        self.end_if_due()

    def end_if_due(self) -> None:
        if not self.parts.is_auxiliary and self._epochs.ending.is_due:
            self._saver.notice_changes()
            self._synchronize(self._epochs.end_if_due())
            self._follow_up()

    def pause(self) -> None:
        self._trainee.collect()
        if not self.parts.is_auxiliary:
            self._saver.notice_changes()
        self._synchronize(self._epochs.pause())
        self.leave_if_asked()

    def go_on(self) -> None:
        """After a pause, whose time is no part of this peer's speed."""
        if self._asked_to_leave_at is None:
            self.catch_up()
        self._tracker.performance_ema.reset_timer()
        self._follow_up()

    def show_shared_weights(self) -> None:
        self._saver.check_has_state()
        self._saver.notice_changes()
        self.flush()
        self._trainee.show_shared_weights()

    def hide_shared_weights(self) -> None:
        self._trainee.hide_shared_weights()

    def export(self, output: Path, frozen: bool) -> list[Path]:
        self._saver.check_has_state()
        if self.is_alive():
            self._saver.notice_changes()
            self.flush()
        final, generation, epoch = self._tracker.milestone, self._epochs.stamp.generation, self._state.epoch
        if final.is_end and generation < final.generation:
            raise CheckpointError("the run was rolled back before it finished, and this peer has the abandoned weights")
        if final.is_end and (generation, epoch) < final:
            raise CheckpointError(f"the run finished at epoch {final.epoch}, and this peer has only epoch {epoch}")
        if not epoch and self.is_alive() and self.is_behind() and self._epochs.company.lag() > 0:
            raise CheckpointError("this peer has none of the run's training yet; call load_state_from_peers() first")
        with self.parts.run_state.get_tensors():
            return self._export(self._trainee.finished_weights(), frozen).write(output)

    def request_leave(self) -> None:
        if self._asked_to_leave_at is None:
            self._asked_to_leave_at = self._tracker.now()
            self._tracker.cut_waits_short(self._asked_to_leave_at + _LAST_ROUND_SECONDS)

    def leave_if_asked(self) -> None:
        """Saving comes before handing over, since the others may be leaving too."""
        if self._asked_to_leave_at is None or self._has_left:
            return
        self._has_left = True
        if self._trainee.hides_own_weights:  # The save would lack our local steps.
            self._trainee.hide_shared_weights()
        with contextlib.suppress(AveragingError):
            self.flush()
        self._tracker.cut_waits_short(None)
        self._synchronize(self._epochs.abandon())
        self._synchronize(self._epochs.pause())
        if not self.parts.is_auxiliary:
            self._saver.notice_changes()
            self._trainee.undo_edits()
        self._checkpoints.save_last()
        self._tracker.cut_waits_short(self._asked_to_leave_at + _HAND_OVER_SECONDS)
        self._synchronize(self._epochs.hand_over())
        logger.info("Leaving run '%s' at epoch %d", self.parts.options.run_id, self._state.epoch)

    def drop_batches(self) -> None:
        self._epochs.drop_batches()

    def flush(self) -> None:
        self._trainee.stepper.finish()
        self._synchronize(self._epochs.flush())
        if self._asked_to_leave_at is None:
            self._checkpoints.save_if_due()

    def is_behind(self) -> bool:
        return self._epochs.is_behind

    def state_dict(self) -> dict[str, Any]:
        return self._saver.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._restoring():
            self._saver.load_state_dict(state_dict)

    def save_checkpoint(self, path: Path, scaler: Scaler | None, extra: Any, frozen: bool) -> None:
        self._checkpoints.save(path, scaler, extra, frozen)

    def load_checkpoint(self, path: Path, scaler: Scaler | None, rollback: Rollback | None) -> Any:
        if rollback:
            rollback.changes_for(self._state.hyperparameters())  # A mistake here is not the file's.
            stamps = self._epochs.company.stamps()
            generations = [self._tracker.read_milestone().generation, *(stamp.generation for stamp in stamps)]
            rollback = rollback._replace(after_generation=max(generations))
        with self._restoring():
            extra = self._checkpoints.load(path, scaler, rollback)
        if rollback:
            self._tracker.announce(self._epochs.stamp)
            self._checkpoints.save_if_due()
        return extra

    def save_periodically(self, folder: Path, every: int, keep: int, scaler: Scaler | None) -> None:
        self._checkpoints.save_periodically(folder, every, keep, scaler)

    def prepare_to_resume(self) -> bool:
        return self._checkpoints.prepare_to_resume()

    def report_if_due(self) -> None:
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            swarm = self._tracker.global_progress
            logger.info(
                "%s: epoch %d, %d/%d samples, %d peers, %.1f samples/s, next epoch in %.1f s",
                self.parts.options.run_id,
                swarm.epoch,
                swarm.samples_accumulated,
                swarm.target_batch_size,
                swarm.num_peers + swarm.num_clients,
                swarm.samples_per_second,
                max(swarm.eta_next_epoch - get_dht_time(), 0),
            )

    def is_alive(self) -> bool:
        return self._tracker.is_alive() and self.parts.rounds.is_alive()

    def check_alive(self) -> None:
        if not self.is_alive():
            raise NotRunningError("this Optimizer, or its DHT, was shut down")

    def shutdown(self) -> None:
        self._on_shutdown.close()
        for service in (self._tracker, self.parts.rounds, self.parts.run_state):
            service.shutdown()

    def _follow_up(self) -> None:
        self._warn_if_stranded()
        if self._asked_to_leave_at is None:
            self._checkpoints.save_if_due()
        if self._epochs.ending.is_over:
            self._synchronize(self._tracker.await_keepers())
        self.leave_if_asked()

    def _warn_if_stranded(self) -> None:
        """The DHT knows of a state that no peer here has."""
        known, stamp = self._tracker.milestone, self._epochs.stamp
        if (stamp.generation, stamp.epoch) >= known or known == self._warned_of or self._epochs.company.is_behind():
            return
        if self._epochs.ending.is_over and known.is_end:
            course = "was rolled back, and finished" if stamp.generation < known.generation else "finished"
            logger.warning("The run %s at epoch %d, but no peer with those weights remains", course, known.epoch)
            self._warned_of = known
        elif stamp.generation < known.generation:
            logger.warning(
                "The run was rolled back. This peer's training will be lost once one with that state is back"
            )
            self._warned_of = known

    def _export(self, weights: Mapping[str, torch.Tensor], frozen: bool) -> Export:
        return Export.of_state(self._state, weights, self._trainee.riders.agreed_buffers(), frozen=frozen)

    def _save_abandoned(self) -> str | None:
        run_id, folder = self.parts.options.run_id, self._checkpoints.folder
        with self.parts.run_state.get_tensors():
            path = abandoned.save(self._shared_checkpoint, run_id, self._epochs.stamp, folder)
        return str(path) if path else None

    def _shared_checkpoint(self) -> dict[str, Any]:
        return self._saver.shared_content() | {"scaler": None, "extra": None}

    async def _give(self, subject: bytes) -> Snapshot | None:
        def take() -> Snapshot:
            with self.parts.run_state.get_tensors():
                if subject == fetching.CHECKPOINT:
                    return fetching.snapshot_of(self._shared_checkpoint())
                return fetching.snapshot_of(
                    self._export(self._trainee.agreed.weights, subject == fetching.WITH_FROZEN).plain()
                )

        return None if self.parts.is_auxiliary else await in_worker(take)

    def _admit_gradients(self, scale: float | None) -> bool:
        reuses_buffers, stepper = self.parts.mode.reuses_grad_buffers, self._trainee.stepper
        if reuses_buffers and self._tracker.local_progress.steps and scale != stepper.loss_scale:
            scale = None  # The buffers hold a sum at two scales.
        if scale is None and reuses_buffers:
            self._epochs.drop_batches()
        stepper.loss_scale = scale or 1.0
        return scale is not None

    def _synchronize(self, work: Coroutine[Any, Any, object]) -> None:
        try:
            with self._tracker.pause_updates(), contextlib.suppress(Overdue):
                run_here(work)
        finally:
            if self._trainee.is_torn and not self._epochs.is_exchanging:
                # Ctrl-C or an error cut an update short. Under its old history, this state would take the same
                # step again and then be averaged into the others'. Under a new one it loses, and is replaced.
                self.parts.run_state.local_epoch = self._epochs.stamp.epoch
                self._saver.start_over()
            self._follow_progress()

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        if self.parts.is_auxiliary:
            raise ValueError("an auxiliary peer trains nothing, so it has no state to restore")
        try:
            yield
        finally:
            self._follow_progress()

    def _follow_progress(self) -> None:
        progress = self._tracker.local_progress
        self._state.follow_inner_steps(progress.epoch + progress.has_offered, progress.steps)
