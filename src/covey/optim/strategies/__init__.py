"""What peers exchange, and what they do with the result. Each method is one file on the interface in `base`."""

from covey.optim.strategies.base import Exchange, Replica, Result, Strategy
from covey.optim.strategies.diloco import DiLoCo
from covey.optim.strategies.gradients import AverageGradients
from covey.optim.strategies.local_updates import LocalUpdates
from covey.optim.strategies.muloco import MuLoCo
from covey.optim.strategies.power_sgd import PowerSGD
from covey.optim.strategies.sparse import SparseLoCo
from covey.optim.strategies.streaming import StreamingDiLoCo

__all__ = [
    "AverageGradients",
    "DiLoCo",
    "Exchange",
    "LocalUpdates",
    "MuLoCo",
    "PowerSGD",
    "Replica",
    "Result",
    "SparseLoCo",
    "Strategy",
    "StreamingDiLoCo",
]
