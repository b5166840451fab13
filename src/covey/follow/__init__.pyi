# The package's names. lazy_loader reads this file when the package is imported.

from .follower import Follower as Follower
from .queue import Rollout as Rollout
from .queue import RolloutQueue as RolloutQueue

__all__ = ["Follower", "Rollout", "RolloutQueue"]
