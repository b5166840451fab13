"""The swarm's Optimizer: all that touches a torch model. The protocol between its peers is in `covey.run`.

This code runs on the training thread. `run/learner.py` marks the few methods that other threads call.
"""

from covey.optim.config import Config
from covey.optim.lifecycle import Left
from covey.optim.optimizer import Optimizer
from covey.optim.scaler import GradScaler
from covey.optim.standalone.grad_averager import GradientAverager, PowerSGDGradientAverager
from covey.optim.standalone.progress_tracker import ProgressTracker
from covey.optim.standalone.state_averager import TrainingStateAverager
from covey.optim.strategies import (
    AverageGradients,
    DiLoCo,
    Exchange,
    LocalUpdates,
    MuLoCo,
    PowerSGD,
    Replica,
    Result,
    SparseLoCo,
    Strategy,
    StreamingDiLoCo,
)

__all__ = [
    "AverageGradients",
    "Config",
    "DiLoCo",
    "Exchange",
    "GradScaler",
    "GradientAverager",
    "Left",
    "LocalUpdates",
    "MuLoCo",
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
