"""What follows from the speeds of a group's members. Every member draws the same conclusions."""

import math
import statistics
from collections.abc import Sequence

import msgspec

from covey.averaging.round.group import Seat

_NOISE = 1.3


def is_outdated(seats: Sequence[Seat], position: int, speed: float | None) -> bool:
    """Whether a member's new speed differs from its seat's by more than noise, or would get it another slice."""
    known = seats[position].bandwidth
    if speed == known or not (speed and known):
        return speed != known
    renewed = [*seats[:position], msgspec.structs.replace(seats[position], bandwidth=speed), *seats[position + 1 :]]
    before, after = ((own[position] or 0) / max(filter(None, own)) for own in map(levelled, (seats, renewed)))
    return not (1 / _NOISE <= speed / known <= _NOISE and math.isclose(before, after, rel_tol=0.1))


def levelled(seats: Sequence[Seat]) -> list[float | None]:
    """Count measured speeds that lie close together as equal, so that noise does not shift the slices."""
    levels: dict[float, float] = {}
    level = 0.0
    for speed in sorted(seat.bandwidth for seat in seats if seat.is_measured and seat.bandwidth):
        levels[speed] = level = speed if speed > level * _NOISE else level
    return [levels[seat.bandwidth] if seat.is_measured and seat.bandwidth else seat.bandwidth for seat in seats]


def slowdowns(seats: Sequence[Seat]) -> list[float]:
    """How many times as long a round takes because of each member, against a group of typical ones.

    A typical member of n sends 2 - 2/n vectors. A slow one owns no slice, but must still send its own vector.
    """
    speeds = [None if seat.auxiliary else seat.bandwidth for seat in seats]
    known = [speed for speed in speeds if speed]
    if len(known) < 2:
        return [1.0] * len(seats)
    needed = statistics.median_high(known) / (2 - 2 / len(seats))
    return [min(max(needed / speed, 1.0), 1e9) if speed else 1.0 for speed in speeds]
