"""Room for large bytes that are seldom used, such as the state for a joiner."""

import contextlib
import logging
import mmap
import os
import sys
import tempfile
import threading

logger = logging.getLogger(__name__)

LEAST_SPOOLED_BYTES = 128 << 20

_SEGMENT_BYTES = 256 << 20
_MOST_SEGMENTS = 16  # Each map holds a descriptor, of which a process often has only 1,024.
_ALIGNMENT = 64


class Spool:
    """It maps nameless temporary files, whose pages the system may write out when memory is short.

    A file goes when the last view of it does. If `expected_bytes` are few, or the disk is full, it gives plain memory.
    """

    def __init__(self, expected_bytes: int) -> None:
        self.uses_disk = expected_bytes >= LEAST_SPOOLED_BYTES
        self._segment_bytes = min(expected_bytes, max(_SEGMENT_BYTES, expected_bytes // _MOST_SEGMENTS))
        self._room, self._lock = memoryview(b""), threading.Lock()

    def allocate(self, nbytes: int) -> memoryview:
        with self._lock:
            return self._allocate(nbytes)

    def keep(self, data: bytes | memoryview) -> memoryview:
        """The same bytes, on disk if this spool uses it."""
        if not self.uses_disk:
            return memoryview(data)
        view = self.allocate(len(data))
        view[:] = data
        return view

    def _allocate(self, nbytes: int) -> memoryview:
        if self.uses_disk and nbytes > len(self._room):
            try:
                self._room = _mapped_file(max(nbytes, self._segment_bytes))
            except OSError as error:
                logger.warning("Using memory in place of temporary files, which TMPDIR can move: %s", error)
                self.uses_disk = False
        if not (self.uses_disk and nbytes):
            return memoryview(bytearray(nbytes))
        view, self._room = self._room[:nbytes], self._room[nbytes + -nbytes % _ALIGNMENT :]
        return view


def _mapped_file(nbytes: int) -> memoryview:
    with tempfile.TemporaryFile(prefix="covey-") as file:
        if hasattr(os, "posix_fallocate"):  # A full disk must show now. Through the map, it would kill the process.
            os.posix_fallocate(file.fileno(), 0, nbytes)
        else:
            for start in range(0, nbytes, 1 << 20):
                file.write(bytes(min(1 << 20, nbytes - start)))
            file.flush()
        mapped = mmap.mmap(file.fileno(), nbytes)
    if sys.platform == "linux":  # Each page that has been written out costs a fault when it next changes.
        with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
            mapped.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapped)
