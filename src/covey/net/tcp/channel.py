"""Encrypted frames on a non-blocking socket. On a fast link, workers take over the large ones."""

import asyncio
import contextlib
import errno
import logging
import socket
import threading
from collections.abc import Callable
from typing import TypeVar

from covey.errors import ProtocolError
from covey.net.identity import PeerID
from covey.net.limits import Limits
from covey.net.tcp.bulk import BulkWorkers, receive_for_a_turn, send_for_a_turn
from covey.net.tcp.readiness import readiness
from covey.net.tcp.records import LENGTHS, SMALL_BYTES, Scratch, frame_bytes, lengths_of, seal, unseal
from covey.net.tcp.secure import RecordKeys
from covey.net.tcp.socket_tuning import BulkTuning
from covey.net.tcp.sockets import explain, hang_up
from covey.net.transport import Frame, FrameQueue, OwnedPayload, Payload, Receiver, Route
from covey.utils.text import describe

logger = logging.getLogger(__name__)

T = TypeVar("T")
_Opened = tuple[bytes, Payload]

_BULK_BYTES = 1 << 14
_MOST_AWAITED_BYTES = 1 << 20
_PROGRESS_SECONDS = 0.05


class SecureChannel:
    """A `Channel` on a socket whose handshake is done."""

    def __init__(
        self,
        sock: socket.socket,
        peer_id: PeerID,
        keys: tuple[RecordKeys, RecordKeys],
        scratch: Scratch,
        workers: BulkWorkers,
        limits: Limits,
        *,
        route: Route,
        binding: bytes,
    ) -> None:
        self.peer_id, self.route, self.binding = peer_id, route, binding
        self.bytes_received = 0
        self._socket, self._descriptor = sock, sock.fileno()
        self._sending_keys, self._receiving_keys = keys
        self._scratch, self._workers, self._limits = scratch, workers, limits
        self._loop, self._readiness = asyncio.get_running_loop(), readiness()
        self._receiver: Receiver | None = None
        self._closed = False
        self._failure: str | None = None

        self._inbox: memoryview | None = None
        self._received = 0  # Bytes at the start of the inbox that are not parsed yet.
        self._wanted = SMALL_BYTES  # How far to fill the inbox.
        # The first frame comes before admission, so a stranger must not make us allocate for a large one.
        self._largest_message = min(SMALL_BYTES, limits.message_bytes)

        self._progress_timer: asyncio.TimerHandle | None = None

        self._queue = FrameQueue()
        self._source: Callable[[], Frame | None] | None = None
        self._tuning = BulkTuning(sock)
        self._outbox: memoryview | None = None
        self._unsent = memoryview(b"")
        self._flushing = self._awaiting_room = False

        self._jobs, self._is_receiving = 0, False  # On workers.
        self._opened: _Opened | None = None  # The inbox's first frame, if a worker has decrypted it.
        self._sealing: tuple[object, threading.Event] | None = None  # The owner of the frame that a worker sends.

    def attach(self, receiver: Receiver | None) -> None:
        self._receiver = receiver
        if receiver and self._failure:
            self._loop.call_soon(receiver.on_closed, self, self._failure)
        elif self._is_receiving:
            return
        elif receiver and not self._closed:
            self._readiness.add_reader(self._descriptor, self._read)
            if self._received:
                self._loop.call_soon(self._parse)
        elif not self._closed:
            self._readiness.remove_reader(self._descriptor)

    def send(self, header: bytes, payload: memoryview | None = None, owner: object = None) -> None:
        if self._closed:
            return
        self._queue.append(Frame(header, payload, owner))
        if self._queue.nbytes > self._limits.buffered_bytes:
            self._disconnect()
            self._failure = "it does not read what we send (Limits.buffered_bytes)"
            self.attach(self._receiver)
        else:
            self._flush_soon()

    def pull(self, source: Callable[[], Frame | None]) -> None:
        if not self._closed:
            self._source = source
            self._flush_soon()

    def revoke(self, owner: object) -> None:
        self._queue.revoke(owner)
        if self._sealing and self._sealing[0] is owner:
            self._sealing[1].wait()  # The owner may change the payload next. Encrypting one takes under a millisecond.

    def close(self) -> None:
        self._receiver = self._source = None
        if not self._closed:
            with contextlib.suppress(OSError):
                while not self._sealing and self._write():
                    pass
            self._disconnect()

    def _disconnect(self) -> None:
        self._closed = True
        self._readiness.remove_reader(self._descriptor)
        self._readiness.remove_writer(self._descriptor)
        if self._jobs:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        else:
            hang_up(self._socket)
        self._queue.clear()
        self._inbox = self._outbox = self._source = self._opened = None
        self._unsent = memoryview(b"")

    def _fail(self, reason: str) -> None:
        if not self._closed:
            self._disconnect()
            self._failure = reason
            if self._receiver:
                self._receiver.on_closed(self, reason)

    def _refuse(self, error: ProtocolError) -> None:
        logger.warning("Disconnected peer %s: %s", self.peer_id, error)
        self._fail(str(error))

    def _flush_soon(self) -> None:
        """Not at once, so that the frames of one turn of the loop share a system call."""
        if not self._flushing:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        if self._closed:
            return
        try:
            if not self._sends_on_a_worker():
                self._write()
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno != errno.ENOBUFS:  # macOS and Windows say so while they are short of buffers.
                self._fail(f"the connection broke ({explain(error)})")
                return
        # One buffer a turn keeps other channels and timers moving.
        self._flushing = bool(self._unsent or self._queue or self._source or self._sealing)
        awaits_room = self._flushing and not self._sealing
        if awaits_room and not self._awaiting_room:
            self._readiness.add_writer(self._descriptor, self._flush)
        elif self._awaiting_room and not awaits_room:
            self._readiness.remove_writer(self._descriptor)
        self._awaiting_room = awaits_room

    def _write(self) -> bool:
        """Hand the socket one buffer, and return whether it took all of it."""
        if not self._unsent:
            if not self._queue and not self._draw_from_source():
                return False
            self._seal_queued_frames()
        self._keep_unsent(self._unsent[self._socket.send(self._unsent) :])
        return not self._unsent

    def _keep_unsent(self, unsent: memoryview) -> None:
        self._unsent = unsent
        if not unsent and self._outbox is not None:
            self._scratch.give(self._outbox)
            self._outbox = None

    def _draw_from_source(self) -> bool:
        nbytes = 0
        while self._source and nbytes < SMALL_BYTES:
            if frame := self._source():
                self._queue.append(frame)
                nbytes += frame_bytes(*lengths_of(frame))
            else:
                self._source = None
        if nbytes >= _BULK_BYTES:
            self._tuning.before_sending(nbytes)
        return nbytes > 0

    def _seal_queued_frames(self) -> None:
        end = 0
        while self._queue:
            size = frame_bytes(*lengths_of(self._queue.peek()))
            if self._outbox is None:
                self._outbox = self._scratch.take(size)
            elif end + size > len(self._outbox):
                break
            seal(self._sending_keys, self._queue.popleft(), self._outbox[end : end + size])
            self._workers.note_frame(size)
            end += size
            self._unsent = self._outbox[:end]

    def _sends_on_a_worker(self) -> bool:
        if self._unsent or not (self._queue or self._draw_from_source()):
            return False
        if not self._workers.would_help(lengths_of(self._queue.peek())[1]):
            return False
        frame, is_sealed = self._queue.popleft(), threading.Event()
        self._outbox = self._scratch.take(size := frame_bytes(*lengths_of(frame)))
        self._sealing, sealed = (frame.owner, is_sealed), self._outbox[:size]
        self._workers.note_frame(size)

        def send() -> int:
            try:
                seal(self._sending_keys, frame, sealed)
            finally:
                is_sealed.set()
            return send_for_a_turn(self._socket, sealed)

        def go_on(sent: int) -> None:
            self._sealing = None
            self._keep_unsent(sealed[sent:])
            self._flush()

        self._lend(send, go_on)
        return True

    def _lend(self, job: Callable[[], T], then: Callable[[T], None]) -> None:
        """The socket stays open until the job ends, or it might use a descriptor that has gone to another."""

        def finish(done: asyncio.Future[T]) -> None:
            self._jobs -= 1
            if self._closed and not self._jobs:
                self._socket.close()
            try:
                result = done.result()
            except ProtocolError as error:
                self._refuse(error)
            except Exception as error:
                self._fail(f"we could not move its data ({describe(error)})")
            else:
                if not self._closed:
                    then(result)

        self._jobs += 1
        self._workers.run(job, finish)

    def _receives_on_a_worker(self, inbox: memoryview) -> bool:
        """An inbox with part of a large frame has it at its start."""
        if self._wanted == SMALL_BYTES or self._received >= self._wanted - LENGTHS.size or not self._receiver:
            return False
        _, payload_bytes = LENGTHS.unpack_from(inbox)
        if not (self._workers.would_help(payload_bytes) and (buffer := self._receiver.buffer_for(payload_bytes))):
            return False
        sealed, received = inbox[: self._wanted - LENGTHS.size], self._received

        def receive() -> tuple[int, _Opened | None]:
            if (count := receive_for_a_turn(self._socket, sealed[received:])) < len(sealed) - received:
                return count, None
            header, payload = unseal(self._receiving_keys, sealed)
            payload.read_into(buffer)
            return count, (header, OwnedPayload(buffer))

        def go_on(result: tuple[int, _Opened | None]) -> None:
            count, self._opened = result
            self._is_receiving = False
            if self._receiver:
                self._readiness.add_reader(self._descriptor, self._read)
            if count:
                self._take_in(count)
            else:
                self._receive()  # The stream may have ended.

        self._is_receiving = True
        self._tuning.wake_for(1)
        self._readiness.remove_reader(self._descriptor)
        self._lend(receive, go_on)
        return True

    def _read(self) -> None:
        if self._inbox is None or not self._receives_on_a_worker(self._inbox):
            self._receive()

    def _receive(self) -> None:
        if self._closed:
            return
        if self._inbox is None:
            self._inbox = self._scratch.take(SMALL_BYTES)
        count = 0
        if self._received < self._wanted:
            try:
                count = self._socket.recv_into(self._inbox[self._received : self._wanted])
            except BlockingIOError:
                return
            except OSError as error:
                self._fail(f"the connection broke ({explain(error)})")
                return
            if count == 0:
                self._fail("it closed the connection")
                return
        self._take_in(count)

    def _take_in(self, count: int) -> None:
        self._received += count
        self.bytes_received += count
        self._parse()

    def _parse(self) -> None:
        inbox, start, size = self._inbox, 0, 0
        if inbox is None or self._is_receiving:
            return
        try:
            while self._receiver and not self._closed and self._received - start >= LENGTHS.size:
                header_bytes, payload_bytes = LENGTHS.unpack_from(inbox, start)
                if header_bytes + payload_bytes > self._largest_message:
                    raise ProtocolError(
                        f"it sent a message of {header_bytes + payload_bytes} bytes (Limits.message_bytes)"
                    )
                size = frame_bytes(header_bytes, payload_bytes)
                if self._received - start < size:
                    self._receiver.on_progress(self)
                    break
                frame, start, size = inbox[start : start + size], start + size, 0
                self._largest_message = self._limits.message_bytes
                opened, self._opened = self._opened or unseal(self._receiving_keys, frame), None
                self._workers.note_frame(payload_bytes)
                self._receiver.on_frame(self, *opened)
        except ProtocolError as error:
            self._refuse(error)
        if not self._closed:
            self._keep_unparsed(inbox, start, size)
            self._await_bytes(size - self._received)

    def _await_bytes(self, missing: int) -> None:
        """Waking for each packet of a large frame would take most of our time. A timer still notices slow progress."""
        if self._tuning.wake_for(min(missing, _MOST_AWAITED_BYTES) if missing > _BULK_BYTES else 1):
            self._progress_timer = self._progress_timer or self._loop.call_later(_PROGRESS_SECONDS, self._look_again)

    def _look_again(self) -> None:
        self._progress_timer = None
        if self._receiver and self._received and not (self._closed or self._is_receiving):
            self._progress_timer = self._loop.call_later(_PROGRESS_SECONDS, self._look_again)
            self._receive()

    def _keep_unparsed(self, inbox: memoryview, start: int, next_bytes: int) -> None:
        """Move the start of the next frame to the front of an inbox that has room for all of it."""
        rest = inbox[start : self._received]
        self._received = len(rest)
        # Stop just past a large frame: the next one's size is then known, and little has to move.
        self._wanted = max(SMALL_BYTES, next_bytes + LENGTHS.size)
        if rest and self._wanted <= len(inbox):
            if start:
                inbox[: len(rest)] = rest
            return
        self._inbox = None
        if rest:
            self._inbox = self._scratch.take(self._wanted)
            self._inbox[: len(rest)] = rest
        self._scratch.give(inbox)
