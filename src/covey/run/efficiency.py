"""How long this peer's rounds take beside its batches. An automatic run chooses its mode by that."""

import collections
import logging
import statistics

from covey.averaging.report import RoundReport
from covey.run.progress import Progress

logger = logging.getLogger(__name__)

_TIMED_EPOCHS, _LEAST_EPOCHS = 5, 2
_SECONDS_BEFORE_ADVICE = 30.0  # Of sending. A run that is over sooner has nothing to gain.


class Efficiency:
    def __init__(self) -> None:
        self._epochs = collections.deque[tuple[float, float]](maxlen=_TIMED_EPOCHS)  # Computing, and sending.
        self._seconds_sent, self._has_advised = 0.0, False

    @property
    def ratio(self) -> float | None:
        """A round's time over that of an epoch's batches, once it is known."""
        if len(self._epochs) < _LEAST_EPOCHS:
            return None
        computing, sending = map(statistics.median_low, zip(*self._epochs, strict=True))  # The first are often slow.
        return min(sending / max(computing, 1e-9), 1e9)

    def note_round(self, offered: Progress, report: RoundReport) -> None:
        if len(report.members) > 1:
            self._epochs.append((offered.steps * offered.batch_seconds, report.transfer_seconds))
            self._seconds_sent += report.transfer_seconds

    def advise(self) -> None:
        """Once, and for the exact mode."""
        if self._has_advised or self._seconds_sent < _SECONDS_BEFORE_ADVICE or (ratio := self.ratio or 0.0) <= 1:
            return
        self._has_advised = True
        logger.warning(
            "This peer spends most of its time sending: a round takes %.3g times as long as an epoch's batches. Raise "
            'target_batch_size, or start all peers with strategy="auto", which chooses a mode that suits the links',
            ratio,
        )
