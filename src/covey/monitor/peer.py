"""One peer, as its reports have shown it."""

import collections

from covey.monitor.view import PeerView
from covey.run.background.telemetry import StatusReport
from covey.run.progress import Progress
from covey.utils.text import printable

_RATE_SECONDS = 20.0
_MAX_SPEED = 1e15  # So that no sum of what peers claim can overflow.


def short_name(id_: str) -> str:
    """All IDs begin alike."""
    return printable(id_[-8:])


class WatchedPeer:
    def __init__(self, id_: str, report: StatusReport) -> None:
        self.id, self.report = id_, report
        self.metrics: dict[str, float] = {}
        self.held_up_seconds = 0.0
        self._counts = collections.deque[tuple[float, int, int, int]]()

    @property
    def name(self) -> str:
        return printable(self.report.name) if self.report.name else short_name(self.id)

    @property
    def progress(self) -> Progress:
        return self.report.progress

    def update(self, now: float, report: StatusReport) -> None:
        self.report, counts = report, self._counts
        if counts and report.samples < counts[-1][1]:  # It has restarted with the same identity.
            counts.clear()
        counts.append((now, report.samples, report.bytes_sent, report.bytes_received))
        while len(counts) > 2 and counts[1][0] <= now - _RATE_SECONDS:
            counts.popleft()

    def rates(self) -> list[float]:
        """Of samples, bytes sent and bytes received, over the last seconds, waiting included."""
        (start, *first), (end, *last) = self._counts[0], self._counts[-1]
        return [max(new - old, 0) / (end - start) if end > start else 0.0 for old, new in zip(first, last, strict=True)]

    def view(self, *, differs: bool) -> PeerView:
        report, progress, (_, sent, received) = self.report, self.progress, self.rates()
        return PeerView(
            id=self.id,
            name=self.name,
            activity=progress.occupation,
            reachability=report.reachability,
            epoch=progress.epoch,
            samples=progress.samples_accumulated,
            samples_per_second=min(progress.samples_per_second, _MAX_SPEED),
            bytes_sent=report.bytes_sent,
            bytes_received=report.bytes_received,
            sent_per_second=sent,
            received_per_second=received,
            fingerprint=report.fingerprint.hex()[:8],
            differs=differs,
            held_up_seconds=max(self.held_up_seconds, 0.0),
            metrics=dict(self.metrics),
            stage=progress.place.stage if progress.place else None,
        )
