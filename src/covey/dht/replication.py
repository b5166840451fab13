"""Keeps each record on the nodes nearest to its key, while nodes come and go."""

import asyncio
import contextlib
import math
from collections.abc import Iterable, Iterator

from covey.dht.protocol import BATCH_KEYS, FIND, PING, DHTProtocol
from covey.dht.storage import Record, Verdict
from covey.net import Host
from covey.utils.concurrency.tasks import Tasks

_TICK_SECONDS = 1.0
_CALM_SILENCE = 3.0
_ALERT_SILENCE = 1.5
_ALERT_SECONDS = 15.0
_PRUNE_SECONDS = 30.0
_LEAVING_SECONDS = 0.5
_PARALLEL_TRANSFERS = 4
_MAX_RETRY_SECONDS = 60.0

Group = frozenset[int]


class Replication:
    """A key's *group* is the nodes nearest to it. Its members watch each other, and offer its records to new members.

    A node that is outside a group hears of no writes, so it passes on only what it has just been given.
    """

    def __init__(self, host: Host, protocol: DHTProtocol, tasks: Tasks, num_replicas: int) -> None:
        self._host, self._protocol, self._tasks, self._num_replicas = host, protocol, tasks, num_replicas
        self._table, self._own_id = protocol.table, protocol.node_id
        self._now = asyncio.get_running_loop().time
        self._groups: dict[int, Group] = {}  # For the keys whose group we are in.
        self._distinct: dict[Group, Group] = {}  # Many keys share one.
        self._unplaced: set[int] = set()  # Keys that the rest of their group may lack.
        self._known: set[int] = set()  # The routing table, as of the last review.
        self._owed: dict[int, set[int]] = {}  # For each node, the keys that we have yet to offer it.
        self._slots = asyncio.Semaphore(_PARALLEL_TRANSFERS)
        self._probed_at: dict[int, float] = {}
        self._alert_until = -math.inf
        self._repaired: dict[Group, int] = {}  # A key of each group that has lately changed.
        self._upkeep: asyncio.Task[None] | None = None
        self._is_leaving = False
        protocol.local.on_stored = self._note

    def start(self) -> None:
        """Call it after joining, since half a routing table would give the wrong groups."""
        self._upkeep = self._tasks.spawn(self._keep_up())

    async def leave(self) -> None:
        """Give our records to those who take our place, as far as a moment allows."""
        if self._upkeep is None or self._is_leaving:
            return
        self._upkeep.cancel()
        self._is_leaving = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                await self._review_all()
                while self._owed or self._has_table_changed():
                    await (self._review_all() if self._has_table_changed() else self._protocol.changed.wait())

    def _note(self, key: int, is_copy: bool) -> None:
        if not self._groups and not self._unplaced:
            self._protocol.changed.notify()
        if is_copy:  # Its sender may have been the last holder.
            self._unplaced.add(key)
            if self._own_id not in self._group_of(key):  # Then the sender knows of deaths that we have missed.
                self._raise_alert()
        elif key not in self._groups:
            if self._own_id in (group := self._group_of(key)):
                self._enter(key, group)
            else:  # The writer may have missed a node, or we a death.
                self._unplaced.add(key)

    async def _keep_up(self) -> None:
        changed, ticked_at, pruned_at = self._protocol.changed, self._now(), self._now()
        while True:
            await changed.until(lambda: self._groups or self._unplaced or self._repaired or self._has_table_changed())
            if await changed.until(self._has_table_changed, ticked_at + _TICK_SECONDS - self._now()):
                started = self._now()
                await self._review_all()
                await asyncio.sleep(self._now() - started)  # With many records, reviews must not take all our time.
            if self._now() >= pruned_at + _PRUNE_SECONDS:
                pruned_at = self._now()
                self._prune()
            if self._now() >= ticked_at + _TICK_SECONDS:
                ticked_at = self._now()
                await self._review(list(self._unplaced))
                self._probe()

    def _has_table_changed(self) -> bool:
        return bool(self._protocol.arrivals) or self._table.contacts.keys() != self._known

    def _group_of(self, key: int) -> Group:
        nodes = self._table.nearest(key, self._num_replicas)
        if not self._is_leaving and self._host.holds_records:
            nodes = sorted([*nodes, self._own_id], key=key.__xor__)
        return frozenset(nodes[: self._num_replicas])

    def _enter(self, key: int, group: Group) -> None:
        self._groups[key] = self._distinct.setdefault(group, group)

    def _partners(self) -> set[int]:
        return {node for group in self._distinct for node in group if node != self._own_id}

    def _raise_alert(self) -> None:
        self._alert_until = self._now() + _ALERT_SECONDS

    def _prune(self) -> None:
        held = self._protocol.storage.keys(self._now())
        self._groups = {key: self._groups[key] for key in held if key in self._groups}
        self._distinct = {group: group for group in self._groups.values()}
        self._repaired = {group: key for group, key in self._repaired.items() if self._group_of(key) == group}

    async def _review_all(self) -> None:
        known, self._known = self._known, set(self._table.contacts)
        if (known - self._known) & self._partners():
            self._raise_alert()
        if arrivals := self._protocol.arrivals:  # One that has restarted is in its groups still, with nothing.
            self._protocol.arrivals = set()
            rest = {group: group - arrivals for group in set(self._groups.values())}
            self._groups = {key: rest[group] for key, group in self._groups.items()}
        await self._review(self._protocol.storage.keys(self._now()))
        self._prune()

    async def _review(self, keys: list[int]) -> None:
        """Find out who is new in these keys' groups."""
        for count, key in enumerate(keys):
            if count % BATCH_KEYS == BATCH_KEYS - 1:
                await asyncio.sleep(0)
            before, group = self._groups.pop(key, None), self._group_of(key)
            if key in self._unplaced:
                self._unplaced.remove(key)
                before = frozenset()
            if self._own_id in group or (self._is_leaving and before is not None):
                self._enter(key, group)
            elif before is None:
                continue
            for node in sorted(group.difference(before or (), [self._own_id])):
                if node not in self._owed:
                    self._owed[node] = set()
                    self._tasks.spawn(self._supply(node))
                self._owed[node].add(key)
                self._repaired[group] = key

    def _silence(self, node: int) -> float:
        link = self._host.link_to(self._table.contacts[node].peer_id)
        return self._now() - link.last_used if link else math.inf

    def _probe(self) -> None:
        """Ask after one silent partner. Departures come in runs, so after one, ask after all, and their successors."""
        now, nodes = self._now(), self._partners()
        if is_alert := now < self._alert_until:
            for key in self._repaired.values():
                nodes.update(self._table.nearest(key, 3 * self._num_replicas))
        else:
            self._repaired.clear()
        self._probed_at = {node: self._probed_at.get(node, -math.inf) for node in nodes if node in self._table.contacts}
        silences = {node: min(self._silence(node), now - at) for node, at in self._probed_at.items()}
        due = [node for node, silence in silences.items() if silence >= (_ALERT_SILENCE if is_alert else _CALM_SILENCE)]
        due.sort(key=lambda node: (self._silence(node) < math.inf, -silences[node]))  # A closed link is the best hint.
        for node in due if is_alert else due[:1]:
            self._probed_at[node] = now
            self._protocol.probe(self._table.contacts[node])

    async def _supply(self, node: int) -> None:
        """Offer a node what we owe it, until that is nothing or the node has gone."""
        owed, pause = self._owed[node], 0.0
        try:
            while owed and (contact := self._table.contacts.get(node)):
                # The dead must not hold the slots for which the living wait.
                if self._silence(node) > _TICK_SECONDS and await self._protocol.ask(contact, FIND, PING) is None:
                    continue
                keys = sorted(owed)
                owed.clear()
                self._host.rng.shuffle(keys)  # The other holders offer the same, and so each sends a different part.
                if not await self._offer(node, keys):
                    owed.update(keys)
                    # It is busy if it still answers a ping, and otherwise leaves the table.
                    if node in self._table.contacts and await self._protocol.ask(contact, FIND, PING) is not None:
                        await asyncio.sleep(pause := min(2 * pause + _TICK_SECONDS, _MAX_RETRY_SECONDS))
        finally:
            self._unplaced.update(self._owed.pop(node))  # If it has gone, the next in line needs them.
            self._protocol.changed.notify()

    async def _offer(self, node: int, keys: list[int]) -> bool:
        """Return False if it is worth another try."""
        for batch in self._protocol.batches(self._records(keys)):
            async with self._slots:
                contact = self._table.contacts.get(node)
                verdicts = await self._protocol.copy_to(contact, batch) if contact else None
            if verdicts is None:
                return False
            if set(verdicts) == {Verdict.FULL}:
                break
        return True

    def _records(self, keys: Iterable[int]) -> Iterator[tuple[int, Record]]:
        for key in keys:
            # The latest first, since only that may be able to displace a plain value.
            for record in sorted(self._protocol.storage.get(key, self._now()), key=lambda record: -record.version):
                yield key, record
