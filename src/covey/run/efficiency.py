"""How long this peer waits for its rounds, beside the time of its batches. An automatic run chooses by that."""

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
        """The wait for a round over the time of an epoch's batches, once it is known."""
        if len(self._epochs) < _LEAST_EPOCHS:
            return None
        computing, sending = map(statistics.median_low, zip(*self._epochs, strict=True))  # The first are often slow.
        return min(sending / max(computing, 1e-9), 1e9)

    def note_round(self, offered: Progress, report: RoundReport, blocked_seconds: float) -> None:
        """What a backward pass has hidden does not count. Nor does the wait for a slow member, which no codec cuts."""
        if len(report.members) > 1:
            sending = min(max(blocked_seconds - report.grouping_seconds, 0), report.transfer_seconds)
            self._epochs.append((offered.steps * offered.batch_seconds, sending))
            self._seconds_sent += sending

    def advise(self) -> None:
        """Once, and for the exact mode."""
        if self._has_advised or self._seconds_sent < _SECONDS_BEFORE_ADVICE or (ratio := self.ratio or 0.0) <= 1:
            return
        self._has_advised = True
        logger.warning(
            "This peer spends most of its time sending: it waits for a round %.3g times as long as it computes. Raise "
            'target_batch_size, or start all peers with strategy="auto", which chooses a mode that suits the links',
            ratio,
        )
