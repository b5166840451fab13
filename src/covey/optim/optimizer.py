"""The optimizer that turns a training loop into a peer. It checks each call, and `peer.py` carries it out."""

import inspect
import logging
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, SupportsFloat, TypeVar

import msgspec
import torch
from torch.optim.lr_scheduler import LRScheduler

from covey.averaging.report import RoundReport
from covey.data.loader import Seat, SwarmLoader
from covey.data.position import Position
from covey.dht import DHT
from covey.follow.queue import RolloutQueue, Turn
from covey.net import PeerID
from covey.optim.checkpoint_policy import Scaler
from covey.optim.config import HIVEMIND_ARGUMENTS, SETTINGS, Config, configure
from covey.optim.intake import Intake
from covey.optim.lifecycle import Lifecycle
from covey.optim.peer import Peer
from covey.optim.scaler import GradScaler, ScaledOptimizer
from covey.optim.strategies import Strategy
from covey.optim.training import schedule_free
from covey.optim.training.change_checks import check_number_of, settings_from, unfreezing_for
from covey.optim.training.display import Average
from covey.optim.training.inner_optimizer import OptimizerSpec, Params, listed
from covey.optim.training.learner import TorchLearner
from covey.optim.training.schedule import SchedulerSpec
from covey.optim.training.state import ModelSpec
from covey.optim.views import GradientView, StateView, TrackerView
from covey.run.audience import QueueStatus
from covey.run.changes import RUN_SETTINGS, Change, Unfreezing
from covey.run.metrics import Mean
from covey.run.progress import Progress
from covey.run.service import LoopThread
from covey.utils.checks import check_amount, check_count

if TYPE_CHECKING:
    from covey.optim.site import Site

logger = logging.getLogger(__name__)

T = TypeVar("T")

_AUXILIARY_STEP_SECONDS = 0.1


class Optimizer(Lifecycle, ScaledOptimizer):
    """Trains one model together with every peer that has the same `run_id`.

    Call `step` after each backward pass. By default, gradients accumulate until the swarm has `target_batch_size`
    samples; then all peers take one identical step on their weighted mean, which ends an epoch. A `strategy` sends
    less. Peers may join, leave or die at any time.

    Args:
        dht: The swarm. Only the ranks of a site after its first may pass None.
        run_id: The name of the run within the swarm.
        optimizer: A torch optimizer, a list of them, or a function from parameters to either. `LBFGS` is refused.
        params: The parameters or groups for that function. The default is the model's trainable ones.
        scheduler: A scheduler that has not stepped yet, or a function from the optimizer to one. The Optimizer steps it
            once for each epoch, or for each inner step; `ReduceLROnPlateau` follows `report_metric`. With several
            optimizers, pass one function for all of them, or a list with an entry for each, which may be None.
        model: It gives the parameters' names, the buffers and the frozen weights. Without it, buffers are not shared.
        extra_tensors: Further tensors, which are treated like the model's buffers.
        data: A loader that gives each peer other samples.
        process_group: Its ranks become one peer, a *site*. They must all make the same calls.
        batch_size_per_step: The default of `batch_size` in `step`.
        verbose: Log the progress, the peers and their speed, at most every two seconds.
        **settings: The fields of `Config`, such as `target_batch_size` and `strategy`.

    Four more arguments are for programs written for Hivemind. `use_local_updates=True` chooses `LocalUpdates`, delayed
    unless `delay_state_averaging` is False. `grad_averager_factory` may be `GradientAverager`, or a `functools.partial`
    of `PowerSGDGradientAverager`, which chooses `PowerSGD`. `averager_opts` and `tracker_opts` hold settings under the
    names that `DecentralizedAverager` and `ProgressTracker` give them. There, `compression` is the codec of whatever
    the peers exchange, the options about polling have no effect, and `initial_group_bits` and `averaging_alpha` are
    refused.
    """

    _is_built = _has_queue = False
    _intake: Intake  # In a site, only the leader has one.
    _trainer: threading.Thread | None = None

    def __init__(
        self,
        *,
        dht: DHT | None,
        run_id: str,
        optimizer: OptimizerSpec,
        params: Params | None = None,
        scheduler: SchedulerSpec | None = None,
        model: torch.nn.Module | None = None,
        extra_tensors: Sequence[torch.Tensor] = (),
        data: SwarmLoader | None = None,
        process_group: Any = None,
        batch_size_per_step: int | None = None,
        verbose: bool = False,
        **settings: Any,
    ) -> None:
        self.batch_size_per_step, self.verbose = batch_size_per_step, verbose
        if batch_size_per_step is not None:
            check_count("batch_size_per_step", batch_size_per_step)
        if not isinstance(data, SwarmLoader | None):
            raise TypeError(f"data must be a covey.data.SwarmLoader, not a {type(data).__name__}")
        spec = ModelSpec(optimizer, listed(params), scheduler, model, extra_tensors)
        self._arguments = config = configure(
            {"run_id": run_id, **settings},
            can_offload=spec.has_factory,
            has_narrow_weights=spec.has_narrow_weights,
        )
        self._peer = _join(dht, config, spec, data.position if data else None, process_group)
        self.run_id, self.auxiliary, self.reuse_grad_buffers = run_id, config.auxiliary, config.reuse_grad_buffers

        Lifecycle.__init__(self, self.strategy)
        ScaledOptimizer.__init__(self, self.opt.param_groups, self.opt.defaults)
        self._is_built = True
        self._mirror_inner_optimizer()
        if data:
            data.attach(self._seat())

    @property
    def config(self) -> Config:
        """The settings, with the run's changes."""
        if self._peer.place[0]:
            return self._arguments.amended(self._peer.status.amendments)
        return self._peer.leader.learner.config

    @property
    def target_batch_size(self) -> int | None:
        return self.config.target_batch_size

    @property
    def strategy(self) -> Strategy:
        return self.config.strategy if self._peer.place[0] else self._peer.leader.learner.strategy

    @property
    def changes(self) -> list[Change]:
        """The last 64 that the run has applied, and those that it has agreed on for later. Each has its `epoch`."""
        log = self._peer.status.amendments.log
        return [change for change in (*log.applied, *log.pending) if change.settings or change.unfreezing]

    @property
    def opt(self) -> torch.optim.Optimizer:
        """The inner optimizer, which takes the steps. If there are several, this one steps all its `optimizers`."""
        return self._peer.states[1].optimizer

    @property
    def scheduler(self) -> LRScheduler | list[LRScheduler | None] | None:
        """With several optimizers, a list."""
        return self._peer.states[1].scheduler

    @property
    def dht(self) -> DHT:
        """In a site, only the first rank has this and the next three."""
        return self._peer.leader.thread.dht

    @property
    def tracker(self) -> TrackerView:
        """Its `global_progress` has the swarm's epoch, samples, peers and speed."""
        return self._peer.leader.tracker

    @property
    def state_averager(self) -> StateView:
        """Its `state.shared_weights` are a copy of the weights that all peers hold."""
        peer = self._peer.leader
        return StateView(peer.service, peer.thread, peer.learner)

    @property
    def grad_averager(self) -> GradientView | None:
        """It has `local_samples_accumulated`. It is None with local steps."""
        peer = self._peer.leader
        return GradientView(peer.service, peer.thread, peer.learner.gradients) if peer.learner.gradients else None

    @property
    def local_epoch(self) -> int:
        """How many epochs lie behind this peer's weights. An auxiliary has none, and reports the run's."""
        return self._peer.status.local_epoch

    @property
    def local_progress(self) -> Progress:
        """This peer's `epoch`, `samples_accumulated` and `samples_per_second`."""
        return self._peer.status.local_progress

    @property
    def peer_id(self) -> PeerID:
        """This peer's key in `last_round`."""
        return self._peer.status.peer_id

    @property
    def last_round(self) -> dict[PeerID, int]:
        """Whose samples, and how many, made the last step that this peer took. A member that was left out has 0."""
        return dict(self._peer.status.last_round)

    @property
    def last_report(self) -> RoundReport | None:
        """Where the time and the bytes of the last epoch's round went."""
        return self._peer.status.last_report

    @property
    def fingerprint(self) -> str:
        """A hash of the shared weights as of the last epoch. Peers on like hardware have the same one."""
        return self._peer.fingerprint

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], T] | None = None,
        batch_size: int | None = None,
        grad_scaler: GradScaler | None = None,
    ) -> T | None:
        """Count the gradients in `.grad` as the mean over `batch_size` samples, and end the epoch if it is due.

        It blocks while an epoch closes. A peer that is behind drops this batch, and catches up. An auxiliary peer's
        takes no arguments. Return what `closure` returns.

        Raises:
            MismatchError: The run has other settings. The constructor raises it, unless peers start together.
            OriginError: This peer's state is from another run or start, and both have real training.
            StateError: This peer is behind, and five downloads in a row have failed.
            NonFiniteError: The weights hold NaN or infinity, and no other peer has a copy.
            AveragingError: A codec has failed, or `allreduce_timeout` has passed. The gradients are kept.
            CheckpointError: The save at the run's end, or on leaving, has failed.
            NotRunningError: The Optimizer or its DHT was shut down.
            RuntimeError: A line of a plain training loop, such as `scheduler.step()`, would make the peers differ.
        """
        if self.auxiliary:
            self._step_as_auxiliary(closure, batch_size)
            return None
        self._keep_to_one_thread()
        batch_size = self._check_batch_size(batch_size)
        if grad_scaler is not None and not isinstance(grad_scaler, GradScaler):
            raise TypeError("grad_scaler must be a covey.GradScaler; with torch's, call scaler.step(optimizer)")
        with torch.enable_grad():
            loss = closure() if closure else None
        with self._training(is_step=True):
            self._peer.end_batch(batch_size, grad_scaler.backward_scale(self) if grad_scaler else 1.0)
            self._guard.check_step(self.local_epoch)
            self._notice_unfreezing()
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

    def report_metric(self, value: SupportsFloat, *, weight: float = 1.0) -> None:
        """Use this in place of `ReduceLROnPlateau.step`. That takes one step on the peers' weighted mean for an epoch.

        A value counts if it comes with the first round that has any for its epoch. In a site, the first rank's does.
        """
        if not ((schedule := self._peer.states[1].schedule) and schedule.plateaus):
            raise ValueError("report_metric() needs a ReduceLROnPlateau as scheduler; monitors show publish_metrics()")
        weight = min(check_amount("weight", weight, allow_zero=False), 1e30)
        if abs(number := float(value)) <= 1e300:
            self._peer.report_metric(Mean(number, weight))
        else:
            logger.warning("This peer's metric is %s, so the scheduler goes by the other peers' alone", number)

    def change(self, *, at_epoch: int | None = None, **settings: Any) -> None:
        """Change `target_batch_size`, `max_epochs` or the optimizer's hyperparameters, for all peers at one epoch.

        Call it on any peer, or on all. It returns at once, and the next round carries the request. A hyperparameter
        may be a dict from the numbers of parameter groups to their values. A new `lr` rescales a schedule. A larger
        `max_epochs` also extends a run that has finished.

        Raises:
            ChangeError: There is no such setting, or it cannot have that value. Nothing is changed.
        """
        self._request(Change(settings_from(settings)), at_epoch)

    def load_state_from_peers(self) -> None:
        """Catch up with the swarm now, which otherwise the next `step` does at the cost of its batch."""
        with self._training():
            self._peer.run("load_state_from_peers", Peer.catch_up)

    def rollouts(self, *, max_age: int = 2, capacity: int = 32) -> RolloutQueue:
        """Open this trainer's end of the queue into which followers put rollouts. In a site, all ranks call it.

        Args:
            max_age: An item is dropped if its weights are more than this many epochs older than the trainer's.
            capacity: How many items this trainer fetches ahead.
        """
        if self.auxiliary:
            raise ValueError("an auxiliary peer trains nothing, so it takes no rollouts")
        (rank, ranks), limits = (
            self._peer.place,
            (check_count("max_age", max_age, 0), check_count("capacity", capacity)),
        )

        def open_intake(peer: Peer) -> QueueStatus:
            self._intake = Intake(peer, ranks, *limits)
            return self._intake.inbox.counts

        def take_turn(deadline: float, is_first: bool) -> Turn | None:
            if self.finished:
                return None
            self._keep_to_one_thread()
            with self._training():
                turn = self._peer.run("get", lambda _: self._intake.turn(deadline, is_first=is_first))
            return None if self.finished else turn

        with self._training():
            counts, self._has_queue = self._peer.run("rollouts", open_intake), True
        return RolloutQueue(take_turn, rank, counts)

    def wait_for_delayed_updates(self) -> None:
        """Wait for a round or an update that runs in the background, and apply it to the model."""
        with self._training():
            self._peer.run("wait_for_delayed_updates", Peer.flush)

    def is_synchronized_with_peers(self) -> bool:
        """Whether no peer has a state that this one should take."""
        return not self._peer.run("is_synchronized_with_peers", Peer.is_behind)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, plus `["state"]["local_epoch"]`, and a strategy's state under "covey"."""
        is_evaluating = self._average is Average.SCHEDULE_FREE or bool(schedule_free.evaluating(self.opt))
        with self._guard.calling():
            state_dict = self._peer.state_dict()
        for group in state_dict.get("param_groups", ()):
            if "train_mode" in group:  # It says which weights the model's own state_dict has.
                group["train_mode"] = not is_evaluating
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict`, and move the scheduler to its epoch. Load the model's weights first."""
        with self._training():
            self._peer.load_state_dict(state_dict)
            self._reported = self._place()

    def save_checkpoint(
        self, path: str | os.PathLike[str], *, scaler: Scaler | None = None, extra: Any = None, frozen: bool = False
    ) -> None:
        """Write all that this peer needs to resume, and any `extra` data of yours, to one file, whole or not at all.

        Of frozen weights it has only hashes, unless `frozen` asks for them. It makes missing folders, and also works
        after `shutdown`.
        """
        with self._guard.calling():
            self._peer.save_checkpoint(Path(path), scaler, extra, frozen)

    def load_checkpoint(self, path: str | os.PathLike[str], *, scaler: Scaler | None = None) -> Any:
        """Restore the model and this Optimizer from a file, or a folder's newest whole one. Return `extra`."""
        with self._training():
            extra = self._peer.load_checkpoint(Path(path), scaler)
            self._reported = self._place()
        return extra

    def save_periodically(
        self, folder: str | os.PathLike[str], *, every: int = 10, keep: int = 3, scaler: Scaler | None = None
    ) -> None:
        """From now on, let `step` write a checkpoint after each `every` epochs, and keep the last `keep`."""
        self._peer.save_periodically(Path(folder), every, keep, scaler)

    def add_param_group(
        self, param_group: dict[str, Any], *, optimizer: int | None = None, at_epoch: int | None = None
    ) -> None:
        """Train more of the model's parameters, on all peers, from the next epoch on. It unfreezes them then.

        Call it on any peer, or on all: parameters that train already are left out. If there are several optimizers,
        `optimizer` is the number of the one that gets the group.
        """
        if not self._is_built:
            return
        state = self._peer.states[0]
        if unfreezing := unfreezing_for(state, param_group, optimizer):
            self._request(Change(unfreezing=unfreezing), at_epoch)
            self._guard.requested |= set(map(id, state.names_in(unfreezing).values()))

    def is_alive(self) -> bool:
        return self._peer.is_alive()

    def shutdown(self) -> None:
        """Leave the run. The others do not wait for this peer. Safe to repeat."""
        self._shut_down()

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built and name in _FIXED_SETTINGS:
            remedy = f"call change({name}=...)" if name in RUN_SETTINGS else "pass it as an argument"
            raise AttributeError(f"{name} is fixed once the Optimizer has joined its run; {remedy}")
        super().__setattr__(name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"Optimizer(run_id={self.run_id!r}, local_epoch={self.local_epoch}, opt={self.opt!r})"

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("an Optimizer holds live connections and cannot be copied or pickled; save its state_dict()")

    def _request(self, change: Change, at_epoch: int | None) -> None:
        if at_epoch is not None:
            change = msgspec.structs.replace(change, epoch=check_number_of("at_epoch", at_epoch, 0))
        with self._changing_state():
            self._peer.run("change", lambda peer: peer.change(change))
        self._conclude_call()

    def _keep_to_one_thread(self) -> None:
        if self._has_queue and self._trainer is not threading.current_thread():
            if self._trainer and self._trainer.is_alive():
                raise RuntimeError(
                    "call the queue's get() and step() on one thread, since get() changes the model while it waits. "
                    "The queue fetches items ahead by itself"
                )
            self._trainer = threading.current_thread()

    def _notice_unfreezing(self) -> None:
        """Parameters that are in a group already need only `requires_grad`."""
        state, requested = self._peer.states[0], self._guard.requested
        waiting = {id(weight) for weight in state.frozen_in_optimizer.values() if weight.requires_grad} - requested
        if waiting:
            places = [place for place, weight in enumerate(state.first_frozen.values()) if id(weight) in waiting]
            self._peer.request(Change(unfreezing=Unfreezing(tuple(places))))
            requested |= waiting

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
        service = self._peer.leader.service
        service.call(lambda: service.membership.roster.changed.wait(_AUXILIARY_STEP_SECONDS))
        with self._training():
            self._peer.leader.changer.follow_layout()
            self._peer.run("step", Peer.leave_if_asked)

    def _seat(self) -> Seat:
        peer, (rank, ranks) = self._peer, self._peer.place
        claims = None if rank else peer.leader.service.membership

        def lead(work: Callable[[], T]) -> T:
            return peer.run("next", lambda _: work())

        return Seat(rank, ranks, claims, lead, lambda: self.finished, self._leave_if_asked)


def _spell_out_settings(init: Any) -> None:
    """Let `help`, and code that inspects the Optimizer, see each keyword that `**settings` stands for."""
    signature, keyword = inspect.signature(init), inspect.Parameter.KEYWORD_ONLY
    *own, _ = signature.parameters.values()
    defaults = {name: default for name, default in (SETTINGS | HIVEMIND_ARGUMENTS).items() if name != "run_id"}
    more = [inspect.Parameter(name, keyword, default=default) for name, default in defaults.items()]
    init.__signature__ = signature.replace(parameters=[*own, *more])


_spell_out_settings(Optimizer.__init__)

# Python would accept an assignment to any of these, and nothing would change.
_FIXED_SETTINGS = {*SETTINGS, *HIVEMIND_ARGUMENTS, "dht", "scheduler", "extra_tensors"}


def _join(dht: Any, config: Config, spec: ModelSpec, position: Position | None, process_group: Any) -> "Peer | Site":
    if process_group is not None:
        from covey.optim.site import Site  # It loads FSDP and the cluster, which a lone peer does without.

        return Site(dht, config, spec, position, process_group)
    if hasattr(spec.model, "require_backward_grad_sync") and _has_other_ranks():
        logger.warning("Each rank of this DDP model will be a peer of its own; pass process_group to make them one")
    return Peer(LoopThread(dht, config.shutdown_timeout), config, TorchLearner(config, spec, position))


def _has_other_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
