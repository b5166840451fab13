"""Notices what a program does to its model's weights between the Optimizer's calls."""

import math
from collections.abc import Iterable

import torch

from covey.optim.probes import Probe

LARGE_EDIT = 0.25  # Replacing any one tensor goes beyond this. Clamping weights after a step does not.
SMALL_EDIT = 1e-5


class Edits:
    """It compares a sample of each tensor, and waits for no device until someone asks for the result."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self.are_spoilt = False  # The weights have held NaN or infinity.
        self._probe = Probe(weights)
        self._left: torch.Tensor | None = None  # As the last call left them.
        self._changes: torch.Tensor | None = None  # The largest of each value, between any two calls.
        self._size = 0.0

    def leave(self) -> None:
        """At the end of a call."""
        self._left = self._probe.read()

    def enter(self) -> None:
        """At the start of a call."""
        if self._left is not None and (now := self._probe.read()).shape == self._left.shape:
            changes = (now - self._left.to(now)).abs()
            self._changes = changes if self._changes is None else torch.maximum(changes, self._changes.to(changes))
            self._left = now

    def add(self, size: float) -> None:
        """That of another rank's edits."""
        self._size = max(self._size, size)

    def size(self) -> float:
        """The largest edit of any tensor, relative to that tensor and to a typical one, since a bias may be zero."""
        changes, self._changes = self._changes, None
        if changes is not None and self._left is not None and changes.any():
            moved, norms = (
                torch.stack([part.norm() for part in torch.split(values.abs().cpu().double(), self._probe.sizes)])
                for values in (changes, self._left)
            )
            norms = torch.minimum(norms, (norms - moved).abs())  # An overwrite may have made them any size.
            size = (moved / (norms + norms.median()).clamp(min=1e-30)).max().item()
            self.add(math.inf if math.isnan(size) else size)
        return self._size

    def take(self) -> float:
        size = self.size()
        self._size = 0.0
        return size

    def forget(self) -> None:
        """The edits have been undone, or have become the state."""
        self._changes, self._size, self.are_spoilt = None, 0.0, False
