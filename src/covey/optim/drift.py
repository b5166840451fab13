"""Averages the shared weights when they differ: through rounding on unlike hardware, or between rotating groups."""

import asyncio
import logging
from collections.abc import Sequence

from covey.averaging.step import Step
from covey.errors import AveragingError, NonFiniteError
from covey.net import PeerID
from covey.optim.company import Company
from covey.optim.errand import Errand, OnLoop
from covey.optim.roles import EpochOptions, Trainee
from covey.utils.tasks import Tasks

logger = logging.getLogger(__name__)


class DriftRepair:
    """The round works on a copy, so training may go on. `finish` must come before the shared weights next change."""

    def __init__(
        self, company: Company, trainee: Trainee, options: EpochOptions, tasks: Tasks, on_loop: OnLoop
    ) -> None:
        self._company, self._trainee, self._options = company, trainee, options
        self._tasks, self._on_loop = tasks, on_loop
        self._now = asyncio.get_running_loop().time
        self._errand: Errand[bool] | None = None
        self._is_expected = False  # We have warned of drift, or been in rotating groups, which leave some behind.

    @property
    def is_running(self) -> bool:
        return self._errand is not None

    async def start(self, members: Sequence[PeerID], *, rotates: bool) -> None:
        company = self._company
        if not rotates and not self._is_expected:
            logger.warning(
                "The peers' weights differ after the same steps, so they will be averaged whenever they do. That is "
                "usual on unlike hardware; otherwise, look for code that changes weights or rates outside step()"
            )
        self._is_expected = True
        self._trainee.offer_weights()
        step = Step(
            weight=1.0,
            tag=company.stamp.key + b"weights",
            deadline=self._now() + self._options.averaging_timeout,
            awaited=lambda: members if rotates else [id_ for id_ in members if id_ in company.roster.members],
            is_wanted=lambda: not company.is_behind(),
        )

        async def average() -> bool:
            with company.roster.changed.listening(step.changed.notify):
                await company.while_moving(self._trainee.average_weights(step))
            return True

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
            if errand.result():
                self._trainee.take_weights()
        except NonFiniteError:
            raise
        except AveragingError as error:
            logger.warning("The peers' weights have drifted, and will be averaged after the next epoch: %s", error)

    async def cancel(self) -> None:
        if self._errand:
            await self._on_loop(self._errand.cancel)
            self._errand = None
