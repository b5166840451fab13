"""How a peer tells monitors about itself.

Monitors ask, so a run that nobody watches sends nothing. Nobody can dial a client, so another peer passes the question
on. The answer is signed, with the monitor's nonce, so that this peer can neither change nor repeat it.
"""

import asyncio
import heapq
import logging
import math
from collections.abc import Callable
from typing import Annotated, Literal, Self

import msgspec

from covey.averaging.membership.member import Member
from covey.errors import ProtocolError, UnreachableError
from covey.net import Host, Method, PeerID
from covey.net.frames import Amount, Count, Message, Token, decode, encode
from covey.run.audience import Followers, QueueStatus
from covey.run.membership import Membership
from covey.run.metrics import MAX_ENTRIES, LogEntry, MetricsLog
from covey.run.progress import Progress
from covey.run.saves import MOST_RESTORABLE, Save, machine_name
from covey.run.version import Version
from covey.run.vitals import MAX_LABEL_LENGTH, Label, Recent
from covey.utils.concurrency.tasks import Signal

logger = logging.getLogger(__name__)

_PURPOSE = b"covey.status"  # The same key signs other things.
_SAVER_SECONDS, _MISSING_SECONDS, _MOST_NAMED = 15.0, 600.0, 16


class StatusRequest(Message):
    """`saves` says that the asker saves checkpoints, and has yet to get the final one.

    `holds` asks the peer to keep its final state even if the asker goes away, until somebody asks with False.
    """

    about: Member
    nonce: Token
    after: Count | None
    saves: bool
    holds: bool | None = None


class StatusReport(msgspec.Struct, array_like=True):
    name: Label | None
    progress: Progress
    fingerprint: Token
    reachability: Literal["direct", "relayed", "client"]
    recent: Recent
    bytes_sent: Count
    bytes_received: Count
    target_batch_size: Count | None
    inner_steps: Count | None
    max_epochs: Count | None
    entries: Annotated[list[LogEntry], msgspec.Meta(max_length=MAX_ENTRIES)]
    clients: list[Member]
    farewells: list[Label]  # Of those who have lately left in good order.
    has_concluded: bool = False  # Its state is final, and it has stopped waiting for a better one.
    machine: Label | None = None  # Only if it has no name.
    heard: Count = 0  # The other peers of which it knows.
    saves: Annotated[list[Save], msgspec.Meta(max_length=2)] = []  # Its last checkpoint, and its last export.
    restorable: Annotated[list[tuple[Count, Count]], msgspec.Meta(max_length=MOST_RESTORABLE)] = []
    followers: Followers | None = None
    queue: QueueStatus | None = None
    # For some members, the share of the recent time in which the way to them could not keep up.
    congested: Annotated[dict[Label, Amount], msgspec.Meta(max_length=_MOST_NAMED)] = {}
    missing: Annotated[dict[Label, Label], msgspec.Meta(max_length=_MOST_NAMED)] = {}  # Who fell silent, and its host.

    @classmethod
    def by_hearsay(cls, progress: Progress) -> Self:
        """Of a peer that does not answer."""
        return cls(None, progress, b"", "direct", Recent(), 0, 0, None, None, progress.max_epochs, [], [], [])


class Signed(Message):
    report: bytes
    signature: Token


def method_of(run_id: str, member: Member) -> Method[StatusRequest, Signed]:
    return Method(f"{run_id}/status/{member.index}", StatusRequest, Signed)


def sign(host: Host, run_id: str, request: StatusRequest, report: bytes) -> Signed:
    return Signed(report, host.identity.sign(_message(run_id, request, report)))


async def request_status(host: Host, run_id: str, request: StatusRequest, via: Member) -> StatusReport:
    signed = await (await via.connect(host)).call(method_of(run_id, via), request)
    if not request.about.contact.peer_id.has_signed(_message(run_id, request, signed.report), signed.signature):
        raise ProtocolError("the signature is not its own")
    report: StatusReport = decode(signed.report, StatusReport)
    return report


def _message(run_id: str, request: StatusRequest, report: bytes) -> bytes:
    return _PURPOSE + encode([run_id, request.about.index, request.nonce, report])


class TelemetryServer:
    """One peer's end of `request_status`."""

    def __init__(
        self,
        host: Host,
        membership: Membership,
        log: MetricsLog,
        fingerprint: Callable[[], bytes],
    ) -> None:
        self._host, self._membership, self._log = host, membership, log
        self._roster, self._config = roster, config = membership.roster, membership.config
        self._fingerprint = fingerprint
        self._now, self._asked = asyncio.get_running_loop().time, Signal()
        self._savers: dict[PeerID, float] = {}  # Until when each is awaited.
        self._held_at: float | None = None
        self._saves: dict[bool, tuple[Save, float]] = {}
        self.restorable: list[tuple[int, int]] = []  # The generations and epochs to which it could roll the run back.
        self.report_followers: Callable[[], Followers | None] = lambda: None
        self.report_queue: Callable[[], QueueStatus | None] = lambda: None
        self._concluded: Version | None = None
        host.serve(method_of(config.run_id, roster.me), self._answer)

    async def aclose(self) -> None:
        self._host.stop_serving(method_of(self._config.run_id, self._roster.me))

    def note_save(self, save: Save) -> None:
        """On any thread."""
        self._saves[save.is_export] = save, self._now()

    async def await_savers(self) -> None:
        """At the run's end: stay while a live monitor lacks the final state, or `covey stop` has yet to save it."""
        started, timeout, self._concluded = self._now(), self._config.load_state_timeout, self._roster.status.version
        if self._held_at is not None:
            logger.info("Waiting for `covey stop` to save the final state. If it has failed, run it again")
        while True:
            saved_by = min(max(self._savers.values(), default=-math.inf), started + timeout)
            held_until = -math.inf if self._held_at is None else max(self._held_at, started) + timeout
            if (patience := max(saved_by, held_until) - self._now()) <= 0:
                break
            await self._asked.wait(patience)
        if self._held_at is not None:
            logger.warning("`covey stop` has not saved the final state within %.0f s", timeout)
            self._held_at = None

    async def _answer(self, request: StatusRequest, caller: PeerID) -> Signed:
        roster, run_id = self._roster, self._config.run_id
        if request.about.id != roster.me.id:
            if not (entry := roster.members.get(request.about.id)) or not entry.member.is_client:
                raise UnreachableError("it is not a client of this run")
            return await entry.watch.link.call(method_of(run_id, entry.member), request)
        self._savers = {id_: until for id_, until in self._savers.items() if until > self._now() and id_ != caller}
        if request.saves:
            self._savers[caller] = self._now() + _SAVER_SECONDS
        if request.holds is not None:
            self._held_at = self._now() if request.holds else None
        self._asked.notify()
        return sign(self._host, run_id, request, encode(self._report(request.after)))

    def _congested(self, seconds: float) -> dict[str, float]:
        shares, since = dict[str, float](), self._now() - seconds
        for id_, entry in self._roster.members.items():
            if link := self._host.link_to(entry.member.contact.peer_id):
                shares[str(id_)] = link.data_connections.congestion.seconds_since(since) / max(seconds, 1.0)
        return {id_: shares[id_] for id_ in heapq.nlargest(_MOST_NAMED, shares, shares.__getitem__) if shares[id_]}

    def _report(self, after: int | None) -> StatusReport:
        host, roster, config = self._host, self._roster, self._membership.config
        return StatusReport(
            name=config.peer_name,
            machine=None if config.peer_name else machine_name(),
            progress=msgspec.structs.replace(roster.status, partitions=()),
            fingerprint=self._fingerprint(),
            reachability="client" if roster.me.is_client else "direct" if host.is_dialable else "relayed",
            recent=(recent := self._log.vitals.report()),
            congested=self._congested(recent.spent.total + recent.epoch_age),
            missing={
                str(id_): address[:MAX_LABEL_LENGTH]
                for id_, (since, address) in list(roster.missing.items())[-_MOST_NAMED:]
                if self._now() < since + _MISSING_SECONDS
            },
            bytes_sent=host.bytes_sent,
            bytes_received=host.bytes_received,
            target_batch_size=config.target_batch_size,
            inner_steps=config.mode.inner_steps,
            max_epochs=config.max_epochs,
            entries=self._log.read(after),
            clients=[entry.member for entry in roster.members.values() if entry.member.is_client],
            farewells=[str(id_) for id_ in roster.farewells],
            has_concluded=roster.status.version == self._concluded,
            heard=roster.estimated_size or len(roster.members),
            saves=[msgspec.structs.replace(save, age=self._now() - at) for save, at in list(self._saves.values())],
            restorable=sorted(set(self.restorable))[-MOST_RESTORABLE:],
            followers=self.report_followers(),
            queue=self.report_queue(),
        )
