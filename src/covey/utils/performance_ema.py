"""A running estimate of speed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from covey.utils.checks import check_amount


class PerformanceEMA:
    """Samples a second, from a bias-corrected moving average of the time that one sample takes."""

    def __init__(
        self,
        alpha: float = 0.1,
        eps: float = 1e-20,
        paused: bool = False,
        *,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        if not 0 < alpha <= 1:
            raise ValueError(f"alpha must be above 0 and at most 1, not {alpha!r}")
        self.alpha, self.eps, self.paused = alpha, eps, paused
        self.num_updates = 0
        self.samples_per_second = eps
        self._seconds_per_sample = 0.0
        self._clock = clock
        self._started = clock()

    def update(self, task_size: float, interval: float | None = None) -> float:
        """Count `task_size` samples, done in `interval` seconds or since the last update. Return the new speed."""
        task_size = check_amount("task_size", task_size, allow_zero=False)
        if interval is None:
            if self.paused:
                raise ValueError("a paused PerformanceEMA does not keep time, so update() needs an interval")
            interval = self._clock() - self._started
        interval = check_amount("interval", interval)
        self.reset_timer()
        self.num_updates += 1
        self._seconds_per_sample += self.alpha * (interval / task_size - self._seconds_per_sample)
        corrected = self._seconds_per_sample / (1 - (1 - self.alpha) ** self.num_updates)
        self.samples_per_second = 1 / max(corrected, self.eps)
        return self.samples_per_second

    def reset_timer(self) -> None:
        """Start the next interval now."""
        self._started = self._clock()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Leave the time spent inside this block out of the current interval."""
        was_paused, elapsed = self.paused, self._clock() - self._started
        try:
            self.paused = True
            yield
        finally:
            self.paused = was_paused
            self._started = self._clock() - elapsed

    def __repr__(self) -> str:
        return f"PerformanceEMA({self.samples_per_second:.5g} samples/s, {self.num_updates} updates)"
