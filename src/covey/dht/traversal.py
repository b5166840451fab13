"""Runs many lookups at once, so that each node gets one request for all the keys that concern it."""

import asyncio
import collections
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from covey.dht.local_records import Approved
from covey.dht.lookup import Lookup
from covey.dht.protocol import FIND, MAX_NEIGHBOURS, DHTProtocol, Find, Found
from covey.dht.routing import ID_BYTES, Contact
from covey.utils.concurrency.tasks import Tasks


class Effort(NamedTuple):
    """For one search, in place of the node's settings: how many nodes to close in on, and to ask at a time."""

    width: int | None = None
    parallelism: int | None = None


USUAL_EFFORT = Effort()


class Traversal:
    """The lookups for up to one batch of keys."""

    def __init__(
        self,
        protocol: DHTProtocol,
        targets: Iterable[int],
        *,
        width: int,
        parallelism: int,
        with_records: bool = False,
        sufficient: float = math.inf,
    ) -> None:
        self.contacts: dict[int, Contact] = dict(protocol.table.contacts)
        self.lookups = {
            target: Lookup(target, self.contacts, width=width, parallelism=parallelism, sufficient=sufficient)
            for target in targets
        }
        self._protocol, self._with_records = protocol, with_records
        self._neighbours = min(2 * width, MAX_NEIGHBOURS)  # Twice what we need, since some may be dead.
        self._advanced = dict(self.lookups)
        self._approved = collections.defaultdict[int, Approved](set)
        self._wake = asyncio.Event()

    async def run(self, tasks: Tasks) -> None:
        """Search until every lookup is done. Requests still out then go on under `tasks`, to unmask dead nodes."""
        unfinished = set(self.lookups)
        while True:
            requests: dict[int, list[Lookup]] = {}
            advanced, self._advanced = self._advanced, {}
            for target, lookup in advanced.items():
                if target not in unfinished:
                    continue
                if lookup.done:
                    unfinished.discard(target)
                    continue
                for node in lookup.take_queries():
                    requests.setdefault(node, []).append(lookup)
            if not unfinished:
                return
            for node, lookups in requests.items():
                # A callback, because a task that is cancelled before it starts runs none of its code.
                tasks.spawn(self._query(node, lookups)).add_done_callback(
                    functools.partial(self._record, node, lookups)
                )
            self._wake.clear()
            await self._wake.wait()

    async def _query(self, node: int, lookups: list[Lookup]) -> Found | None:
        if self.contacts[node] in self._protocol.backoff:
            return None
        keys = [lookup.target.to_bytes(ID_BYTES) for lookup in lookups]
        return await self._protocol.ask(self.contacts[node], FIND, Find(keys, self._neighbours, self._with_records))

    def _record(self, node: int, lookups: list[Lookup], query: asyncio.Task[Found | None]) -> None:
        found = None if query.cancelled() or query.exception() else query.result()
        self._wake.set()
        self._advanced.update((lookup.target, lookup) for lookup in lookups)
        if found is None or not found.answers:
            for lookup in lookups:
                lookup.on_failure(node)
            return
        ids = [contact.node_id for contact in found.contacts]
        usable = [
            node_id != self._protocol.node_id and contact not in self._protocol.backoff
            for node_id, contact in zip(ids, found.contacts, strict=True)
        ]
        for node_id, contact, is_usable in zip(ids, found.contacts, usable, strict=True):
            if is_usable:
                self.contacts.setdefault(node_id, contact)
        for lookup, (records, indices) in zip(lookups, found.answers, strict=False):
            if records:  # Checked at once, so that a forgery can neither end the search nor win the merge.
                records = self._protocol.filter_reply(lookup.target, records, self._approved[lookup.target])
            lookup.on_answer(node, records, [ids[index] for index in indices if usable[index]])
        for lookup in lookups[len(found.answers) :]:
            lookup.on_deferral(node)
