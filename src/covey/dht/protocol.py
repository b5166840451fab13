"""The DHT's calls, from both ends, and what each exchange teaches us about the other node."""

import asyncio
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, TypeVar

import msgspec

from covey.dht.backoff import Backoff
from covey.dht.local_records import Approved, LocalRecords
from covey.dht.routing import ID_BYTES, Contact, RoutingTable, node_id_of
from covey.dht.storage import Record, Verdict, Version
from covey.errors import IdentityInUseError, NotRunningError, PeerError, RemoteError, UnreachableError
from covey.net import Host, Method, PeerID
from covey.net.address import heard_from
from covey.net.frames import Amount, Count, Message
from covey.net.links.link import Link
from covey.utils.concurrency.tasks import Signal, Tasks

logger = logging.getLogger(__name__)

Request = TypeVar("Request")
Response = TypeVar("Response")

BATCH_KEYS = 512
MAX_NEIGHBOURS = 256
_BATCH_BYTES = 1 << 20
_MAX_BATCH_RECORDS = 4096  # More than `_BATCH_BYTES` can hold.
_MAX_CONTACTS = 1 << 14
_MAX_TIMEOUTS_WHILE_TALKING = 20

Key = Annotated[bytes, msgspec.Meta(min_length=ID_BYTES, max_length=ID_BYTES)]
Neighbours = Annotated[list[Count], msgspec.Meta(max_length=MAX_NEIGHBOURS)]


class Find(Message):
    keys: Annotated[list[Key], msgspec.Meta(max_length=BATCH_KEYS)]
    neighbours: Annotated[int, msgspec.Meta(ge=0, le=MAX_NEIGHBOURS)]
    with_records: bool


class Found(Message):
    """For as many of the keys as fit: their records, and their nearest nodes as indices into `contacts`."""

    contacts: Annotated[list[Contact], msgspec.Meta(max_length=_MAX_CONTACTS)]
    answers: Annotated[list[tuple[list[Record], Neighbours]], msgspec.Meta(max_length=BATCH_KEYS)]

    def __post_init__(self) -> None:
        if max((max(indices) for _, indices in self.answers if indices), default=-1) >= len(self.contacts):
            raise ValueError("a neighbour is missing from the contacts")


class Store(Message):
    records: Annotated[list[tuple[Key, Record]], msgspec.Meta(max_length=_MAX_BATCH_RECORDS)]
    to_cache: bool
    wanted_at: Amount | None = None  # Marks copies that follow an offer, and repeats `Wanted.at`.


class Offer(Message):
    """The key, subkey and version of records that the callee should hold."""

    entries: Annotated[list[tuple[Key, bytes | None, Version]], msgspec.Meta(max_length=_MAX_BATCH_RECORDS)]


class Wanted(Message):
    """Which entries to send. Their lives count from `at`, on the callee's clock, so no delay can lengthen them."""

    entries: Annotated[list[bool], msgspec.Meta(max_length=_MAX_BATCH_RECORDS)]
    at: Amount


FIND = Method("covey.dht.find", Find, Found, is_open=True)
STORE = Method("covey.dht.store", Store, list[Verdict])
OFFER = Method("covey.dht.offer", Offer, Wanted)
PING = Find([], 0, False)


class DHTProtocol:
    """One node's tables, served to others and kept up by every call in either direction."""

    def __init__(
        self,
        host: Host,
        tasks: Tasks,
        backoff: Backoff,
        *,
        bucket_size: int,
        wait_timeout: float,
        parallel_rpc: int,
        cache_size: int | None,
    ) -> None:
        self.node_id = node_id_of(host.peer_id.to_bytes())
        self.table = RoutingTable(self.node_id, bucket_size)
        self.local = LocalRecords(host.identity, host.limits, cache_size)
        self.storage, self.cache = self.local.storage, self.local.cache
        self.backoff = backoff
        self.twin: IdentityInUseError | None = None  # Set when a node says that our identity is taken.
        self.reunited = False  # Set when a node that we had given up on answers.
        self.arrivals: set[int] = set()  # Nodes that are new or have restarted, until replication takes note.
        self.changed = Signal()  # There may be work for replication.
        self.on_arrival: Callable[[Contact], None] = lambda contact: None
        self._host, self._tasks, self._wait_timeout = host, tasks, wait_timeout
        self._rpc_slots = asyncio.Semaphore(parallel_rpc)
        self._processes: dict[int, bytes] = {}
        self._probing: set[int] = set()
        self._batch_bytes = min(_BATCH_BYTES, host.limits.message_bytes // 2)
        self._now = asyncio.get_running_loop().time
        if host.holds_records:
            host.serve(FIND, self._serve_find)
            host.serve(STORE, self._serve_store)
            host.serve(OFFER, self._serve_offer)

    def stop_serving(self) -> None:
        for method in (FIND, STORE, OFFER):
            self._host.stop_serving(method)

    def local_records(self, key: int) -> list[Record]:
        return self.local.get(key, self._now())

    def filter_reply(self, key: int, reply: list[Record], approved: Approved) -> list[Record]:
        return self.local.filter_reply(key, reply, self._now(), approved)

    async def ask(self, contact: Contact, method: Method[Request, Response], request: Request) -> Response | None:
        """Call a node, or return None and back off from it if it does not answer."""
        async with self._rpc_slots:
            try:
                link = self._host.link_to(contact.peer_id)
                if link is None:
                    if not contact.addresses:
                        raise UnreachableError("it has only addresses on another machine's loopback")
                    async with asyncio.timeout(self._wait_timeout):
                        link = await self._host.connect(contact.peer_id, contact.addresses)
                if link.only_follows:
                    raise UnreachableError("it is admitted only to follow, and so is no node of the DHT")
                response = await self._call_unless_silent(link, method, request)
            except (PeerError, TimeoutError, NotRunningError) as error:
                logger.debug("DHT node %s failed: %r", contact.peer_id, error)
                if isinstance(error, IdentityInUseError):
                    self.twin = error
                is_busy = isinstance(error, RemoteError) and request is not PING
                has_moved = self.table.contacts.get(contact.node_id, contact) != contact
                if not is_busy and not has_moved:
                    self._forget(contact)
                    self.backoff.failed(contact, self._now())
                return None
        self.saw(link)
        if isinstance(response, Found) and not link.route.is_local:
            response.contacts = list(map(_without_local_addresses, response.contacts))
        return response

    async def store_at(
        self, contact: Contact, records: Sequence[tuple[int, Record]], *, to_cache: bool
    ) -> list[Verdict]:
        """Send records to one node. The verdicts stop short if it fails."""
        verdicts: list[Verdict] = []
        for batch in self.batches(records):
            answer = await self.ask(contact, STORE, Store(_packed(batch), to_cache))
            if answer is None or len(answer) != len(batch):
                break
            verdicts += answer
        return verdicts

    async def copy_to(self, contact: Contact, batch: Sequence[tuple[int, Record]]) -> list[Verdict] | None:
        """Offer one batch of our storage to a node, and send what it lacks. Return None if it fails."""
        offer = Offer([(key, record.subkey, record.version) for key, record in _packed(batch)])
        if (wanted := await self.ask(contact, OFFER, offer)) is None:
            return None
        now = self._now()
        copies = [
            (key, held)
            for key, record in itertools.compress(batch, wanted.entries)
            if (held := self.storage.entry(key, record.subkey, now))
        ]
        verdicts: list[Verdict] = []
        for part in self.batches(copies):  # They may have been rewritten, and grown.
            if (answer := await self.ask(contact, STORE, Store(_packed(part), False, wanted.at))) is None:
                return None
            verdicts += answer
        return verdicts

    def batches(self, records: Iterable[tuple[int, Record]]) -> Iterator[list[tuple[int, Record]]]:
        """Split records into what one message should hold."""
        batch: list[tuple[int, Record]] = []
        nbytes = 0
        for key, record in records:
            if batch and nbytes + record.nbytes > self._batch_bytes:
                yield batch
                batch, nbytes = [], 0
            batch.append((key, record))
            nbytes += record.nbytes
        if batch:
            yield batch

    def saw(self, link: Link) -> None:
        """Note that the node behind `link` is alive."""
        contact = Contact(link.peer_id.to_bytes(), link.addresses)
        if not link.addresses or link.only_follows or link.peer_id == self._host.peer_id:
            self._forget(contact)  # It may have become a client.
            return
        self.reunited |= self.backoff.answered(contact.node_id)
        if quietest := self.table.add(contact):
            if not self._host.link_to(quietest.peer_id):  # An open link is proof enough, and probes breed probes.
                self.probe(quietest)
        elif contact.node_id in self.table.contacts and self._processes.get(contact.node_id) != link.process:
            self._processes[contact.node_id] = link.process
            self.arrivals.add(contact.node_id)
            self.changed.notify()
            self.on_arrival(contact)

    def probe(self, contact: Contact) -> None:
        """Find out in the background whether a node is alive."""
        if contact.node_id not in self._probing:
            self._probing.add(contact.node_id)
            task = self._tasks.spawn(self.ask(contact, FIND, PING))
            task.add_done_callback(lambda _: self._probing.discard(contact.node_id))

    async def _call_unless_silent(self, link: Link, method: Method[Request, Response], request: Request) -> Response:
        """Give up after `wait_timeout` of silence, but not while a long message is on its way."""
        loop, patience = asyncio.get_running_loop(), self._wait_timeout + 2 * link.liveness.round_trip
        rounds = itertools.count(1)
        timer: asyncio.TimerHandle

        def check(heard_before: float) -> None:
            nonlocal timer
            if link.last_used > heard_before and next(rounds) < _MAX_TIMEOUTS_WHILE_TALKING:
                timer = loop.call_later(patience, check, link.last_used)
            else:
                deadline.reschedule(loop.time())

        timer = loop.call_later(patience, check, link.last_used)
        try:
            async with asyncio.timeout(None) as deadline:
                return await link.call(method, request)
        finally:
            timer.cancel()

    def _forget(self, contact: Contact) -> None:
        is_known = contact.node_id in self.table.contacts
        self.table.remove(contact.node_id)
        self._processes.pop(contact.node_id, None)
        if is_known:
            self.changed.notify()

    def _saw_caller(self, caller: PeerID) -> None:
        link = self._host.link_to(caller)
        if link is None:
            raise UnreachableError("the caller has gone")
        self.saw(link)

    async def _serve_find(self, request: Find, caller: PeerID) -> Found:
        self._saw_caller(caller)
        indices: dict[int, int] = {}
        answers: list[tuple[list[Record], list[int]]] = []
        nbytes = 0
        for key in map(int.from_bytes, request.keys):
            records = self.local_records(key) if request.with_records else []
            nbytes += sum(record.nbytes for record in records)
            if answers and nbytes > self._batch_bytes:
                break
            nearest = self.table.nearest(key, request.neighbours)
            answers.append((records, [indices.setdefault(node, len(indices)) for node in nearest]))
        return Found([self.table.contacts[node] for node in indices], answers)

    async def _serve_store(self, request: Store, caller: PeerID) -> list[Verdict]:
        self._saw_caller(caller)
        store, now = self.cache if request.to_cache else self.storage, self._now()
        delay = 0.0 if request.wanted_at is None else max(now - request.wanted_at, 0.0)
        is_copy = request.wanted_at is not None
        return [
            self.local.put(store, int.from_bytes(key), record.aged(delay), now, caller, is_copy=is_copy)
            for key, record in request.records
        ]

    async def _serve_offer(self, request: Offer, caller: PeerID) -> Wanted:
        self._saw_caller(caller)
        now, wanted = self._now(), []
        for key, subkey, version in request.entries:
            held = self.storage.entry(int.from_bytes(key), subkey, now)
            wanted.append(held is None or held.version < version)
        return Wanted(wanted, now)


@functools.lru_cache(maxsize=1 << 14)
def _without_local_addresses(contact: Contact) -> Contact:
    return Contact(contact.peer, heard_from(False, contact.addresses))


def _packed(records: Iterable[tuple[int, Record]]) -> list[tuple[bytes, Record]]:
    return [(key.to_bytes(ID_BYTES), record) for key, record in records]
