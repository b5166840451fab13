"""A DataLoader for peers that come and go."""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from torch.utils.data import DataLoader, default_collate

from covey.data.partitions import Batches, partitions_of
from covey.data.planner import BatchPlanner, Claims, Plan
from covey.data.position import Position
from covey.utils.checks import check_count

_ORDERING_OPTIONS = ("shuffle", "sampler", "batch_sampler", "drop_last", "in_order")


class Lead(Protocol):
    def __call__(self, work: Callable[[], Any], /) -> Any:
        """Run it where the peer is, and give all ranks its result."""


class Seat(NamedTuple):
    """A loader's place in a run. Only the first rank has `claims`."""

    rank: int
    ranks: int
    claims: Claims | None
    lead: Lead
    is_finished: Callable[[], bool]
    leave_if_asked: Callable[[], None]


class SwarmLoader:
    """Gives each peer of a run other samples, pass after pass, until the run has finished.

    Pass it to the Optimizer as `data`. It divides the data into partitions: up to 1,024 parts of a shuffled data set,
    or the shards of a stream. A peer claims a free partition, and the claim ends if the peer dies. Each round shares
    the position in every partition, and batches that no round counted are read again.

    Samples repeat if two peers choose a partition at the same moment. That is more likely among clients, which cannot
    hear each other's claims. Samples also repeat, with a warning, if there are more readers than partitions. To resume
    in the middle of a shard, a peer has to read the shard from its start.

    Args:
        dataset: A data set that can be indexed, or a stream given as `Shards(open, number)`, where `open(k)` yields the
            samples of shard `k`. All peers need the same data.
        batch_size: The samples in one batch. On a site, each rank gets this many.
        seed: The seed of the shuffling. All peers need the same one.
        collate_fn: A function that makes a batch from a list of samples, as in torch.
        num_workers: The number of processes that load batches, as in torch.
        prefetch_factor: How many batches each of those processes loads ahead.
        **options: Further arguments of torch's `DataLoader`, except those that choose or order the samples.

    Attributes:
        passes: The number of whole passes over the data that the run has completed.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        seed: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        prefetch_factor: int = 2,
        **options: Any,
    ) -> None:
        if clash := next((name for name in _ORDERING_OPTIONS if name in options), None):
            raise TypeError(f"a SwarmLoader chooses and shuffles the samples itself, so it takes no {clash}")
        self.batch_size, workers = check_count("batch_size", batch_size), check_count("num_workers", num_workers, 0)
        self._partitions, self._collate = partitions_of(dataset, seed, workers + 1), collate_fn or default_collate
        self._ahead = workers * check_count("prefetch_factor", prefetch_factor)
        self._options: dict[str, Any] = options | (
            {"num_workers": workers, "prefetch_factor": prefetch_factor} if workers else {}
        )
        # Workers take turns, so with a shard for each, none has to read past another's samples.
        self._tracks = 1 if self._partitions.lengths else max(workers, 1)
        self.position = Position(self._partitions.number, self._partitions.description)
        self.passes = 0  # That the run has completed, as of the last batch.
        self._seat: Seat | None = None
        self._iteration: object = None

    def attach(self, seat: Seat) -> None:
        """The Optimizer calls this."""
        self._seat = seat

    def __iter__(self) -> Iterator[Any]:
        if (seat := self._seat) is None:
            raise RuntimeError("a SwarmLoader needs its run; pass it to the Optimizer as data=")
        self._iteration = this_iteration = object()
        size, todo = self.batch_size * seat.ranks, collections.deque[Plan]()
        planner = seat.claims and BatchPlanner(self.position, self._partitions.lengths, size, self._tracks, seat.claims)
        batches: Any = Batches(self._partitions, self._collate, seat.rank, seat.ranks)
        loaded, sampler = None, iter(todo.popleft, None)
        while not seat.is_finished():
            if self._iteration is not this_iteration:
                raise RuntimeError("a SwarmLoader can be read by only one loop at a time")
            wanted, plans, self.passes = seat.lead(
                lambda: planner and (*planner.plan(self._ahead), self.position.passes)
            )
            todo.extend(plans)
            if loaded is None:  # Only now, since it begins to prefetch.
                loaded = iter(DataLoader(batches, None, sampler=sampler, collate_fn=_as_it_is, **self._options))
            try:
                total, batch = next((total, batch) for serial, total, batch in loaded if serial == wanted)
            except Exception:
                seat.leave_if_asked()  # The signal may have killed the workers, and then no step will come.
                raise
            if planner:
                planner.deliver(total)
            if total:
                yield batch


def _as_it_is(item: Any) -> Any:
    return item
