"""A peer that trains nothing, and lends its link to the rounds of those that do."""

import functools
import logging

from covey.averaging.step import Step
from covey.errors import AveragingError
from covey.optim.company import Company
from covey.optim.progress import Stamp
from covey.optim.roles import EpochOptions, Trainee
from covey.optim.rotation import WHOLE_RUN
from covey.optim.screening import screen

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


async def assist(company: Company, trainee: Trainee, options: EpochOptions) -> None:
    """On the loop, until cancelled: ask for the run's next round, so that nobody ever waits for us."""
    await trainee.visit([WHOLE_RUN])
    while True:
        if stamp := _next_round(company):
            await _serve(company, trainee, options, stamp)
        if _key(_next_round(company)) == _key(stamp):
            await company.roster.changed.wait(_RETRY_SECONDS)


def _next_round(company: Company) -> Stamp | None:
    """Rotating groups meet in buckets of their own, and go unassisted."""
    trainers = [other for other in company.others() if not other.is_auxiliary and other.stamp.history]
    best = max(trainers, key=lambda other: other.stamp.rank, default=None)
    return best.stamp if best and not company.rotates() else None


async def _serve(company: Company, trainee: Trainee, options: EpochOptions, stamp: Stamp) -> None:
    step = Step(
        weight=0.0,
        tag=stamp.key,
        screen=functools.partial(screen, options.target_batch_size),
        awaited=lambda: (),
        is_wanted=lambda: _key(_next_round(company)) == _key(stamp),
        is_passive=True,
    )
    try:
        with company.roster.changed.listening(step.changed.notify):
            await trainee.exchange(step, stamp)
    except AveragingError as error:
        logger.debug("Did not assist epoch %d: %s", stamp.epoch, error)


def _key(stamp: Stamp | None) -> bytes | None:
    """Peers that are due for one round can have unequal stamps, since each counts its own arrival."""
    return stamp.key if stamp else None
