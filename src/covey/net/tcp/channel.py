"""Encrypted frames on a non-blocking socket.

A frame is two lengths, a header record, and an optional payload record. The header is opened first, so
the receiver can choose where the payload is decrypted to. Bulk bytes are never copied in user space: the
cipher reads the sender's tensor and writes the receiver's buffer.
"""

import asyncio
import contextlib
import errno
import logging
import socket
import struct
from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from covey.errors import ProtocolError
from covey.net.identity import PeerID
from covey.net.limits import Limits
from covey.net.tcp.readiness import readiness
from covey.net.tcp.secure import TAG_BYTES, RecordKeys
from covey.net.tcp.socket_tuning import BulkTuning
from covey.net.tcp.sockets import explain, hang_up
from covey.net.transport import NO_PAYLOAD, Frame, FrameQueue, Payload, Receiver, Route

logger = logging.getLogger(__name__)

_LENGTHS = struct.Struct("!II")
_SMALL_BYTES = 1 << 16
_LARGE_BYTES = (2 << 20) + _SMALL_BYTES
_SPARE_BUFFERS = 16
_BULK_BYTES = 1 << 14
_TAMPERED = "a record failed authentication, so bytes were changed on the way"


class Scratch:
    """Ciphertext buffers that the channels of one host share. An idle channel holds none."""

    def __init__(self) -> None:
        self._spare: dict[int, list[memoryview]] = {_SMALL_BYTES: [], _LARGE_BYTES: []}

    def take(self, nbytes: int) -> memoryview:
        size = _SMALL_BYTES if nbytes <= _SMALL_BYTES else max(nbytes, _LARGE_BYTES)
        spare = self._spare.get(size)
        return spare.pop() if spare else memoryview(bytearray(size))

    def give(self, buffer: memoryview) -> None:
        spare = self._spare.get(len(buffer))
        if spare is not None and len(spare) < _SPARE_BUFFERS:
            spare.append(buffer)


class _SealedPayload:
    def __init__(self, cipher: AESGCM, nonce: bytes, record: memoryview) -> None:
        self._cipher, self._nonce, self._record = cipher, nonce, record
        self.nbytes = len(record) - TAG_BYTES

    def read_into(self, target: memoryview) -> None:
        try:
            self._cipher.decrypt_into(self._nonce, self._record, None, target)
        except InvalidTag:
            raise ProtocolError(_TAMPERED) from None


def _frame_bytes(header_bytes: int, payload_bytes: int) -> int:
    return _LENGTHS.size + header_bytes + TAG_BYTES + (payload_bytes + TAG_BYTES if payload_bytes else 0)


class SecureChannel:
    """A `Channel` on a socket whose handshake is done."""

    def __init__(
        self,
        sock: socket.socket,
        peer_id: PeerID,
        keys: tuple[RecordKeys, RecordKeys],
        scratch: Scratch,
        limits: Limits,
        *,
        route: Route,
        binding: bytes,
    ) -> None:
        self.peer_id, self.route, self.binding = peer_id, route, binding
        self.bytes_received = 0
        self._socket, self._descriptor = sock, sock.fileno()
        self._sending_keys, self._receiving_keys = keys
        self._scratch, self._limits = scratch, limits
        self._loop, self._readiness = asyncio.get_running_loop(), readiness()
        self._receiver: Receiver | None = None
        self._closed = False
        self._failure: str | None = None

        self._inbox: memoryview | None = None
        self._received = 0  # Bytes at the start of the inbox that are not parsed yet.
        self._wanted = _SMALL_BYTES  # How far to fill the inbox.
        # The first frame comes before admission, so a stranger must not make us allocate for a large one.
        self._largest_message = min(_SMALL_BYTES, limits.message_bytes)

        self._queue = FrameQueue()
        self._source: Callable[[], Frame | None] | None = None
        self._tuning = BulkTuning(sock)
        self._outbox: memoryview | None = None
        self._unsent = memoryview(b"")
        self._flushing = self._awaiting_room = False

    def attach(self, receiver: Receiver | None) -> None:
        self._receiver = receiver
        if receiver and self._failure:
            self._loop.call_soon(receiver.on_closed, self, self._failure)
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

    def close(self) -> None:
        self._receiver = self._source = None
        if not self._closed:
            with contextlib.suppress(OSError):
                while self._write():
                    pass
            self._disconnect()

    def _disconnect(self) -> None:
        self._closed = True
        self._readiness.remove_reader(self._descriptor)
        self._readiness.remove_writer(self._descriptor)
        hang_up(self._socket)
        self._queue.clear()
        self._inbox = self._outbox = self._source = None
        self._unsent = memoryview(b"")

    def _fail(self, reason: str) -> None:
        if not self._closed:
            self._disconnect()
            self._failure = reason
            if self._receiver:
                self._receiver.on_closed(self, reason)

    def _flush_soon(self) -> None:
        """Not at once, so that the frames of one turn of the loop share a system call."""
        if not self._flushing:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        if self._closed:
            return
        try:
            self._write()
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno != errno.ENOBUFS:  # macOS and Windows say so while they are short of buffers.
                self._fail(f"the connection broke ({explain(error)})")
                return
        # One buffer a turn keeps other channels and timers moving.
        self._flushing = bool(self._unsent or self._queue or self._source)
        if self._flushing and not self._awaiting_room:
            self._readiness.add_writer(self._descriptor, self._flush)
        elif self._awaiting_room and not self._flushing:
            self._readiness.remove_writer(self._descriptor)
        self._awaiting_room = self._flushing

    def _write(self) -> bool:
        """Hand the socket one buffer, and return whether it took all of it."""
        if not self._unsent:
            if not self._queue and not self._draw_from_source():
                return False
            self._seal_queued_frames()
        self._unsent = self._unsent[self._socket.send(self._unsent) :]
        if not self._unsent and self._outbox is not None:
            self._scratch.give(self._outbox)
            self._outbox = None
        return not self._unsent

    def _draw_from_source(self) -> bool:
        nbytes = 0
        while self._source and nbytes < _SMALL_BYTES:
            if frame := self._source():
                self._queue.append(frame)
                nbytes += _frame_bytes(len(frame.header), frame.payload.nbytes if frame.payload else 0)
            else:
                self._source = None
        if nbytes >= _BULK_BYTES:
            self._tuning.before_sending(nbytes)
        return nbytes > 0

    def _seal_queued_frames(self) -> None:
        end = 0
        while self._queue:
            header, payload, _ = self._queue.peek()
            payload_bytes = payload.nbytes if payload else 0
            size = _frame_bytes(len(header), payload_bytes)
            if self._outbox is None:
                self._outbox = self._scratch.take(size)
            elif end + size > len(self._outbox):
                break
            self._queue.popleft()
            frame, end = self._outbox[end : end + size], end + size
            frame[: _LENGTHS.size] = lengths = _LENGTHS.pack(len(header), payload_bytes)
            header_end = _frame_bytes(len(header), 0)
            cipher, nonce = self._sending_keys.next(len(header))
            cipher.encrypt_into(nonce, header, lengths, frame[_LENGTHS.size : header_end])
            if payload:
                cipher, nonce = self._sending_keys.next(payload_bytes)
                cipher.encrypt_into(nonce, payload, None, frame[header_end:])
            self._unsent = self._outbox[:end]

    def _read(self) -> None:
        if self._inbox is None:
            self._inbox = self._scratch.take(_SMALL_BYTES)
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
            self._received += count
            self.bytes_received += count
        self._parse()

    def _parse(self) -> None:
        inbox, start, size = self._inbox, 0, 0
        if inbox is None:
            return
        try:
            while self._receiver and not self._closed and self._received - start >= _LENGTHS.size:
                header_bytes, payload_bytes = _LENGTHS.unpack_from(inbox, start)
                if header_bytes + payload_bytes > self._largest_message:
                    raise ProtocolError(
                        f"it sent a message of {header_bytes + payload_bytes} bytes (Limits.message_bytes)"
                    )
                size = _frame_bytes(header_bytes, payload_bytes)
                if self._received - start < size:
                    self._receiver.on_progress(self)
                    break
                frame, start, size = inbox[start : start + size], start + size, 0
                self._largest_message = self._limits.message_bytes
                self._receiver.on_frame(self, *self._open(frame, header_bytes, payload_bytes))
        except ProtocolError as error:
            logger.warning("Disconnected peer %s: %s", self.peer_id, error)
            self._fail(str(error))
        if not self._closed:
            self._keep_unparsed(inbox, start, size)

    def _open(self, frame: memoryview, header_bytes: int, payload_bytes: int) -> tuple[bytes, Payload]:
        header_end = _frame_bytes(header_bytes, 0)
        cipher, nonce = self._receiving_keys.next(header_bytes)
        try:
            header = cipher.decrypt(nonce, frame[_LENGTHS.size : header_end], frame[: _LENGTHS.size])
        except InvalidTag:
            raise ProtocolError(_TAMPERED) from None
        if not payload_bytes:
            return header, NO_PAYLOAD
        return header, _SealedPayload(*self._receiving_keys.next(payload_bytes), frame[header_end:])

    def _keep_unparsed(self, inbox: memoryview, start: int, frame_bytes: int) -> None:
        """Move the start of the next frame to the front of an inbox that has room for all of it."""
        rest = inbox[start : self._received]
        self._received = len(rest)
        # Stop just past a large frame: the next one's size is then known, and little has to move.
        self._wanted = max(_SMALL_BYTES, frame_bytes + _LENGTHS.size)
        if rest and self._wanted <= len(inbox):
            if start:
                inbox[: len(rest)] = rest
            return
        self._inbox = None
        if rest:
            self._inbox = self._scratch.take(self._wanted)
            self._inbox[: len(rest)] = rest
        self._scratch.give(inbox)
