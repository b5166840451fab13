# The package's names. lazy_loader reads this file when the package is imported.

from .grad_averager import GradientAverager as GradientAverager
from .lifecycle import Left as Left
from .optimizer import Optimizer as Optimizer
from .power_sgd_averager import PowerSGDGradientAverager as PowerSGDGradientAverager
from .progress_tracker import ProgressTracker as ProgressTracker
from .replica import Replica as Replica
from .scaler import GradScaler as GradScaler
from .state_averager import TrainingStateAverager as TrainingStateAverager
from .strategies import AverageGradients as AverageGradients
from .strategies import DiLoCo as DiLoCo
from .strategies import Exchange as Exchange
from .strategies import LocalUpdates as LocalUpdates
from .strategies import PowerSGD as PowerSGD
from .strategies import Result as Result
from .strategies import SparseLoCo as SparseLoCo
from .strategies import Strategy as Strategy
from .strategies import StreamingDiLoCo as StreamingDiLoCo

# For the API reference, which does not run the package.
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
