"""One peer's side of the screening: what it claims about its update, and what it makes of the verdict."""

import asyncio
import logging
import math

from covey.averaging.round.workload import Outcome
from covey.net.frames import encode
from covey.optim.company import Company
from covey.optim.progress import Fault, Progress
from covey.optim.roles import EpochOptions
from covey.optim.screening import Claim, Measures, Usual, Verdict, amount, claims_of, judge, usual_after

logger = logging.getLogger(__name__)

_WARNING_SECONDS = 60.0


class Claimant:
    """Make it on the loop."""

    def __init__(self, company: Company, options: EpochOptions) -> None:
        self.usual = Usual()
        self._company, self._options, self._now = company, options, asyncio.get_running_loop().time
        self._is_trusted = True
        self._claim: Claim | None = None
        self._warned_at = -math.inf

    def start_from(self, usual: Usual, *, is_own_state: bool) -> None:
        self.usual, self._is_trusted = usual, is_own_state

    def claim(self, measures: Measures, offered: Progress) -> bytes:
        steps, company = max(offered.steps, 1), self._company
        update = measures.update / steps if self._options.takes_local_steps else measures.update
        self._claim = Claim(
            Measures(amount(update), amount(measures.buffers), amount(measures.edit)),
            offered.samples_accumulated / steps,
            self.usual,
            company.stamp.samples,
            self._is_trusted,
            all(other.is_auxiliary for other in company.others()),
        )
        return encode(self._claim)

    def verdict_in(self, outcome: Outcome) -> Verdict:
        """On our own update. Any thread may ask."""
        me = self._company.roster.me.id
        for position, (seat, weight) in enumerate(outcome.contributions):
            if seat.member.id == me and not weight:
                return judge(claims_of(outcome), self._options.target_batch_size)[position]
        return Verdict()

    def verdict_alone(self) -> Verdict:
        """After a round that counted nobody, and so has no result."""
        verdicts = judge([self._claim], self._options.target_batch_size) if self._claim else []
        return next((v for v in verdicts if v.fault), Verdict(Fault.UPDATE, "it is unlike the run's earlier ones"))

    def learn(self, outcome: Outcome) -> None:
        """From the last round of each epoch, whether or not we were in it."""
        claims = claims_of(outcome)
        self.usual = usual_after(
            claims, [claim for claim, (_, weight) in zip(claims, outcome.contributions, strict=True) if weight]
        )

    def accept(self, verdict: Verdict) -> None:
        self._is_trusted = not verdict.fault
        is_news = verdict.fault is not self._company.roster.status.fault
        self._company.publish(fault=verdict.fault)
        if verdict.fault and (is_news or self._now() - self._warned_at >= _WARNING_SECONDS):
            self._warned_at = self._now()
            logger.warning("This peer's update of epoch %d was left out: %s", self._company.stamp.epoch, verdict.reason)
