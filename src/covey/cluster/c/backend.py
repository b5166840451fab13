"""The engine's scheduler, behind the checks that keep a C program's mistakes from crashing it."""

import contextlib
from collections.abc import Sequence

from covey import cluster
from covey.cluster.buckets.scheduler import Scheduler
from covey.cluster.c.communicator import Communicator
from covey.cluster.c.errors import InUseError
from covey.cluster.c.handles import Resource, handles
from covey.cluster.c.memory import Bucket, Tensor
from covey.cluster.replicas import check_alike
from covey.errors import ClusterError
from covey.tensors.devices import Events, is_accelerator


class Backend(Resource):
    def __init__(self, communicator: Communicator) -> None:
        super().__init__()
        self._group = communicator.group.duplicate()
        with handles.waiting(communicator):
            self._comm = self._group.get_global_communicator()
        self._communicator = communicator
        self._buckets: list[Bucket] = []
        self._members: dict[Tensor, cluster.BucketTensor] = {}
        self._marked: set[Tensor] = set()
        self._scheduler: Scheduler | None = None
        self._is_aborted = False
        communicator.users.append(self)

    def register(self, buckets: Sequence[Bucket]) -> None:
        self.check_unused()
        if len({bucket.device for bucket in buckets}) > 1:
            raise ValueError("a backend's buckets must be on one device")
        for bucket in buckets:
            if bucket not in self._buckets:
                bucket.check_unused()
        members = {tensor: self._member(tensor) for bucket in buckets for tensor in bucket.tensors}
        made = [bucket.for_engine([members[tensor] for tensor in bucket.tensors], self._group) for bucket in buckets]
        with handles.waiting(self, *buckets):
            check_alike(self._comm, [bucket.describe() for bucket in buckets])
        self._release_buckets()
        self._buckets, self._members = list(buckets), members
        for bucket in buckets:
            bucket.users.append(self)
        if buckets:
            self._scheduler = Scheduler(self._group, buckets[0].device, lambda: "C program", telemetry=None)
            self._scheduler.register(made)

    def mark_ready(self, tensor: Tensor) -> None:
        if not self._scheduler or tensor not in self._members:
            raise ClusterError(f"{tensor} is in none of this backend's buckets; register its bucket first")
        if not self._marked:  # A failure in this round is for `wait` to report, whenever it came.
            self._scheduler.check()
        self._members[tensor].mark_ready()
        self._marked.add(tensor)

    def wait(self) -> None:
        if not self._scheduler:
            return
        # After part of a round, ranks could pair unlike buckets, and on that gloo ends the process.
        if self._marked and (missing := [tensor.name for tensor in self._members if tensor not in self._marked]):
            raise ClusterError(f"mark these tensors ready before waiting: {', '.join(missing)}")
        self._marked.clear()
        with handles.waiting(self):
            self._scheduler.wait()
            Events(filter(is_accelerator, [self._buckets[0].device])).synchronize()

    def check_unused(self) -> None:
        if self._marked:
            raise InUseError("the backend is in an exchange; mark the rest of its tensors ready, and wait")

    def abort(self, reason: str) -> None:
        """Fail its exchanges on all ranks, and never touch the program's memory again, which may be gone."""
        self._is_aborted = True
        self._group.abort(reason)

    def close(self) -> None:
        self.abort("the backend was destroyed")
        if self._scheduler and self._marked:
            with contextlib.suppress(ClusterError):
                self._scheduler.wait()
        self._release_buckets()
        self._communicator.users.remove(self)

    def _member(self, tensor: Tensor) -> cluster.BucketTensor:
        return cluster.BucketTensor(tensor.name, tensor.values, lambda: None if self._is_aborted else tensor.values)

    def _release_buckets(self) -> None:
        if self._scheduler:
            self._scheduler.register([])
            self._scheduler.close()
        for bucket in self._buckets:
            bucket.users.remove(self)
        self._buckets, self._members, self._scheduler = [], {}, None
