"""One member's averaging, without torch: find a group, run its round, apply the result."""

import asyncio
import contextlib
import dataclasses
import logging
import math
from collections.abc import AsyncIterator, Iterator

from covey.averaging.grouping.matchmaking import GroupingOptions, Matchmaker
from covey.averaging.membership.member import Member
from covey.averaging.membership.terms import Terms
from covey.averaging.report import RoundReport
from covey.averaging.round.group import MAX_CHUNK_BYTES, MIN_CHUNK_BYTES, Group, Seat
from covey.averaging.round.mailbox import Mailbox
from covey.averaging.round.pace import Pace
from covey.averaging.round.runner import Regroup, RoundRunner, RoundTimeouts
from covey.averaging.round.workload import Outcome, Screen, Source, Workload
from covey.averaging.step import AveragingStage, Step
from covey.dht import DHTNode
from covey.errors import AveragingError, EvictedError, GroupingError, TooSlowError, ZeroWeightError
from covey.utils.checks import check_amount, check_count, check_timeout
from covey.utils.concurrency.tasks import Signal

logger = logging.getLogger(__name__)

_WARNING_SECONDS = 30.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class PeerOptions:
    grouping: GroupingOptions = dataclasses.field(default_factory=GroupingOptions)
    timeouts: RoundTimeouts = dataclasses.field(default_factory=RoundTimeouts)
    auxiliary: bool = False
    bandwidth: float | None = None
    min_slice: int = 0
    chunk_bytes: int = MAX_CHUNK_BYTES

    @classmethod
    def checked(
        cls,
        *,
        target_group_size: int | None,
        min_group_size: int,
        min_matchmaking_time: float,
        request_timeout: float,
        max_slowdown: float | None,
        allreduce_timeout: float | None,
        next_chunk_timeout: float | None,
        sender_timeout: float | None,
        reducer_timeout: float | None,
        auxiliary: bool,
        bandwidth: float | None,
        min_vector_size: int,
        part_size_bytes: int,
    ) -> "PeerOptions":
        """From the arguments as users know them."""
        min_group_size = check_count("min_group_size", min_group_size)
        if target_group_size is not None:
            target_group_size = check_count("target_group_size", target_group_size, min_group_size)
        return cls(
            grouping=GroupingOptions(
                target_size=target_group_size,
                min_size=min_group_size,
                window=check_amount("min_matchmaking_time", min_matchmaking_time),
                request_timeout=check_amount("request_timeout", request_timeout),
                max_slowdown=_check_slowdown(max_slowdown),
            ),
            timeouts=_check_timeouts(allreduce_timeout, next_chunk_timeout, sender_timeout, reducer_timeout),
            auxiliary=auxiliary,
            bandwidth=None if bandwidth is None else min(check_amount("bandwidth", bandwidth), 1e299),
            min_slice=check_count("min_vector_size", min_vector_size, 0),
            chunk_bytes=min(max(check_count("part_size_bytes", part_size_bytes), MIN_CHUNK_BYTES), MAX_CHUNK_BYTES),
        )


def _check_timeouts(
    total: float | None, next_chunk: float | None, sender: float | None, reducer: float | None
) -> RoundTimeouts:
    """Only None takes its default from another timeout. Infinity means no limit."""
    next_chunk = check_timeout("next_chunk_timeout", next_chunk)
    sender = next_chunk if sender is None else check_timeout("sender_timeout", sender)
    reducer = (sender and 2 * sender) if reducer is None else check_timeout("reducer_timeout", reducer)
    return RoundTimeouts(total=check_timeout("allreduce_timeout", total), sender=sender, reducer=reducer)


def _check_slowdown(limit: float | None) -> float | None:
    if limit is not None and check_amount("max_slowdown", limit) <= 1:
        raise ValueError(f"max_slowdown is how many times as long a member may make a round, so above 1, not {limit!r}")
    return None if limit is None else min(float(limit), 1e299)


class _TooFewError(GroupingError):
    """So many members were lost that nobody applies the result."""


class AveragingPeer:
    def __init__(
        self, node: DHTNode, prefix: str, me: Member, terms: Terms, options: PeerOptions, bits: str = ""
    ) -> None:
        self.me = me
        self.matchmaker = Matchmaker(node, prefix, me, terms, options.grouping, bits)
        self.last_report: RoundReport | None = None
        self._host, self._prefix, self._options = node.host, prefix, options
        self._now = asyncio.get_running_loop().time
        self._pace = Pace(me.id, options.bandwidth, self._now)
        self._queue: list[Step] = []
        self._runners: list[RoundRunner] = []
        self._changed = Signal()

    async def start(self) -> None:
        await self.matchmaker.start()

    async def aclose(self, timeout: float) -> None:
        """Leave, but first serve our results to groupmates that still lack them."""
        self.matchmaker.close()
        await self._changed.until(lambda: all(runner.is_closed for runner in self._runners), timeout)
        for runner in self._runners:
            runner.leave("it shut down")

    async def average(self, step: Step, source: Source) -> Outcome:
        """Apply one round's result to `source`; or raise `AveragingError`, and leave it as it was."""
        try:
            async with self._turn(step):
                with self.matchmaker.quorum.watching():
                    return await self._keep_trying(step, source)
        finally:
            step.stage = AveragingStage.FINISHED

    async def end_draft(self, step: Step) -> None:
        """Return once nothing reads the source's draft any more. What has been sent of it still counts."""
        was_drafted, step.is_drafted = step.is_drafted, False
        if was_drafted and self._runners:
            await self._runners[-1].end_draft(step.weight)

    async def _keep_trying(self, step: Step, source: Source) -> Outcome:
        doubts_minorities = step.allow_retries and self.matchmaker.may_meet_again
        while True:
            step.stage = AveragingStage.LOOKING_FOR_GROUP
            step.on_search()
            started = self._now()
            try:
                group, mailbox = await self.matchmaker.find_group(step, lambda ticket: self._seat(step, ticket))
                return await self._meet(step, source, group, mailbox, started, doubts_minorities=doubts_minorities)
            except Regroup as error:
                if group.is_standing and not step.is_triggered:
                    raise
                logger.debug("Regrouping under '%s': %s", self._prefix, error)
                doubts_minorities &= group.is_standing  # Only once, since the cause may last.
                step.deadline += step.report.transfer_seconds if step.report else 0.0  # It bounds only the search.
                self.matchmaker.renew_window(step)
            except (EvictedError, _TooFewError) as error:
                if not step.allow_retries or self._now() >= step.deadline:
                    raise
                logger.warning("Looking for another group: %s", error)
                step.window_end = None
            except TooSlowError as error:
                error.retry_after = self._pace.note_left_out()
                raise

    @contextlib.asynccontextmanager
    async def _turn(self, step: Step) -> AsyncIterator[None]:
        """Steps run one at a time, in order."""
        self._queue.append(step)
        try:
            while self._queue[0] is not step:
                trouble = f"an earlier step of this averager is still at {self._queue[0].stage.name}"
                patience = min(step.deadline - self._now(), _WARNING_SECONDS)
                if not await self._changed.until(lambda: self._queue[0] is step, patience):
                    if self._now() >= step.deadline:
                        raise GroupingError(f"the timeout passed, and {trouble}; trigger it, or cancel it")
                    logger.warning("Still waiting: %s", trouble)
            yield
        finally:
            self._queue.remove(step)
            self._changed.notify()

    async def _meet(
        self, step: Step, source: Source, group: Group, mailbox: Mailbox, started: float, *, doubts_minorities: bool
    ) -> Outcome:
        workload = source.workload(group)
        runner = RoundRunner(
            self._host, group, mailbox, workload, step.screen, self._changed, doubts_minorities=doubts_minorities
        )
        self._runners = [*(other for other in self._runners if not other.is_closed), runner]
        with self._reporting(step, group, runner) as report, self.matchmaker.meeting(group, mailbox.ticket) as stand:
            report.grouping_seconds = self._now() - started
            try:
                if not group.is_standing:
                    step.on_group()
                    await self._await_trigger(step, runner)
                async with source.locked():
                    outcome = await self._run(step, group, mailbox.ticket, runner, workload)
            finally:
                _leave_unless_finished(runner)
                workload.release()
            stand(outcome)
            return outcome

    async def _run(self, step: Step, group: Group, ticket: bytes, runner: RoundRunner, workload: Workload) -> Outcome:
        try:
            if not step.is_triggered:
                await self._await_trigger(step, runner)
                if not self.matchmaker.is_current(group, step, self._seat(step, ticket)):
                    runner.leave("the group has changed")
            step.stage, step.began_allreduce = AveragingStage.RUNNING_ALLREDUCE, True
            runner.contribute(step.weight, step.claim)
            if group.is_standing:
                await self._await_members(step, runner)
            outcome = await runner.result(self._options.timeouts)
        finally:
            _leave_unless_finished(runner)  # Before the lock opens, or our inputs might change on their way out.
        error = _why_unusable(outcome, step.screen)
        is_in_doubt = self.matchmaker.may_meet_again and self.matchmaker.quorum.has_seen_silence
        if is_in_doubt and not error and not await runner.is_confirmed():
            error = Regroup("most members hung up before they had the result")
        if error:
            del outcome  # Or the error's traceback would keep the buffers for as long as the caller keeps it.
            raise error
        if not self._options.auxiliary:
            started = self._now()
            await workload.apply(outcome, step.commit)
            runner.meter.report.applying_seconds = self._now() - started
        return outcome

    @contextlib.contextmanager
    def _reporting(self, step: Step, group: Group, runner: RoundRunner) -> Iterator[RoundReport]:
        report = runner.meter.report
        try:
            yield report
        except (AveragingError, asyncio.CancelledError) as error:
            report.error = str(error) or "its step was cancelled"
            raise
        else:
            self._pace.note_round(group, report, runner.meter.gauge)
        finally:
            step.report = self.last_report = report
            logger.debug("Round under '%s': %s", self._prefix, report)

    async def _await_trigger(self, step: Step, runner: RoundRunner) -> None:
        if step.is_triggered:
            return
        step.stage = AveragingStage.AWAITING_TRIGGER

        def on_change() -> None:
            if step.is_drafted:
                runner.send_draft(step.weight)
            self._changed.notify()

        on_change()
        with step.changed.listening(on_change):
            patience = None if step.deadline == math.inf else step.deadline - self._now()
            if not await self._changed.until(lambda: step.is_triggered or not runner.is_running, patience):
                raise AveragingError("the timeout passed before allow_allreduce() was called")
        if not step.is_triggered:
            runner.take_outcome()  # Raises the reason why we are out.

    async def _await_members(self, step: Step, runner: RoundRunner) -> None:
        started = self._now()
        if not await self.matchmaker.await_members(step, lambda: runner.unready, self._changed):
            step.may_stand = False
            runner.call_off()
            patience = None if step.deadline == math.inf else step.deadline - self._now()
            if not await self._changed.until(lambda: not runner.unready, patience):
                names = ", ".join(str(member.id) for member in runner.unready)
                raise GroupingError(f"no group formed under '{self._prefix}' in time: {names} did not answer")
        runner.meter.report.grouping_seconds = self._now() - started
        step.on_group()

    def _seat(self, step: Step, ticket: bytes) -> Seat:
        options = self._options
        return Seat(
            member=self.me,
            ticket=ticket,
            auxiliary=options.auxiliary,
            bandwidth=self._pace.bandwidth(),
            is_measured=options.bandwidth is None,
            min_group_size=options.grouping.min_size,
            min_slice=options.min_slice,
            chunk_bytes=options.chunk_bytes,
            gather=step.gather,
            may_stand=step.may_stand and self.matchmaker.may_meet_again,
        )


def _leave_unless_finished(runner: RoundRunner) -> None:
    if runner.is_running:
        runner.leave("its step was cancelled")


def _why_unusable(outcome: Outcome, screen: Screen | None) -> AveragingError | None:
    """Every member sees the same outcome, so all of them apply it or none does."""
    group = outcome.group
    if len(outcome.view) < group.min_size:
        lost = [str(seat.member.id) for position, seat in enumerate(group.seats) if position not in outcome.view]
        return _TooFewError(
            f"after losing {', '.join(lost)}, fewer than min_group_size={group.min_size} peers were left"
        )
    if group.is_standing and screen and outcome.claims and not all(screen(outcome.claims)):
        return Regroup("the screen leaves out a member whose input is already in the result")
    if not any(outcome.weights):
        return ZeroWeightError(
            "the total weight of the group is zero, so it has no mean; give some peer a positive weight"
        )
    return None
