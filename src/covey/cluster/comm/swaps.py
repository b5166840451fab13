"""Two ways for every rank to send some bytes to every other, and the choice between them.

All ranks make their swaps, and `send` for them, in the same order.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from covey.cluster.comm.communicator import Communicator, Pending

_SLICE_BYTES = 1 << 15
_PROBE_BYTES = 2 << 20
_SLOW_BYTES_PER_SECOND = 40e6  # On a faster link, slices cost more processor time than they save.
_SLICES_HANDICAP = 1.15  # The probe is too short to build up the queues that slices avoid.


class Swap(Protocol):
    def send(self, parts: Sequence[torch.Tensor]) -> None:
        """Part r goes to rank r."""

    def wait(self) -> torch.Tensor:
        """Row r has come from rank r."""


Way = Callable[[Communicator, int], Swap]

_ways: weakref.WeakKeyDictionary[Communicator, Way] = weakref.WeakKeyDictionary()


class WholeSwap:
    """For gloo on fast links. It sends only once it has heard that the receiver is ready, so receives begin at once."""

    def __init__(self, comm: Communicator, nbytes: int) -> None:
        self._comm, self._stream = comm, comm.next_stream()
        self._rows = torch.empty(comm.nranks(), nbytes, dtype=torch.uint8, device="cpu")
        self._peers = [(comm.rank() + shift) % comm.nranks() for shift in range(1, comm.nranks())]
        self._transfers = [self._start("recv", self._rows[peer], peer) for peer in self._peers]

    def send(self, parts: Sequence[torch.Tensor]) -> None:
        self._transfers += [self._start("send", parts[peer], peer) for peer in self._peers]
        self._rows[self._comm.rank()] = parts[self._comm.rank()]

    def wait(self) -> torch.Tensor:
        while self._transfers:
            self._transfers.pop().wait()
        return self._rows

    def _start(self, operation: str, data: torch.Tensor, peer: int) -> Pending:
        return self._comm.start(operation, data, [data], peer, 0, stream=self._stream)


class SlicedSwap:
    """Small all-to-alls, of which gloo runs two at a time. That keeps a slow link's queue short. A device gets one."""

    def __init__(self, comm: Communicator, nbytes: int) -> None:
        self._comm, self._nbytes = comm, nbytes

    def send(self, parts: Sequence[torch.Tensor]) -> None:
        comm, count = self._comm, max(round(self._nbytes / _SLICE_BYTES), 1) if parts[0].is_cpu else 1
        rows = torch.nn.functional.pad(torch.stack(list(parts)), (0, -self._nbytes % (8 * count)))
        sent = rows.view(len(rows), count, -1).transpose(0, 1).contiguous()
        self._received = torch.empty_like(sent)
        self._transfers = [
            comm.start_alltoall(ours, theirs, comm.next_stream())
            for ours, theirs in zip(sent, self._received, strict=True)
        ]

    def wait(self) -> torch.Tensor:
        while self._transfers:  # The last first, so that this thread wakes only once.
            self._transfers.pop().wait()
        return self._received.transpose(0, 1).flatten(1)[:, : self._nbytes]


def best_way(comm: Communicator, device: torch.device) -> Way:
    """Collective. The first call measures the links. The choice changes no result."""
    if device.type != "cpu":
        return SlicedSwap
    if comm not in _ways:
        whole = _seconds_for_probe(comm, WholeSwap)
        is_slow = whole > _PROBE_BYTES / _SLOW_BYTES_PER_SECOND
        # Where round trips are long, slices cannot fill the link.
        is_sliced = is_slow and _seconds_for_probe(comm, SlicedSwap) < _SLICES_HANDICAP * whole
        _ways[comm] = SlicedSwap if is_sliced else WholeSwap
    return _ways[comm]


def _seconds_for_probe(comm: Communicator, way: Way) -> float:
    """The slowest rank's time, in the best of three tries."""
    part, tries = torch.zeros(_PROBE_BYTES // (comm.nranks() - 1), dtype=torch.uint8, device="cpu"), []
    for _ in range(3):
        started, swap = time.perf_counter_ns(), way(comm, len(part))
        swap.send([part] * comm.nranks())
        swap.wait()
        tries.append(max(comm.gather_numbers([time.perf_counter_ns() - started]))[0])
    return min(tries) / 1e9
