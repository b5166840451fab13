"""A whole run's curves, in bounded memory."""

import dataclasses

from covey.monitor.view import Point
from covey.run.metrics import Mean, add_means

MOST_POINTS = 400


@dataclasses.dataclass
class _Span:
    time: float
    epoch: int
    speed: Mean  # Its weight counts the readings.
    metrics: dict[str, Mean]

    def absorb(self, later: "_Span") -> "_Span":
        self.time, self.epoch, self.speed = later.time, later.epoch, self.speed + later.speed
        add_means(self.metrics, later.metrics)
        return self


class Series:
    """When it is full, neighbouring points merge, and each later one takes twice as many readings."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._readings_per_span = 1

    def add(self, time: float, epoch: int, samples_per_second: float, metrics: dict[str, Mean]) -> None:
        span, spans = _Span(time, epoch, Mean(samples_per_second, 1), dict(metrics)), self._spans
        if spans and spans[-1].speed.weight < self._readings_per_span:
            spans[-1].absorb(span)
            return
        if len(spans) == MOST_POINTS:
            self._spans = [earlier.absorb(later) for earlier, later in zip(spans[::2], spans[1::2], strict=True)]
            self._readings_per_span *= 2
        self._spans.append(span)

    def points(self) -> list[Point]:
        return [Point(span.time, span.epoch, span.speed.value, values_of(span.metrics)) for span in self._spans]


def values_of(means: dict[str, Mean]) -> dict[str, float]:
    return {name: mean.value for name, mean in means.items()}
