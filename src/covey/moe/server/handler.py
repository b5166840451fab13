"""A server's side of the calls: it checks each job before it reads its tensors, and answers each as it ends."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Mapping
from typing import Any

from covey.compression import SerializedTensor
from covey.errors import ExpertNotFoundError, LimitError, NotRunningError, ProtocolError
from covey.moe import wire
from covey.moe.server.backend import ModuleBackend
from covey.moe.server.runtime import Output, Runtime
from covey.moe.wire import Answer, Description, Job, Request, Task
from covey.net import Host, PeerID, Stream
from covey.utils.concurrency.tasks import Signal
from covey.utils.text import describe, printable


class RequestHandler:
    """Requests are read only while they fit `max_queued_bytes`. The rest wait at their senders, in order."""

    def __init__(
        self, host: Host, backends: Mapping[str, ModuleBackend], runtime: Runtime, max_queued_bytes: int
    ) -> None:
        self._host, self._backends, self._runtime = host, backends, runtime
        self._capacity = self._room = max_queued_bytes
        self._line, self._freed = asyncio.Lock(), Signal()
        host.serve_stream(wire.CALL, self._serve)
        host.serve(wire.DESCRIBE, self._describe)

    def close(self) -> None:
        for method in (wire.CALL, wire.DESCRIBE):
            self._host.stop_serving(method)

    async def _describe(self, uid: str, _: PeerID) -> Description | None:
        if (backend := self._backends.get(uid)) is None:
            return None
        schemas = wire.pack_schemas(backend.inputs, backend.outputs)
        return Description(schemas, backend.lineage, backend.update_count, backend.is_random)

    async def _serve(self, stream: Stream[Any, Any]) -> None:
        request: Request = await wire.expect(stream, Request)
        ended: asyncio.Queue[tuple[int, asyncio.Future[Output]]] = asyncio.Queue()
        async with self._room_for(sum(form.memory() for job in request.jobs for form in job.forms)):
            with contextlib.ExitStack() as results:
                for index, job in enumerate(request.jobs):
                    result = self._begin(job, await wire.receive_tensors(stream, job.forms))
                    result.add_done_callback(functools.partial(lambda i, done: ended.put_nowait((i, done)), index))
                    results.callback(lambda result: result.cancel() or result.cancelled() or result.exception(), result)
                for _ in request.jobs:
                    await self._answer(stream, *await ended.get())

    def _begin(self, job: Job, tensors: list[SerializedTensor]) -> asyncio.Future[Output]:
        try:
            backend = self._backend(job.uid)
            _check(job, backend)
            return asyncio.wrap_future(self._runtime.submit(backend, job.task, tensors, job.draws))
        except (ValueError, ProtocolError, ExpertNotFoundError, NotRunningError) as error:
            refusal = asyncio.get_running_loop().create_future()
            refusal.set_exception(error)
            return refusal

    async def _answer(self, stream: Stream[Any, Any], index: int, result: asyncio.Future[Output]) -> None:
        if error := result.exception():
            is_absent = isinstance(error, ExpertNotFoundError | NotRunningError)
            await stream.send(Answer(index, error=printable(describe(error)), is_absent=is_absent))
        else:
            tensors, draws, warning = result.result()
            await stream.send(Answer(index, wire.forms_of(tensors), draws=draws, warning=warning))
            await wire.send_tensors(stream, tensors)

    def _backend(self, uid: str) -> ModuleBackend:
        if uid not in self._backends:
            raise ExpertNotFoundError(f"this server has no expert {printable(uid, 200)}")
        return self._backends[uid]

    @contextlib.asynccontextmanager
    async def _room_for(self, nbytes: int) -> AsyncIterator[None]:
        if nbytes > self._capacity:
            raise LimitError(f"a request of {nbytes} bytes is past this server's max_queued_bytes, {self._capacity}")
        async with self._line:
            await self._freed.until(lambda: nbytes <= self._room)
            self._room -= nbytes
        try:
            yield
        finally:
            self._room += nbytes
            self._freed.notify()


def _check(job: Job, backend: ModuleBackend) -> None:
    forms, count = [form.described() for form in job.forms], len(backend.inputs.descriptors)
    rows = backend.inputs.count_rows(forms[:count])
    if rows > backend.max_batch_size:
        raise LimitError(f"a batch of {rows} rows is past the expert's max_batch_size, {backend.max_batch_size}")
    outputs = backend.outputs
    expected = [] if job.task is Task.FORWARD else [outputs.descriptors[index] for index in outputs.differentiable()]
    pairs = zip(expected, forms[count:], strict=False)
    if len(forms) != count + len(expected) or not all(d.fits(*form) and form[0][0] == rows for d, form in pairs):
        raise ValueError(f"after its inputs, this pass takes the gradients [{', '.join(map(str, expected))}]")
