"""Brings a follower's copy of the weights to one release, block by block, from whoever has them."""

import asyncio
import collections
import itertools
import logging
import statistics
from collections.abc import Sequence

from covey.errors import PeerError, ProtocolError, StateError
from covey.follow.blocks import Blocks
from covey.follow.messages import Piece, Refusal, Release, Want, ask_method, piece_method
from covey.follow.neighbours import Neighbour, Neighbours
from covey.follow.sources import Sources
from covey.follow.suppliers import Supplier
from covey.net import Host
from covey.utils.concurrency.runtime import prompt_gil
from covey.utils.concurrency.tasks import Signal, Tasks

logger = logging.getLogger(__name__)

_LEAST_PATIENCE, _ANSWERS_OF_PATIENCE, _REMEMBERED_ANSWERS = 0.5, 4, 15
_PATIENCE_OF_HEARSAY = 1.0, 3.0  # More seconds. Thousands of followers must not all turn to the trainer at once.


class Superseded(StateError):
    """The run has gone on, and its trainer keeps that release no longer."""


class _Trainer(Supplier):
    taken = 0  # The blocks that it would refuse, as of `refused_at`.
    refused_at = 0.0


class Fetcher:
    """A trainer gives each block to one follower. We ask it to repeat one only when no neighbour offers us any."""

    def __init__(self, host: Host, run_id: str, neighbours: Neighbours, sources: Sources, changed: Signal) -> None:
        self.copy: list[Blocks] = []  # One for each part.
        self.release: Release | None = None  # That it is being brought to, or has been.
        self.has_patches = False
        self._host, self._run_id, self._neighbours, self._sources = host, run_id, neighbours, sources
        self._changed, self._now = changed, asyncio.get_running_loop().time
        self._answer_seconds = collections.deque([0.0], maxlen=_REMEMBERED_ANSWERS)
        self._trainers: dict[int, _Trainer | PeerError | None] = {}  # None while we connect.
        self._tasks = Tasks()
        self._everything = self._lacking = self._unpatchable = 0
        self._starts, self._progressed_at, self._is_urgent = [0], 0.0, False

    @property
    def blocks(self) -> int:
        """The release's that we have."""
        return self._everything & ~self._lacking

    @property
    def whole(self) -> Release | None:
        return None if self._lacking else self.release

    def give(self, want: Want) -> Piece | Refusal:
        if want.part < len(self.copy) and self.copy[want.part].has(want.index, want.digest):
            return self.copy[want.part].piece(want.index, want.base)
        return Refusal()

    async def fetch(self, release: Release) -> None:
        """Raise `StateError` if nobody gives us the rest. What has arrived counts for the next release too."""
        self._begin(release)
        further = self._host.rng.uniform(*_PATIENCE_OF_HEARSAY)
        try:
            with prompt_gil():
                while self._lacking:
                    patience = self._patience()
                    has_stalled = self._now() - self._progressed_at > patience + (0 if release.is_told else further)
                    unoffered = self._ask_neighbours(release, patience)
                    self._is_urgent |= self._neighbours.is_alone or (has_stalled and bool(unoffered))
                    if self._is_urgent or release.is_told:
                        self._ask_trainers(release, unoffered, patience, may_give_up=has_stalled)
                    await self._changed.wait(patience / 4)
        finally:
            await self._tasks.aclose()
            for supplier in self._neighbours.members:
                supplier.asked_at.clear()

    def _begin(self, release: Release) -> None:
        sizes = [(manifest.nbytes, manifest.block_bytes) for manifest in release.manifests]
        self.has_patches = self.whole is not None
        if sizes != [(len(part.buffer), part.block_bytes) for part in self.copy]:
            self.copy, self.release, self.has_patches = [], None, False  # The old one goes first, to make room.
            self.copy = [Blocks(memoryview(bytearray(nbytes)), block_bytes) for nbytes, block_bytes in sizes]
        self.release, self._trainers, self._is_urgent = release, {}, False
        self._starts = list(itertools.accumulate((len(part.digests) for part in self.copy), initial=0))
        lacks = ["01"[not self.copy[part].has(index, digest)] for part, index, digest in reversed(release.blocks)]
        self._everything, self._lacking, self._unpatchable = (1 << len(lacks)) - 1, int("".join(["0", *lacks]), 2), 0
        self._progressed_at = self._now()
        self._neighbours.announce()

    def _patience(self) -> float:
        return _LEAST_PATIENCE + _ANSWERS_OF_PATIENCE * statistics.median(self._answer_seconds)

    def _ask_neighbours(self, release: Release, patience: float) -> int:
        """Return the blocks that are neither on their way, nor to be had from a neighbour in good time."""
        since, coming = self._now() - patience, 0
        for supplier in [*self._neighbours.members, *self._trainers.values()]:
            if isinstance(supplier, Supplier):
                timely = [block for block, time in supplier.asked_at.items() if time > since]
                supplier.is_slow |= len(timely) < len(supplier.asked_at)
                coming |= sum(1 << block for block in timely)
        wanted, offered = self._lacking & ~coming, 0
        for neighbour in sorted(self._neighbours.members, key=lambda each: each.is_slow):
            if self._is_urgent or neighbour.news.has_patches or not self.has_patches:
                own = neighbour.blocks.get(release.stamp, 0)
                wanted &= ~self._request(release, neighbour, wanted & own & ~(offered if neighbour.is_slow else 0))
                self._is_urgent |= release.is_told and neighbour.is_slow and bool(wanted & own & ~offered)
                offered |= 0 if neighbour.is_slow else own
        return wanted & ~offered

    def _ask_trainers(self, release: Release, blocks: int, patience: float, *, may_give_up: bool) -> None:
        for part, (start, end) in enumerate(itertools.pairwise(self._starts)):
            if not (own := blocks & ((1 << end) - (1 << start))):
                continue
            if part not in self._trainers:
                self._trainers[part] = None
                self._tasks.spawn(self._connect(part))
            elif isinstance(trainer := self._trainers[part], _Trainer):
                taken = trainer.taken if self._now() - trainer.refused_at < patience / 2 else 0
                self._request(release, trainer, own & ~(taken << start))
            elif trainer and (may_give_up or self._neighbours.is_alone):
                kind = Superseded if isinstance(trainer, Superseded) else StateError
                raise kind(f"nobody gave this follower the weights of epoch {release.version.epoch}: {trainer}")

    async def _connect(self, part: int) -> None:
        try:
            if part >= len(members := self._sources.members):
                raise StateError("its trainer has gone")
            link = await members[part].connect(self._host)
            self._trainers[part] = _Trainer(link, piece_method(ask_method(self._run_id, members[part]).name))
        except PeerError as error:
            self._trainers[part] = error
        self._changed.notify()

    def _request(self, release: Release, supplier: Supplier, blocks: int) -> int:
        """As many as it has room for, and return those. Followers choose at random, so as to have different ones."""
        asked = 0
        while blocks and supplier.has_room:
            start = self._host.rng.randrange(blocks.bit_length())
            block = start + ((rest := blocks >> start) & -rest).bit_length() - 1
            blocks ^= 1 << block
            if block not in supplier.asked_at:
                asked, supplier.asked_at[block] = asked | 1 << block, self._now()
                self._tasks.spawn(self._draw(release, supplier, block))
        return asked

    async def _draw(self, release: Release, supplier: Supplier, block: int) -> None:
        (part, index, digest), bit = release.blocks[block], 1 << block
        base = b"" if self._unpatchable & bit else self.copy[part].digests[index]
        want = Want(release.manifests[part].series, part, index, digest, base, self._is_urgent)
        try:
            answer = await supplier.link.call(supplier.method, want)
            if isinstance(answer, Refusal):
                self._note_refusal(release, supplier, block, answer)
            else:
                self._take(supplier, block, want, answer)
        except PeerError as error:
            self._note_failure(release, supplier, block, error)
        del supplier.asked_at[block]
        self._changed.notify()

    def _take(self, supplier: Supplier, block: int, want: Want, piece: Piece) -> None:
        seconds = self._now() - supplier.asked_at[block]
        supplier.note_answer(seconds, _size_of([piece.whole, *piece.patches]), self._patience())
        self._answer_seconds.append(seconds)
        if self._lacking >> block & 1:
            self.copy[want.part].take(want.index, want.digest, piece)
            self._lacking ^= 1 << block
            self._progressed_at = self._progressed_at if supplier.is_slow else self._now()
            self._neighbours.announce()

    def _note_refusal(self, release: Release, supplier: Supplier, block: int, refusal: Refusal) -> None:
        if isinstance(supplier, Neighbour) and release.stamp in supplier.blocks:
            supplier.blocks[release.stamp] &= ~(1 << block)
        elif isinstance(supplier, _Trainer):
            if refusal.taken is None:
                raise Superseded
            supplier.taken, supplier.refused_at = int.from_bytes(refusal.taken), self._now()

    def _note_failure(self, release: Release, supplier: Supplier, block: int, error: PeerError) -> None:
        is_damage = isinstance(error, ProtocolError)
        if isinstance(supplier, Neighbour):
            supplier.blocks.clear()
            if is_damage and not supplier.is_distrusted:
                self._neighbours.distrust(supplier, error)
        elif is_damage and not self._unpatchable >> block & 1:
            logger.warning("This follower asks trainer %s for a whole block, since %s", supplier.link.peer_id, error)
            self._unpatchable, self._is_urgent = self._unpatchable | 1 << block, True
        else:
            self._trainers[release.blocks[block][0]] = error


def _size_of(parts: Sequence[bytes]) -> int:
    return sum(map(len, parts))
