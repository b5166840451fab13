"""The batches of a replica of the first stage. Each stays until an epoch has counted it, so a failure skips none."""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from covey.tensors.nested import tensors_in
from covey.utils.checks import check_count

Sizer = Callable[[Any, Any], int]

_AVERAGED_SIZES = 64


@dataclasses.dataclass(eq=False)
class Batch:
    inputs: Any
    targets: Any
    size: int
    attempts: set[bytes] = dataclasses.field(default_factory=set)  # Those that may have counted it.


def batch_from(pair: object, size_of: Sizer | None) -> Batch:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"a batch must be a pair of inputs and targets, not this {type(pair).__name__}")
    if size_of:
        size = size_of(*pair)
        return Batch(pair[0], pair[1], check_count("batch_size()", size.item() if hasattr(size, "item") else size, 0))
    if not (tensors := [tensor for tensor in tensors_in(pair) if tensor.dim()]):
        raise TypeError("this batch has no tensor by which to count its samples; pass batch_size= to the Pipeline")
    return Batch(pair[0], pair[1], len(tensors[0]))


class Feeder:
    def __init__(self, size_of: Sizer | None) -> None:
        self._size_of, self._batches = size_of, collections.deque[Batch]()
        self._source: Iterator[object] | None = None
        self._sizes = collections.deque[int](maxlen=_AVERAGED_SIZES)
        self._taken: list[Batch] = []  # By the present attempt.
        self._has_run_out = False

    def feed_from(self, batches: Iterable[object] | None) -> None:
        """One that can be read again, such as a list or a `DataLoader`, is read again and again."""
        self._source, self._has_run_out = None if batches is None else _passes_over(batches), False

    @property
    def is_exhausted(self) -> bool:
        return self._has_run_out and not (self._batches or self._taken)

    @property
    def has_batches(self) -> bool:
        return self._source is not None and not self.is_exhausted

    def usual_size(self) -> float:
        """Zero if there are no batches."""
        if not (self._batches or self._taken):
            self._draw()
        return max(statistics.fmean(self._sizes), 1) if self._batches or self._taken else 0.0

    def take(self) -> Batch | None:
        if not self._batches:
            self._draw()
        if not self._batches:
            return None
        self._taken.append(self._batches.popleft())
        return self._taken[-1]

    def drop(self, batch: Batch) -> None:
        self._taken.remove(batch)

    def end_attempt(self, *, drops: bool) -> None:
        """Its batches come first in the next one."""
        self._batches.extendleft(() if drops else reversed(self._taken))
        self._taken = []

    def drop_counted(self, is_counted: Callable[[bytes], bool]) -> None:
        """`is_counted` says whether the present version holds our batches of an attempt."""
        self._batches = collections.deque(batch for batch in self._batches if not any(map(is_counted, batch.attempts)))

    def _draw(self) -> None:
        if self._source is None or self._has_run_out:
            return
        try:
            pair = next(self._source)
        except StopIteration:
            self._has_run_out = True
            return
        self._batches.append(batch := batch_from(pair, self._size_of))
        self._sizes.append(batch.size)


def _passes_over(batches: Iterable[object]) -> Iterator[object]:
    """An iterator has nothing for a second pass."""
    is_empty = False
    while not is_empty:
        is_empty = True
        for batch in batches:
            is_empty = False
            yield batch
