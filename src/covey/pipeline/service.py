"""A pipeline's peer on the event loop: its membership, its rounds and its downloads."""

import asyncio
import contextlib
import functools
import hashlib
import math
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import torch

from covey.averaging.membership.roster import Entry
from covey.averaging.membership.terms import Terms
from covey.averaging.peer import AveragingPeer
from covey.averaging.round.workload import Outcome, Source
from covey.averaging.state.transfer import Donor, Download, Provider, Snapshot
from covey.averaging.step import Step
from covey.averaging.tensors.layout import segment_of
from covey.averaging.tensors.source import TensorSource
from covey.checkpoint import export
from covey.errors import AveragingError
from covey.net import PeerID
from covey.net.frames import decode, encode
from covey.pipeline.mailbox import Mailbox
from covey.pipeline.packets import Way
from covey.pipeline.plan import Plan
from covey.pipeline.reports import Report, Work
from covey.run.background.changing import Amendable, ChangeServer
from covey.run.background.control import ControlServer
from covey.run.background.discovery import RunListing, join_roster
from covey.run.background.rollback import RollbackServer
from covey.run.background.telemetry import TelemetryServer
from covey.run.changes import Requests
from covey.run.config import RunConfig
from covey.run.membership import Membership
from covey.run.progress import Activity, Progress
from covey.run.service import LoopThread, Waiter
from covey.run.version import Version
from covey.utils.concurrency.tasks import Signal, Tasks

T = TypeVar("T")

_GREETING_SECONDS, _POLL_SECONDS = 3.0, 0.25
_PACE_SLACK = 2


class PipelineService(Waiter):
    """Making one connects to the run's peers. The training thread runs its coroutines through `wait`."""

    def __init__(self, thread: LoopThread, config: RunConfig, terms: Terms, stages: int, learner: Amendable) -> None:
        super().__init__(thread)
        self.requests, self._new_version = Requests(), Signal()
        self._stages = stages
        self._plan: Plan | None = None
        self._serial = 0
        self._entries: dict[PeerID, Entry[Progress] | None] = {}  # Of the plan's peers, as the attempt began.
        self._busy, self._has_moved, self._is_reaching = 0, False, False
        self._beacon = TensorSource([segment_of("nothing", {"nothing": torch.zeros(1, device="cpu")})])
        thread.run_in_background()
        thread.call(lambda: self._start(config, terms, learner))

    async def _start(self, config: RunConfig, terms: Terms, learner: Amendable) -> None:
        node, host, run_id, resources = self.node, self.node.host, config.run_id, self.resources
        if host.client_mode:
            raise ValueError(
                "a pipeline's peers send to each other, so none can be in client mode; a relay gets a DHT through NAT"
            )
        last = await resources.enter_async_context(contextlib.AsyncExitStack())
        self._roster = roster = await join_roster(node, run_id, resources, None, terms)
        self.membership = Membership(roster, config, self.now, self.log.vitals.note_status)
        self.control, self.mailbox = ControlServer(node, roster, config), Mailbox(host, run_id, roster, self.give_up)
        self.telemetry = TelemetryServer(host, self.membership, self.log, bytes)
        listing, tasks = RunListing(node, roster, run_id, lambda: False), Tasks()
        changing = ChangeServer(host, self.membership, learner, self.requests)
        self.rollbacks = RollbackServer(host, run_id, roster.me)
        for part in (self.control, self.mailbox, self.telemetry, self.rollbacks, listing, tasks, changing):
            resources.push_async_callback(part.aclose)
        self._rounds = AveragingPeer(node, f"{run_id}.rounds", roster.me, terms, config.round_options())
        last.push_async_callback(self._rounds.aclose, config.shutdown_timeout)
        self._rounds.matchmaker.visit([""])
        roster.changed.listen(self.mailbox.changed.notify)
        tasks.spawn(self._keep_beating())
        await self.control.read()
        await listing.start()

    async def serve(self, prefix: str, provider: Provider) -> None:
        self.resources.callback(Donor(self.node.host, prefix, self._roster.me, provider, always_copies=True).close)

    async def download(self, donors: Sequence[PeerID], subject: bytes) -> Snapshot | None:
        config, members = self.config, [entry.member for id_ in donors if (entry := self._roster.members.get(id_))]
        timeout = config.load_state_timeout
        return await Download(self.node.host, config.run_id, [members], subject=subject, stall_timeout=timeout).run()

    def announce_version(self) -> None:
        self._loop.call_soon_threadsafe(self._new_version.notify)

    async def await_version(self, is_it: Callable[[Version], bool], is_coming: Callable[[], bool]) -> None:
        while not is_it(self.membership.version) and is_coming():
            await self._new_version.wait(_POLL_SECONDS)

    def is_reaching(self) -> bool:
        """Whether we are on our way to a plan's version, or about to hear of one."""
        return self._is_reaching or self.membership.status.activity is Activity.CLOSING

    def is_training(self) -> bool:
        is_here = self.membership.status.activity not in (Activity.PAUSED, Activity.AWAY, Activity.DOWNLOADING)
        return is_here and not self.membership.version.is_final and not (self._plan and self._plan.missing)

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        with self.busy():
            try:
                yield
            finally:
                self._is_reaching = False

    async def fetch_stages(self, subject: bytes) -> dict[str, Any]:
        roster, activity = self._roster, self.membership.status.activity
        peers = [(roster.me, roster.status), *((entry.member, entry.status) for entry in roster.members.values())]
        self.membership.publish(activity=Activity.DOWNLOADING)
        try:
            return await export.fetch_stages(self.node, self.config.run_id, peers, subject, roster.status.epoch)
        finally:
            self.membership.publish(activity=activity)

    async def await_exporters(self) -> None:
        """At the end, any peer that has not shut down may be about to ask for our stage."""

        def activities() -> set[Activity]:
            return {entry.status.activity for entry in self._roster.members.values() if entry.status.place}

        await self._roster.changed.until(lambda: activities() <= {Activity.AWAY}, self.config.shutdown_timeout)
        await self._roster.changed.until(
            lambda: Activity.DOWNLOADING not in activities(), self.config.load_state_timeout
        )

    def publish_place(self, **changes: Any) -> None:
        """Only the training thread, or the loop on its behalf, changes the place."""
        if place := self.membership.status.place:
            self.membership.publish(place=msgspec.structs.replace(place, **changes))

    # Signs of life. A process may be connected while its program is stuck, and nobody must wait for that.

    def wait(self, work: Callable[[], Awaitable[T]]) -> T:
        with self.busy():
            return super().wait(work)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Around work of ours that is sure to end, however long it takes."""
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self.note_progress()

    def note_progress(self) -> None:
        self._has_moved = True

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(self.membership.heartbeat_seconds)
            if self._busy or self._has_moved:
                self._has_moved = False
                self.membership.send_heartbeat()

    def _is_moving(self, entry: Entry[Progress]) -> bool:
        patience = max(self.config.matchmaking_time, _PACE_SLACK * entry.status.batch_seconds)
        is_there = entry.status.place is not None and entry.status.activity not in (Activity.PAUSED, Activity.AWAY)
        heard_at = max(entry.updated_at, entry.met_at) + self.membership.heartbeat_seconds
        return is_there and self.now() < heard_at + patience

    # Between attempts.

    async def plan(self, report: Report) -> Plan | None:
        """Pool the reports of all who are moving. Return None if that has failed."""

        def awaited() -> list[PeerID]:
            return [id_ for id_, entry in self._roster.members.items() if self._is_moving(entry)]

        def on_search() -> None:
            """Also for a second one, since the first group may count on us in its attempt."""
            self._serial += 1
            step.gather = encode(msgspec.structs.replace(report, serial=self._serial))
            self.publish_place(serial=self._serial)

        step = Step(weight=1.0, tag=b"plan", awaited=awaited, on_search=on_search)
        try:
            outcome = await self._average(step, self._beacon, Activity.CLOSING)
        except AveragingError:
            return None
        if step.report:
            self.log.add_round(report.version, step.report, step.absent, self.membership.status.fault)
        reports = {seat.member.id: decode(seat.gather, Report) for seat in outcome.seats}
        name = hashlib.blake2b(encode([outcome.group.round_id, outcome.view]), digest_size=16).digest()
        self._plan = Plan(name, {id_: own for id_, own in reports.items() if own.stage < self._stages}, self._stages)
        self._is_reaching = True
        self.mailbox.open(b"", {})
        for seat in outcome.seats:
            if seat.member.id not in self._roster.members:
                self._roster.introduce(seat.member)
        others = reports.keys() - {self._roster.me.id}
        await self._roster.changed.until(lambda: others <= self._roster.members.keys(), _GREETING_SECONDS)
        self._entries = {id_: self._roster.members.get(id_) for id_ in others}
        return self._plan

    async def idle(self, seconds: float) -> None:
        """Until someone asks for another plan."""
        reports = self._plan.reports if self._plan else {}

        def is_called() -> bool:
            return any(
                entry.status.activity is Activity.CLOSING and (id_ not in reports or self._reports_since(id_) > 0)
                for id_, entry in self._roster.members.items()
            )

        await self._roster.changed.until(is_called, seconds)

    # Within an attempt.

    async def begin(self, expected: Mapping[tuple[Way, int], PeerID]) -> None:
        hosts = {id_: entry.member.contact.peer_id for id_, entry in self._entries.items() if entry}
        self.mailbox.open(
            self._plan.name if self._plan else b"", {k: hosts[v] for k, v in expected.items() if v in hosts}
        )

    def give_up(self) -> None:
        """The others do so too when they hear of it."""
        if self._plan:
            self.publish_place(failed=self._plan.reports[self._roster.me.id].serial)
            self.mailbox.changed.notify()

    async def end(self, *, is_done: bool) -> None:
        """Of our microbatches. What we have sent goes on travelling, unless we have given up."""
        if is_done and self._plan:
            self.publish_place(done=self._plan.name)
        else:
            self.give_up()
            self.mailbox.open(b"", {})

    def count(self, samples: int) -> None:
        """For monitors, on the training thread."""
        status = self.membership.status
        self.log.count(samples)
        self.membership.count(samples, status.samples_per_second, status.batch_seconds)

    async def await_packet(self, has_one: Callable[[], object], partners: Collection[PeerID]) -> bool:
        """Return False if the attempt has failed. It needs all of these peers."""
        with self._rounds.matchmaker.quorum.watching():
            while not self.has_failed(partners):
                if has_one():
                    return True
                await self.mailbox.changed.wait(self.membership.heartbeat_seconds)
        return False

    def has_failed(self, partners: Collection[PeerID] = ()) -> bool:
        if self._plan is None:
            return True
        statuses = {id_: entry.status for id_, entry in self._entries.items() if entry}
        for id_, status in (statuses | {self._roster.me.id: self.membership.status}).items():
            if status.place and status.place.failed >= self._plan.reports[id_].serial:
                return True
        return not all(self._is_with_us(id_, may_be_done=True) for id_ in partners if id_ != self._roster.me.id)

    async def average(self, tag: bytes, source: Source, work: Work, replicas: Collection[PeerID]) -> Outcome:
        """Among those of these peers that are left. Raise `AveragingError` if we get no result."""
        step = Step(
            weight=work.tally.samples,
            gather=encode(work),
            tag=(self._plan.name if self._plan else b"") + tag,
            awaited=lambda: [id_ for id_ in replicas if self._is_with_us(id_, may_be_done=False)],
            is_wanted=lambda: not self.has_failed(),
            allow_retries=False,
        )
        return await self._average(step, source, Activity.AVERAGING)

    def _is_with_us(self, id_: PeerID, *, may_be_done: bool) -> bool:
        """One whose link was reset has a new entry, and may have lost packets."""
        entry = self._entries.get(id_)
        if entry is None or self._roster.members.get(id_) is not entry or not self._is_moving(entry):
            return False
        is_done = (
            self._plan is not None and entry.status.place is not None and entry.status.place.done == self._plan.name
        )
        return self._reports_since(id_) <= (may_be_done and is_done)

    def _reports_since(self, id_: PeerID) -> int:
        place = self._roster.members[id_].status.place
        return place.serial - self._plan.reports[id_].serial if place and self._plan else 0

    async def _average(self, step: Step, source: Source, activity: Activity) -> Outcome:
        """It waits for as long as anyone is on the way. Those who have all come may yet be unable to meet."""
        roster, on_the_way_at = self._roster, -math.inf

        def may_time_out() -> bool:
            nonlocal on_the_way_at
            if any(roster.members[id_].status.activity is not activity for id_ in (step.awaited or tuple)()):
                on_the_way_at = self.now()
            return self.now() - on_the_way_at >= self.config.matchmaking_time

        step.may_time_out, step.is_informed = may_time_out, lambda: not roster.is_in_doubt
        self.membership.publish(activity=activity)
        with contextlib.ExitStack() as stack:
            stack.callback(functools.partial(self.membership.publish, activity=Activity.TRAINING))
            stack.enter_context(self.mailbox.changed.listening(step.changed.notify))
            return await self._rounds.average(step, source)
