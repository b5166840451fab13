"""Which members' inputs a round counts, so that one peer's mistake does not reach the others.

Each member sends a *claim* with its input: a few numbers about it. The verdict depends on the claims alone, so the
owners of all chunks reach the same one. A member that is left out has a weight of zero, and still gets the result.

The margins are wide. Honest updates differ by tens, and an error of scale is thousands of times too large.
"""

import logging
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, NamedTuple

import msgspec

from covey.averaging.round.workload import Outcome
from covey.errors import ProtocolError
from covey.net.frames import Amount, Count, decode, encode
from covey.run.changes import Change, Proposals, changes_from
from covey.run.config import RunConfig
from covey.run.membership import Membership
from covey.run.progress import Fault, Progress
from covey.run.version import Version

logger = logging.getLogger(__name__)

# No update below these is left out: a gradient's norm, local steps relative to the weights, and the buffers' norm.
PLAUSIBLE_GRADIENT, PLAUSIBLE_DISTANCE, PLAUSIBLE_BUFFERS = 100.0, 0.5, 1000.0
LARGE_EDIT = 0.25  # Replacing any one tensor goes beyond this. Clamping weights after a step does not.
SKETCH_LENGTH = 24

_NORM_MARGIN = 1000.0
_PEAK_MARGIN = 30.0  # Once a run has converged, a peer with new data is honestly far above the recent norms.
_DECAY = 0.9  # Of the recent norm, in each epoch.
_BATCH_MARGIN, _TARGET_MARGIN = 100.0, 16.0
_BATCH_MARGIN_WITHOUT_TARGET = 10_000.0  # A cluster and a laptop may share a run.
_EDIT_MARGIN = 4.0
_SHARE_OF_STEPS = 0.25  # Optimizers that work in 16 bits inside, as Muon does, round by a share of their step.
_NEGLIGIBLE = 1 / 8  # Of the distance that would count as damage, so that a repair comes well before that.
_WARNING_SECONDS = 60.0


class Level(msgspec.Struct, array_like=True, frozen=True):
    """How large a norm has been in this run. Zeros mean that it is not known yet."""

    recent: Amount = 0.0
    peak: Amount = 0.0


class Baseline(msgspec.Struct, array_like=True, frozen=True):
    """What the run's counted updates have been like. It travels and is saved with the state."""

    update: Level = Level()
    buffers: Level = Level()
    batch_size: Amount = 0.0
    edit: Amount = 0.0


Projection = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]


class Sketch(msgspec.Struct, array_like=True, frozen=True):
    """What a member says of its weights. Distances are relative to the norm of the weights."""

    # Random projections of the weights, which keep distances roughly as they are.
    values: Annotated[tuple[Projection, ...], msgspec.Meta(min_length=SKETCH_LENGTH, max_length=SKETCH_LENGTH)]
    rounding: Amount  # The distance that its precision and its codecs explain.
    moved: Amount  # Since all members last had the same weights, or as good as.
    is_sound: bool = True  # False if it knows that its weights are inexact.


class Measures(msgspec.Struct, array_like=True, frozen=True):
    """Both norms have a floor, so that a peer whose data the model already knows makes no other look absurd."""

    update: Amount  # The norm of the mean gradient; with local steps, the distance covered for each step.
    buffers: Amount = 0.0
    edit: Amount = 0.0  # How far the program itself has moved the weights.
    sketch: Sketch | None = None  # Only while the members' weights keep differing.


class Claim(msgspec.Struct, array_like=True, frozen=True):
    measures: Measures
    batch_size: Amount  # The mean over its steps.
    baseline: Baseline
    samples: Count  # Behind its state. Members of rotating groups count those differently.
    is_trusted: bool  # Its last update counted, or it brought the state. Only then can it show that norms have risen.
    is_alone: bool  # The run has no other trainer.
    has_rotated: bool = False  # Its optimizer may still differ from the others', after rotating groups.
    target_batch_size: Count | None = None  # An auxiliary peer does not follow its changes.
    proposals: Proposals = Proposals()


class Verdict(NamedTuple):
    fault: Fault = Fault.NONE
    reason: str = ""


class Screener:
    """One peer's side of the screening: what it claims about its update, and what it makes of the verdict."""

    def __init__(self, membership: Membership, now: Callable[[], float]) -> None:
        self.baseline = Baseline()
        self._membership, self._now = membership, now
        self._is_trusted = True
        self._claim: Claim | None = None
        self._warned_at = -math.inf

    def start_from(self, baseline: Baseline, *, is_own_state: bool) -> None:
        self.baseline, self._is_trusted = baseline, is_own_state

    def claim(self, measures: Measures, offered: Progress, proposals: Proposals, *, has_rotated: bool) -> bytes:
        steps, membership = max(offered.steps, 1), self._membership
        update = measures.update / steps if membership.config.mode.takes_local_steps else measures.update
        self._claim = Claim(
            Measures(amount(update), amount(measures.buffers), amount(measures.edit), measures.sketch),
            offered.samples_accumulated / steps,
            self.baseline,
            membership.version.samples,
            self._is_trusted,
            all(other.is_auxiliary for other in membership.others()),
            has_rotated,
            membership.config.target_batch_size,
            proposals,
        )
        return encode(self._claim)

    def verdict_in(self, outcome: Outcome) -> Verdict:
        """On our own update. Any thread may ask."""
        me = self._membership.roster.me.id
        for position, (seat, weight) in enumerate(outcome.contributions):
            if seat.member.id == me and not weight:
                return judge(claims_of(outcome))[position]
        return Verdict()

    def verdict_alone(self) -> Verdict:
        """After a round that counted nobody, and so has no result."""
        verdicts = judge([self._claim]) if self._claim else []
        return next((v for v in verdicts if v.fault), Verdict(Fault.UPDATE, "it is unlike the run's earlier ones"))

    def learn(self, outcome: Outcome) -> None:
        """From the last round of each epoch, whether or not we were in it."""
        claims = claims_of(outcome)
        self.baseline = baseline_after(
            claims, [claim for claim, (_, weight) in zip(claims, outcome.contributions, strict=True) if weight]
        )

    def accept(self, verdict: Verdict) -> None:
        self._is_trusted = not verdict.fault
        is_news = verdict.fault is not self._membership.roster.status.fault
        self._membership.publish(fault=verdict.fault)
        if verdict.fault and (is_news or self._now() - self._warned_at >= _WARNING_SECONDS):
            self._warned_at = self._now()
            logger.warning(
                "This peer's update of epoch %d was left out: %s", self._membership.version.epoch, verdict.reason
            )


def floored(norm: float, plausible: float) -> float:
    """So that no norm up to `plausible` can look absurd beside it."""
    return norm + plausible / _NORM_MARGIN


def amount(value: float) -> float:
    """As it can travel."""
    return value if value <= 1e300 else 1e300


def claims_of(outcome: Outcome) -> list[Claim]:
    if len(outcome.claims) != len(outcome.contributions):
        raise ProtocolError("the round's result lacks its members' claims")
    return [decode(claim, Claim) for claim in outcome.claims]


def changes_in(outcome: Outcome) -> list[Change]:
    """A member that was left out may still ask for a change, but what it has measured does not count."""
    pairs = zip(claims_of(outcome), outcome.contributions, strict=True)
    return changes_from(
        [claim.proposals if weight else Proposals(claim.proposals.changes) for claim, (_, weight) in pairs]
    )


def version_after(version: Version, outcome: Outcome, config: RunConfig, groups: int = 1) -> Version:
    """Each of several rotating `groups` takes the others for as large as itself."""
    samples = max(claim.samples for claim in claims_of(outcome)) + groups * round(sum(outcome.weights))
    return version.after(outcome, samples, config.mode.rounds_per_epoch, is_chained=groups == 1)


def screen(claims: Sequence[bytes]) -> list[bool]:
    """Whose input counts."""
    return [not verdict.fault for verdict in judge([decode(claim, Claim) for claim in claims])]


def judge(claims: Sequence[Claim]) -> list[Verdict]:
    baseline = _baseline_of(claims)
    update_limit = _norm_limit(claims, baseline.update, [claim.measures.update for claim in claims])
    buffer_limit = _norm_limit(claims, baseline.buffers, [claim.measures.buffers for claim in claims])
    sizes = [claim.batch_size for claim in claims]
    size = statistics.median_low(sizes) if len(sizes) > 1 else baseline.batch_size or math.inf
    if target_batch_size := max(claim.target_batch_size or 0 for claim in claims):
        size_limit = max(_BATCH_MARGIN * size, _TARGET_MARGIN * target_batch_size)
    else:
        size_limit = _BATCH_MARGIN_WITHOUT_TARGET * size
    # What all peers do to their weights, such as clamping or pruning them, is part of the training.
    common_edit = min(claim.measures.edit for claim in claims) if _speak_for_the_run(claims) else 0.0
    edit_limit = max(LARGE_EDIT, _EDIT_MARGIN * max(common_edit, baseline.edit))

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


def baseline_after(claims: Sequence[Claim], counted: Sequence[Claim]) -> Baseline:
    baseline = _baseline_of(claims)

    def level(before: Level, norms: Iterable[float]) -> Level:
        typical = _typical(norms)
        return Level(max(_DECAY * before.recent, typical), max(before.peak, typical)) if typical else before

    return Baseline(
        level(baseline.update, (claim.measures.update for claim in counted)),
        level(baseline.buffers, (claim.measures.buffers for claim in counted)),
        _typical(claim.batch_size for claim in counted),
        max(_DECAY * baseline.edit, min(_typical(claim.measures.edit for claim in counted), 1.0)),
    )


def _baseline_of(claims: Sequence[Claim]) -> Baseline:
    """Members differ in this only after rotating groups, or if some have loaded a checkpoint that lacks it."""
    baseline = max((claim.baseline for claim in claims), key=lambda baseline: baseline.update.peak)
    # If most members are newcomers, and all of those far below it, it is the founder that was broken.
    newcomers = [claim.measures.update for claim in claims if not claim.is_trusted]
    is_refuted = 2 * len(newcomers) > max(len(claims), 2) and _NORM_MARGIN * max(newcomers) < baseline.update.recent
    return Baseline() if is_refuted else baseline


def _norm_limit(claims: Sequence[Claim], level: Level, norms: Sequence[float]) -> float:
    """A spike that comes from the shared weights lifts even the lowest norm. A few broken peers cannot."""
    if not level.peak:
        return _NORM_MARGIN * _typical(norms)
    is_spike = _speak_for_the_run(claims) and any(claim.is_trusted for claim in claims)
    return max(_NORM_MARGIN * max(level.recent, min(norms) if is_spike else 0.0), _PEAK_MARGIN * level.peak)


def _speak_for_the_run(claims: Sequence[Claim]) -> bool:
    """One member does not, while other trainers are paused or on their way."""
    return len(claims) > 1 or claims[0].is_alone


def _typical(values: Iterable[float]) -> float:
    """A round may carry no update, as between two averagings of local steps."""
    return statistics.median_low(list(filter(None, values)) or [0.0])


def find_sound(claims: Sequence[bytes]) -> list[bool]:
    """Tell rounding from damage: count those near the weights that most members have.

    Between equally many, a sudden move is the likelier accident.
    """
    sketches: list[Sketch] = [decode(claim, Sketch) for claim in claims]
    candidates = [sketch for sketch in sketches if sketch.is_sound] or sketches
    tolerance = _tolerance(candidates)

    def are_near(one: Sketch, other: Sketch) -> bool:
        return math.dist(one.values, other.values) <= tolerance

    reference = max(candidates, key=lambda one: (sum(are_near(one, other) for other in candidates), -one.moved))
    return [(sketch.is_sound or not reference.is_sound) and are_near(reference, sketch) for sketch in sketches]


def is_drift_negligible(outcome: Outcome) -> bool:
    """Whether the members of an epoch's round are too close to be worth a round that averages their weights."""
    claims = claims_of(outcome)
    sketches = [sketch for claim in claims if (sketch := claim.measures.sketch) and sketch.is_sound]
    if len(sketches) < len(claims):
        return False
    tolerance = _NEGLIGIBLE * _tolerance(sketches)
    return all(math.dist(sketches[0].values, other.values) <= tolerance for other in sketches)


def _tolerance(sketches: Sequence[Sketch]) -> float:
    rounding = max(sketch.rounding for sketch in sketches)
    norm = min(math.hypot(*sketch.values) for sketch in sketches)
    return norm * max(rounding, _SHARE_OF_STEPS * min(sketch.moved for sketch in sketches))
