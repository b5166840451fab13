"""Reads the samples of a plan, from an indexed data set or from shards of a stream. This runs in the workers."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash
from torch.utils.data import IterableDataset

from covey.data.planner import Plan
from covey.data.position import PASS
from covey.utils.checks import check_count

MOST_PARTITIONS = 1 << 16

_PARTITIONS = 1024
_FEISTEL_ROUNDS = 6
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Shards(NamedTuple):
    """A stream in `number` parts. `open(k)` gives the samples of part k, the same in the same order on every peer."""

    open: Callable[[int], Iterable[Any]]
    number: int


class IndexedPartitions:
    """Each pass is a permutation that is computed, not stored, so a data set may be of any size."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._dataset, self._size, self._seed = dataset, len(dataset), check_count("seed", seed, 0)
        if not self._size:
            raise ValueError("the data set is empty")
        self.number = min(self._size, _PARTITIONS)
        self._starts = [partition * self._size // self.number for partition in range(self.number + 1)]
        self.lengths: list[int] | None = [end - start for start, end in itertools.pairwise(self._starts)]
        self.description = f"{self._size} samples with seed {seed}"

    def read(self, plan: Plan, rank: int, ranks: int) -> tuple[list[Any], int]:
        """Return this rank's samples, and how many all ranks have."""
        indices: list[int] = []
        for partition, cursor, length in plan.spans:
            start = self._starts[partition] + cursor % PASS
            indices += self._shuffled(np.arange(start, start + length, dtype=np.uint64), cursor // PASS).tolist()
        own, read_many = indices[rank::ranks], getattr(self._dataset, "__getitems__", None)
        return read_many(own) if read_many else [self._dataset[index] for index in own], len(indices)

    def _shuffled(self, places: Any, pass_: int) -> Any:
        """A Feistel network permutes a power of two; repeating it on what falls outside permutes our range."""
        half = np.uint64(max((self._size - 1).bit_length() + 1, 2) // 2)
        mask = (np.uint64(1) << half) - np.uint64(1)
        keys = [
            np.uint64(xxhash.xxh3_64_intdigest(b"%d %d %d" % (self._seed, pass_, n))) for n in range(_FEISTEL_ROUNDS)
        ]
        outside = np.ones(len(places), bool)
        while outside.any():
            left, right = places[outside] >> half, places[outside] & mask
            for key in keys:
                mixed = (right + key) * _MIXER
                left, right = right, left ^ ((mixed ^ mixed >> np.uint64(32)) * _MIXER >> np.uint64(64) - half)
            places[outside] = left << half | right
            outside = places >= self._size
        return places


class StreamedPartitions:
    """Each shard is a partition. To go on in the middle of one, it reads past the start."""

    lengths: list[int] | None = None

    def __init__(self, shards: Shards, most_open: int) -> None:
        self._open, self._most_open = shards.open, most_open
        self.number = check_count("the number of shards", shards.number)
        if self.number > MOST_PARTITIONS:
            raise ValueError(
                f"there may be at most {MOST_PARTITIONS} shards, not {self.number}; let each hold several files"
            )
        self.description = f"a stream of {self.number} shards"
        self._readers: dict[int, tuple[Iterator[Any], int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    def read(self, plan: Plan, rank: int, ranks: int) -> tuple[list[Any], int]:
        """All ranks read all of it, and so see the same end. One that would be left with nothing repeats a sample."""
        [(partition, cursor, length)] = plan.spans
        reader, at = self._readers.pop(partition, (None, 0))
        if reader is None or not cursor - cursor % PASS <= at <= cursor:
            reader, at = iter(self._open(partition)), cursor - cursor % PASS
        samples = list(itertools.islice(reader, cursor - at, cursor - at + length))
        self._readers[partition] = reader, cursor + length
        if len(self._readers) > self._most_open:
            del self._readers[next(iter(self._readers))]
        return samples[rank::ranks] or samples[:1], len(samples)


Partitions = IndexedPartitions | StreamedPartitions


def partitions_of(dataset: Any, seed: int, most_open: int) -> Partitions:
    if isinstance(dataset, Shards):
        return StreamedPartitions(dataset, most_open)
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"a {type(dataset).__name__} cannot be indexed; pass a stream as covey.data.Shards(open_shard, number)"
        )
    return IndexedPartitions(dataset, seed)


class Batches:
    """What torch's DataLoader takes for a data set: its keys are plans."""

    def __init__(self, partitions: Partitions, collate: Callable[[list[Any]], Any], rank: int, ranks: int) -> None:
        self._partitions, self._collate, self._rank, self._ranks = partitions, collate, rank, ranks

    def __getitem__(self, plan: Plan) -> tuple[int, int, Any]:
        samples, total = self._partitions.read(plan, self._rank, self._ranks)
        return plan.serial, total, self._collate(samples) if samples else None
