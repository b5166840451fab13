"""The wall clock, in which callers state expirations. covey's own timers are monotonic."""

import time
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


def get_dht_time() -> float:
    """Return this machine's Unix time. Peers' clocks need not agree."""
    return time.time()


class ValueWithExpiration(NamedTuple, Generic[T]):
    """A value from the DHT, with the expiration time that its writer gave."""

    value: T
    expiration_time: float
