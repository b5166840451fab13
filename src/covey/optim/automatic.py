"""What `strategy="auto"` makes of a run's measurements: the most exact mode that keeps its peers computing."""

import math
from collections.abc import Sequence
from typing import Any

from covey.compression import BlockwiseQuantization
from covey.optim.strategies import DiLoCo, Exchange, Replica, Result, StreamingDiLoCo
from covey.run.changes import Choice

_TOLERABLE = 0.15  # Of the computing time, for waiting.
_HIDDEN = 0.7  # A round in the background, beside an epoch's batches. One that is nearly as long makes peers wait.
_SAVING_OF_8_BITS = 4
_LARGEST_FRAGMENT = 1.3  # Of an even one.
_MOST_EPOCHS, _LEAST_OUTER_STEPS = 500, 10


class PeriodicDiLoCo(DiLoCo):
    """Its epochs end by samples, as before the choice, and each `every`-th of them has an outer step.

    That is the one with the remainder `turn`, so that the run's last epoch has one.
    """

    def __init__(self, every: int, turn: int) -> None:
        super().__init__(compression=BlockwiseQuantization())
        self.inner_steps, self.every, self.turn = None, every, turn

    @property
    def _period(self) -> int:
        return self.every

    def start(self, replica: Replica) -> Sequence[Exchange]:
        [exchange] = super().start(replica)
        return [exchange if turn == self.turn else Exchange({}, changes_weights=False) for turn in range(self.every)]

    def contribute(self, turn: int) -> None:
        if turn == self.turn:
            super().contribute(0)

    def update(self, turn: int, result: Result) -> None:
        if turn == self.turn:
            super().update(0, result)


class StreamingByEpochs(StreamingDiLoCo):
    """Its epochs end by samples, as before the choice."""

    def __init__(self, fragments: int) -> None:
        super().__init__(fragments=fragments, compression=BlockwiseQuantization())
        self.inner_steps = None


def choose(ratio: float, epoch: int, max_epochs: int | None, sizes: Sequence[int], *, may_stream: bool) -> Choice:
    """`sizes` are those of the trained tensors."""
    fragments = math.ceil(ratio / _SAVING_OF_8_BITS / _HIDDEN)
    is_even = fragments <= len(sizes) and max(sizes) * fragments <= _LARGEST_FRAGMENT * sum(sizes)
    has_time = max_epochs is None or fragments * _LEAST_OUTER_STEPS <= max_epochs - epoch
    return Choice(ratio, epoch, max_epochs, fragments * (may_stream and is_even and has_time))


def settings_for(choice: Choice) -> tuple[dict[str, Any], str]:
    """The settings that it stands for, and those in words."""
    if choice.ratio <= _TOLERABLE:
        return {}, "the exact mode"
    if choice.ratio <= _HIDDEN:
        return {"delay_grad_averaging": True}, "to average gradients in the background"
    if choice.ratio <= _SAVING_OF_8_BITS * _HIDDEN:
        settings = {"delay_grad_averaging": True, "grad_compression": BlockwiseQuantization()}
        return settings, "to average gradients in the background, in 8 bits"
    if choice.fragments:
        words = f"streaming DiLoCo in 8 bits, with one of {choice.fragments} fragments in each epoch"
        return {"strategy": StreamingByEpochs(choice.fragments)}, words
    every, last = min(math.ceil(choice.ratio / _SAVING_OF_8_BITS / _TOLERABLE), _MOST_EPOCHS), choice.max_epochs
    every = every if last is None else max(min(every, (last - choice.epoch) // _LEAST_OUTER_STEPS), 1)
    strategy = PeriodicDiLoCo(every, ((choice.epoch if last is None else last) - 1) % every)
    return {"strategy": strategy}, f"DiLoCo in 8 bits, with an outer step every {every} epochs"


def explain(choice: Choice) -> str:
    return (
        f"From epoch {choice.epoch} on, the run has chosen {settings_for(choice)[1]}, because its peers waited for an "
        f"exact round {choice.ratio:.3g} times as long as they computed"
    )
