"""The processes that make up one peer, and the little that an integration has to tell between them."""

import contextlib
import dataclasses
import datetime
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Its calls are collective. They go through the host, since reading from NCCL would wait for the device."""

    own: int = 0
    count: int = 1
    _group: Any = None

    @classmethod
    @contextlib.contextmanager
    def connected(cls, count: int, timeout: datetime.timedelta | None = None) -> Iterator["Ranks"]:
        """`count` is 1, or the size of torch's world."""
        if count == 1:
            yield cls()
            return
        group = dist.new_group(backend="gloo", timeout=timeout)
        try:
            yield cls(dist.get_rank(), count, group)
        finally:
            dist.destroy_process_group(group)

    def add_up(self, numbers: list[float]) -> list[float]:
        if self.count == 1:
            return numbers
        sums = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_reduce(sums, group=self._group)
        return sums.tolist()

    def of_first(self, value: T) -> T:
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, group=self._group)
        return values[0]

    def weigh(self, size: int) -> tuple[int, float]:
        """Return the size of all ranks' batches, and the factor for this one's loss, since DDP takes a plain mean."""
        total = int(self.add_up([size])[0])
        return total, size * self.count / total if total else 0.0

    def share_of(self, total: int) -> int:
        """The Optimizer adds up the ranks' sizes, and takes each rank's gradient for an equal part."""
        return max((total + self.own) // self.count, 1)
