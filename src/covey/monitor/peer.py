"""One peer, as its bulletins have shown it."""

import collections

from covey.monitor.view import PeerView
from covey.optim.bulletins import Bulletin
from covey.optim.progress import Progress
from covey.utils.text import printable

_RATE_SECONDS = 20.0
_MAX_SPEED = 1e15  # So that no sum of what peers claim can overflow.


def short_name(id_: str) -> str:
    """All IDs begin alike."""
    return printable(id_[-8:])


class WatchedPeer:
    def __init__(self, id_: str, bulletin: Bulletin) -> None:
        self.id, self.bulletin = id_, bulletin
        self.metrics: dict[str, float] = {}
        self.held_up_seconds = 0.0
        self._counts = collections.deque[tuple[float, int, int, int]]()

    @property
    def name(self) -> str:
        return printable(self.bulletin.name) if self.bulletin.name else short_name(self.id)

    @property
    def progress(self) -> Progress:
        return self.bulletin.progress

    def update(self, now: float, bulletin: Bulletin) -> None:
        self.bulletin, counts = bulletin, self._counts
        if counts and bulletin.samples < counts[-1][1]:  # It has restarted with the same identity.
            counts.clear()
        counts.append((now, bulletin.samples, bulletin.bytes_sent, bulletin.bytes_received))
        while len(counts) > 2 and counts[1][0] <= now - _RATE_SECONDS:
            counts.popleft()

    def rates(self) -> list[float]:
        """Of samples, bytes sent and bytes received, over the last seconds, waiting included."""
        (start, *first), (end, *last) = self._counts[0], self._counts[-1]
        return [max(new - old, 0) / (end - start) if end > start else 0.0 for old, new in zip(first, last, strict=True)]

    def view(self, *, differs: bool) -> PeerView:
        bulletin, progress, (_, sent, received) = self.bulletin, self.progress, self.rates()
        return PeerView(
            id=self.id,
            name=self.name,
            activity=progress.occupation,
            reachability=bulletin.reachability,
            epoch=progress.epoch,
            samples=progress.samples_accumulated,
            samples_per_second=min(progress.samples_per_second, _MAX_SPEED),
            bytes_sent=bulletin.bytes_sent,
            bytes_received=bulletin.bytes_received,
            sent_per_second=sent,
            received_per_second=received,
            fingerprint=bulletin.fingerprint.hex()[:8],
            differs=differs,
            held_up_seconds=max(self.held_up_seconds, 0.0),
            metrics=dict(self.metrics),
        )
