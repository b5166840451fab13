"""Calls some experts at once: one request for each server, and another server for whatever that one fails to answer."""

import asyncio
import dataclasses
import functools
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import torch

from covey.compression import SerializedTensor
from covey.errors import ExpertNotFoundError, PeerError, ProtocolError, RemoteError, UnreachableError
from covey.moe import wire
from covey.moe.client.router import Router
from covey.moe.schema import BatchTensorDescriptor, Schema
from covey.moe.wire import Answer, Draws, Job, Request, Task
from covey.net import PeerID, Stream
from covey.utils.concurrency.runtime import prompt_gil
from covey.utils.concurrency.tasks import Signal, Tasks
from covey.utils.text import printable

logger = logging.getLogger(__name__)

_TRIES_ON_ONE_SERVER = 2  # A connection may break while its server lives.


@dataclasses.dataclass(eq=False)
class Call:
    """One expert's share. `server` is where to try first, and afterwards who answered."""

    uid: str
    task: Task
    tensors: list[SerializedTensor]
    expected: Sequence[BatchTensorDescriptor]
    server: PeerID | None = None
    last_resort: PeerID | None = None  # A server to try although the DHT does not list it.
    draws: Draws | None = None
    results: list[SerializedTensor] | None = None
    error: PeerError | None = None
    failed_at: list[PeerID] = dataclasses.field(default_factory=list)

    @property
    def rows(self) -> int:
        return self.tensors[0].size[0]

    def decoded(self) -> list[torch.Tensor]:
        if self.results is None:
            raise self.error or UnreachableError(f"expert {self.uid} did not answer in time")
        return list(map(wire.decode_tensor, self.results))


async def fetch_schemas(router: Router, uid: str, favourite: PeerID | None) -> tuple[Schema, Schema, bool]:
    """Those of the inputs and the outputs, and whether the expert draws random numbers."""
    failure: PeerError = _not_found(uid)
    servers = [favourite] if favourite else []
    for is_fresh in (False, True):
        while server := router.best(uid, servers):
            servers.remove(server)
            try:
                if description := await router.node.host.call(server, wire.DESCRIBE, uid):
                    return *wire.unpack_schemas(description.schemas), description.is_random
            except PeerError as error:
                router.note_down(server)
                failure = error
        if not is_fresh:
            servers = [other for other in (await router.servers_of([uid], is_fresh=True))[uid] if other != favourite]
    raise failure


class Dispatch:
    """Make it on the loop. Each call ends with results, with an error, or with neither if it was too slow."""

    def __init__(self, router: Router, calls: Sequence[Call]) -> None:
        self._router, self._open = router, set(calls)
        self._calls, self._changed, self._tasks = calls, Signal(), Tasks()
        self._now = asyncio.get_running_loop().time
        self._failure: Exception | None = None

    async def run(
        self, timeout: float | None = None, is_enough: Callable[[], bool] = lambda: False, grace: float | None = None
    ) -> None:
        """Wait for all calls, but at most `timeout`, and at most `grace` once the results so far are enough."""
        try:
            with prompt_gil():
                self._spawn(self._route(self._calls))
                async with asyncio.timeout(timeout):
                    await self._changed.until(lambda: not self._open or (grace is not None and is_enough()))
                    await self._changed.until(lambda: not self._open, grace)
        except TimeoutError:
            pass
        finally:
            self._tasks.cancel()
        if self._failure:
            raise self._failure

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except Exception as error:  # Such as the DHT's shutdown. The caller must not go on waiting.
                self._failure, self._open = error, set()
                self._changed.notify()

        self._tasks.spawn(guarded()).add_done_callback(lambda _: work.close())

    async def _route(self, calls: Sequence[Call]) -> None:
        router, is_retry = self._router, any(call.failed_at for call in calls)
        servers = await router.servers_of({call.uid for call in calls})
        if is_retry and any(set(servers[call.uid]) <= set(call.failed_at) for call in calls):
            servers = await router.servers_of(servers.keys(), is_fresh=True)  # A replica may have come since.
        shares: dict[PeerID, list[Call]] = {}
        for call in calls:
            known = list(dict.fromkeys([*servers[call.uid], *filter(None, [call.server, call.last_resort])]))
            fewest = min(map(call.failed_at.count, known), default=0)
            usable = [s for s in known if call.failed_at.count(s) == fewest < _TRIES_ON_ONE_SERVER]
            if server := router.best(call.uid, usable, call.server):
                shares.setdefault(server, []).append(call)
            else:
                self._end(call, call.error or _not_found(call.uid))
        for server, share in shares.items():
            for start in range(0, len(share), wire.MOST_JOBS):
                self._spawn(self._ask(server, share[start : start + wire.MOST_JOBS]))

    async def _ask(self, server: PeerID, calls: list[Call]) -> None:
        started, waiting, is_linked = self._now(), dict(enumerate(calls)), False
        absent: list[Call] = []
        try:
            async with self._router.node.host.stream(server, wire.CALL) as stream:
                is_linked = True
                await self._send(stream, calls)
                while waiting:
                    call = await self._receive(stream, waiting)
                    if isinstance(call.error, ExpertNotFoundError):
                        absent.append(call)
                    else:
                        call.server = server
                        self._end(call, call.error)
                    if call.results is not None and call.task is Task.FORWARD:
                        self._router.note_pace(server, call.uid, call.rows, self._now() - started)
            self._router.note_up(server)
        except PeerError as error:
            if isinstance(error, UnreachableError):
                self._router.note_down(server)
            for call in waiting.values():
                call.error = error
                is_worth_repeating = is_linked and isinstance(error, UnreachableError)
                call.failed_at += [server] * (1 if is_worth_repeating else _TRIES_ON_ONE_SERVER)
        except asyncio.CancelledError:
            for call in waiting.values():  # At least this slow, which matters if there is a replica.
                self._router.note_pace(server, call.uid, call.rows, self._now() - started)
            raise
        for call in absent:
            call.failed_at += [server] * _TRIES_ON_ONE_SERVER
        if again := [*waiting.values(), *absent]:
            await self._route(again)

    async def _send(self, stream: Stream[Any, Any], calls: list[Call]) -> None:
        request = Request([Job(call.uid, call.task, wire.forms_of(call.tensors), call.draws) for call in calls])
        for call in calls:
            # Once it may have arrived, a repeat must not update the expert again, here or on a replica.
            call.task = Task.GRADIENTS if call.task is Task.BACKWARD else call.task
        await stream.send(request)
        for call in calls:
            await wire.send_tensors(stream, call.tensors)
        stream.finish()

    async def _receive(self, stream: Stream[Any, Any], waiting: dict[int, Call]) -> Call:
        answer: Answer = await wire.expect(stream, Answer)
        if (call := waiting.get(answer.job)) is None:
            raise ProtocolError(f"peer {stream.peer_id} answered what nobody asked")
        if answer.error is None:
            self._check(answer, call)
            call.results, call.error = await wire.receive_tensors(stream, answer.forms), None
            call.draws = answer.draws
            if answer.warning:
                _warn_once(call.uid, stream.peer_id, printable(answer.warning, 300))
        else:
            kind = ExpertNotFoundError if answer.is_absent else RemoteError
            call.error = kind(f"expert {call.uid} failed on peer {stream.peer_id}: {printable(answer.error)}")
        return waiting.pop(answer.job)

    def _check(self, answer: Answer, call: Call) -> None:
        fits = len(answer.forms) == len(call.expected) and all(
            descriptor.fits(*form.described()) and form.size[0] == call.rows
            for descriptor, form in zip(call.expected, answer.forms, strict=True)
        )
        if not fits or sum(form.memory() for form in answer.forms) > wire.MOST_ANSWER_BYTES:
            raise ProtocolError(f"expert {call.uid} did not answer with {', '.join(map(str, call.expected))}")

    def _end(self, call: Call, error: PeerError | None) -> None:
        call.error = error
        self._open.discard(call)
        self._changed.notify()


@functools.lru_cache(maxsize=1024)
def _warn_once(uid: str, server: PeerID, warning: str) -> None:
    logger.warning("Expert %s on peer %s: %s", uid, server, warning)


def _not_found(uid: str) -> ExpertNotFoundError:
    return ExpertNotFoundError(f"no server in this swarm has expert {uid}")
