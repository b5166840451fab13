"""When a link could not keep up with what we gave it, as the other end's receipts show."""

import collections

_MOST_STRETCHES = 64
_LONGEST_GAP_SECONDS = 0.5  # Receipts come more often while bytes move, so a peer that was frozen does not count.


class Congestion:
    """The bytes that wait in the system's buffers count too. Free of I/O and of clocks."""

    def __init__(self) -> None:
        self._unconfirmed = collections.deque[tuple[int, float]]()  # Each frame's bytes, and when it left us.
        self._stretches = collections.deque[tuple[float, float]](maxlen=_MOST_STRETCHES)
        self._receipt_at = 0.0

    def note_frame(self, now: float, nbytes: int) -> None:
        if len(self._unconfirmed) >= _MOST_STRETCHES:
            nbytes += self._unconfirmed.pop()[0]
        self._unconfirmed.append((nbytes, now))

    def note_receipt(self, now: float, nbytes: int, usual_delay: float, *, has_queued: bool) -> None:
        """`has_queued` says that frames have waited for room since the receipt before."""
        due = self._unconfirmed[0][1] + usual_delay if self._unconfirmed else now
        start = max(self._receipt_at, now - _LONGEST_GAP_SECONDS, 0.0 if has_queued else due)
        if start < now:
            if self._stretches and self._stretches[-1][1] >= start:
                start = self._stretches.pop()[0]
            self._stretches.append((start, now))
        self._receipt_at = now
        while self._unconfirmed and nbytes > 0:
            size, time = self._unconfirmed.popleft()
            if (nbytes := nbytes - size) < 0:
                self._unconfirmed.appendleft((-nbytes, time))

    def seconds_since(self, time: float) -> float:
        return sum(max(end - max(start, time), 0.0) for start, end in self._stretches)
