"""The swarm Optimizer and its parts. The epoch logic loads without torch, so names are imported on first use."""

from typing import TYPE_CHECKING

from covey.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from covey.optim.grad_averager import GradientAverager
    from covey.optim.lifecycle import Left
    from covey.optim.optimizer import Optimizer
    from covey.optim.power_sgd_averager import PowerSGDGradientAverager
    from covey.optim.progress_tracker import ProgressTracker
    from covey.optim.replica import Replica
    from covey.optim.scaler import GradScaler
    from covey.optim.state_averager import TrainingStateAverager
    from covey.optim.strategies import (
        AverageGradients,
        DiLoCo,
        Exchange,
        LocalUpdates,
        PowerSGD,
        Result,
        SparseLoCo,
        Strategy,
        StreamingDiLoCo,
    )

__all__ = [
    "AverageGradients",
    "DiLoCo",
    "Exchange",
    "GradScaler",
    "GradientAverager",
    "Left",
    "LocalUpdates",
    "Optimizer",
    "PowerSGD",
    "PowerSGDGradientAverager",
    "ProgressTracker",
    "Replica",
    "Result",
    "SparseLoCo",
    "Strategy",
    "StreamingDiLoCo",
    "TrainingStateAverager",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "grad_averager": ["GradientAverager"],
        "lifecycle": ["Left"],
        "optimizer": ["Optimizer"],
        "power_sgd_averager": ["PowerSGDGradientAverager"],
        "progress_tracker": ["ProgressTracker"],
        "replica": ["Replica"],
        "scaler": ["GradScaler"],
        "state_averager": ["TrainingStateAverager"],
        "strategies": [
            "AverageGradients",
            "DiLoCo",
            "Exchange",
            "LocalUpdates",
            "PowerSGD",
            "Result",
            "SparseLoCo",
            "Strategy",
            "StreamingDiLoCo",
        ],
    },
)
