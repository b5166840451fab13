"""The optimizer that turns a training loop into a peer."""

import inspect
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, SupportsFloat, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler

from covey.averaging.report import RoundReport
from covey.compression import CompressionBase
from covey.data.loader import Seat, SwarmLoader
from covey.dht import DHT
from covey.net import PeerID
from covey.optim.assembly import Parts, Recipe, Timeouts
from covey.optim.averagers import RunGradients, RunState
from covey.optim.checkpoints import Scaler
from covey.optim.driver import RunTracker
from covey.optim.inner_optimizer import OptimizerSpec, Params, has_narrow_weights, listed
from covey.optim.journal import check_label
from covey.optim.lifecycle import Lifecycle
from covey.optim.modes import Mode, Switches
from covey.optim.peer import Peer
from covey.optim.progress import Progress
from covey.optim.scaler import GradScaler, ScaledOptimizer
from covey.optim.schedule import SchedulerSpec
from covey.optim.strategies import Strategy
from covey.utils.checks import check_count

if TYPE_CHECKING:
    from covey.optim.site import Site

logger = logging.getLogger(__name__)

T = TypeVar("T")

_AUXILIARY_STEP_SECONDS = 0.1


class Optimizer(Lifecycle, ScaledOptimizer):
    """Trains one model together with every peer that has the same `run_id`.

    Call `step` after each backward pass. By default, gradients accumulate until the swarm has `target_batch_size`
    samples; then all peers take one identical step on their weighted mean, which ends an epoch. A `strategy` sends
    less. Peers may join, leave or die at any time. `docs/training.md` describes the arguments.

    With a `process_group`, its ranks are one peer, and all make the same calls; see `docs/sites.md`.
    """

    _is_built = False

    def __init__(
        self,
        *,
        dht: DHT | None,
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
        process_group: Any = None,
        max_epochs: int | None = None,
        data: SwarmLoader | None = None,
        peer_name: str | None = None,
    ) -> None:
        self.batch_size_per_step, self.verbose = batch_size_per_step, verbose
        if batch_size_per_step is not None:
            check_count("batch_size_per_step", batch_size_per_step)
        if not isinstance(data, SwarmLoader | None):
            raise TypeError(f"data must be a covey.data.SwarmLoader, not a {type(data).__name__}")
        params, averager_opts = listed(params), dict(averager_opts or {})
        client_mode = averager_opts.pop("client_mode", client_mode)
        mode = Mode(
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
                averager_compression=averager_opts.pop("compression", None),
                max_grad_norm=max_grad_norm,
            )
        )
        recipe = Recipe(
            dht,
            run_id,
            mode,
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
                **averager_opts,
            },
            tracking={
                "client_mode": client_mode,
                "performance_ema_alpha": performance_ema_alpha,
                **(tracker_opts or {}),
            },
            max_epochs=max_epochs,
            position=data.position if data else None,
            peer_name=None if peer_name is None else check_label("peer_name", peer_name),
        )
        self.run_id, self.target_batch_size = run_id, mode.target_batch_size
        self.strategy, self.reuse_grad_buffers = mode.strategy, mode.reuses_grad_buffers
        self.auxiliary = bool(recipe.averaging["auxiliary"])
        self._peer = _join(recipe, process_group)

        Lifecycle.__init__(self, mode.strategy)
        ScaledOptimizer.__init__(self, self.opt.param_groups, self.opt.defaults)
        self._is_built = True
        self._mirror_inner_optimizer()
        if data:
            data.attach(self._seat())

    @property
    def opt(self) -> torch.optim.Optimizer:
        """The optimizer that takes the steps."""
        return self._peer.optimizer

    @property
    def scheduler(self) -> LRScheduler | None:
        return self._peer.scheduler

    @property
    def dht(self) -> DHT:
        return self.tracker.dht

    @property
    def tracker(self) -> RunTracker:
        return self._peer.parts.tracker

    @property
    def state_averager(self) -> RunState:
        return self._peer.parts.run_state

    @property
    def grad_averager(self) -> RunGradients | None:
        return self._peer.parts.gradients

    @property
    def local_epoch(self) -> int:
        """How many epochs lie behind this peer's weights. An auxiliary has none, and reports the run's."""
        return self._peer.standing.local_epoch

    @property
    def local_progress(self) -> Progress:
        return self._peer.standing.local_progress

    @property
    def peer_id(self) -> PeerID:
        """This peer's key in `last_round`."""
        return self._peer.standing.peer_id

    @property
    def last_round(self) -> dict[PeerID, int]:
        """Whose samples, and how many, made the last step that this peer took."""
        return dict(self._peer.standing.last_round)

    @property
    def last_report(self) -> RoundReport | None:
        """Where the time and the bytes of the last epoch's round went."""
        return self._peer.standing.last_report

    @property
    def fingerprint(self) -> str:
        """A hash of the shared weights as of the last epoch. Peers on like hardware have the same one."""
        return self._peer.standing.fingerprint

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
        with torch.enable_grad():
            loss = closure() if closure else None
        with self._training(is_step=True):
            self._guard.check_step(self.local_epoch)
            has_overflowed = self._peer.step(batch_size, grad_scaler.admit_gradients(self) if grad_scaler else 1.0)
            if grad_scaler:
                grad_scaler.conclude_step(has_overflowed, self.reuse_grad_buffers and self.local_progress.steps > 0)
        if self.verbose:
            self._peer.report_if_due()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.reuse_grad_buffers:
            raise ValueError(
                "with reuse_grad_buffers=True, gradients add up in .grad; the Optimizer clears them itself"
            )
        super().zero_grad(set_to_none)

    def publish_metrics(self, *, weight: float | None = None, **metrics: SupportsFloat) -> None:
        """Offer numbers to the run's monitors, which show their weighted means. It never waits for the network.

        `weight` is by default the size of the last step's batch.
        """
        self._peer.publish_metrics(metrics, weight)

    def load_state_from_peers(self) -> None:
        """Catch up with the swarm now, which otherwise the next `step` does at the cost of its batch."""
        with self._training():
            self._peer.catch_up()

    def wait_for_delayed_updates(self) -> None:
        """Wait for a round or an update that runs in the background, and apply it to the model."""
        with self._training():
            self._peer.flush()

    def is_synchronized_with_peers(self) -> bool:
        """Whether no peer has a state that this one should take."""
        return not self._peer.is_behind()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, plus `["state"]["local_epoch"]`, and a strategy's state under "covey"."""
        with self._guard.calling():
            return self._peer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict`, and move the scheduler to its epoch. Load the model's weights first."""
        with self._training():
            self._peer.load_state_dict(state_dict)
            self._reported = self._place()

    def save_checkpoint(
        self, path: str | os.PathLike[str], *, scaler: Scaler | None = None, extra: Any = None, frozen: bool = False
    ) -> None:
        """Write all that this peer needs to resume, and any `extra` data of yours, to one file, whole or not at all.

        Of frozen weights it has only hashes, unless `frozen` asks for them.
        """
        with self._guard.calling():
            self._peer.save_checkpoint(Path(path), scaler, extra, frozen)

    def load_checkpoint(self, path: str | os.PathLike[str], *, scaler: Scaler | None = None) -> Any:
        """Restore the model and this Optimizer from a file, or a folder's newest whole one. Return `extra`."""
        with self._training():
            extra = self._peer.load_checkpoint(Path(path), scaler, None)
            self._reported = self._place()
        return extra

    def save_periodically(
        self, folder: str | os.PathLike[str], *, every: int = 10, keep: int = 3, scaler: Scaler | None = None
    ) -> None:
        """From now on, let `step` write a checkpoint after each `every` epochs, and keep the last `keep`."""
        self._peer.save_periodically(Path(folder), every, keep, scaler)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_built:
            raise ValueError(
                "a run's parameter groups are fixed, since all peers share them; pass them all at the start"
            )

    def is_alive(self) -> bool:
        return self._peer.is_alive()

    def shutdown(self) -> None:
        """Leave the run. The others do not wait for this peer. Safe to repeat."""
        self._shut_down()

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built and name in _FIXED_SETTINGS:
            raise AttributeError(f"{name} is fixed once the Optimizer has joined its run; pass it as an argument")
        super().__setattr__(name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"Optimizer(run_id={self.run_id!r}, local_epoch={self.local_epoch}, opt={self.opt!r})"

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("an Optimizer holds live connections and cannot be copied or pickled; save its state_dict()")

    def _check_batch_size(self, batch_size: int | None) -> int:
        batch_size = self.batch_size_per_step if batch_size is None else batch_size
        if batch_size is None and self.strategy.inner_steps is None:
            raise ValueError("pass batch_size to step(), or batch_size_per_step to the Optimizer")
        return 1 if batch_size is None else check_count("batch_size", batch_size)

    def _step_as_auxiliary(self, closure: object, batch_size: int | None) -> None:
        """The work goes on in the background. The short wait keeps a loop of steps from spinning."""
        if closure or batch_size:
            raise ValueError("an auxiliary peer trains nothing, so its step() takes no closure and no batch_size")
        self._peer.check_alive()
        self.tracker.await_news(_AUXILIARY_STEP_SECONDS)
        with self._training():
            self._peer.run("step", Peer.leave_if_asked)

    def _seat(self) -> Seat:
        peer, (rank, ranks) = self._peer, self._peer.place
        claims = None if rank else peer.parts.claims

        def lead(work: Callable[[], T]) -> T:
            return peer.run("next", lambda _: work())

        return Seat(rank, ranks, claims, lead, lambda: self.finished, self._leave_if_asked)


# Python would accept an assignment to any of these, and nothing would change.
_FIXED_SETTINGS = inspect.signature(Optimizer).parameters.keys() - {"batch_size_per_step", "verbose"}
_FIXED_SETTINGS -= {"model", "params", "optimizer", "data", "process_group"}  # A subclass may well keep these.


def _join(recipe: Recipe, process_group: Any) -> "Peer | Site":
    if process_group is not None:
        from covey.optim.site import Site  # It loads FSDP and the cluster, which a lone peer does without.

        return Site(recipe, process_group)
    if hasattr(recipe.training["model"], "require_backward_grad_sync") and _has_other_ranks():
        logger.warning("Each rank of this DDP model will be a peer of its own; pass process_group to make them one")
    return Peer(Parts(recipe))


def _has_other_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
