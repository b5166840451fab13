"""Bagua's decentralized operations on a bucket's buffer, from the arithmetic of covey's algorithms."""

import itertools
import threading

from torch import Tensor

from covey.cluster import Bucket, DecentralizedAlgorithm, ProcessGroup
from covey.cluster.algorithms.decentralized import average_in_pairs
from covey.cluster.algorithms.low_precision_decentralized import RingPlace
from covey.cluster.comm.reductions import reduce_over, reduction
from covey.cluster.comm.teams import Teams
from covey.tensors.devices import Events, accelerators_of
from covey.tensors.transfer import to_device


class DecentralizedAverage:
    def __init__(self, weights: Tensor, mean: Tensor, group: ProcessGroup, hierarchical: bool, mode: str) -> None:
        self._settings = DecentralizedAlgorithm(hierarchical, mode)
        self._weights, self._mean, self._group = weights, mean, group
        self._teams, self._exchanges = Teams.of(group, hierarchical), itertools.count()

    def average_weights(self, name: str) -> None:
        self._mean.copy_(self._weights)
        if self._settings.peer_selection_mode == "shift_one":
            average_in_pairs(self._teams, self._mean, next(self._exchanges))
        else:
            list(reduction(self._group, self._mean, hierarchical=self._settings.hierarchical))

    def copy_back_peer_weight(self, bucket: Bucket) -> None:
        self._weights.copy_(self._mean)
        bucket.give_back()


class RingExchange:
    """The caller's tensors are the ring's state: our published weights, and the copies of our neighbours'."""

    def __init__(
        self, weights: Tensor, published: Tensor, left: Tensor, right: Tensor, group: ProcessGroup, hierarchical: bool
    ) -> None:
        self._weights, self._teams = weights, Teams.of(group, hierarchical)
        self._place: RingPlace | None = None
        self._mirrors = [(copy, weights) for copy in (published, left, right)]
        ring, sizes = self._teams.speakers, self._teams.sizes
        if ring.is_member and len(sizes) > 1:
            before, after = ((ring.rank() + side) % len(sizes) for side in (-1, 1))
            self._place = RingPlace(published, ring, sizes)
            self._place.published, self._place.copies = published, {before: left, after: right}
            self._mirrors = [(left, right)] if before == after else []

    def swap_with_neighbours(self, name: str) -> None:
        with self._teams.as_one(self._weights):
            if self._place:
                self._place.publish(self._weights)
                self._place.deliver(self._place.message)
        for copy, original in self._mirrors:
            copy.copy_(original)


class AsyncAverage:
    """One round of x ← x + mean(z) - z each time that it runs. The caller's thread sets the pace."""

    def __init__(self, weights: Tensor, group: ProcessGroup) -> None:
        self._weights, self._group = weights, group
        self._changed = threading.Condition()
        self._is_locked = self._is_aborted = False
        self._is_running = True
        # The lock orders two threads, and these their streams.
        self._devices, self._trained, self._averaged = accelerators_of([weights]), Events(), Events()

    def lock_weight(self) -> None:
        """Keep the average from changing the weights."""
        with self._changed:
            self._is_locked = True
            self._averaged.wait()

    def unlock_weight(self) -> None:
        with self._changed:
            self._is_locked, self._trained = False, Events(self._devices)
            self._changed.notify_all()

    def abort(self) -> None:
        """Rounds go on until all ranks have called this, so that none waits for one that has stopped."""
        self._is_aborted = True
        self.unlock_weight()

    def reset(self) -> None:
        self._is_aborted, self._is_running = False, True

    def get_status(self) -> bool:
        """False after a round in which all ranks had aborted."""
        return self._is_running

    def average_snapshots(self, name: str) -> None:
        votes = self._group.get_global_communicator().gather_numbers([self._is_aborted])
        self._is_running = not all(is_aborted for (is_aborted,) in votes)
        if not self._is_running:
            return
        self._trained.wait()
        snapshot = self._weights.to("cpu", copy=True)  # On an accelerator, this thread would race with the program.
        mean = snapshot.clone()
        reduce_over(self._group, mean)
        correction = to_device(mean.sub_(snapshot), self._weights.device)
        with self._changed:
            self._changed.wait_for(lambda: not self._is_locked)
            self._trained.wait()
            self._weights.add_(correction)
            self._averaged = Events(self._devices)
