"""Hivemind's small helpers that need no torch."""

import contextlib
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeVar

from covey import utils
from covey.compat.hivemind.lookalikes import Lookalike
from covey.utils import files, use_covey_log_handler
from covey.utils.serialization import pack, unpack

__version__ = "1.1.12+covey"  # Programs compare this with the releases of Hivemind.

T = TypeVar("T")

MAX_DHT_TIME_DISCREPANCY_SECONDS = 3


class MSGPackSerializer:
    @staticmethod
    def dumps(obj: Any) -> bytes:
        return pack(obj)

    @staticmethod
    def loads(buf: bytes) -> Any:
        return unpack(buf)


class MPFuture(utils.Future[T], metaclass=Lookalike):
    def __init__(self, *, use_lock: bool = True) -> None:
        """It is always safe for threads."""
        super().__init__()


class PerformanceEMA(utils.PerformanceEMA, metaclass=Lookalike):
    _lock = threading.Lock()  # Shared, so that an instance can be copied and pickled.

    @contextlib.contextmanager
    def update_threadsafe(self, task_size: float) -> Iterator[None]:
        """Time a block. Where blocks overlap, their time counts once."""
        entered = self._clock()
        yield
        with self._lock:
            self.update(task_size, self._clock() - max(entered, self._started))


def increase_file_limit(new_soft: int = 1 << 15, new_hard: int = 1 << 15) -> None:
    """It stays within the hard limit, which only root could raise."""
    files.increase_file_limit(new_soft)


def use_hivemind_log_handler(where: Any) -> None:
    use_covey_log_handler(where.lower().replace("in_hivemind", "in_covey"))


async def as_aiter(*items: Any) -> AsyncIterator[Any]:
    for item in items:
        yield item
