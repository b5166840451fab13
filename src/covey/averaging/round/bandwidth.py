"""What a member learns about its own link from its rounds. Free of I/O and of clocks; speeds are in Mbit/s."""

import collections
import statistics

_WINDOW_SECONDS = 0.3  # Several receipts, which come in steps.
_LEAST_WINDOW_BYTES, _MOST_WINDOW_BYTES = 256 << 10, 8 << 20
# Downloads start late and end with the slowest member, so a full downlink can look this much emptier than it is.
_DOWNLOAD_ALLOWANCE = 1.25
_SAMPLES = 3
_DEAD_BAND = 1.1


class PeakRate:
    """The best rate that a growing count of bytes has kept up for a whole window."""

    def __init__(self, now: float, window_bytes: int) -> None:
        self.peak = 0.0
        self.nbytes = 0
        self._window_bytes = window_bytes
        self._points = collections.deque([(now, 0)])

    def update(self, now: float, nbytes: int) -> None:
        def spans_a_window(point: tuple[float, int]) -> bool:
            return now - point[0] >= _WINDOW_SECONDS and nbytes - point[1] >= self._window_bytes

        self.nbytes = nbytes
        if len(self._points) > 1 and self._points[-2][1] == nbytes:
            self._points.pop()  # Only the ends of a pause matter.
        self._points.append((now, nbytes))
        while spans_a_window(self._points[1]):
            self._points.popleft()
        if spans_a_window(start := self._points[0]):
            self.peak = max(self.peak, _megabits(nbytes - start[1], now - start[0]))


class Gauge:
    """Measures one round. Its average would show every member the slowest one's speed, so the best stretch counts."""

    def __init__(self, now: float, round_bytes: int) -> None:
        window_bytes = min(max(round_bytes // 4, _LEAST_WINDOW_BYTES), _MOST_WINDOW_BYTES)
        self._window_bytes, self._down = window_bytes, PeakRate(now, window_bytes)
        self._up = 0.0
        self._started = self._now = now

    def update(self, now: float, delivered: int, arrived: int) -> None:
        self._now = now
        # Our data is all ready at the start. Counted from there, a burst after a lost packet cannot inflate the rate.
        if now - self._started >= _WINDOW_SECONDS and delivered >= self._window_bytes:
            self._up = max(self._up, _megabits(delivered, now - self._started))
        self._down.update(now, arrived)

    @property
    def speed(self) -> float:
        """Zero if the round was too short to fill the link."""
        return min(self._up, _DOWNLOAD_ALLOWANCE * self._down.peak)

    @property
    def least_speed(self) -> float:
        """What even a short round proves."""
        nbytes, seconds = self._down.nbytes, self._now - self._started
        return _megabits(nbytes, seconds) if nbytes >= _LEAST_WINDOW_BYTES and seconds else 0.0


class Estimate:
    """Follows a real change within two rounds, but ignores one odd round, and small changes altogether."""

    def __init__(self) -> None:
        self.speed: float | None = None
        self._samples = collections.deque[float](maxlen=_SAMPLES)

    def learn(self, gauge: Gauge) -> None:
        if gauge.speed:
            self._samples.append(gauge.speed)
        elif self.speed and gauge.least_speed > self.speed:
            self._samples.append(gauge.least_speed)
        else:
            return
        median = statistics.median_high(self._samples)
        if self.speed is None or not self.speed / _DEAD_BAND < median < self.speed * _DEAD_BAND:
            self.speed = median

    def forget(self) -> None:
        self.speed = None
        self._samples.clear()


def _megabits(nbytes: int, seconds: float) -> float:
    return nbytes * 8e-6 / seconds
