"""Keeps one peer's absurd gradients out of a pipeline, by the rules of `run/screening.py`.

A stage's replicas judge each other's claims. They cannot leave one out, since its microbatches are in the other stages'
gradients too, so they refuse the whole attempt. Those microbatches also make sound replicas on their routes look
absurd. So the next attempt has other routes, and the *strikes* of the replica that is to blame soon stand out.
"""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from covey.errors import StageError
from covey.net import PeerID
from covey.pipeline.plan import Plan
from covey.run.screening import Baseline, Claim, Measures, baseline_after, judge

logger = logging.getLogger(__name__)

_STRIKES = 3
_MOST_STRIKES = 16  # Two broken replicas of different stages never stand out from each other.


class Screener:
    """One replica's side of it."""

    def __init__(self, me: PeerID) -> None:
        self.strikes = 0  # To report. They are zero unless the last attempt has added one.
        self._me, self._streak, self._reason = me, 0, ""
        self._baseline = Baseline()
        self._staged: dict[bytes, Baseline] = {}  # What it would be after the last attempt, by that one's name.
        self._is_trusted = False

    def claim(self, measures: Measures, *, is_alone: bool) -> Claim:
        """It names no batch size, since a source with an absurd one is all but never dealt a microbatch."""
        return Claim(measures, 0.0, self._baseline, samples=0, is_trusted=self._is_trusted, is_alone=is_alone)

    def admits(self, attempt: bytes, claims: Mapping[PeerID, Claim]) -> bool:
        """Whether the mean of these replicas' gradients may be staged. One without work only says what is usual."""
        baseline = max((claim.baseline for claim in claims.values()), key=lambda each: each.update.peak)
        claims = {id_: replace(claim, baseline=baseline) for id_, claim in claims.items() if claim.measures.update}
        verdicts = dict(zip(claims, judge(list(claims.values())), strict=True))
        sound = [claim for id_, claim in claims.items() if not verdicts[id_].fault]
        self._staged = {attempt: baseline_after(list(claims.values()), sound)}
        if len(sound) < len(claims):
            self._baseline = self._staged[attempt]
        if own := verdicts.get(self._me):
            self.strikes = self._streak = self._streak + 1 if own.fault else 0
            self._reason = own.reason
            if sound:  # Or the gradients may have risen on all replicas, which only a trusted one can show.
                self._is_trusted = not own.fault
        if self.strikes:
            logger.warning(
                "This epoch's batches go, since this replica's gradient is absurd, by its own fault or by that of a "
                "peer in another stage: %s",
                self._reason,
            )
        return len(sound) == len(claims)

    def note_commit(self, attempt: bytes) -> None:
        """Only now are the norms known to be the run's. A broken peer in another stage may have lifted them all."""
        self._baseline = self._staged.get(attempt, self._baseline)

    def check(self, plan: Plan) -> None:
        own = plan.reports[self._me]
        others = max((report.strikes for report in plan.reports.values() if report.stage != own.stage), default=0)
        if own.strikes >= min(max(_STRIKES, others + 1), _MOST_STRIKES):
            raise StageError(f"this replica of stage {own.stage} keeps getting absurd gradients: {self._reason}")
