"""The thread that runs a server's experts. It batches the jobs that wait for one expert, the oldest first."""

import collections
import concurrent.futures
import dataclasses
import functools
import threading
import time
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from covey.compression import SerializedTensor
from covey.errors import NotRunningError
from covey.moe.server import randomness
from covey.moe.server.backend import ModuleBackend
from covey.moe.server.spikes import SpikeError
from covey.moe.wire import Draws, Task, decode_tensor, encode_tensors
from covey.tensors.devices import is_accelerator
from covey.tensors.generators import GeneratorStates
from covey.tensors.transfer import to_device
from covey.utils.concurrency.tasks import outcome_of

LONGEST_WAIT_SECONDS = 1.0  # For a batch to reach its least size.


class Output(NamedTuple):
    tensors: list[SerializedTensor]
    draws: Draws | None
    warning: str | None


Result = concurrent.futures.Future[Output]


@dataclasses.dataclass
class _Job:
    backend: ModuleBackend
    task: Task
    tensors: Sequence[SerializedTensor]
    draws: Draws | None
    result: Result
    arrival: float

    @property
    def rows(self) -> int:
        return self.tensors[0].size[0]

    @property
    def runs_alone(self) -> bool:
        """A row's random numbers depend on its place in the batch, which must be the same in both passes."""
        return self.draws is not None or self.backend.is_random


@dataclasses.dataclass
class Tally:
    batches: int = 0
    rows: int = 0
    seconds: float = 0.0


class Runtime:
    """`tallies` go by UID and task."""

    def __init__(self) -> None:
        self.tallies = collections.defaultdict[tuple[str, Task], Tally](Tally)
        self._queues: dict[Hashable, collections.deque[_Job]] = {}
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="covey-experts", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(
        self, backend: ModuleBackend, task: Task, tensors: Sequence[SerializedTensor], draws: Draws | None
    ) -> Result:
        """Cancelling the result drops a job that has not begun."""
        job = _Job(backend, task, tensors, draws, Result(), time.monotonic())
        with self._changed:
            if self._is_closed:
                raise NotRunningError("the server is shutting down")
            key = backend.name, task, job.runs_alone, *(tensor.size[1:] for tensor in tensors)
            self._queues.setdefault(key, collections.deque()).append(job)
            self._changed.notify()
        job.result.add_done_callback(functools.partial(self._drop_if_cancelled, key))
        return job.result

    def close(self, timeout: float) -> None:
        """Refuse the jobs that wait, and give the running batch time to end."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
            for job in (job for queue in self._queues.values() for job in queue):
                if job.result.set_running_or_notify_cancel():
                    job.result.set_exception(NotRunningError("the server is shutting down"))
            self._queues.clear()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _drop_if_cancelled(self, key: Hashable, result: Result) -> None:
        """At once, or behind a slow batch the jobs of clients that gave up would pile up without limit."""
        if result.cancelled():
            with self._changed:
                if rest := collections.deque(job for job in self._queues.pop(key, ()) if job.result is not result):
                    self._queues[key] = rest

    def _work(self) -> None:
        while (batch := self._next_batch()) is not None:
            if batch:
                self._run_apart_on_failure(batch)

    def _next_batch(self) -> list[_Job] | None:
        with self._changed:
            while not self._is_closed:
                now = time.monotonic()
                if ready := [key for key, queue in self._queues.items() if _is_ready(queue, now)]:
                    return self._take(min(ready, key=lambda key: self._queues[key][0].arrival))
                oldest = min((queue[0].arrival for queue in self._queues.values()), default=None)
                self._changed.wait(None if oldest is None else oldest + LONGEST_WAIT_SECONDS - now)
        return None

    def _take(self, key: Hashable) -> list[_Job]:
        queue, batch = self._queues[key], list[_Job]()
        room = queue[0].backend.max_batch_size
        while queue and queue[0].rows <= room and not (batch and queue[0].runs_alone):
            if (job := queue.popleft()).result.set_running_or_notify_cancel():
                batch.append(job)
                room -= job.rows
        if not queue:
            del self._queues[key]
        return batch

    def _run_apart_on_failure(self, batch: list[_Job]) -> None:
        """Halve a batch that fails until the jobs at fault stand alone, unless it has already updated its expert."""
        backend, updates = batch[0].backend, batch[0].backend.update_count
        outcome = outcome_of(self._run, batch)  # An expert is the user's code.
        if not isinstance(outcome, Exception):
            for job, result in zip(batch, outcome, strict=True):
                job.result.set_result(result)
            return
        failure = outcome.with_traceback(None)  # Its frames hold the batch's memory.
        failure.__cause__ = failure.__context__ = None
        if len(batch) == 1 or backend.update_count != updates:
            for job in batch:
                job.result.set_exception(failure)
        else:
            self._run_apart_on_failure(batch[: len(batch) // 2])
            self._run_apart_on_failure(batch[len(batch) // 2 :])

    def _run(self, batch: list[_Job]) -> list[Output]:
        backend, task, started = batch[0].backend, batch[0].task, time.monotonic()
        draws, warning = None, None
        if is_accelerator(device := backend.device):  # An expert may launch kernels on the current device.
            torch.accelerator.set_device_index(device)
        with backend.lock:
            if task is Task.FORWARD:
                (results, draws), descriptors = _forward(batch), backend.outputs.descriptors
            else:
                results, warning = _backward(batch)
                descriptors = [backend.inputs.descriptors[index] for index in backend.inputs.differentiable()]
        rows = [job.rows for job in batch]
        parts = [part for result in results for part in torch.split(result, rows)]
        encoded = encode_tensors(parts, [descriptor.compression for descriptor in descriptors for _ in batch])
        tally = self.tallies[backend.name, task]
        tally.batches, tally.rows = tally.batches + 1, tally.rows + sum(rows)
        tally.seconds += time.monotonic() - started
        return [Output(encoded[index :: len(batch)], draws, warning) for index in range(len(batch))]


def _joined(batch: list[_Job]) -> list[torch.Tensor]:
    """It copies even a lone job, so an expert that works in place cannot spoil a second try."""
    columns, device = zip(*(job.tensors for job in batch), strict=True), batch[0].backend.device
    return [to_device(torch.cat(list(map(decode_tensor, column))), device) for column in columns]


def _forward(batch: list[_Job]) -> tuple[list[torch.Tensor], Draws | None]:
    job, backend, device = batch[0], batch[0].backend, batch[0].backend.device
    if not job.runs_alone:
        before = GeneratorStates.current(device).digest()
        results = backend.forward(*_joined(batch))
        # An expert may draw only for some inputs, or since a call of `train`.
        if GeneratorStates.current(device).digest() == before or not backend.detect_randomness(_joined(batch)):
            return results, None
    if len(batch) > 1:
        raise RuntimeError("an expert that draws random numbers takes one request at a time")  # So it is halved.
    inputs, draws = _joined(batch), job.draws or Draws(randomness.new_seed())
    return randomness.run_seeded(lambda: backend.forward(*inputs), device, draws)


def _backward(batch: list[_Job]) -> tuple[list[torch.Tensor], str | None]:
    job = batch[0]
    try:
        return job.backend.backward(*_joined(batch), updates=job.task is Task.BACKWARD, draws=job.draws), None
    except SpikeError as spike:
        if len(batch) > 1:
            raise  # So it is halved, and the other requests still count.
        return spike.input_gradients, str(spike)


def _is_ready(queue: collections.deque[_Job], now: float) -> bool:
    least = 1 if queue[0].runs_alone else queue[0].backend.min_batch_size
    return least == 1 or now - queue[0].arrival >= LONGEST_WAIT_SECONDS or sum(job.rows for job in queue) >= least
