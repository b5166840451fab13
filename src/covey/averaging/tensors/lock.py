"""The lock that a caller's thread and a round take turns to hold."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterator

from covey.utils.concurrency.futures import refuse_to_block_the_loop
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import shielded


class TensorLock:
    """Re-entrant for threads. A round waits for it without blocking the loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None

    @property
    def is_held_by_this_thread(self) -> bool:
        return self._holder == threading.get_ident()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if self.is_held_by_this_thread:
            yield
            return
        if self._lock.locked():
            refuse_to_block_the_loop()
        with self._lock:
            try:
                self._holder = threading.get_ident()
                yield
            finally:
                self._holder = None

    @contextlib.asynccontextmanager
    async def held_by_round(self) -> AsyncIterator[None]:
        if not self._lock.acquire(blocking=False):
            acquiring = in_worker(self._lock.acquire, only_waits=True)
            try:
                await shielded(acquiring)
            except asyncio.CancelledError:
                acquiring.add_done_callback(lambda _: self._lock.release())
                raise
        try:
            yield
        finally:
            self._lock.release()
