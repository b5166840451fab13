"""The optimizer that turns a training loop into a peer."""

import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Self, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler

from covey.averaging.member import check_prefix
from covey.averaging.report import RoundReport
from covey.compression import CompressionBase, NoCompression
from covey.dht import DHT
from covey.errors import NotRunningError
from covey.net import PeerID
from covey.optim.driver import RunTracker, run_here
from covey.optim.epochs import EpochOptions
from covey.optim.progress import Progress
from covey.optim.schedule import SchedulerSpec
from covey.optim.settings import run_settings
from covey.optim.trainee import RunGradients, RunState, TorchTrainee
from covey.optim.training_state import OptimizerSpec, Params
from covey.optim.unbuilt import refuse_unbuilt
from covey.utils.checks import check_amount, check_count
from covey.utils.clock import get_dht_time

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REPORT_SECONDS = 2.0


class Optimizer(torch.optim.Optimizer):
    """Trains one model together with every peer that has the same `run_id`.

    Call `step` after each backward pass. Gradients accumulate until the swarm has `target_batch_size`
    samples; then all peers take one identical step on their weighted mean, which ends an epoch. Peers may
    join, leave or die at any time. `docs/training.md` describes the arguments.
    """

    def __init__(
        self,
        *,
        dht: DHT,
        run_id: str,
        target_batch_size: int,
        optimizer: OptimizerSpec,
        params: Params | None = None,
        scheduler: SchedulerSpec | None = None,
        model: torch.nn.Module | None = None,
        batch_size_per_step: int | None = None,
        min_group_size: int = 1,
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
        delay_state_averaging: bool = True,
        reuse_grad_buffers: bool = False,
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
        averager_opts = dict(averager_opts or {})
        min_group_size = averager_opts.pop("min_group_size", min_group_size)
        max_slowdown = averager_opts.pop("max_slowdown", max_slowdown)
        refuse_unbuilt(
            reuse_grad_buffers=reuse_grad_buffers,
            offload_optimizer=offload_optimizer,
            delay_optimizer_step=delay_optimizer_step,
            delay_grad_averaging=delay_grad_averaging,
            use_local_updates=use_local_updates,
            auxiliary=auxiliary or averager_opts.get("auxiliary"),
            load_state_compression=not isinstance(load_state_compression, NoCompression | None),
            average_opt_statistics=average_opt_statistics,
            extra_tensors=extra_tensors,
            grad_averager_factory=grad_averager_factory,
            # Several groups in one run would each be a fork.
            target_group_size=averager_opts.get("target_group_size"),
            initial_group_bits=averager_opts.get("initial_group_bits"),
            # Each of these would leave peers of one history with different weights.
            averaging_alpha=averager_opts.get("averaging_alpha", 1) != 1,
            state_compression=not isinstance(averager_opts.get("state_compression"), NoCompression | None),
        )
        self.dht, self.run_id, self.verbose = dht, check_prefix("run_id", run_id, spare=len("_state_averager")), verbose
        self.target_batch_size = check_count("target_batch_size", target_batch_size)
        self.batch_size_per_step = batch_size_per_step
        if batch_size_per_step is not None:
            check_count("batch_size_per_step", batch_size_per_step)
        matchmaking_time = check_amount("matchmaking_time", averager_opts.pop("min_matchmaking_time", matchmaking_time))
        shared = {
            "dht": dht,
            "client_mode": client_mode,
            "min_matchmaking_time": matchmaking_time,
            "allreduce_timeout": allreduce_timeout,
            "next_chunk_timeout": next_chunk_timeout,
            "shutdown_timeout": shutdown_timeout,
            **averager_opts,
        }
        self.state_averager = RunState(
            prefix=f"{run_id}_state_averager",
            optimizer=optimizer,
            params=params,
            scheduler=scheduler,
            model=model,
            compression=state_averaging_compression,
            min_group_size=1,
            **shared,
        )
        self._state = state = self.state_averager.state
        self.grad_averager = RunGradients(
            state,
            prefix=f"{run_id}_grad_averager",
            compression=grad_compression,
            min_group_size=min_group_size,
            max_slowdown=max_slowdown,
            **shared,
        )
        options = EpochOptions(
            run_id=run_id,
            target_batch_size=self.target_batch_size,
            matchmaking_time=matchmaking_time,
            averaging_timeout=check_amount("averaging_timeout", averaging_timeout, allow_zero=False),
            load_state_timeout=check_amount("load_state_timeout", load_state_timeout, allow_zero=False),
            average_state_every=check_count("average_state_every", average_state_every),
            state_bytes=sum(tensor.nbytes for tensor in state.trained.values()),
        )
        settings = run_settings(
            state,
            target_batch_size=self.target_batch_size,
            average_state_every=average_state_every,
            grad_compression=self.grad_averager.compression,
            state_averaging_compression=self.state_averager.compression,
        )
        unshared = [name for name in state.buffers if name not in self.grad_averager.buffers]
        settings = [*settings, ("the number of buffers that start out non-finite", str(len(unshared)))]
        tracker_opts = {
            "client_mode": client_mode,
            "performance_ema_alpha": performance_ema_alpha,
            **(tracker_opts or {}),
        }
        self.tracker = RunTracker(dht, run_id, self.target_batch_size, settings, **tracker_opts)

        self._is_built = False
        super().__init__(self.opt.param_groups, self.opt.defaults)
        self._is_built = True
        self._mirror_inner_optimizer()
        self._trainee = TorchTrainee(self.grad_averager, self.state_averager)
        self._weights_may_be_new = True
        self._reported_at = -_REPORT_SECONDS

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.shutdown)
            self._epochs = self.tracker.start_epochs(self._trainee, options)
            self.grad_averager.start_as(self.tracker.member_index)
            self.state_averager.start_as(self.tracker.member_index)
            run_here(self._epochs.join(state.origin()))
            on_failure.pop_all()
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
        """How many steps lie behind this peer's weights."""
        return self._state.epoch

    @property
    def local_progress(self) -> Progress:
        return self.tracker.local_progress

    @property
    def peer_id(self) -> PeerID:
        """This peer's key in `last_round`."""
        return self.grad_averager.peer_id

    @property
    def last_round(self) -> dict[PeerID, int]:
        """Whose samples, and how many, made the last step that this peer took."""
        return dict(self._epochs.last_round)

    @property
    def last_report(self) -> RoundReport | None:
        """Where the time and the bytes of the last epoch's round went."""
        return self.grad_averager.last_report

    @property
    def fingerprint(self) -> str:
        """A hash of the trained weights as of the last epoch. Peers on like hardware have the same one."""
        return self._trainee.fingerprint.hex()

    def step(  # type: ignore[override]
        self, closure: Callable[[], T] | None = None, batch_size: int | None = None, grad_scaler: object = None
    ) -> T | None:
        """Count the gradients in `.grad` as the mean over `batch_size` samples, and end the epoch if it is due.

        A peer that is behind drops this batch, and catches up. Return what `closure` returns.
        """
        refuse_unbuilt(grad_scaler=grad_scaler)
        batch_size = self.batch_size_per_step if batch_size is None else batch_size
        if batch_size is None:
            raise ValueError("pass batch_size to step(), or batch_size_per_step to the Optimizer")
        batch_size = check_count("batch_size", batch_size)
        self._check_alive()
        with torch.enable_grad():
            loss = closure() if closure else None
        self._state.check_still_frozen()
        self._notice_new_weights()
        speed = self.tracker.performance_ema.update(batch_size)
        with self.tracker.pause_updates():
            self._synchronize(self._epochs.step(batch_size, speed))
        if self.verbose:
            self._report()
        return loss

    def load_state_from_peers(self) -> None:
        """Catch up with the swarm now, which otherwise the next `step` does at the cost of its batch."""
        self._check_alive()
        self._notice_new_weights()
        with self.tracker.pause_updates():
            self._synchronize(self._epochs.catch_up())

    def is_synchronized_with_peers(self) -> bool:
        """Whether no peer has a state that this one should take."""
        return not self._epochs.is_behind

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, with the epoch under `["state"]["local_epoch"]`."""
        state_dict = self.opt.state_dict()
        state_dict["state"]["local_epoch"] = self.local_epoch
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict`, and move the scheduler to its epoch. Load the model's weights first."""
        inner = {**state_dict, "state": dict(state_dict["state"])}
        epoch = check_count("local_epoch", inner["state"].pop("local_epoch", self.local_epoch), 0)
        self._check_alive()
        with self.state_averager.get_tensors():
            self._state.restore_optimizer(inner, epoch)
            self._start_over()
        self._mirror_inner_optimizer()
        self._weights_may_be_new = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_built:
            raise ValueError(
                "a run's parameter groups are fixed, since all peers share them; pass them all at the start"
            )

    def is_alive(self) -> bool:
        return self.tracker.is_alive() and self.grad_averager.is_alive()

    def shutdown(self) -> None:
        """Leave the run. The others do not wait for this peer. Safe to repeat."""
        for service in (self.tracker, self.grad_averager, self.state_averager):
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

    def _synchronize(self, work: Coroutine[Any, Any, object]) -> None:
        try:
            run_here(work)
        finally:
            if self._trainee.is_torn:
                # Ctrl-C or an error cut an update short. Under its old history, this state would take the same
                # step again and then be averaged into the others'. Under a new one it loses, and is replaced.
                self.state_averager.local_epoch = self._epochs.stamp.epoch
                self._start_over()
            self._mirror_inner_optimizer()

    def _mirror_inner_optimizer(self) -> None:
        """Loading a state replaces these objects."""
        self.state, self.param_groups = self.opt.state, self.opt.param_groups

    def _notice_new_weights(self) -> None:
        """Programs often load a model's weights, or set the epoch, after making or restoring its optimizer."""
        has_new_weights = self._weights_may_be_new and self._state.fingerprint() != self._trainee.fingerprint
        self._weights_may_be_new = False
        if has_new_weights or self.local_epoch != self._epochs.stamp.epoch:
            self._start_over()

    def _start_over(self) -> None:
        self._trainee.refresh_fingerprint()
        self._epochs.start_over(self.local_epoch, self._state.origin())
        self.state_averager.state_sharing_priority = self.local_epoch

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
