"""One process as a peer of a run: what the Optimizer's methods do, once their arguments have been checked."""

import contextlib
import logging
import time
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler

from covey.averaging.report import RoundReport
from covey.errors import NotRunningError
from covey.net import PeerID
from covey.optim.assembly import Parts
from covey.optim.checkpoints import Checkpoints, Scaler
from covey.optim.driver import run_here
from covey.optim.groups import model_groups
from covey.optim.progress import Progress
from covey.optim.saving import Saver
from covey.utils.clock import get_dht_time

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 2.0


class Standing(NamedTuple):
    """Where a peer is in its run. The Optimizer's properties describe the fields."""

    local_epoch: int
    local_progress: Progress
    peer_id: PeerID
    last_round: dict[PeerID, int]
    last_report: RoundReport | None
    fingerprint: str


class Peer:
    """Making one joins the run."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self._tracker, self._trainee, self._state = parts, parts.tracker, parts.trainee, parts.state
        self._reported_at = -_REPORT_SECONDS
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.shutdown)
            self._epochs = parts.start()
            on_failure.pop_all()
        self._saver = Saver(parts.mode, parts.run_state, self._trainee, self._epochs)
        self._checkpoints = Checkpoints(self._saver)
        self._tracker.performance_ema.reset_timer()

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._state.optimizer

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
        return Standing(epoch, progress, rounds.peer_id, epochs.last_round, report, fingerprint)

    def step(self, batch_size: int, loss_scale: float | None) -> bool:
        """`loss_scale` is the factor in the gradients, or None if they have overflowed. Return whether they have."""
        self._state.check_still_frozen()
        self._saver.notice_changes()
        if self._admit_gradients(loss_scale):
            speed = self._tracker.performance_ema.update(batch_size)
            self._synchronize(self._epochs.step(batch_size, speed))
        self._checkpoints.save_if_due(self.standing.local_epoch)
        return loss_scale is None

    def catch_up(self) -> None:
        if not self.parts.is_auxiliary:
            self._saver.notice_changes()
        self._synchronize(self._epochs.catch_up())

    def flush(self) -> None:
        self._trainee.stepper.finish()
        self._synchronize(self._epochs.flush())

    def is_behind(self) -> bool:
        return self._epochs.is_behind

    def state_dict(self) -> dict[str, Any]:
        return self._saver.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._restoring():
            self._saver.load_state_dict(state_dict)

    def save_checkpoint(self, path: Path, scaler: Scaler | None, extra: Any) -> None:
        self._checkpoints.save(path, scaler, extra)

    def load_checkpoint(self, path: Path, scaler: Scaler | None) -> Any:
        with self._restoring():
            return self._checkpoints.load(path, scaler)

    def save_periodically(self, folder: Path, every: int, keep: int, scaler: Scaler | None) -> None:
        self._checkpoints.save_periodically(folder, every, keep, scaler, self.standing.local_epoch)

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
        for service in (self._tracker, self.parts.rounds, self.parts.run_state):
            service.shutdown()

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
            with self._tracker.pause_updates():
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
