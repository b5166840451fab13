"""An optimizer's running statistics, such as Adam's `exp_avg_sq`, as the tensors of a round."""

from collections.abc import Iterator, Sequence

import torch

from covey.averaging.tensors.layout import Segment, segment_of
from covey.optim.inner_optimizer import wide_dtype
from covey.optim.training_state import TrainingState


class Statistics:
    """Copies, since optimizers create their statistics at the first step, and replace them when a state is loaded."""

    def __init__(self, state: TrainingState, names: Sequence[str]) -> None:
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"average_opt_statistics must be a list of names, such as ['exp_avg_sq'], not {names!r}")
        self._state, self._names = state, list(dict.fromkeys(names))
        self.copies = {
            f"{key}/{name}": torch.zeros(weight.shape, dtype=wide_dtype(weight), device="cpu")
            for key, weight in state.trained.items()
            for name in self._names
        }

    def segment(self) -> Segment:
        return segment_of("statistic", self.copies, keeps_agreed=True)

    def check(self) -> None:
        """Refuse a name that the optimizer, once it has stepped, does not keep for each value."""
        for weight in self._state.trained.values() if self._names else ():
            found = self._state.optimizer.state.get(weight)
            fitting = [key for key, value in (found or {}).items() if getattr(value, "shape", None) == weight.shape]
            if found and (missing := [name for name in self._names if name not in fitting]):
                raise ValueError(
                    f"average_opt_statistics names {missing[0]!r}, but this optimizer keeps only {fitting}"
                )

    def read(self) -> None:
        for copy, statistic in self._pairs():
            copy.copy_(statistic)

    def write(self) -> None:
        for copy, statistic in self._pairs():
            statistic.copy_(copy)

    def _pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        self.check()
        for key, weight in self._state.trained.items():
            if found := self._state.optimizer.state.get(weight):
                for name in self._names:
                    yield self.copies[f"{key}/{name}"], found[name]
