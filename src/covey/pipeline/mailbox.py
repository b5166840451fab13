"""Carries one attempt's packets between peers, on the event loop."""

import asyncio
import collections
from collections.abc import Callable, Mapping
from typing import Any

from covey.averaging.membership.member import Member
from covey.averaging.membership.roster import Roster
from covey.errors import PeerError, ProtocolError
from covey.moe.wire import MOST_ANSWER_BYTES, Piece, expect, receive_tensors, send_tensors
from covey.net import Host, Method, PeerID, Stream
from covey.net.frames import Message, Token
from covey.pipeline.packets import Header, Packet, Way
from covey.run.progress import Progress
from covey.utils.concurrency.runtime import prompt_gil
from covey.utils.concurrency.tasks import Signal, Tasks


class Begin(Message):
    attempt: Token


def _method(run_id: str, member: Member) -> Method[Any, None]:
    return Method(f"{run_id}/packets/{member.index}", Begin | Header | Piece, type(None), bulk=True)  # type: ignore[arg-type]


class Mailbox:
    """Each pair of neighbours has one stream each way, for as long as the attempt is open.

    The training thread may call `send`, and take from `arrived`. `changed` fires when that grows.
    """

    def __init__(self, host: Host, run_id: str, roster: Roster[Progress], on_failure: Callable[[], None]) -> None:
        self.arrived, self.changed = {way: collections.deque[Packet]() for way in Way}, Signal()
        self._host, self._run_id, self._roster, self._on_failure = host, run_id, roster, on_failure
        self._loop, self._attempt, self._senders = asyncio.get_running_loop(), b"", Tasks()
        self._expected: dict[tuple[Way, int], PeerID] = {}
        self._queues: dict[PeerID, asyncio.Queue[Packet]] = {}
        host.serve_stream(_method(run_id, roster.me), self._receive)

    async def aclose(self) -> None:
        self._host.stop_serving(_method(self._run_id, self._roster.me))
        await self._senders.aclose()

    def open(self, attempt: bytes, expected: Mapping[tuple[Way, int], PeerID]) -> None:
        """`expected` has the host from which each packet is to come. Whatever is left of the last attempt goes."""
        self._senders.cancel()
        self._attempt, self._expected, self._queues = attempt, dict(expected), {}
        self.arrived = {way: collections.deque() for way in Way}
        self.changed.notify()

    def send(self, receiver: PeerID, packet: Packet) -> None:
        if receiver == self._roster.me.id:
            self.arrived[packet.header.way].append(packet)
        else:
            self._loop.call_soon_threadsafe(self._enqueue, self._attempt, receiver, packet)

    def _enqueue(self, attempt: bytes, receiver: PeerID, packet: Packet) -> None:
        if attempt != self._attempt:
            return
        if receiver not in self._queues:
            self._queues[receiver] = asyncio.Queue()
            self._senders.spawn(self._send(attempt, receiver, self._queues[receiver]))
        self._queues[receiver].put_nowait(packet)

    async def _send(self, attempt: bytes, receiver: PeerID, queue: asyncio.Queue[Packet]) -> None:
        try:
            if not (entry := self._roster.members.get(receiver)):
                raise PeerError("it has gone")
            async with entry.watch.link.stream(_method(self._run_id, entry.member)) as stream:
                await stream.send(Begin(attempt))
                while True:
                    header, tensors = await queue.get()
                    await stream.send(header)
                    await send_tensors(stream, tensors)
        except PeerError:
            self._on_failure()

    async def _receive(self, stream: Stream[Any, None]) -> None:
        attempt = (await expect(stream, Begin)).attempt
        await self.changed.until(lambda: self._attempt == attempt)
        try:
            with prompt_gil():
                while (header := await expect(stream, Header)) and self._attempt == attempt:
                    if self._expected.pop((header.way, header.index), None) != stream.peer_id:
                        raise ProtocolError("it sent a microbatch that is not on its route")
                    if sum(form.memory() for form in header.forms) > MOST_ANSWER_BYTES:
                        raise ProtocolError("a microbatch takes more than 4 GiB")
                    arrived = self.arrived[header.way]
                    arrived.append(Packet(header, await receive_tensors(stream, header.forms)))
                    self.changed.notify()
        except ProtocolError:
            if self._attempt == attempt:
                self._on_failure()
            raise
