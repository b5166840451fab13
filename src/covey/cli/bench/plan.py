"""What the machines of a benchmark tell each other, and what they conclude."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import msgspec

from covey.averaging.report import RoundReport
from covey.errors import CoveyError
from covey.net.frames import Amount

LEAST_BYTES, MOST_BYTES = 4000, 2 << 30

_WORTHWHILE_SPEEDUP = 1.25


class BenchError(CoveyError):
    """The benchmark cannot start, or cannot go on."""


class Settings(msgspec.Struct, array_like=True):
    """One machine's options. The largest of each holds for all."""

    nbytes: Annotated[int, msgspec.Meta(ge=LEAST_BYTES, le=MOST_BYTES)] | None
    rounds: Annotated[int, msgspec.Meta(ge=1, le=1000)] | None


class Timing(msgspec.Struct, array_like=True):
    seconds: list[Amount]
    error: Amount


@dataclasses.dataclass(frozen=True)
class Trial:
    codec: str
    seconds: float  # The median over rounds of the slowest machine's time.
    error: float  # The worst machine's distance from the true mean, over that mean's norm.
    report: RoundReport
    is_recommendable: bool


def recommend(trials: Sequence[Trial]) -> Trial:
    """Of trials that go from exact to coarse, take a coarser one only if it is clearly faster."""
    best = trials[0]
    for trial in trials:
        if trial.is_recommendable and trial.seconds * _WORTHWHILE_SPEEDUP < best.seconds:
            best = trial
    return best
