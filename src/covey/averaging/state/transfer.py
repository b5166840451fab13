"""Snapshots from donors to a joiner, without torch.

Chunks are named by their hash. So several donors can serve one download even if their snapshots differ a
little, and what has arrived still counts when a donor dies and another's snapshot takes its place.
"""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import logging
import weakref
from collections.abc import Awaitable, Callable, Collection, Container, Sequence
from typing import Annotated, cast

import msgspec
import xxhash

from covey.averaging.membership.member import Member
from covey.errors import PeerError, ProtocolError, StateError
from covey.net import Host, Method, PeerID, Stream
from covey.net.frames import Count, Message, Token
from covey.utils.concurrency.runtime import prompt_gil
from covey.utils.concurrency.tasks import Signal, Tasks, shielded
from covey.utils.progress_bar import ProgressBar
from covey.utils.spool import Spool
from covey.utils.text import describe

logger = logging.getLogger(__name__)

MAX_DONORS = 4
_WORTH_MORE_DONORS_BYTES = 8 << 20
_AHEAD_SECONDS = 0.5
_LEAST_AHEAD_BYTES, _MOST_AHEAD_BYTES = 256 << 10, 16 << 20
_REQUEST_COST = 4096
_IDLE_JOINER_SECONDS = 600.0

Digest = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Bytes that no longer change: a header that explains them, and chunks of at most a few MiB."""

    header: bytes
    chunks: Sequence[memoryview]
    digests: Sequence[bytes]

    @classmethod
    def of(cls, header: bytes, chunks: Sequence[memoryview]) -> "Snapshot":
        return cls(header, chunks, [xxhash.xxh3_128_digest(chunk) for chunk in chunks])


class Query(Message):
    subject: Token


class Want(Message):
    digest: Digest


class Manifest(Message):
    header: bytes
    chunks: list[tuple[Digest, Count]]


class Nothing(Message):
    pass


class Data(Message):
    data: bytes


Provider = Callable[[bytes], Awaitable[Snapshot | None]]


def _method(prefix: str, donor: Member) -> Method[Query | Want, Manifest | Nothing | Data]:
    request, response = cast("type[Query]", Query | Want), cast("type[Data]", Manifest | Nothing | Data)
    return Method(f"{prefix}/state/{donor.index}", request, response, bulk=True)


class Donor:
    """Serves snapshots. Each is taken once, and lives as long as the stream that asked for it.

    Those that cost a copy take turns: that of the whole state, which has no subject, or with `always_copies` all.
    """

    def __init__(self, host: Host, prefix: str, me: Member, provider: Provider, *, always_copies: bool = False) -> None:
        self._always_copies = always_copies
        self._host, self._method, self._provider = host, _method(prefix, me), provider
        self._slots = asyncio.Semaphore(host.limits.state_downloads)
        self._joiners = weakref.WeakValueDictionary[PeerID, asyncio.Semaphore]()
        self._tasks = Tasks()
        host.serve_stream(self._method, self._serve)

    def close(self) -> None:
        self._host.stop_serving(self._method)
        self._tasks.cancel()

    async def _serve(self, stream: Stream[Query | Want, Manifest | Nothing | Data]) -> None:
        query = await stream.receive()
        if not isinstance(query, Query):
            raise ProtocolError("a download must start with a query")
        with contextlib.ExitStack() as turn:
            if self._always_copies or not query.subject:
                await self._take_turn(stream.peer_id, turn)
            taking = self._tasks.spawn(self._take(query.subject))
            try:
                snapshot = await shielded(taking)
            except asyncio.CancelledError:
                # The copying goes on, so it keeps its turn; or hanging up would be a way around the limit.
                taking.add_done_callback(functools.partial(_end_turn, turn.pop_all()))
                raise
            if isinstance(snapshot, Exception):
                raise snapshot
            if snapshot is None:
                await stream.send(Nothing())
                return
            chunks = dict(zip(snapshot.digests, snapshot.chunks, strict=True))
            await stream.send(Manifest(snapshot.header, [(digest, len(chunks[digest])) for digest in snapshot.digests]))
            with prompt_gil():
                while True:  # A timeout that had a name would tie the snapshot to the cancelled task, in a cycle.
                    async with asyncio.timeout(_IDLE_JOINER_SECONDS):
                        if (want := await anext(stream, None)) is None:
                            return
                        if not isinstance(want, Want) or want.digest not in chunks:
                            raise ProtocolError("the snapshot has no such chunk")
                        await stream.send(Data(bytes(chunks[want.digest])))

    async def _take_turn(self, joiner: PeerID, turn: contextlib.ExitStack) -> None:
        """Queue behind the joiner's own downloads first, so that one peer cannot take every slot."""
        for gate in (self._joiners.setdefault(joiner, asyncio.Semaphore()), self._slots):
            await gate.acquire()
            turn.callback(gate.release)

    async def _take(self, subject: bytes) -> Snapshot | Exception | None:
        try:
            return await self._provider(subject)
        except Exception as error:
            logger.warning("Could not give a peer our state: %s", describe(error))
            return error


def _end_turn(turn: contextlib.ExitStack, taking: object) -> None:
    turn.close()


class Download:
    """Fetches one snapshot. `donors` are tiers of equally good members, the best tier first.

    It goes to temporary files if it is large, or would be with as many others as it is `among`.
    """

    def __init__(
        self,
        host: Host,
        prefix: str,
        donors: Sequence[Sequence[Member]],
        *,
        subject: bytes = b"",
        stall_timeout: float | None = None,
        expected_bytes: int = 0,
        among: int = 1,
    ) -> None:
        self._nbytes, self._among = expected_bytes, among
        self._host, self._prefix, self._subject, self._stall_timeout = host, prefix, subject, stall_timeout
        self._untried = [(tier, donor) for tier, members in enumerate(donors) for donor in members]
        self._offers: dict[Member, Manifest | None] = {}  # The donors in use. None until they answer.
        self._tier = 0
        self._target: Manifest | None = None
        self._received: dict[bytes, memoryview] = {}
        self._missing: dict[bytes, int] = {}  # The target's chunks that we lack, with their sizes.
        self._unasked = collections.OrderedDict[bytes, None]()
        self._failures: list[str] = []
        self._bar, self._missing_bytes = ProgressBar("Downloading the state"), 0
        self._changed, self._spool = Signal(), Spool(0)

    async def run(self) -> Snapshot | None:
        """Return a whole, verified snapshot; or None if no donor offers one. Raise `StateError` if they all fail."""
        tasks = Tasks()
        try:
            with prompt_gil(), self._bar:
                while self._target is None or self._missing:
                    for donor in self._recruits():
                        self._offers[donor] = None
                        tasks.spawn(self._draw_on(donor))
                    if not self._offers:
                        if self._failures:
                            raise StateError("no peer delivered the state: " + "; ".join(self._failures))
                        return None
                    await self._changed.wait()
        finally:
            await tasks.aclose()
        digests = [digest for digest, _ in self._target.chunks]
        return Snapshot(self._target.header, [self._received[digest] for digest in digests], digests)

    def _recruits(self) -> list[Member]:
        """Each donor copies its state for us, so more than one is worth it only for a large state."""
        if not self._offers and self._untried:
            self._tier = self._untried[0][0]
        room = (MAX_DONORS if self._nbytes >= _WORTH_MORE_DONORS_BYTES else 1) - len(self._offers)
        recruits = [donor for tier, donor in self._untried[: max(room, 0)] if tier == self._tier]
        del self._untried[: len(recruits)]
        return recruits

    def _aim(self) -> None:
        """Keep the target while the live donors hold all that is missing; otherwise take one of theirs."""
        offers = [offer for offer in self._offers.values() if offer]
        available = {digest for offer in offers for digest, _ in offer.chunks}
        if offers and (self._target is None or not available.issuperset(self._missing)):
            self._target = offers[0]
            sizes = dict(self._target.chunks)
            self._nbytes = sum(sizes.values())
            self._spool = Spool(self._among * self._nbytes)
            self._received = {digest: data for digest, data in self._received.items() if digest in sizes}
            self._missing = {digest: size for digest, size in sizes.items() if digest not in self._received}
            self._unasked = collections.OrderedDict.fromkeys(self._missing)
            self._missing_bytes = sum(self._missing.values())
        self._changed.notify()

    async def _draw_on(self, donor: Member) -> None:
        try:
            link = await donor.connect(self._host)
            async with link.stream(_method(self._prefix, donor)) as stream:
                await stream.send(Query(self._subject))
                offer = await self._receive(stream)
                if isinstance(offer, Manifest):
                    if sum(size for _, size in offer.chunks) > self._host.limits.state_bytes:
                        raise ProtocolError("its state is larger than Limits.state_bytes")
                    self._offers[donor] = offer
                    self._aim()
                    await self._fetch(stream, dict(offer.chunks))
        except (PeerError, TimeoutError) as error:
            self._failures.append(f"peer {donor.id}: {error}" if str(error) else f"peer {donor.id} stalled")
            logger.warning("A download failed from %s", self._failures[-1])
        finally:
            del self._offers[donor]
            self._aim()

    async def _fetch(self, stream: Stream[Manifest | Nothing | Data, Query | Want], sizes: dict[bytes, int]) -> None:
        asked: dict[bytes, None] = {}
        asked_bytes = received_bytes = 0
        now = asyncio.get_running_loop().time
        started = now()
        while True:
            # Enough to keep the link full, but little that could be wasted when another donor is quicker.
            window = min(received_bytes * _AHEAD_SECONDS / max(now() - started, 1e-3), _MOST_AHEAD_BYTES)
            while (len(asked) < 2 or asked_bytes < max(window, _LEAST_AHEAD_BYTES)) and (
                digest := self._next(sizes, asked)
            ):
                asked[digest] = None
                asked_bytes += sizes[digest] + _REQUEST_COST
                await stream.send(Want(digest))
            if not asked:
                await self._changed.wait()
                if stream.link.error:
                    raise stream.link.error
                continue
            answer, digest = await self._receive(stream), next(iter(asked))
            if not isinstance(answer, Data) or xxhash.xxh3_128_digest(answer.data) != digest:
                raise ProtocolError("a chunk does not match its hash")
            if len(answer.data) != sizes[digest]:
                raise ProtocolError("a chunk is not of the size that was announced")
            del asked[digest]
            received_bytes += sizes[digest] + _REQUEST_COST
            asked_bytes -= sizes[digest] + _REQUEST_COST
            if self._missing.pop(digest, None) is not None:
                self._received[digest] = self._spool.keep(answer.data)
                self._unasked.pop(digest, None)
                self._missing_bytes -= sizes[digest]
                self._bar.update(self._nbytes - self._missing_bytes, self._nbytes)
                if not self._missing:
                    self._changed.notify()

    def _next(self, offered: Container[bytes], asked: Collection[bytes]) -> bytes | None:
        """Choose a donor's next chunk. An idle donor repeats a request, so that a slow one cannot hold up the end."""
        digest = next((digest for digest in self._unasked if digest in offered), None)
        if digest:
            del self._unasked[digest]
            return digest
        return None if asked else next((digest for digest in self._missing if digest in offered), None)

    async def _receive(self, stream: Stream[Manifest | Nothing | Data, Query | Want]) -> Manifest | Nothing | Data:
        async with asyncio.timeout(self._stall_timeout):
            return await stream.receive()
