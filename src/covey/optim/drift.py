"""Averages the shared weights when they differ: through rounding on unlike hardware, or between rotating groups.

Weights that are further off than that stay out of the mean, and their peer loads another's whole state.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence

import msgspec

from covey.averaging.round.workload import Outcome
from covey.averaging.step import Step
from covey.errors import AveragingError, NonFiniteError
from covey.net import PeerID
from covey.net.frames import encode
from covey.optim.company import Company
from covey.optim.damage import find_sound
from covey.optim.errand import Errand, OnLoop
from covey.optim.progress import Stamp
from covey.optim.roles import EpochOptions, Trainee
from covey.utils.concurrency.tasks import Tasks

logger = logging.getLogger(__name__)

_EPOCHS_BETWEEN_RELOADS = 100  # A reload does not mend a cause that lasts, and the mean still mends the weights.


class DriftRepair:
    """The round works on a copy, so training may go on. `finish` must come before the shared weights next change."""

    def __init__(
        self,
        company: Company,
        trainee: Trainee,
        options: EpochOptions,
        tasks: Tasks,
        on_loop: OnLoop,
        become: Callable[[Stamp], None],
    ) -> None:
        self._company, self._trainee, self._options = company, trainee, options
        self._tasks, self._on_loop, self._become = tasks, on_loop, become
        self._now = asyncio.get_running_loop().time
        self._errand: Errand[Outcome] | None = None
        self._is_expected = False  # We have warned of drift, or been in rotating groups, which leave some behind.
        self._is_sound = False
        self._agreements_owed = 0  # Until the optimizers are known to be alike again, after rotating groups.
        self._reloaded_at = -math.inf

    @property
    def is_running(self) -> bool:
        return self._errand is not None

    def note_agreement(self) -> None:
        """All members of a round had the same weights."""
        self._agreements_owed = max(self._agreements_owed - 1, 0)

    async def start(self, members: Sequence[PeerID], *, rotates: bool) -> None:
        company = self._company
        if not rotates and not self._is_expected:
            logger.warning(
                "The peers' weights differ after the same steps, so they will be averaged whenever they do. That is "
                "usual on unlike hardware; otherwise, look for code that changes weights or rates outside step()"
            )
        self._is_expected = True
        if rotates or self._agreements_owed:
            self._agreements_owed = 2  # The first only shows that this round has worked.
        sketch = self._trainee.offer_weights()
        if self._agreements_owed:  # Groups take different steps, and their optimizers go on doing so long afterwards.
            sketch = msgspec.structs.replace(sketch, rounding=1e100)
        self._is_sound = sketch.is_sound
        step = Step(
            weight=1.0,
            tag=company.stamp.key + b"weights",
            claim=encode(sketch),
            screen=find_sound,
            deadline=self._now() + self._options.averaging_timeout,
            awaited=lambda: members if rotates else [id_ for id_ in members if id_ in company.roster.members],
            is_wanted=lambda: not company.is_behind(),
        )

        async def average() -> Outcome:
            with company.roster.changed.listening(step.changed.notify):
                return await company.while_moving(self._trainee.average_weights(step))

        async def start() -> None:
            self._errand = Errand(self._tasks, average())

        await self._on_loop(start)

    async def finish(self, *, wait: bool) -> None:
        """Raise `NonFiniteError` if our own weights were unfit."""
        if (errand := self._errand) is None or not (wait or errand.is_done):
            return
        if not errand.is_done:
            await self._on_loop(errand.wait)
        self._errand = None
        try:
            if outcome := errand.result():
                self._trainee.take_weights()
                self._reload_if_damaged(outcome)
        except NonFiniteError:
            raise
        except AveragingError as error:
            logger.warning("The peers' weights have drifted, and will be averaged after the next epoch: %s", error)

    async def cancel(self) -> None:
        if self._errand:
            await self._on_loop(self._errand.cancel)
            self._errand = None

    def _reload_if_damaged(self, outcome: Outcome) -> None:
        """The mean has replaced our weights, but the cause may lie in the optimizer's state."""
        me, stamp = self._company.roster.me.id, self._company.stamp
        is_left_out = any(seat.member.id == me and not weight for seat, weight in outcome.contributions)
        if is_left_out and self._is_sound and abs(stamp.epoch - self._reloaded_at) >= _EPOCHS_BETWEEN_RELOADS:
            logger.warning(
                "This peer's weights were further from the others' than rounding explains, so it loads their state. "
                "Look for code that changes weights, rates or the optimizer's state on this peer alone"
            )
            self._reloaded_at = stamp.epoch
            self._become(stamp.revised(stamp.history + me.to_bytes()))
