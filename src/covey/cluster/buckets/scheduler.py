"""Runs full buckets in the order of their list, which is the same on all ranks.

For the CPU, a background thread does. On an accelerator the caller launches them, on a stream beside its own: a thread
would race with the program's other collectives, and with a different winner on each rank.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from covey.cluster.buckets.bucket import Bucket, BucketTensor, Operation
from covey.cluster.buckets.telemetry import Telemetry
from covey.cluster.comm.groups import ProcessGroup
from covey.errors import ClusterError
from covey.tensors.devices import is_accelerator, on_stream
from covey.utils.concurrency.tasks import outcome_of
from covey.utils.text import describe

logger = logging.getLogger(__name__)

T = TypeVar("T")


class _Thread:
    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "covey-exchange")

    def start(self, work: Callable[..., None], *arguments: object) -> None:
        self._executor.submit(work, *arguments)

    def finish(self, work: Callable[..., None], *arguments: object) -> None:
        self._executor.submit(work, *arguments).result()

    def close(self) -> None:
        self._executor.shutdown(wait=False)


class _Stream:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _exchange_stream(device)

    def start(self, work: Callable[..., None], *arguments: object) -> None:
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with on_stream(self._stream):
            work(*arguments)

    def finish(self, work: Callable[..., None], *arguments: object) -> None:
        with on_stream(self._stream):
            work(*arguments)
        torch.accelerator.current_stream(self._device).wait_stream(self._stream)

    def close(self) -> None:
        pass


@functools.cache  # torch caches freed memory for each stream apart.
def _exchange_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


class Scheduler:
    def __init__(
        self, group: ProcessGroup, device: torch.device, model_name: Callable[[], str], telemetry: Telemetry | None
    ) -> None:
        self.buckets: list[Bucket] = []
        self._group, self._model_name, self._telemetry = group, model_name, telemetry
        self._runner = _Stream(device) if is_accelerator(device) else _Thread()
        self._started = 0  # How many of the buckets.
        self._unfinished: Iterator[None] = iter(())  # The operation whose transfers began last.
        self._failure: Exception | None = None

    def register(self, buckets: Sequence[Bucket]) -> None:
        for bucket in self.buckets:  # Without these cycles, their memory is freed at once.
            bucket.clear_ops()
            for member in bucket.tensors:
                member.bucket = None if member.bucket is bucket else member.bucket
        self.buckets[:] = buckets
        for bucket in buckets:
            bucket.group, bucket.on_ready = self._group, self._on_ready

    def check(self) -> None:
        """After a failed exchange the ranks are out of step for good."""
        if self._failure:
            raise self._failure

    def wait(self) -> None:
        """Wait for the buckets that have started, and give their tensors the results."""
        with contextlib.ExitStack() as if_interrupted:
            if_interrupted.callback(self._group.abort, "an exchange was interrupted")
            if self._started:
                self._runner.finish(self._guarded, self._replace_unfinished, iter(()))
            if_interrupted.pop_all()
        self.check()
        finished, rest = self.buckets[: self._started], self.buckets[self._started :]
        self._started = 0
        for bucket in finished:
            bucket.give_back()
        if any(len(bucket.awaited) < len(bucket.tensors) for bucket in rest):
            names = ", ".join(member.name for member in rest[0].tensors if member in rest[0].awaited)
            raise ClusterError(f"bucket {rest[0].name} cannot start, since these were not marked ready: {names}")

    def close(self) -> None:
        self._runner.close()

    def _on_ready(self, member: BucketTensor) -> None:
        if self._telemetry:
            self._telemetry.tensor_ready(self._model_name(), member.name)
        while self._started < len(self.buckets) and not (bucket := self.buckets[self._started]).awaited:
            self._runner.start(self._guarded, self._run, bucket)
            self._started += 1

    def _guarded(self, work: Callable[[T], None], argument: T) -> None:
        if self._failure:
            return
        with torch.no_grad():
            error = outcome_of(work, argument)
        if error is not None:
            self._failure = error
            self._group.abort(f"an earlier exchange failed: {describe(error)}")  # Or the others would wait for us.
            if isinstance(error.__cause__, KeyboardInterrupt):
                raise error.__cause__

    def _run(self, bucket: Bucket) -> None:
        """The link stays busy, since one bucket's last operation ends only after the next one's first has begun."""
        for number, operation in enumerate(bucket.operations):
            if number or not operation.overlaps:
                self._replace_unfinished(iter(()))
            stages = self._observed(bucket, operation)
            next(stages, None)
            self._replace_unfinished(stages if operation.overlaps else iter(list(stages)))

    def _replace_unfinished(self, stages: Iterator[None]) -> None:
        for _ in self._unfinished:
            pass
        self._unfinished = stages

    def _observed(self, bucket: Bucket, operation: Operation) -> Iterator[None]:
        if logger.isEnabledFor(logging.DEBUG):
            names = ", ".join(member.name for member in bucket.tensors)
            size = f"{bucket.bytes()} bytes"
            logger.debug("%s: %s on bucket %s (%s): %s", self._model_name(), operation.label, bucket.name, size, names)
        if self._telemetry:
            with self._telemetry.exchange(self._model_name(), bucket, operation.label):
                yield from operation.run()
        else:
            yield from operation.run()
