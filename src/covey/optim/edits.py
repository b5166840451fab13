"""Notices what a program does to its model's weights between the Optimizer's calls."""

import math
from collections.abc import Iterable

import torch

from covey.optim.probes import Probe

_EPOCHS_FOR_A_HABIT = 2


class Edits:
    """It compares a sample of each tensor, and waits for no device until someone asks for a size.

    A size is that of the largest edit to any tensor, relative to that tensor.
    """

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self.are_spoilt = False  # The weights have held NaN or infinity.
        self.looks_at_every_step = True  # Or only when asked, which will do if no other step changes the weights.
        self._probe = Probe(weights)
        self._is_step, self._has_looked, self._is_outdated = False, True, True
        self._left: torch.Tensor | None = None  # As the last call left them.
        self._offset: torch.Tensor | None = None  # Since the last step. Swapping weights in and out again cancels.
        self._largest: torch.Tensor | None = None  # Of the offsets at which batches were computed.
        self._size, self._epochs_in_a_row = 0.0, 0

    @property
    def are_habitual(self) -> bool:
        """Whether the program edits in every epoch, as one does that clamps or masks its weights."""
        return self._epochs_in_a_row >= _EPOCHS_FOR_A_HABIT

    def enter(self, *, is_step: bool) -> None:
        """At the start of a call."""
        self._is_step, self._has_looked = is_step, False
        if self.looks_at_every_step or not is_step:
            self._look()

    def note_own_change(self) -> None:
        """The present call has changed the weights."""
        self._has_looked = self._is_outdated = True

    def leave(self) -> None:
        """At the end of a call."""
        if self._is_outdated or not self._is_step:
            self._left, self._is_outdated = self._probe.read(), False

    def add(self, size: float) -> None:
        """That of another rank's edits."""
        self._size = max(self._size, size)

    def size(self) -> float:
        """Of all that have not been taken."""
        self._look()
        return max(self._size, self._size_of(self._largest), self._size_of(self._offset))

    def take(self) -> float:
        """The size of those that batches have been computed with."""
        self._look()
        size = max(self._size, self._size_of(self._largest))
        self._size, self._largest = 0.0, None
        return size

    def note_epoch(self, size: float) -> None:
        self._epochs_in_a_row = self._epochs_in_a_row + 1 if size else 0

    def forget(self) -> None:
        """The edits have been undone, or have become the state."""
        self._offset = self._largest = None
        self._size, self.are_spoilt = 0.0, False
        self.note_own_change()

    def _look(self) -> None:
        if self._has_looked:
            return
        left, self._left, self._has_looked = self._left, self._probe.read(), True
        if left is not None and not (left.is_cpu and torch.equal(left, self._left)):
            self._offset = self._left - left + (0 if self._offset is None else self._offset)
        if self._is_step and self._offset is not None:
            moved, self._offset = self._offset.abs(), None
            self._largest = moved if self._largest is None else torch.maximum(moved, self._largest)

    def _size_of(self, changes: torch.Tensor | None) -> float:
        if changes is None or self._left is None or not changes.any():
            return 0.0
        moved, norms = (
            torch.stack([part.norm() for part in torch.split(values.abs().cpu().double(), self._probe.sizes)])
            for values in (changes, self._left)
        )
        norms = torch.minimum(norms, (norms - moved).abs())  # An overwrite may have made them any size.
        size: float = (moved / (norms + norms.median()).clamp(min=1e-30)).max().item()  # A bias may be near zero.
        return math.inf if math.isnan(size) else size
