"""The points of a run's curves: how they merge, and how they are written as CSV."""

import csv
import datetime
import functools
import io
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from covey.run.metrics import Mean

SPEED = ""  # The curve of samples a second. No metric can have this name.


class Point(NamedTuple):
    """The weighted mean over an epoch, or over several up to that one. Without weight, it has no value."""

    stretch: int
    epoch: int
    origin: str
    generation: int
    time: float
    value: float
    weight: float
    is_broken: bool  # Some of what it stands for was NaN or infinite.


def merged(points: Iterable[Point]) -> Point:
    points = list(points)
    mean = functools.reduce(operator.add, (Mean(point.value, point.weight) for point in points))
    return points[-1]._replace(value=mean.value, weight=mean.weight, is_broken=any(point.is_broken for point in points))


def thinned(points: list[Point], most: int) -> list[Point]:
    """Merge those of as few epochs as will do. A power of two keeps earlier merges whole, and a chart steady."""
    for bits in range(64):
        if len({(point.stretch, point.epoch >> bits) for point in points}) <= most:
            break
    groups = itertools.groupby(points, lambda point: (point.stretch, point.epoch >> bits))
    return [merged(group) for _, group in groups][-most:]


def as_csv(curves: Mapping[str, list[Point]]) -> bytes:
    """One row for each point. The mark at the start tells a spreadsheet the encoding."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["metric", "stretch", "generation", "epoch", "time", "value", "had_nan_or_infinity"])
    for name, points in curves.items():
        label = _as_text(name) if name != SPEED else "swarm/samples_per_second"
        for point in points:
            time = datetime.datetime.fromtimestamp(point.time, datetime.UTC).isoformat(timespec="seconds")
            value = point.value if point.weight else ""
            writer.writerow([label, point.stretch, point.generation, point.epoch, time, value, int(point.is_broken)])
    return text.getvalue().encode("utf-8-sig")


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins with a sign, and some split cells at semicolons too."""
    return ";".join(part if part[:1].isalnum() else f"'{part}" for part in name.split(";"))
