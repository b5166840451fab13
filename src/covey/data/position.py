"""How far a run has come through its data.

The data is cut into partitions, each of which one peer at a time reads in order. A partition's cursor holds its
pass and its offset in one number that only grows, so peers merge their positions by taking the maximum.
"""

import numpy as np
import numpy.typing as npt
import torch

Cursors = npt.NDArray[np.int64]

PASS = 1 << 40  # What a whole pass adds to a cursor.


class Position:
    """A batch is delivered, counted by a step, set aside for a round, and then in `shared`; or dropped on the way.

    `offered` travels in the round, and comes back as the maximum. `description` tells this data from any other.
    """

    def __init__(self, partitions: int, description: str) -> None:
        self.description = description
        self.shared, self.offered = torch.zeros(2, partitions, dtype=torch.int64, device="cpu").unbind()
        self._delivered, self._counted, self._aside = np.zeros((3, partitions), np.int64)
        self._last_step = np.zeros(partitions, bool)

    @property
    def passes(self) -> int:
        """Those that are complete."""
        return int(self.shared.min()) // PASS

    def known(self) -> Cursors:
        """With this peer's batches that may yet count."""
        return np.maximum.reduce([self.shared.numpy(), self._delivered, self._counted, self._aside])  # type: ignore[no-any-return]

    def unsettled(self) -> list[int]:
        """The partitions in which others may not yet know how far this peer has come."""
        return list(map(int, np.flatnonzero((self.known() > self.shared.numpy()) | self._last_step)))

    def deliver(self, partition: int, cursor: int) -> None:
        self._delivered[partition] = max(self._delivered[partition], cursor)

    def count(self) -> None:
        np.maximum(self._counted, self._delivered, out=self._counted)

    def discard(self) -> None:
        self._delivered[:] = self._counted[:] = 0

    def set_aside(self) -> None:
        self._aside[:] = self._counted
        np.maximum(self.shared.numpy(), self._aside, out=self.offered.numpy())

    def take_result(self) -> None:
        self._last_step = self._aside > self.shared.numpy()
        torch.maximum(self.shared, self.offered, out=self.shared)

    def settle(self) -> None:
        """What was set aside is in `shared` by now, or never will be."""
        self._aside[:] = 0
