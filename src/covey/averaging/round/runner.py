"""Drives a `Round` over a host's links."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable

from covey.averaging.membership.member import Member
from covey.averaging.round.group import Begin, Group
from covey.averaging.round.mailbox import Mailbox, mailbox_topic
from covey.averaging.round.messages import (
    Envelope,
    Input,
    Leave,
    NewView,
    Present,
    Published,
    Ready,
    RoundMessage,
    WhichGroup,
)
from covey.averaging.round.meter import Meter
from covey.averaging.round.protocol import Phase, Round
from covey.averaging.round.workload import Outcome, Screen, Workload
from covey.errors import AveragingError, CoveyError, EvictedError, ProtocolError
from covey.net import Host
from covey.net.links.link import SMALL_PAYLOAD_BYTES, Link, Watch
from covey.net.transport import Payload
from covey.utils.concurrency.runtime import WorkQueue, io_threads, prompt_gil
from covey.utils.concurrency.tasks import Signal, Tasks
from covey.utils.text import describe

logger = logging.getLogger(__name__)

_ROLL_CALL_SECONDS = 0.05
_WARNING_SECONDS = 30.0
_LARGE_ROUND_BYTES = 16 << 20  # Its sums are worth a spare core.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundTimeouts:
    """Optional limits on members that are alive but send nothing. Dead ones are found without any."""

    total: float | None = None
    sender: float | None = None
    reducer: float | None = None


class Regroup(AveragingError):
    """The round has ended without a result for any of its members, and they all look for a group again."""


class RoundRunner:
    """Lives from the group's forming until nobody can need our copy of the result."""

    def __init__(
        self,
        host: Host,
        group: Group,
        mailbox: Mailbox,
        workload: Workload,
        screen: Screen | None,
        changed: Signal,
        *,
        doubts_minorities: bool,
    ) -> None:
        self._host, self._group, self._mailbox, self._changed = host, group, mailbox, changed
        self._loop = asyncio.get_running_loop()
        self._positions = {seat.ticket: position for position, seat in enumerate(group.seats)}
        self._watches: dict[int, Watch] = {}
        self._unlinked: dict[int, list[tuple[RoundMessage, memoryview | None]]] = {}
        self._owners = {Input: object(), Published: object()}
        self._workload = workload
        round_bytes = sum(workload.costs)
        self._is_bulk = round_bytes > SMALL_PAYLOAD_BYTES * len(group.seats)
        self.meter = Meter(group, round_bytes, lambda: self._round.late_senders() if self._round else [])
        self._attempt_started = self._loop.time()
        self._work = (
            None if workload.is_quick and not (round_bytes >= _LARGE_ROUND_BYTES and io_threads()) else WorkQueue()
        )
        self._error: Exception | None = None
        self._outcome: Outcome | None = None
        self._is_outnumbered = False
        self._tasks = Tasks()
        self._resources = contextlib.ExitStack()
        self._resources.enter_context(prompt_gil())
        me = self._positions[mailbox.ticket]
        self._round: Round | None = Round(
            group, me, workload, screen, self, self._on_phase, doubts_minorities=doubts_minorities
        )

        for member in self._round.peers:
            self._unlinked[member] = []
            if link := host.link_to(group.seats[member].member.contact.peer_id):
                self._bind(member, link)
            else:
                self._tasks.spawn(self._connect(member))
        self._roll_call = self._loop.call_later(_ROLL_CALL_SECONDS, self._call_the_roll)
        mailbox.forward_to(self._on_envelope)

    @property
    def is_running(self) -> bool:
        return self._round is not None and self._round.phase is Phase.RUNNING

    @property
    def is_closed(self) -> bool:
        return self._round is None

    @property
    def unready(self) -> list[Member]:
        """Those for whom a standing group is still waiting."""
        return [self._group.seats[m].member for m in self._round.unready] if self._round and self.is_running else []

    def send_draft(self, weight: float) -> None:
        if self._round:
            self._round.draft(weight, self._workload.drafted)

    async def end_draft(self, weight: float) -> None:
        """Return once nothing reads the draft any more."""
        if self._round:
            self._round.draft(weight, 0)
        await (self._work.join() if self._work else asyncio.sleep(0))

    def contribute(self, weight: float, claim: bytes) -> None:
        report = self.meter.report
        report.early_bytes = report.bytes_sent
        if self._group.is_standing:
            report.last_to_ask = self._group.seats[self._positions[self._mailbox.ticket]].member.id
        if self._round:
            self._round.contribute(weight, claim)

    def call_off(self) -> None:
        if self._round:
            self._round.call_off()

    async def result(self, timeouts: RoundTimeouts) -> Outcome:
        """Call it after `contribute`, once nobody is `unready`."""
        started = self._attempt_started = warned_at = self._loop.time()
        if self.is_running:
            self.meter.start()
        period = (
            min(limit for limit in (_WARNING_SECONDS, timeouts.total, timeouts.sender, timeouts.reducer) if limit) / 4
        )
        while not await self._changed.until(lambda: not self.is_running, period) and (round_ := self._round):
            senders, owners, now = round_.late_senders(), round_.late_owners(), self._loop.time()
            late = ", ".join(str(self._group.seats[member].member.id) for member in senders or owners)
            if timeouts.total and now - started > timeouts.total:
                self._fail(AveragingError(f"the round outlasted allreduce_timeout, while we waited for {late}"))
            for members, limit in ((senders, timeouts.sender), (owners, timeouts.reducer)):
                for member in members:
                    if limit and self._silence(member) > limit:
                        round_.lose(member, f"it sent nothing for {limit:g} s", has_hung_up=False)
            if min(now - warned_at, *map(self._silence, round_.view)) > _WARNING_SECONDS:
                warned_at = now
                logger.warning("The round is waiting for %s, alive but sending nothing", late)
        return self.take_outcome()

    async def is_confirmed(self) -> bool:
        """After a result. It may rest on old messages from members that have since gone on without us."""
        await self._changed.until(lambda: self.is_closed)
        return not self._is_outnumbered

    def _silence(self, member: int) -> float:
        return self._loop.time() - max(self.meter.active_at(member), self._attempt_started)

    def take_outcome(self) -> Outcome:
        outcome, self._outcome = self._outcome, None
        if outcome is None:
            raise self._error or AveragingError("the round ended without a result")
        return outcome

    def leave(self, reason: str) -> None:
        if self._round:
            self._round.leave(reason)

    def send(self, member: int, message: RoundMessage, data: memoryview | None = None) -> None:
        if watch := self._watches.get(member):
            envelope = Envelope(self._group.round_id, self._mailbox.ticket, message)
            watch.link.post(watch.topic, envelope, data, self._owners.get(type(message)), bulk=self._is_bulk)
            self.meter.members[member].bytes_sent += data.nbytes if data else 0
        elif member in self._unlinked:
            self._unlinked[member].append((message, data))

    def paths(self) -> tuple[float, int]:
        links = [link for seat in self._group.seats if (link := self._host.link_to(seat.member.contact.peer_id))]
        round_trip = max((link.liveness.least_round_trip or link.liveness.round_trip for link in links), default=0.0)
        return round_trip, max((link.data_connections.count for link in links), default=1)

    def revoke(self, kind: type[Input | Published]) -> None:
        for watch in self._watches.values():
            watch.link.revoke(self._owners[kind])
        for queue in self._unlinked.values():
            queue[:] = [item for item in queue if not isinstance(item[0], kind)]
        if kind is Published:  # A restart: nobody has been silent in the new attempt yet.
            self._attempt_started = self._loop.time()

    def compute(self, work: Callable[[], memoryview], then: Callable[[memoryview], None]) -> None:
        def finish(result: Callable[[], memoryview]) -> None:
            if self.is_running:
                try:
                    then(result())
                except Exception as error:
                    self._fail(error)

        if self._work:
            self._work.submit(work).add_done_callback(lambda done: finish(done.result))
        else:
            self._loop.call_soon(finish, work)

    def stage(self, chunk: int, data: memoryview) -> None:
        """An error recurs in `apply`."""
        if data and self._work:
            self._work.submit(functools.partial(self._workload.stage, chunk, data))
        elif data:
            with contextlib.suppress(ProtocolError):
                self._workload.stage(chunk, data)

    def _call_the_roll(self) -> None:
        """Find the members that are not in this round after all. A quick round has ended before it comes to this."""
        for member in self._round.peers if self._round else ():
            self.send(member, Present())

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, AveragingError):
            cause, error = error, AveragingError(f"could not encode or reduce a chunk: {describe(error)}")
            error.__cause__ = cause
        self._error = error
        self.leave(str(error))

    async def _connect(self, member: int) -> None:
        try:
            self._bind(member, await self._group.seats[member].member.connect(self._host))
        except CoveyError as error:
            if member not in self._watches:
                self._lose(member, str(error))

    def _bind(self, member: int, link: Link) -> None:
        """Tie a member to one link for the whole round, so that a reconnection cannot hide lost messages."""
        if member in self._unlinked:
            topic = mailbox_topic(self._group.seats[member].ticket)
            self._watches[member] = link.watch(topic, lambda reason: self._lose(member, reason))
            self._watches[member].allocate = self._workload.allocate
            self.meter.follow(member, link.data_connections)
            for message, data in self._unlinked.pop(member):
                self.send(member, message, data)

    def _lose(self, member: int, reason: str) -> None:
        self._unlinked.pop(member, None)
        if self._round:
            was_silent = member in self._watches and self._watches[member].link.was_silent
            self._round.lose(member, reason, has_hung_up=not was_silent)
            self._changed.notify()

    def _on_envelope(self, link: Link, envelope: Envelope, payload: Payload) -> None:
        sender, message = self._positions.get(envelope.sender), envelope.message
        if sender is None or self._group.seats[sender].member.contact.peer_id != link.peer_id:
            raise ProtocolError("it is not the member that it claims to be")
        self._bind(sender, link)
        if sender not in self._watches or self._watches[sender].link is not link:
            self._lose(sender, "its connection was replaced")
        if self._round is None or sender not in self._round.view:
            if isinstance(message, Present | Ready | WhichGroup):
                answer = Leave("it has lost us", self._group.is_standing)
                link.post(mailbox_topic(envelope.sender), Envelope(envelope.round_id, self._mailbox.ticket, answer))
        elif isinstance(message, WhichGroup):
            link.post(mailbox_topic(envelope.sender), Begin(self._group))
        elif not isinstance(message, Present):
            self.meter.note_message(sender, payload.nbytes)
            self._round.on_message(sender, message, payload)
            if isinstance(message, Ready):
                self.meter.report.last_to_ask = self._group.seats[sender].member.id
            if isinstance(message, Ready | Leave | NewView) and not self.unready:
                self._changed.notify()

    def _on_phase(self) -> None:
        round_ = self._round
        if round_ is None:
            return
        if self._work:
            self._work.clear()
        if round_.phase is Phase.KEEPING or round_.outcome is None:
            self._complete_report(round_)
        if round_.phase is Phase.KEEPING:
            self._outcome = round_.outcome
            self._warn_of(round_.losses)
        else:
            if round_.outcome is None and round_.regroups:  # Those that only declined the group are no loss.
                self._warn_of(
                    {
                        m: why
                        for m, why in round_.losses.items()
                        if m not in self._watches or self._watches[m].link.error
                    }
                )
            if round_.outcome is None:
                self._error = self._error or _why_left(round_)
            self._close()
        self._changed.notify()

    def _warn_of(self, losses: dict[int, str]) -> None:
        for member, reason in losses.items():
            logger.warning("Lost peer %s during a round: %s", self._group.seats[member].member.id, reason)

    def _complete_report(self, round_: Round) -> None:
        self.meter.stop()
        self.meter.report.attempts = round_.attempts
        members, costs = self.meter.members, self._workload.costs
        total = sum(costs) or 1
        for owner, cost in zip(round_.owners, costs, strict=True):
            members[owner].share += cost / total
        for member, reason in round_.losses.items():
            members[member].loss = reason
        if outcome := round_.outcome:
            for member, weight in zip(outcome.view, outcome.weights, strict=True):
                members[member].weight = weight

    def _close(self) -> None:
        if self._round:
            self._is_outnumbered = self._round.is_outnumbered
            self._round.outcome = None  # It is in a reference cycle, which would keep the buffers from the pool.
        self._round = None
        self._mailbox.close()
        self._tasks.cancel()
        self._roll_call.cancel()
        for watch in self._watches.values():
            watch.cancel()
        self._watches.clear()
        self._unlinked.clear()
        self._resources.close()


def _why_left(round_: Round) -> AveragingError:
    if round_.regroups:
        return Regroup(next(iter(round_.losses.values()), round_.farewell))
    return EvictedError(f"this peer left the round: {round_.farewell}")
