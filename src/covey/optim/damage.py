"""Tells weights that rounding has moved from weights that are damaged, when peers differ after the same steps.

No torch here. Like `screening`, it goes by claims that travel with the inputs, so all members decide alike.
"""

import math
from collections.abc import Sequence
from typing import Annotated

import msgspec

from covey.net.frames import Amount, decode

SKETCH_LENGTH = 24

_SHARE_OF_STEPS = 0.25  # Optimizers that work in 16 bits inside, as Muon does, round by a share of their step.

Projection = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]


class Sketch(msgspec.Struct, array_like=True, frozen=True):
    """Distances are relative to the norm of the weights."""

    # Random projections of the weights, which keep distances roughly as they are.
    values: Annotated[tuple[Projection, ...], msgspec.Meta(min_length=SKETCH_LENGTH, max_length=SKETCH_LENGTH)]
    rounding: Amount  # The distance that its precision and its codecs explain.
    moved: Amount  # Since all members last had the same weights.
    is_sound: bool = True  # False if it knows that its weights are inexact.


def find_sound(claims: Sequence[bytes]) -> list[bool]:
    """Those near the weights that most members have. Among as many, a sudden move is the likelier accident."""
    sketches: list[Sketch] = [decode(claim, Sketch) for claim in claims]
    candidates = [sketch for sketch in sketches if sketch.is_sound] or sketches
    rounding = max(sketch.rounding for sketch in candidates)
    norm = min(math.hypot(*sketch.values) for sketch in candidates)
    tolerance = norm * max(rounding, _SHARE_OF_STEPS * min(sketch.moved for sketch in candidates))

    def are_near(one: Sketch, other: Sketch) -> bool:
        return math.dist(one.values, other.values) <= tolerance

    reference = max(candidates, key=lambda one: (sum(are_near(one, other) for other in candidates), -one.moved))
    return [(sketch.is_sound or not reference.is_sound) and are_near(reference, sketch) for sketch in sketches]
