"""The averager, with the spellings of 0.9."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from covey import averaging
from covey.compat.hivemind.enums import codec_of
from covey.compat.hivemind.services import ProcessLike
from covey.compat.notices import renamed, without
from covey.errors import AveragingError
from covey.net import PeerID
from covey.utils import Future, environment

logger = logging.getLogger(__name__)

_NEEDLESS = {
    "an averager uses its DHT's connections": "announced_host channel_options endpoint listen_on receiver_threads"
}


def averager_options(options: dict[str, Any]) -> dict[str, Any]:
    options = without(options, _NEEDLESS)
    if "compression_type" in options:
        options["compression_type"] = codec_of(options["compression_type"])
    if not options.pop("listen", True):
        options["client_mode"] = True
    if options.get("initial_group_bits") is None:
        options.pop("initial_group_bits", None)
    return renamed(
        options,
        averaging_expiration="min_matchmaking_time",
        chunk_size_bytes="part_size_bytes",
        compression_type="compression",
        throughput="bandwidth",
    )


class ProcessLikeAverager(averaging.DecentralizedAverager, ProcessLike):
    """Hivemind's group bits live in another process, so a caller may ask for a future."""

    def get_group_bits(self, wait: bool = True) -> Any:
        return _result_or_future(super().get_group_bits(), wait)

    def set_group_bits(self, group_bits: str, wait: bool = True) -> Any:
        super().set_group_bits(group_bits)
        return _result_or_future(None, wait)


def _result_or_future(result: Any, wait: bool) -> Any:
    if wait:
        return result
    future = Future[Any]()
    future.set_result(result)
    return future


class DecentralizedAverager(ProcessLikeAverager):
    """With `none_on_failure`, or COVEY_NONE_ON_FAILURE=1, a step that fails gives None, as it did up to 0.9.6."""

    def __init__(self, *args: Any, none_on_failure: bool | None = None, **options: Any) -> None:
        self._is_lenient = environment.switch("COVEY_NONE_ON_FAILURE") if none_on_failure is None else none_on_failure
        super().__init__(*args, **averager_options(options))

    @property
    def endpoint(self) -> PeerID:
        return self.peer_id

    def _submit(self, work: Callable[[], Awaitable[Any]], future: Future[Any] | None = None, **options: Any) -> Any:
        async def leniently() -> Any:
            try:
                return await work()
            except AveragingError as error:
                logger.warning("The step failed: %s", error)
                return None

        is_lenient = self._is_lenient and isinstance(future, averaging.StepControl)
        return super()._submit(leniently if is_lenient else work, future, **options)
