"""Tells a bad batch, which is skipped, from a fault that lasts, which raises on the peer that can mend it."""

import logging
from collections.abc import Sequence

from covey.errors import StageError
from covey.net import PeerID
from covey.pipeline.attempt import explain
from covey.pipeline.plan import Plan

logger = logging.getLogger(__name__)

# Attempts and microbatches in a row. A stage that has worked outlasts a peer with bad data, which gives up first.
_FOR_DATA, _FOR_A_PROVEN_STAGE = (2, 4), (6, 16)


class _Streak:
    def __init__(self) -> None:
        self.attempts = self.microbatches = 0

    def extend(self, failures: int) -> None:
        self.attempts, self.microbatches = self.attempts + (failures > 0), self.microbatches + failures

    def reaches(self, limit: tuple[int, int]) -> bool:
        return self.attempts >= limit[0] and self.microbatches >= limit[1]


class Failures:
    def __init__(self) -> None:
        self._of_stage, self._of_data, self._spoilt = _Streak(), _Streak(), 0
        self._has_worked, self._spoilt_here = False, 0
        self._error: Exception | None = None
        self._refusal = ""

    def note(self, samples: int, errors: Sequence[Exception], refusals: Sequence[str]) -> None:
        """After an attempt, in which our stage has got through `samples`."""
        if refusals:
            self._refusal = refusals[0]
            logger.warning("Skipped %d of this peer's batches, because %s", len(refusals), refusals[0])
        elif errors:
            logger.warning("This stage has skipped %d batches, since it raised %s", len(errors), explain(errors[0]))
        self._error = errors[0] if errors else self._error
        self._of_stage.extend(len(errors))
        self._of_data.extend(len(refusals))
        if samples:
            self._of_stage, self._of_data, self._has_worked = _Streak(), _Streak(), True

    def check(self, plan: Plan, me: PeerID) -> None:
        report, stage = plan.reports[me], plan.reports[me].stage
        is_alone_in_it = report.is_spoilt and not all(plan.reports[id_].is_spoilt for id_ in plan.workers[stage])
        self._spoilt_here = self._spoilt_here + 1 if is_alone_in_it else 0
        self._spoilt = self._spoilt + 1 if plan.is_spoilt and stage == 0 else 0
        if self._spoilt_here > _FOR_DATA[0]:
            raise StageError(f"this replica of stage {stage} keeps getting NaN or infinity, and another does not")
        if self._error and self._of_stage.reaches(_FOR_A_PROVEN_STAGE if self._has_worked else _FOR_DATA):
            cause = "this peer's batches" if stage == 0 else f"what stage {stage - 1} returns"
            raise StageError(
                f"stage {stage} fails on every batch, with {explain(self._error)}. Check the stage, and {cause}"
            ) from self._error
        if self._of_data.reaches(_FOR_DATA):
            raise StageError(f"all of this peer's recent batches have failed, because {self._refusal}")
        if self._spoilt >= _FOR_A_PROVEN_STAGE[0]:
            raise StageError(f"{self._spoilt} gradients in a row held NaN or infinity; check the data and the rate")
