"""A thread that keeps averaging snapshots of the weights.

Only the training thread touches the model, in `serve`, so no pass or optimizer step sees weights change under it.
Before each round the ranks vote. A rank that is evaluating still votes, so it postpones a round and times nobody out.

The thread exchanges on the host. Its collectives on an accelerator would race with the program's, which NCCL forbids.
"""

import atexit
import enum
import threading
from collections.abc import Sequence

import torch

from covey.cluster.buckets.flat import flats_of
from covey.cluster.comm.groups import ProcessGroup
from covey.cluster.comm.reductions import reduce_over
from covey.cluster.comm.rendezvous import name_ranks
from covey.errors import RankError
from covey.tensors.devices import Events, accelerators_of, on_side_streams
from covey.tensors.transfer import to_device

_VOTE_SECONDS = 0.25


class _Intent(enum.IntEnum):
    GO_ON = 0
    STOP = 1  # Once all wish it.
    EXIT = 2  # At once.


class BackgroundAverage:
    """All ranks make one. It has the group to itself until `stop` returns."""

    def __init__(self, group: ProcessGroup, weights: Sequence[torch.Tensor], interval: float) -> None:
        self.rounds = 0  # How many the weights have taken.
        self._group, self._interval, self._devices = group, interval, accelerators_of(weights)
        self._filled = Events()  # When the buffers hold what was last put in them.
        self._flats = list(flats_of(weights))  # They hold a snapshot z, and then mean(z) - z.
        self._changed, self._intent = threading.Condition(), _Intent.GO_ON
        self._wants_snapshot = self._has_snapshot = self._has_correction = self._has_ended = False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="covey-average", daemon=True)
        self._thread.start()
        atexit.register(self._exit)

    def serve(self) -> None:
        """Call between steps. It never waits for another rank."""
        with self._changed:
            if self._failure:
                raise self._failure
            if self._has_correction:
                self._filled.wait()
                for flat in self._flats:
                    for weight, correction in zip(flat.tensors, flat.views, strict=True):
                        weight.data.add_(correction)
                self._has_correction, self.rounds = False, self.rounds + 1
            if self._wants_snapshot:
                for flat in self._flats:
                    flat.read()
                self._filled = Events(self._devices)
                self._wants_snapshot, self._has_snapshot = False, True
                self._changed.notify_all()

    def stop(self) -> None:
        """Take part until all ranks have called this, and then give all the mean of their weights."""
        with self._changed:
            self._intent = _Intent.STOP
            self._changed.notify_all()
            while not self._has_ended:
                self.serve()
                self._changed.wait()
        atexit.unregister(self._exit)
        self.serve()
        for flat in self._flats:
            reduce_over(self._group, flat.read())
            flat.write()

    def _exit(self) -> None:
        """A thread that is inside the backend when Python ends would crash the process."""
        with self._changed:
            self._intent = _Intent.EXIT
            self._changed.notify_all()
        self._thread.join(4 * _VOTE_SECONDS)
        if self._thread.is_alive():
            self._group.abort("this rank is exiting")
            self._thread.join()

    def _run(self) -> None:
        try:
            with on_side_streams(self._devices, restores_device=False):
                while self._wait_for_snapshots():
                    self._average()
                    self._rest()
        except Exception as error:
            self._failure = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _wait_for_snapshots(self) -> bool:
        """Return whether there is to be another round."""
        comm = self._group.get_global_communicator()
        with self._changed:
            self._wants_snapshot = True
            self._changed.notify_all()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._has_snapshot or self._intent is _Intent.EXIT, _VOTE_SECONDS)
                vote = [self._intent, self._has_snapshot]
            intents, snapshots = zip(*comm.gather_numbers(vote), strict=True)
            if gone := [rank for rank, intent in zip(comm.members, intents, strict=True) if intent == _Intent.EXIT]:
                raise RankError(f"{name_ranks(gone)} ended without calling the async algorithm's abort()")
            if all(intent == _Intent.STOP for intent in intents):
                return False
            if all(snapshots):
                return True

    def _average(self) -> None:
        self._filled.wait()
        for flat in self._flats:
            mean = flat.buffer.to("cpu", copy=True)
            reduce_over(self._group, mean)
            torch.sub(to_device(mean, flat.buffer.device), flat.buffer, out=flat.buffer)
        with self._changed:
            self._filled = Events(self._devices)
            self._has_snapshot, self._has_correction = False, True

    def _rest(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._intent is not _Intent.GO_ON, self._interval)
