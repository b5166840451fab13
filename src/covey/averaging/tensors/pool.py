"""Reused chunk buffers: touching fresh memory costs more than encrypting it."""

import collections
import weakref
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

_SMALLEST_POOLED = 1 << 16
_SLAB_BYTES = 4 << 20  # From this size up, numpy asks the kernel for huge pages.


def _plain_memory(nbytes: int) -> memoryview:
    return np.empty(nbytes, np.uint8).data


class BufferPool:
    """A buffer returns to the pool when the last view of it dies, so none can be reused while it is still queued."""

    def __init__(self, spare_bytes: int, new_slab: Callable[[int], memoryview] = _plain_memory) -> None:
        self._new_slab = new_slab
        self._spare_bytes = spare_bytes  # For each size. More are let go, so that a peak does not last.
        self._free = collections.defaultdict[int, list[memoryview]](list)

    def allocate(self, nbytes: int) -> memoryview:
        if nbytes < _SMALLEST_POOLED:
            return _plain_memory(nbytes)
        # Eight sizes for each power of two keep the waste under an eighth.
        step = 1 << (nbytes.bit_length() - 4)
        size = -(-nbytes // step) * step
        free = self._free[size]
        try:
            block = free.pop()
        except IndexError:
            count = -(-_SLAB_BYTES // size) if size & (size - 1) == 0 else 1
            slab = self._new_slab(count * size)
            block, *spares = (slab[start : start + size] for start in range(0, len(slab), size))
            free.extend(spares)
        lease: npt.NDArray[np.uint8] = np.frombuffer(block, np.uint8, nbytes)
        weakref.finalize(lease, _give_back, free, block, self._spare_bytes).atexit = False
        return lease.data

    def clear(self) -> None:
        """Let go of every buffer, the leased ones as they return."""
        self._free.clear()


def _give_back(free: list[memoryview], block: memoryview, spare_bytes: int) -> None:
    if len(free) * len(block) < spare_bytes:
        free.append(block)
