"""The values that a round's tensors will get if it ends as it has begun, as they arrive."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from covey.averaging.tensors.layout import Layout


class Arrival(NamedTuple):
    """All the values of one tensor of the first segment. `parts` belong to the round, and must not be changed."""

    preview: "Preview"
    tensor: int
    parts: list[memoryview]


class Preview:
    """Of one round. Any thread may call it, and so also `on_arrival`, which must not block."""

    def __init__(self, layout: Layout, on_arrival: Callable[[Arrival], object]) -> None:
        self.was_right = False  # The round has ended with every value that was shown.
        self._layout, self._on_arrival = layout, on_arrival
        self._lock, self._is_open = threading.Lock(), True
        self._published: dict[int, memoryview] = {}
        self._parts: dict[int, dict[int, memoryview]] = {}  # Of incomplete tensors, by where they start.
        self._missing = [tensor.numel() for tensor in layout.first_segment.tensors]

    def add(self, index: int, published: memoryview, values: memoryview) -> None:
        """`values` are the chunk's, decoded."""
        chunk, offset = self._layout.chunks[index], 0
        with self._lock:
            if index in self._published:  # The round has restarted, with other members.
                self._close()
            if not self._is_open or chunk.segment is not self._layout.first_segment:
                return
            self._published[index] = published
            for piece in chunk.pieces:
                count, parts = piece.stop - piece.start, self._parts.setdefault(piece.tensor, {})
                parts[piece.start] = values[offset : (offset := offset + count * chunk.dtype.itemsize)]
                self._missing[piece.tensor] -= count
                if not self._missing[piece.tensor]:
                    del self._parts[piece.tensor]
                    self._on_arrival(Arrival(self, piece.tensor, [parts[start] for start in sorted(parts)]))

    def conclude(self, result: Sequence[memoryview]) -> None:
        with self._lock:
            self.was_right = self._is_open and all(result[index] is data for index, data in self._published.items())
            self._close()

    def release(self) -> None:
        with self._lock:
            self._close()

    def _close(self) -> None:
        self._is_open, self._published, self._parts = False, {}, {}
