"""Averages the shared weights when they differ: through rounding on unlike hardware, or between rotating groups.

Unlike hardware differs again at the very next step, so a drift that recurs is left alone while it is negligible.
Weights that are further off than that stay out of the mean, and their peer loads another's whole state.
"""

import logging
import math
from collections.abc import Callable, Sequence

import msgspec

from covey.averaging.round.workload import Outcome
from covey.errors import AveragingError, NonFiniteError
from covey.net import PeerID
from covey.run.screening import claims_of, is_drift_negligible
from covey.run.service import RunService
from covey.run.version import Version

logger = logging.getLogger(__name__)

_EPOCHS_BETWEEN_RELOADS = 100  # A reload does not mend a cause that lasts, and the mean still mends the weights.
_TURNS_BETWEEN_REPAIRS = 100  # At most, so that peers whose drift had a passing cause become identical again.
_TURNS_BETWEEN_REPAIRS_AFTER_ROTATING = 10  # That cause is known to pass, as the optimizers' moments decay.


class DriftRepair:
    """The round works on a copy, so training may go on. `finish` must come before the shared weights next change."""

    def __init__(self, run: RunService, restart: Callable[[Version], None]) -> None:
        self._run, self._rounds, self._membership, self._restart = run, run.rounds, run.membership, restart
        self._is_expected = False  # We have warned of drift, or been in rotating groups, which leave some behind.
        self._is_sound = False
        self._agreements_owed = 0
        self._reloaded_at = -math.inf

    @property
    def has_rotated(self) -> bool:
        """Whether we have been in rotating groups, and the optimizers are not yet known to be alike again."""
        return self._agreements_owed > 0

    def note_agreement(self) -> None:
        """All members of a round had the same weights."""
        self._agreements_owed = max(self._agreements_owed - 1, 0)

    def is_due(self, outcome: Outcome, epoch: int, *, rotates: bool) -> bool:
        """After a round whose members' weights differed. They all decide alike."""
        turn, rest = divmod(epoch, self._run.config.average_state_every)
        has_rotated = any(claim.has_rotated for claim in claims_of(outcome))
        gap = _TURNS_BETWEEN_REPAIRS_AFTER_ROTATING if has_rotated else _TURNS_BETWEEN_REPAIRS
        return not rest and (rotates or turn % gap == 0 or not is_drift_negligible(outcome))

    def start(self, members: Sequence[PeerID], *, rotates: bool) -> None:
        if not rotates and not self._is_expected:
            logger.warning(
                "The peers' weights differ after the same steps, so they will be averaged from time to time. That is "
                "usual on unlike hardware; otherwise, look for code that changes weights or rates outside step()"
            )
        self._is_expected = True
        if rotates or self.has_rotated:
            self._agreements_owed = 2  # The first only shows that this round has worked.
        source, sketch = self._run.learner.offer_weights()
        if self.has_rotated:  # Groups take different steps, and their optimizers go on doing so long afterwards.
            sketch = msgspec.structs.replace(sketch, rounding=1e100)
        self._is_sound = sketch.is_sound
        self._run.wait(lambda: self._rounds.average_weights(source, sketch, members, rotates))

    def finish(self, *, wait: bool) -> None:
        """Raise `NonFiniteError` if our own weights were unfit."""
        if (round_ := self._rounds.of_weights) is None or not (wait or round_.is_done):
            return
        if not round_.is_done:
            self._run.wait(round_.wait)
        self._rounds.of_weights = None
        try:
            if outcome := round_.result():
                self._run.learner.take_weights()
                self._reload_if_damaged(outcome)
        except NonFiniteError:
            raise
        except AveragingError as error:
            logger.warning("The peers' weights have drifted, and will be averaged after the next epoch: %s", error)

    def cancel(self) -> None:
        if self._rounds.of_weights:
            self._run.wait(self._rounds.of_weights.cancel)
            self._rounds.of_weights = None

    def _reload_if_damaged(self, outcome: Outcome) -> None:
        """The mean has replaced our weights, but the cause may lie in the optimizer's state."""
        me, version = self._membership.roster.me.id, self._membership.version
        is_left_out = any(seat.member.id == me and not weight for seat, weight in outcome.contributions)
        if is_left_out and self._is_sound:
            self._run.log.vitals.note_damage()
        if is_left_out and self._is_sound and abs(version.epoch - self._reloaded_at) >= _EPOCHS_BETWEEN_RELOADS:
            logger.warning(
                "This peer's weights were further from the others' than rounding explains, so it loads their state. "
                "Look for code that changes weights, rates or the optimizer's state on this peer alone"
            )
            self._reloaded_at = version.epoch
            self._restart(version.revised(version.history + me.to_bytes()))
