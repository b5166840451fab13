"""The wall clock, in which callers state expirations. covey's own timers are monotonic."""

import itertools
import time
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

_reading = 0.0, itertools.count()  # The latest, and how often it has been given out.


def get_dht_time() -> float:
    """Return this machine's Unix time. Peers' clocks need not agree."""
    # It serves as a record's version, so it must move on while the clock stands still, as Windows' does for 16 ms.
    global _reading
    if (now := time.time()) != _reading[0]:
        _reading = now, itertools.count()
    return now + next(_reading[1]) * 1e-6


class ValueWithExpiration(NamedTuple, Generic[T]):
    """A value from the DHT, with the expiration time that its writer gave."""

    value: T
    expiration_time: float
