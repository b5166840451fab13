"""Hivemind's small helpers that need no torch."""

from collections.abc import AsyncIterator
from typing import Any

from covey.utils import use_covey_log_handler
from covey.utils.serialization import pack, unpack

__version__ = "1.1.12+covey"  # Programs compare this with the releases of Hivemind.

MAX_DHT_TIME_DISCREPANCY_SECONDS = 3


class MSGPackSerializer:
    dumps, loads = staticmethod(pack), staticmethod(unpack)


def use_hivemind_log_handler(where: Any) -> None:
    use_covey_log_handler(where.lower().replace("in_hivemind", "in_covey"))


async def as_aiter(*items: Any) -> AsyncIterator[Any]:
    for item in items:
        yield item
