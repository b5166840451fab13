"""Keeps a run's clients together when no peer that accepts connections trains with them.

Clients hear each other only through such a peer, a *hub*. Without one, a client stands in: it reserves relays, and is
called through them as a peer behind NAT is. Clients take turns by ID, so that one usually does, and it steps down when
a hub is back. To know whom they must not leave behind, all clients sign a register in the DHT.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterable

from covey.averaging.membership.directory import Directory, read_listings
from covey.averaging.membership.member import Member
from covey.averaging.membership.roster import Entry, Roster
from covey.dht import DHTNode
from covey.errors import NotRunningError
from covey.net import PeerID
from covey.net.nat.reservations import REVIEW_SECONDS
from covey.run.progress import Activity, Progress
from covey.utils.concurrency.tasks import Signal, Tasks

logger = logging.getLogger(__name__)

_RENEWAL_SECONDS = 5.0
_SEARCH_SECONDS = 0.5
_TURN_SECONDS = 2.0
_SILENCE_SECONDS = 20.0  # Enough for a live peer to find a restarted DHT again, and to renew its entry.
_QUIET_SECONDS = 3.0
_FAREWELL_SECONDS = 2.0


def _register_of(run_id: str) -> str:
    return f"{run_id}.clients"


async def count_clients(node: DHTNode, run_id: str) -> int:
    return sum(listing.priority is not None for listing, _ in await read_listings(node, _register_of(run_id)))


class RelayFallback:
    """`changed` fires when `me`, the `hubs` or the `obstacle` may have."""

    def __init__(self, node: DHTNode, roster: Roster[Progress], run_id: str) -> None:
        self.changed = Signal()
        self._node, self._host, self._roster, self._run_id = node, node.host, roster, run_id
        self._now = asyncio.get_running_loop().time
        self._register = Directory(node, _register_of(run_id), roster.me)
        self._clients: dict[PeerID, float] = {}  # The versions of their entries.
        self._present: set[PeerID] = set()
        self._unheard: dict[PeerID, float] = {}  # Peers to which we have no link, and their latest signs of life.
        self._idle: dict[PeerID, float] = {}  # Who has missed a window, and when.
        self._signed_at = -math.inf
        self._hub: PeerID | None = None  # Any one that trains.
        self._stranded_at: float | None = None  # Since when it has lacked a hub.
        self._is_standing_in = False
        self._shown: object = None
        self._resources, self._tasks = contextlib.ExitStack(), Tasks()

    async def start(self) -> None:
        """A client that is first in its run can be called when this returns."""
        await self._read_the_register()
        self._resources.enter_context(self._roster.changed.listening(self._on_news))
        self._review()
        if reservations := self._host.reservations:
            self._resources.enter_context(reservations.changed.listening(self._review))
            if self._wants_relays():
                await reservations.top_up(dials=False)
        await self._roster.relist()
        for work in (self._keep_reading, self._keep_relays, self._keep_reporting):
            self._tasks.spawn(work())

    async def aclose(self) -> None:
        self._resources.close()
        await self._tasks.aclose()
        with contextlib.suppress(TimeoutError, NotRunningError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await self._register.write(_SILENCE_SECONDS, priority=None)

    @property
    def me(self) -> Member:
        return self._roster.me

    def hubs(self) -> list[Member]:
        return [entry.member for entry in self._roster.members.values() if not entry.member.is_client]

    def note_absent(self, absent: Iterable[PeerID]) -> None:
        """These peers count again only once they have spoken."""
        self._idle = {id_: at for id_, at in self._idle.items() if id_ in self._present}
        self._idle |= dict.fromkeys(absent, self._now())
        self._review()

    def is_cut_off(self) -> bool:
        """A stand-in goes on as soon as one other has come to it."""
        is_joined = not self.me.is_client and any(map(self._is_training, self._roster.members.values()))
        return self._is_searching() and not is_joined and not self._roster.status.version.is_final

    def obstacle(self) -> str | None:
        """Why this client must not end an epoch alone, if there is a reason."""
        absent = [id_ for id_, absentee in self._roster.absentees.items() if absentee.is_alive]
        if not (count := len({*self._unheard, *absent})):
            return None
        if self._host.client_mode and not self._host.links:
            cause = "no bootstrap node or relay is left; start one again at an address of its initial_peers"
        elif self._is_standing_in and self.me.is_client:
            cause = "no peer relays for it; start `covey dht`, or a peer that accepts connections"
        else:
            cause = f"it gives up on those that show no sign of life for {_SILENCE_SECONDS:.0f} s"
        return f"this client cannot reach {count} of the run's peers, and {cause}"

    def _is_in_the_swarm(self) -> bool:
        return bool(self._node.protocol.table) or not self._host.client_mode

    def _addresses(self) -> tuple[str, ...]:
        """A DHT that accepts connections has already seen to any relays that it needs."""
        host = self._host
        return host.addresses or tuple(map(str, host.reservations.addresses if host.reservations else ()))

    def _wants_relays(self) -> bool:
        return self._is_standing_in and self._host.client_mode

    def _is_training(self, entry: Entry[Progress]) -> bool:
        has_spoken = max(entry.met_at, entry.updated_at) > self._idle.get(entry.member.id, -math.inf)
        is_away = entry.status.activity in (Activity.DOWNLOADING, Activity.AWAY, Activity.PAUSED)
        return has_spoken and not (is_away or entry.status.is_auxiliary)

    def _is_training_hub(self, entry: Entry[Progress]) -> bool:
        return not entry.member.is_client and self._is_training(entry)

    def _on_news(self) -> None:
        """Nearly all news is of a batch, which must not cost a look at every member."""
        members = self._roster.members
        hub = members.get(self._hub) if self._hub and not self._is_standing_in else None
        if not (hub and self._is_training_hub(hub) and len(members) == len(self._present)):
            self._review()

    def _review(self) -> None:
        self._note_departures()
        roster, me, now = self._roster, self.me.id, self._now()
        hubs = {id_: entry.status for id_, entry in roster.members.items() if self._is_training_hub(entry)}
        self._hub = next(iter(hubs), None)
        if hubs:
            self._stranded_at, history = None, roster.status.version.history
            in_step = [id_ for id_, status in hubs.items() if status.version.history == history]
            # Of several clients that stand in, the one with the lowest ID stays.
            self._is_standing_in &= all(id_ in self._clients and me < id_ for id_ in in_step)
        else:
            self._stranded_at = now if self._stranded_at is None else self._stranded_at
            turn = sum(id_ < me for id_ in self._clients if id_ in self._unheard or id_ in self._present)
            self._is_standing_in |= now >= self._stranded_at + turn * _TURN_SECONDS
        roster.move(self._addresses() if self._is_standing_in else ())
        shown = self.me, self.hubs(), self.obstacle(), self._is_searching(), self.is_cut_off(), self._is_standing_in
        if shown != self._shown:
            self._shown = shown
            self.changed.notify()

    def _note_departures(self) -> None:
        """One that went without a farewell may be training on. One that took its leave says whom it left behind."""
        roster = self._roster
        for id_ in self._present - roster.members.keys():
            for other in roster.left_behind if id_ in roster.farewells else [id_]:
                self._unheard[other] = self._now()
        self._present = set(roster.members)
        strangers = [stranger.member.id for stranger in roster.recent_strangers()]
        for id_ in (self.me.id, *self._present, *strangers):
            self._unheard.pop(id_, None)

    async def _read_the_register(self) -> None:
        started = self._now()
        if started >= self._signed_at + _RENEWAL_SECONDS:
            self._signed_at = started
            await self._register.write(_SILENCE_SECONDS)
        listings = (await self._register.read())[: self._host.limits.members]
        if not self._is_in_the_swarm():  # Silence says nothing of the others while we are cut off ourselves.
            self._unheard, self._signed_at = dict.fromkeys(self._unheard, self._now()), -math.inf
            return
        for listing, version in listings:
            if listing.priority is None:
                self._unheard.pop(listing.member.id, None)
            elif version != self._clients.get(listing.member.id):
                self._unheard[listing.member.id] = self._now()
        self._clients = {listing.member.id: version for listing, version in listings}
        self._unheard = {id_: at for id_, at in self._unheard.items() if at > started - _SILENCE_SECONDS}

    def _is_searching(self) -> bool:
        return self._stranded_at is not None and self.obstacle() is not None

    async def _keep_reading(self) -> None:
        while True:
            if self._is_searching():
                await asyncio.sleep(_SEARCH_SECONDS)
            else:
                await self.changed.until(self._is_searching, _RENEWAL_SECONDS)
            if self._is_searching():
                self._roster.hurry()
            await self._read_the_register()
            self._review()

    async def _keep_relays(self) -> None:
        while reservations := self._host.reservations:
            await self.changed.until(self._wants_relays)
            await reservations.top_up(dials=True)
            await asyncio.sleep(REVIEW_SECONDS)

    async def _keep_reporting(self) -> None:
        while True:
            await self.changed.until(self.is_cut_off)
            if not await self.changed.until(lambda: not self.is_cut_off(), _QUIET_SECONDS):
                logger.warning("Waiting, so as not to train apart from run '%s': %s", self._run_id, self.obstacle())
                await self.changed.until(lambda: not self.is_cut_off())
                logger.info("This client waits no longer in run '%s'", self._run_id)
