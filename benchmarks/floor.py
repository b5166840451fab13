"""The least that this machine needs to encrypt, send, decrypt and sum a round's bytes, with no protocol or checks."""

import os
import socket
import threading
import time

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

RECORD_BYTES, TAG_BYTES = 1 << 19, 16  # Records stay in the cache.


class BareRound:
    """A reduce-scatter and an all-gather in place, on blocking sockets, with one partner at a time."""

    def __init__(self, rank, peers, folder, values):
        self._rank, self._peers, self._slices = rank, peers, np.array_split(values, peers)
        self._cipher, self._nonce = AESGCM(bytes(16)), bytes(12)  # It protects nothing, and costs the same.
        with socket.create_server(("127.0.0.1", 0)) as server:
            os.symlink(str(server.getsockname()[1]), f"{folder}/{rank}")
            self._sockets = {other: _dial(f"{folder}/{other}", rank) for other in range(rank)}
            for _ in range(rank + 1, peers):
                connection, _ = server.accept()
                self._sockets[connection.recv(1)[0]] = connection

    def average(self):
        own, scratch = self._slices[self._rank], np.empty(RECORD_BYTES // 4, np.float32)
        for is_gathering in (False, True):
            for distance in range(1, self._peers):
                target, source = (self._rank + distance) % self._peers, (self._rank - distance) % self._peers
                sender = threading.Thread(
                    target=self._send, args=[target, own if is_gathering else self._slices[target]]
                )
                sender.start()
                for part, record in self._receive(source, self._slices[source] if is_gathering else own):
                    self._cipher.decrypt_into(
                        self._nonce, record, None, _bytes(part if is_gathering else scratch[: len(part)])
                    )
                    if not is_gathering:
                        part += scratch[: len(part)]
                        if distance == self._peers - 1:
                            part /= self._peers
                sender.join()

    def _send(self, target, values):
        buffer = memoryview(bytearray(RECORD_BYTES + TAG_BYTES))
        for part in _parts(values):
            self._cipher.encrypt_into(self._nonce, _bytes(part), None, record := buffer[: part.nbytes + TAG_BYTES])
            self._sockets[target].sendall(record)

    def _receive(self, source, values):
        buffer = memoryview(bytearray(RECORD_BYTES + TAG_BYTES))
        for part in _parts(values):
            self._sockets[source].recv_into(record := buffer[: part.nbytes + TAG_BYTES], 0, socket.MSG_WAITALL)
            yield part, record


def _dial(path, rank):
    while not os.path.islink(path):
        time.sleep(0.01)
    connection = socket.create_connection(("127.0.0.1", int(os.readlink(path))))
    connection.sendall(bytes([rank]))
    return connection


def _parts(values):
    return [values[start : start + RECORD_BYTES // 4] for start in range(0, len(values), RECORD_BYTES // 4)]


def _bytes(values):
    return values.data.cast("B")
