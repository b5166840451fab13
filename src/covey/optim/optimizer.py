"""The optimizer that turns a training loop into a peer."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler

from covey.averaging.report import RoundReport
from covey.compression import CompressionBase
from covey.dht import DHT
from covey.errors import NotRunningError
from covey.net import PeerID
from covey.optim.assembly import Parts, Timeouts
from covey.optim.checkpoints import Checkpoints, Scaler
from covey.optim.driver import run_here
from covey.optim.groups import model_groups
from covey.optim.inner_optimizer import OptimizerSpec, Params, has_narrow_weights, listed
from covey.optim.modes import Mode, Switches
from covey.optim.progress import Progress
from covey.optim.saving import Saver
from covey.optim.scaler import GradScaler, ScaledOptimizer
from covey.optim.schedule import SchedulerSpec
from covey.optim.strategies import Strategy
from covey.utils.checks import check_count
from covey.utils.clock import get_dht_time

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REPORT_SECONDS = 2.0
_AUXILIARY_STEP_SECONDS = 0.1


class Optimizer(ScaledOptimizer):
    """Trains one model together with every peer that has the same `run_id`.

    Call `step` after each backward pass. By default, gradients accumulate until the swarm has `target_batch_size`
    samples; then all peers take one identical step on their weighted mean, which ends an epoch. A `strategy` sends
    less. Peers may join, leave or die at any time. `docs/training.md` describes the arguments.
    """

    def __init__(
        self,
        *,
        dht: DHT,
        run_id: str,
        optimizer: OptimizerSpec,
        target_batch_size: int | None = None,
        strategy: Strategy | None = None,
        params: Params | None = None,
        scheduler: SchedulerSpec | None = None,
        model: torch.nn.Module | None = None,
        batch_size_per_step: int | None = None,
        max_grad_norm: float | None = None,
        min_group_size: int = 1,
        target_group_size: int | None = None,
        max_slowdown: float | None = None,
        matchmaking_time: float = 15.0,
        averaging_timeout: float = 60.0,
        allreduce_timeout: float | None = None,
        next_chunk_timeout: float | None = None,
        load_state_timeout: float = 600.0,
        shutdown_timeout: float = 5.0,
        average_state_every: int = 1,
        client_mode: bool | None = None,
        grad_compression: CompressionBase | None = None,
        state_averaging_compression: CompressionBase | None = None,
        averager_opts: dict[str, Any] | None = None,
        tracker_opts: dict[str, Any] | None = None,
        performance_ema_alpha: float = 0.1,
        verbose: bool = False,
        delay_state_averaging: bool | None = None,
        reuse_grad_buffers: bool = False,
        accumulate_grads_on: torch.device | str | None = None,
        offload_optimizer: bool | None = None,
        delay_optimizer_step: bool | None = None,
        delay_grad_averaging: bool = False,
        use_local_updates: bool = False,
        auxiliary: bool = False,
        load_state_compression: CompressionBase | None = None,
        average_opt_statistics: Sequence[str] = (),
        extra_tensors: Sequence[torch.Tensor] = (),
        grad_averager_factory: Callable[..., Any] | None = None,
    ) -> None:
        self.batch_size_per_step, self.verbose = batch_size_per_step, verbose
        if batch_size_per_step is not None:
            check_count("batch_size_per_step", batch_size_per_step)
        params = listed(params)
        self._mode = Mode(
            Switches(
                strategy=strategy,
                target_batch_size=target_batch_size,
                has_optimizer_factory=not isinstance(optimizer, torch.optim.Optimizer),
                has_narrow_weights=has_narrow_weights(params, model),
                offload_optimizer=offload_optimizer,
                delay_optimizer_step=delay_optimizer_step,
                delay_grad_averaging=delay_grad_averaging,
                delay_state_averaging=delay_state_averaging,
                use_local_updates=use_local_updates,
                reuse_grad_buffers=reuse_grad_buffers,
                accumulate_grads_on=accumulate_grads_on,
                average_state_every=average_state_every,
                average_opt_statistics=average_opt_statistics,
                grad_averager_factory=grad_averager_factory,
                grad_compression=grad_compression,
                state_averaging_compression=state_averaging_compression,
                max_grad_norm=max_grad_norm,
            )
        )
        parts = Parts(
            dht,
            run_id,
            self._mode,
            Timeouts(averaging_timeout, load_state_timeout),
            training={
                "optimizer": optimizer,
                "params": params,
                "scheduler": scheduler,
                "model": model,
                "extra_tensors": extra_tensors,
            },
            averaging={
                "client_mode": client_mode,
                "auxiliary": auxiliary,
                "min_group_size": min_group_size,
                "target_group_size": target_group_size,
                "max_slowdown": max_slowdown,
                "min_matchmaking_time": matchmaking_time,
                "allreduce_timeout": allreduce_timeout,
                "next_chunk_timeout": next_chunk_timeout,
                "shutdown_timeout": shutdown_timeout,
                "state_compression": load_state_compression,
                **(averager_opts or {}),
            },
            tracking={
                "client_mode": client_mode,
                "performance_ema_alpha": performance_ema_alpha,
                **(tracker_opts or {}),
            },
        )
        self.dht, self.run_id, self.target_batch_size = dht, run_id, parts.options.target_batch_size
        self.strategy, self.auxiliary = self._mode.strategy, parts.is_auxiliary
        self.tracker, self.state_averager, self.grad_averager = parts.tracker, parts.run_state, parts.gradients
        self.reuse_grad_buffers = bool(parts.gradients and parts.gradients.reuse_grad_buffers)
        self._state, self._trainee, self._rounds = parts.run_state.state, parts.trainee, parts.rounds

        self._is_built = False
        super().__init__(self.opt.param_groups, self.opt.defaults)
        self._is_built = True
        self._mirror_inner_optimizer()
        self._reported_at = -_REPORT_SECONDS
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.shutdown)
            self._epochs = parts.start()
            on_failure.pop_all()
        self._saver = Saver(self._mode, self.state_averager, self._trainee, self._epochs)
        self._checkpoints = Checkpoints(self._saver)
        self.tracker.performance_ema.reset_timer()

    @property
    def opt(self) -> torch.optim.Optimizer:
        """The optimizer that takes the steps."""
        return self._state.optimizer

    @property
    def scheduler(self) -> LRScheduler | None:
        return self.state_averager.scheduler

    @property
    def local_epoch(self) -> int:
        """How many epochs lie behind this peer's weights. An auxiliary has none, and reports the run's."""
        if self.auxiliary:
            return self.tracker.global_epoch
        return self._epochs.stamp.epoch if self._epochs.is_exchanging else self._state.epoch

    @property
    def local_progress(self) -> Progress:
        return self.tracker.local_progress

    @property
    def peer_id(self) -> PeerID:
        """This peer's key in `last_round`."""
        return self._rounds.peer_id

    @property
    def last_round(self) -> dict[PeerID, int]:
        """Whose samples, and how many, made the last step that this peer took."""
        return dict(self._epochs.last_round)

    @property
    def last_report(self) -> RoundReport | None:
        """Where the time and the bytes of the last epoch's round went."""
        return self._rounds.last_report if self.auxiliary else self._epochs.last_report

    @property
    def fingerprint(self) -> str:
        """A hash of the shared weights as of the last epoch. Peers on like hardware have the same one."""
        return self._trainee.fingerprint.hex()

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], T] | None = None,
        batch_size: int | None = None,
        grad_scaler: GradScaler | None = None,
    ) -> T | None:
        """Count the gradients in `.grad` as the mean over `batch_size` samples, and end the epoch if it is due.

        A peer that is behind drops this batch, and catches up. Return what `closure` returns.
        """
        if self.auxiliary:
            self._step_as_auxiliary(closure, batch_size)
            return None
        batch_size = self._check_batch_size(batch_size)
        if grad_scaler is not None and not isinstance(grad_scaler, GradScaler):
            raise TypeError("grad_scaler must be a covey.GradScaler; with torch's, call scaler.step(optimizer)")
        self._check_alive()
        with torch.enable_grad():
            loss = closure() if closure else None
        self._state.check_still_frozen()
        self._saver.notice_changes()
        if self._admit_gradients(grad_scaler):
            speed = self.tracker.performance_ema.update(batch_size)
            self._synchronize(self._epochs.step(batch_size, speed))
        if grad_scaler:
            grad_scaler.hold_scale(self.reuse_grad_buffers and self.local_progress.steps > 0)
        self._checkpoints.save_if_due(self.local_epoch)
        if self.verbose:
            self._report()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.reuse_grad_buffers:
            raise ValueError(
                "with reuse_grad_buffers=True, gradients add up in .grad; the Optimizer clears them itself"
            )
        super().zero_grad(set_to_none)

    def load_state_from_peers(self) -> None:
        """Catch up with the swarm now, which otherwise the next `step` does at the cost of its batch."""
        self._check_alive()
        if not self.auxiliary:
            self._saver.notice_changes()
        self._synchronize(self._epochs.catch_up())

    def wait_for_delayed_updates(self) -> None:
        """Wait for a round or an update that runs in the background, and apply it to the model."""
        self._check_alive()
        self._trainee.stepper.finish()
        self._synchronize(self._epochs.flush())

    def is_synchronized_with_peers(self) -> bool:
        """Whether no peer has a state that this one should take."""
        return not self._epochs.is_behind

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, plus `["state"]["local_epoch"]`, and a strategy's state under "covey"."""
        return self._saver.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict`, and move the scheduler to its epoch. Load the model's weights first."""
        with self._restoring():
            self._saver.load_state_dict(state_dict)

    def save_checkpoint(self, path: str | os.PathLike[str], *, scaler: Scaler | None = None, extra: Any = None) -> None:
        """Write all that this peer needs to resume, and any `extra` data of yours, to one file, whole or not at all."""
        self._checkpoints.save(Path(path), scaler, extra)

    def load_checkpoint(self, path: str | os.PathLike[str], *, scaler: Scaler | None = None) -> Any:
        """Restore the model and this Optimizer from a file, or a folder's newest whole one. Return `extra`."""
        with self._restoring():
            return self._checkpoints.load(Path(path), scaler)

    def save_periodically(
        self, folder: str | os.PathLike[str], *, every: int = 10, keep: int = 3, scaler: Scaler | None = None
    ) -> None:
        """From now on, let `step` write a checkpoint after each `every` epochs, and keep the last `keep`."""
        self._checkpoints.save_periodically(Path(folder), every, keep, scaler, self.local_epoch)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_built:
            raise ValueError(
                "a run's parameter groups are fixed, since all peers share them; pass them all at the start"
            )

    def is_alive(self) -> bool:
        return self.tracker.is_alive() and self._rounds.is_alive()

    def shutdown(self) -> None:
        """Leave the run. The others do not wait for this peer. Safe to repeat."""
        for service in (self.tracker, self._rounds, self.state_averager):
            service.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"Optimizer(run_id={self.run_id!r}, local_epoch={self.local_epoch}, opt={self.opt!r})"

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("an Optimizer holds live connections and cannot be copied or pickled; save its state_dict()")

    def _check_alive(self) -> None:
        if not self.is_alive():
            raise NotRunningError("this Optimizer, or its DHT, was shut down")

    def _check_batch_size(self, batch_size: int | None) -> int:
        batch_size = self.batch_size_per_step if batch_size is None else batch_size
        if batch_size is None and self.strategy.inner_steps is None:
            raise ValueError("pass batch_size to step(), or batch_size_per_step to the Optimizer")
        return 1 if batch_size is None else check_count("batch_size", batch_size)

    def _step_as_auxiliary(self, closure: object, batch_size: int | None) -> None:
        """The work goes on in the background. The short wait keeps a loop of steps from spinning."""
        if closure or batch_size:
            raise ValueError("an auxiliary peer trains nothing, so its step() takes no closure and no batch_size")
        self._check_alive()
        self.tracker.await_news(_AUXILIARY_STEP_SECONDS)

    def _admit_gradients(self, scaler: GradScaler | None) -> bool:
        scale = scaler.admit_gradients(self) if scaler else 1.0
        if self.reuse_grad_buffers and self.local_progress.steps and scale != self._trainee.stepper.loss_scale:
            scale = None  # The buffers hold a sum at two scales.
        if scale is None and self.reuse_grad_buffers:
            self._epochs.drop_batches()
        self._trainee.stepper.loss_scale = scale or 1.0
        return scale is not None

    def _synchronize(self, work: Coroutine[Any, Any, object]) -> None:
        try:
            with self.tracker.pause_updates():
                run_here(work)
        finally:
            if self._trainee.is_torn and not self._epochs.is_exchanging:
                # Ctrl-C or an error cut an update short. Under its old history, this state would take the same
                # step again and then be averaged into the others'. Under a new one it loses, and is replaced.
                self.state_averager.local_epoch = self._epochs.stamp.epoch
                self._saver.start_over()
            self._follow_progress()
            self._mirror_inner_optimizer()

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        self._check_alive()
        if self.auxiliary:
            raise ValueError("an auxiliary peer trains nothing, so it has no state to restore")
        try:
            yield
        finally:
            self._follow_progress()
            self._mirror_inner_optimizer()

    def _follow_progress(self) -> None:
        progress = self.local_progress
        self._state.follow_inner_steps(progress.epoch + progress.has_offered, progress.steps)

    def _mirror_inner_optimizer(self) -> None:
        """Loading a state replaces these objects."""
        self.state, self.param_groups = self.opt.state, model_groups(self._state)

    def _report(self) -> None:
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            swarm = self.tracker.global_progress
            logger.info(
                "%s: epoch %d, %d/%d samples, %d peers, %.1f samples/s, next epoch in %.1f s",
                self.run_id,
                swarm.epoch,
                swarm.samples_accumulated,
                swarm.target_batch_size,
                swarm.num_peers + swarm.num_clients,
                swarm.samples_per_second,
                max(swarm.eta_next_epoch - get_dht_time(), 0),
            )
