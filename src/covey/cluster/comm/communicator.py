"""Connections among some ranks, made of torch's gloo backend and the accelerator's own.

They are built directly on the store. torch's `new_group` would need every rank of the world to take part.
"""

import contextlib
import dataclasses
import datetime
import itertools
import json
import os
import pickle
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
import xxhash
from torch.distributed.distributed_c10d import PrefixStore, Store

from covey.cluster.comm import device_backends
from covey.cluster.comm.failures import FailureDetector
from covey.cluster.comm.rendezvous import roll_call
from covey.cluster.comm.staging import Staged

_UNUSED_TAG = 1

_connected: weakref.WeakSet["Communicator"] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_connected.clear)  # The sockets are still the parent's.


@dataclasses.dataclass(frozen=True)
class Wiring:
    timeout: float
    device_backend: Any = None  # Its class. Without one, a device's tensors go through the host.
    streams: int = 1


class _Work(Protocol):
    def wait(self) -> object: ...


class Pending:
    """A transfer that has begun. On an accelerator's own backend, `wait` holds up the current stream, not the host."""

    def __init__(self, works: Sequence[_Work], arguments: Sequence[Any], detector: FailureDetector) -> None:
        self._works, self._detector = works, detector
        self._arguments = arguments  # Or the device could reuse the tensors' memory before the transfer has run.

    def wait(self) -> None:
        with _explained_by(self._detector):
            for work in self._works:
                work.wait()


class Communicator:
    """Use it from one thread at a time. Its members must all make it, and then make the same calls in the same order.

    `members` are ranks of the world; all other ranks here count within the communicator. Tensors are contiguous.
    """

    def __init__(
        self, store: Store, rank: int, members: Sequence[int], wiring: Wiring, detector: FailureDetector
    ) -> None:
        self.members, self.streams = tuple(members), wiring.streams
        self._rank = self.members.index(rank) if rank in self.members else -1
        self._store, self._wiring, self._detector = store, wiring, detector
        self._timeout = datetime.timedelta(seconds=wiring.timeout)
        self._gloo: list[Any] = []
        self._lease: device_backends.Lease | None = None
        self._turns = itertools.cycle(range(self.streams))
        if self.is_member:
            self._connect(rank)

    @property
    def is_member(self) -> bool:
        return self._rank >= 0

    @property
    def has_device_backend(self) -> bool:
        return self._wiring.device_backend is not None

    def rank(self) -> int:
        """This process's place among the members, or -1."""
        return self._rank

    def nranks(self) -> int:
        return len(self.members)

    def abort(self) -> None:
        """Make present and future calls in this communicator's group raise, on all ranks. Any thread may call it."""
        self._detector.abort("this rank has aborted the group")

    def disconnect(self) -> None:
        if lease := self._lease:
            lease.abort()
        self._disconnect_gloo()

    def close(self) -> None:
        """End gloo's threads. The accelerator's backend stays, since the device may not have run its last call yet."""
        self._detector.refuse("this rank is exiting")
        self._disconnect_gloo()  # Or a thread would wait out an exchange that the program has abandoned.
        self._gloo = []  # A backend's destructor joins its threads.

    def release(self) -> None:
        """Leave its backend on the accelerator to a later communicator."""
        lease, self._lease = self._lease, None
        if lease:
            lease.release()

    def next_stream(self) -> int:
        return next(self._turns)

    def start(self, operation: str, tensor: torch.Tensor, *arguments: Any, stream: int = 0) -> Pending:
        """Call a method of the backend that suits `tensor`."""
        staged = None if tensor.is_cpu or self.has_device_backend else Staged(operation, arguments)
        with _explained_by(self._detector):
            if staged:
                works = [getattr(self._gloo[stream], operation)(*staged.arguments), staged]
            elif tensor.is_cpu:
                works = [getattr(self._gloo[stream], operation)(*arguments)]
            else:
                method = getattr(self._device_backend(), operation)
                works = [device_backends.launch(lambda: method(*arguments), tensor.device)]
        return Pending(works, arguments, self._detector)

    def start_allreduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, stream: int = 0) -> Pending:
        return self.start("allreduce", tensor, tensor, op, stream=stream)

    def start_reduce(self, tensor: torch.Tensor, root: int, op: Any = dist.ReduceOp.SUM) -> Pending:
        """It may overwrite the tensor on every rank."""
        return self.start("reduce", tensor, tensor, root, op)

    def start_broadcast(self, tensor: torch.Tensor, root: int) -> Pending:
        return self.start("broadcast", tensor, as_bytes(tensor), root)

    def start_allgather(self, tensor: torch.Tensor, rows: torch.Tensor) -> Pending:
        return self.start("allgather", tensor, self.byte_rows(rows), as_bytes(tensor))

    def start_alltoall(self, tensor: torch.Tensor, received: torch.Tensor, stream: int = 0) -> Pending:
        return self.start("alltoall_base", tensor, as_bytes(received), as_bytes(tensor), [], [], stream=stream)

    def swap(self, tensor: torch.Tensor, received: Mapping[int, torch.Tensor]) -> None:
        """Send to some peers, and receive from the same. All members call it, also one without peers."""
        if not tensor.is_cpu:
            self._swap_at_once(tensor, received)
            return
        calls = [(operation, peer) for peer in sorted(received) for operation in ("recv", "send")]
        transfers = [
            self.start(operation, part, [part], peer, 0, stream=stream)
            for operation, peer in calls
            for stream, part in enumerate(
                as_bytes(tensor if operation == "send" else received[peer]).chunk(self.streams)
            )
        ]
        for transfer in transfers:
            transfer.wait()

    def broadcast_bytes(self, data: bytes, root: int) -> bytes:
        size = torch.tensor([len(data)], device="cpu")
        self.start_broadcast(size, root).wait()
        buffer = bytearray(data if self._rank == root else int(size))
        if buffer:
            self.start_broadcast(torch.frombuffer(buffer, dtype=torch.uint8), root).wait()
        return bytes(buffer)

    def broadcast_object(self, value: Any, root: int) -> Any:
        """Every rank gets a copy. It is pickled, since a cluster trusts its ranks."""
        return pickle.loads(self.broadcast_bytes(pickle.dumps(value) if self._rank == root else b"", root))

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        rows = torch.empty(self.nranks(), len(numbers), dtype=torch.int64, device="cpu")
        self.start_allgather(rows.new_tensor(numbers), rows).wait()
        return rows.tolist()

    def first_difference(self, view: Any) -> tuple[Any, int, Any] | None:
        """Unless all ranks pass equal JSON, return the first's, and the world rank and JSON of one who differs."""
        data = json.dumps(view).encode()
        digests = self.gather_numbers([xxhash.xxh3_64_intdigest(data) >> 1])
        other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
        if other is None:
            return None
        first, theirs = (json.loads(self.broadcast_bytes(data, root)) for root in (0, other))
        return first, self.members[other], theirs

    def byte_rows(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return list(as_bytes(tensor).tensor_split(self.nranks()))

    def _connect(self, rank: int) -> None:
        roll_call(self._store, rank, self.members, "here", self._wiring.timeout, "connect")
        self._detector.communicators.add(self)
        _connected.add(self)
        with _explained_by(self._detector):
            for stream in range(self.streams):
                store = PrefixStore(f"gloo{stream}", self._store)
                self._gloo.append(dist.ProcessGroupGloo(store, self._rank, self.nranks(), self._timeout))
            self._gloo[-1].barrier().wait()  # Rank 0 must not end, with its store, while others still read it.

    def _disconnect_gloo(self) -> None:
        """gloo's `abort` does nothing, but it closes all its connections when a receive times out."""
        for backend in self._gloo:
            for peer in set(range(self.nranks())) - {self._rank}:
                with contextlib.suppress(RuntimeError):
                    backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(datetime.timedelta(0, 0.001))

    def _swap_at_once(self, tensor: torch.Tensor, received: Mapping[int, torch.Tensor]) -> None:
        """NCCL's sends block until they are received, unless they are grouped, as those of an all-to-all are."""
        sent = as_bytes(tensor).repeat(len(received))
        rows = sent.new_empty(len(received), tensor.nbytes)
        sizes = [tensor.nbytes * (peer in received) for peer in range(self.nranks())]
        self.start("alltoall_base", tensor, rows.view(-1), sent, sizes, sizes).wait()
        for peer, row in zip(sorted(received), rows, strict=True):
            as_bytes(received[peer]).copy_(row)

    def _device_backend(self) -> Any:
        if self._lease is None:  # It opens its own connections, as `groups.set_nccl_streams` asks.
            store = PrefixStore("device", self._store)
            self._lease = device_backends.lease(self._wiring.device_backend, self, store, self._timeout)
        return self._lease.backend


def close_all() -> None:
    for communicator in list(_connected):
        communicator.close()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Backends move bytes, but not every dtype."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


@contextlib.contextmanager
def _explained_by(detector: FailureDetector) -> Iterator[None]:
    detector.check()
    try:
        yield
    except RuntimeError as error:
        raise detector.explain(error) from error
