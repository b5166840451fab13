"""The collaborative optimizers of 1.0, as the Optimizer."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from covey import optim
from covey.compat.hivemind.averaging import averager_options
from covey.compat.notices import notice, without
from covey.net import PeerID
from covey.optim.views import StateView
from covey.utils import PerformanceEMA

_NEEDLESS = {
    "peers push their progress to each other": "default_refresh_period expected_drift_peers expected_drift_rate "
    "max_refresh_period metadata_expiration min_refresh_period",
    "a peer that lags applies the round that it missed, or else downloads the state": "step_tolerance",
}
_OWN_OPTIONS = inspect.signature(optim.Optimizer).parameters


class CollaborationState(NamedTuple):
    optimizer_step: int
    samples_accumulated: int
    target_batch_size: int
    num_peers: int
    num_clients: int
    eta_next_step: float

    @property
    def ready_for_step(self) -> bool:
        return self.samples_accumulated >= self.target_batch_size


class CollaborativeOptimizer(optim.Optimizer):
    """Options that the Optimizer does not know go to its averagers."""

    def __init__(self, opt: torch.optim.Optimizer, *, prefix: str, start: bool = True, **options: Any) -> None:
        if not start:
            raise ValueError("start=False cannot be honoured: an optimizer joins its run when it is made")
        options = averager_options(without(options, _NEEDLESS))
        own = {name: options.pop(name) for name in list(options) if name in _OWN_OPTIONS}
        own = {name: value for name, value in own.items() if value is not None}
        own.setdefault("grad_compression", options.pop("compression", None))
        own.setdefault("load_state_compression", options.pop("state_compression", None))
        self.prefix = prefix
        super().__init__(optimizer=opt, run_id=prefix, averager_opts=options, **own)

    @property
    def averager(self) -> StateView:
        return self.state_averager

    @property
    def local_step(self) -> int:
        return self.local_epoch

    @property
    def local_samples_accumulated(self) -> int:
        return self.local_progress.samples_accumulated

    @property
    def performance_ema(self) -> PerformanceEMA:
        return self.tracker.performance_ema

    @property
    def is_synchronized(self) -> bool:
        return self.is_synchronized_with_peers()

    @property
    def collaboration_state(self) -> CollaborationState:
        swarm = self.tracker.global_progress
        counts = swarm.samples_accumulated, swarm.target_batch_size, swarm.num_peers, swarm.num_clients
        return CollaborationState(swarm.epoch, *counts, swarm.eta_next_epoch)

    def step(self, batch_size: int | None = None, **options: Any) -> dict[PeerID, int] | None:  # type: ignore[override]
        """Return the group, if this call has taken a step with one."""
        before = self.last_report
        super().step(batch_size=batch_size, **options)
        return None if self.last_report is before else self.last_round

    def step_aux(self) -> None:
        if not self.auxiliary:
            raise ValueError("step_aux() is for a peer that was made with auxiliary=True")
        super().step()

    def state_dict(self) -> dict[str, Any]:
        state_dict = super().state_dict()
        state_dict["state"]["collaborative_step"] = state_dict["state"].pop("local_epoch")
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = {"local_epoch" if key == "collaborative_step" else key: v for key, v in state_dict["state"].items()}
        super().load_state_dict({**state_dict, "state": state})


class CollaborativeAdaptiveOptimizer(CollaborativeOptimizer):
    def __init__(self, opt: torch.optim.Optimizer, average_opt_statistics: Sequence[str], **options: Any) -> None:
        notice("CollaborativeAdaptiveOptimizer averages gradients in covey, which keeps weights and statistics equal")
        super().__init__(opt, average_opt_statistics=average_opt_statistics, **options)
