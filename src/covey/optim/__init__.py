"""The swarm Optimizer and its parts. The epoch logic loads without torch, so names are imported on first use."""

from typing import TYPE_CHECKING

from covey.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from covey.optim.grad_averager import GradientAverager
    from covey.optim.optimizer import Optimizer
    from covey.optim.progress_tracker import ProgressTracker
    from covey.optim.state_averager import TrainingStateAverager

__all__ = ["GradientAverager", "Optimizer", "ProgressTracker", "TrainingStateAverager"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "grad_averager": ["GradientAverager"],
        "optimizer": ["Optimizer"],
        "progress_tracker": ["ProgressTracker"],
        "state_averager": ["TrainingStateAverager"],
    },
)
