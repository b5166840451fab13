"""Which members' updates a round counts. No torch here.

Each member sends a claim with its input: a few numbers about its update. The verdict depends on the claims alone, so
the owners of all chunks reach the same one. A member that is left out has a weight of zero, and still gets the result.

The margins are wide. Honest updates differ by tens, and an error of scale is thousands of times too large.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from covey.averaging.round.workload import Outcome
from covey.errors import ProtocolError
from covey.net.frames import Amount, Count, decode
from covey.optim.progress import Fault

NORM_MARGIN = 1000.0
LARGE_EDIT = 0.25  # Replacing any one tensor goes beyond this. Clamping weights after a step does not.

_PEAK_MARGIN = 30.0  # Once a run has converged, a peer with new data is honestly far above the recent norms.
_DECAY = 0.9  # Of the recent norm, in each epoch.
_BATCH_MARGIN, _TARGET_MARGIN = 100.0, 16.0
_BATCH_MARGIN_WITHOUT_TARGET = 10_000.0  # A cluster and a laptop may share a run.
_EDIT_MARGIN = 4.0


class Level(msgspec.Struct, array_like=True, frozen=True):
    """How large a norm has been in this run. Zeros mean that it is not known yet."""

    recent: Amount = 0.0
    peak: Amount = 0.0


class Usual(msgspec.Struct, array_like=True, frozen=True):
    """What the run's counted updates have been like. It travels and is saved with the state."""

    update: Level = Level()
    buffers: Level = Level()
    batch_size: Amount = 0.0
    edit: Amount = 0.0


class Measures(msgspec.Struct, array_like=True, frozen=True):
    """Both norms have a floor, so that a peer whose data the model already knows makes no other look absurd."""

    update: Amount  # The norm of the mean gradient; with local steps, the distance covered for each step.
    buffers: Amount = 0.0
    edit: Amount = 0.0  # How far the program itself has moved the weights.


class Claim(msgspec.Struct, array_like=True, frozen=True):
    measures: Measures
    batch_size: Amount  # The mean over its steps.
    usual: Usual
    samples: Count  # Behind its state. Members of rotating groups count those differently.
    is_trusted: bool  # Its last update counted, or it brought the state. Only then can it show that norms have risen.
    is_alone: bool  # The run has no other trainer.


class Verdict(NamedTuple):
    fault: Fault = Fault.NONE
    reason: str = ""


def amount(value: float) -> float:
    """As it can travel."""
    return value if value <= 1e300 else 1e300


def claims_of(outcome: Outcome) -> list[Claim]:
    if len(outcome.claims) != len(outcome.contributions):
        raise ProtocolError("the round's result lacks its members' claims")
    return [decode(claim, Claim) for claim in outcome.claims]


def screen(target_batch_size: int | None, claims: Sequence[bytes]) -> list[bool]:
    """Whose input counts."""
    return [not verdict.fault for verdict in judge([decode(claim, Claim) for claim in claims], target_batch_size)]


def judge(claims: Sequence[Claim], target_batch_size: int | None) -> list[Verdict]:
    usual = _usual_of(claims)
    update_limit = _norm_limit(claims, usual.update, [claim.measures.update for claim in claims])
    buffer_limit = _norm_limit(claims, usual.buffers, [claim.measures.buffers for claim in claims])
    sizes = [claim.batch_size for claim in claims]
    size = statistics.median_low(sizes) if len(sizes) > 1 else usual.batch_size or math.inf
    if target_batch_size:
        size_limit = max(_BATCH_MARGIN * size, _TARGET_MARGIN * target_batch_size)
    else:
        size_limit = _BATCH_MARGIN_WITHOUT_TARGET * size
    # What all peers do to their weights, such as clamping or pruning them, is part of the training.
    common_edit = min(claim.measures.edit for claim in claims) if _speak_for_the_run(claims) else 0.0
    edit_limit = max(LARGE_EDIT, _EDIT_MARGIN * max(common_edit, usual.edit))

    def verdict(claim: Claim) -> Verdict:
        measures = claim.measures
        if measures.edit > edit_limit:
            return Verdict(
                Fault.WEIGHTS,
                "this program changed the model's weights outside step(), and the other peers' did not. They have "
                "been restored. If you swap in other weights to evaluate, swap the trained ones back afterwards",
            )
        if claim.batch_size > size_limit:
            return Verdict(
                Fault.BATCH_SIZE,
                f"it claims batches of {claim.batch_size:,.0f} samples, where {size:,.0f} is usual in this run. "
                "Check the batch_size that you pass",
            )
        if measures.update > update_limit:
            return Verdict(
                Fault.UPDATE,
                f"its norm is {measures.update:.3g}, and nothing in this run explains more than {update_limit:.3g}. "
                "Check that the loss is a mean over the batch, that any loss scale is undone, and the data",
            )
        if measures.buffers > buffer_limit:
            return Verdict(
                Fault.UPDATE,
                f"the model's buffers have a norm of {measures.buffers:.3g}, and nothing in this run explains more "
                f"than {buffer_limit:.3g}. Check that this peer's inputs are normalised like the others'",
            )
        return Verdict()

    return list(map(verdict, claims))


def usual_after(claims: Sequence[Claim], counted: Sequence[Claim]) -> Usual:
    usual = _usual_of(claims)

    def level(before: Level, norms: Iterable[float]) -> Level:
        typical = _typical(norms)
        return Level(max(_DECAY * before.recent, typical), max(before.peak, typical)) if typical else before

    return Usual(
        level(usual.update, (claim.measures.update for claim in counted)),
        level(usual.buffers, (claim.measures.buffers for claim in counted)),
        _typical(claim.batch_size for claim in counted),
        max(_DECAY * usual.edit, min(_typical(claim.measures.edit for claim in counted), 1.0)),
    )


def _usual_of(claims: Sequence[Claim]) -> Usual:
    """Members differ in this only after rotating groups, or if some have loaded a checkpoint that lacks it."""
    usual = max((claim.usual for claim in claims), key=lambda usual: usual.update.peak)
    # If most members are newcomers, and all of those far below it, it is the founder that was broken.
    newcomers = [claim.measures.update for claim in claims if not claim.is_trusted]
    is_refuted = 2 * len(newcomers) > max(len(claims), 2) and NORM_MARGIN * max(newcomers) < usual.update.recent
    return Usual() if is_refuted else usual


def _norm_limit(claims: Sequence[Claim], level: Level, norms: Sequence[float]) -> float:
    """A spike that comes from the shared weights lifts even the lowest norm. A few broken peers cannot."""
    if not level.peak:
        return NORM_MARGIN * _typical(norms)
    is_spike = _speak_for_the_run(claims) and any(claim.is_trusted for claim in claims)
    return max(NORM_MARGIN * max(level.recent, min(norms) if is_spike else 0.0), _PEAK_MARGIN * level.peak)


def _speak_for_the_run(claims: Sequence[Claim]) -> bool:
    """One member does not, while other trainers are paused or on their way."""
    return len(claims) > 1 or claims[0].is_alone


def _typical(values: Iterable[float]) -> float:
    """A round may carry no update, as between two averagings of local steps."""
    return statistics.median_low(list(filter(None, values)) or [0.0])
