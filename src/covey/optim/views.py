"""What the Optimizer shows as `tracker`, `state_averager` and `grad_averager`, under Hivemind's names.

The run itself uses none of them. They give out copies, so nothing that a program does to them can corrupt it.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch.optim.lr_scheduler import LRScheduler

from covey.averaging.membership.roster import Roster
from covey.averaging.report import RoundReport
from covey.averaging.state.snapshots import CopiedState
from covey.dht import DHT
from covey.net import PeerID
from covey.optim.training.gradients import Gradients
from covey.optim.training.learner import TorchLearner
from covey.run.progress import Progress, ProgressReader
from covey.run.service import LoopThread, RunService
from covey.utils.checks import check_count
from covey.utils.performance_ema import PerformanceEMA


class _View:
    def __init__(self, service: RunService, thread: LoopThread) -> None:
        self._service, self._thread = service, thread

    def __setattr__(self, name: str, value: object) -> None:
        if not (name.startswith("_") or getattr(getattr(type(self), name, None), "fset", None)):
            raise AttributeError(f"{name} is fixed once the Optimizer has joined its run")
        super().__setattr__(name, value)

    @property
    def dht(self) -> DHT:
        return self._thread.dht

    @property
    def peer_id(self) -> PeerID:
        return self._service.membership.roster.me.id

    @property
    def last_report(self) -> RoundReport | None:
        return self._service.rounds.peer.last_report

    @property
    def client_mode(self) -> bool:
        return self._service.membership.roster.me.is_client

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise RuntimeError(
            "the Optimizer counts its own samples and epochs, and runs its own rounds. Call its own step, "
            "load_state_from_peers or shutdown; or make a ProgressTracker and averagers for a loop of your own"
        )

    step = load_state_from_peers = shutdown = report_local_progress = update_epoch = _refuse
    accumulate_grads_ = reset_accumulated_grads_ = schedule_step = use_averaged_gradients = _refuse


class TrackerView(_View, ProgressReader):
    """The progress of this peer and of the swarm, as a `ProgressTracker` shows it."""

    def __init__(self, service: RunService, thread: LoopThread, speed: PerformanceEMA) -> None:
        super().__init__(service, thread)
        self._speed, self._inner_steps = speed, service.config.mode.inner_steps

    @property
    def _roster(self) -> Roster[Progress]:
        return self._service.membership.roster

    @property
    def target_batch_size(self) -> int:  # type: ignore[override]
        return self._service.config.target_batch_size or 1

    @property
    def performance_ema(self) -> PerformanceEMA:
        return self._speed

    @contextlib.contextmanager
    def pause_updates(self) -> Iterator[None]:
        """Leave the time spent in this block out of this peer's speed."""
        with self._speed.pause():
            yield


class SharedState(NamedTuple):
    shared_weights: dict[str, torch.Tensor]


class StateView(_View):
    """The weights, the inner optimizer and the epoch."""

    def __init__(self, service: RunService, thread: LoopThread, learner: TorchLearner) -> None:
        super().__init__(service, thread)
        self._learner, self._state = learner, learner.state

    @property
    def state(self) -> SharedState:
        """Its `shared_weights` are a copy of those that all peers hold, without this peer's local steps."""
        return SharedState(self._copy(self._state.shared_weights))

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._state.optimizer

    @property
    def scheduler(self) -> LRScheduler | list[LRScheduler | None] | None:
        return self._state.scheduler

    @property
    def local_epoch(self) -> int:
        """Setting it names the epoch of weights that you have loaded. It cannot outrank any real training."""
        return self._state.epoch

    @local_epoch.setter
    def local_epoch(self, epoch: int) -> None:
        if check_count("local_epoch", epoch, 0) >= (self._service.config.max_epochs or math.inf):
            raise ValueError(f"local_epoch={epoch} would end the run for all peers; if you mean that, call finish()")
        with self._learner.locked():
            self._state.set_epoch(epoch)

    @property
    def allow_state_sharing(self) -> bool:
        return self._service.transfer.serves_observers

    @allow_state_sharing.setter
    def allow_state_sharing(self, allow: bool) -> None:
        self._service.call(lambda: self._service.transfer.share_with_observers(allow))

    def get_current_state(self) -> CopiedState:
        """A copy of what a joiner gets."""
        with self._learner.locked():
            return self._learner.agreed.export()

    @contextlib.contextmanager
    def get_tensors(self) -> Iterator[Sequence[torch.Tensor]]:
        """Yield copies of the weights that the optimizer steps."""
        yield list(self._copy(self._state.trained).values())

    def _copy(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with self._learner.locked():
            return {name: tensor.detach().clone() for name, tensor in tensors.items()}


class GradientView(_View):
    """What this peer has accumulated in the present epoch."""

    def __init__(self, service: RunService, thread: LoopThread, gradients: Gradients) -> None:
        super().__init__(service, thread)
        self._gradients = gradients

    @property
    def local_samples_accumulated(self) -> int:
        return self._gradients.samples

    @property
    def local_times_accumulated(self) -> int:
        return self._gradients.batches

    @contextlib.contextmanager
    def get_tensors(self) -> Iterator[Sequence[torch.Tensor]]:
        """Yield copies of the gradients that the rounds average."""
        yield [mean.clone() for mean in self._gradients.means]
