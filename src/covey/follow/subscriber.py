"""A follower on the event loop. It learns of releases, fetches them, and lends its copy to the program's thread."""

import asyncio
import contextlib
import logging
import math

from covey.dht import DHTNode
from covey.errors import CoveyError, PeerError, ProtocolError
from covey.follow.blocks import Blocks
from covey.follow.fetch import Fetcher
from covey.follow.messages import (
    Ask,
    Edition,
    Has,
    Piece,
    Refusal,
    Release,
    Stamp,
    Want,
    Wish,
    follows,
    is_of_series,
    name_of,
    piece_method,
    to_bits,
)
from covey.follow.neighbours import Neighbour, Neighbours
from covey.follow.sources import RunHasEnded, Sources
from covey.net import Method, PeerID
from covey.net.auth.attestation import Attestation
from covey.utils.concurrency.tasks import Signal, Tasks, first_result

logger = logging.getLogger(__name__)

_RETRY_SECONDS, _MANIFEST_SECONDS = 0.5, 2.0
_FETCH_TRIES = 5


def _manifests(nonce: bytes) -> Method[None, list[Attestation]]:
    return Method(f"{name_of(nonce)}/manifests", type(None), list[Attestation], is_open=True)


class Subscriber:
    """`newest` is the last release that it has learnt of. It fetches that if it `prefetches`, or if that is the final one."""

    def __init__(self, node: DHTNode, run_id: str, edition: Edition, name: str | None) -> None:
        self.nonce, self.prefetches = node.host.rng.randbytes(8), False
        self.newest: Release | None = None
        self.absence: tuple[float, CoveyError] | None = None  # Since when no trainer has answered, and why.
        self._host, self._edition, self._name, self._now = node.host, edition, name, asyncio.get_running_loop().time
        self._news, self._changed, self._tasks = Signal(), Signal(), Tasks()  # The first is that of the transfers.
        self._neighbours = Neighbours(node.host, self.nonce, self._describe_blocks, self._news)
        self._sources = Sources(node, run_id, edition, self._describe, self._neighbours.learn)
        self._fetcher = Fetcher(node.host, run_id, self._neighbours, self._sources, self._news)
        self._direct: Stamp = ()  # The last release of which a trainer has told us.
        self._learnt = self._fetched = 0  # Releases are numbered as we learn of them.
        self._reserved: int | None = None  # A copy of this number or a later one is to stay as it is.
        self._is_lent = self._has_missed = self._should_ask = False
        self._failures: list[Exception] = []
        self._methods = piece_method(name_of(self.nonce)), _manifests(self.nonce)
        node.host.serve(self._methods[0], self._give_piece)
        node.host.serve(self._methods[1], self._give_manifests)

    async def start(self, *, prefetches: bool) -> None:
        """Once `find` has returned."""
        self.prefetches = prefetches
        self._neighbours.announce()
        for work in (self._keep_asking(), self._keep_listening(), self._keep_fetching()):
            self._tasks.spawn(work)

    async def aclose(self) -> None:
        for method in self._methods:
            self._host.stop_serving(method)
        await self._tasks.aclose()
        await self._neighbours.aclose()
        await self._sources.leave()
        self._fetcher.copy = []

    @property
    def copy(self) -> list[Blocks]:
        return self._fetcher.copy

    @property
    def has_ended(self) -> bool:
        return self.newest is not None and self.newest.version.is_final

    def goes_on(self, patience: float) -> bool:
        """Whether the run does. Raise if no trainer has answered for that many seconds."""
        if self.has_ended or (self.absence and isinstance(self.absence[1], RunHasEnded)):
            return False
        if self.absence and self._now() - self.absence[0] >= patience:
            raise self.absence[1]
        return True

    async def find(self, least_epoch: int, patience: float) -> Release:
        """Return the trainers' newest, once it is of that epoch. Raise if none answers for `patience` seconds."""
        started, learnt = self._now(), self._learnt
        while True:
            try:
                if await self._ask(Wish(least_epoch, patience=max(self._sources.period, 1))) and self.newest:
                    return self.newest
                if self._sources.has_seat:
                    continue
            except PeerError as error:
                if (whole := self._fetcher.whole) and whole.version.is_final and whole is self.newest:
                    return whole
                if isinstance(error, RunHasEnded) or (
                    self.absence and self._now() - max(self.absence[0], started) >= patience
                ):
                    raise
            await self._changed.wait(_RETRY_SECONDS * self._host.rng.uniform(0.5, 1.5))
            if self.newest and self._learnt > learnt and self.newest.version.epoch >= least_epoch > 0:
                return self.newest

    async def await_other_than(self, release: Release | None, patience: float) -> None:
        while not await self._changed.until(lambda: self.newest not in (None, release), _RETRY_SECONDS):
            if not self.goes_on(patience):
                return

    async def borrow(self, least_epoch: int, patience: float) -> Release:
        """Wait for the copy to be that of `newest`, or of a later release. It then stays so until `give_back`."""
        self._failures.clear()
        while True:
            self._reserved, failures = self._learnt, len(self._failures)
            self._changed.notify()
            await self._changed.until(lambda failures=failures: self._is_reserved or len(self._failures) > failures)  # type: ignore[misc]
            if self._is_reserved and (whole := self._fetcher.whole):
                self._is_lent = True
                return whole
            if len(self._failures) >= _FETCH_TRIES or not isinstance(self._failures[-1], PeerError):
                raise self._failures[-1]
            await self.find(least_epoch, patience)

    async def borrow_if_whole(self) -> Release | None:
        """On a busy link the copy is seldom whole, so after two misses it is kept for the next call."""
        if whole := self._fetcher.whole:
            self._is_lent, self._has_missed = True, False
        elif self._has_missed:
            self._reserved = self._fetched
        else:
            self._has_missed = True
        return whole

    async def give_back(self) -> None:
        """Safe if nothing was lent."""
        if self._is_lent or not self._has_missed:
            self._reserved, self._is_lent, self._has_missed = None, False, False
            self._changed.notify()

    @property
    def _is_reserved(self) -> bool:
        return self._reserved is not None and self._fetched >= self._reserved and self._fetcher.whole is not None

    @property
    def _is_fetch_due(self) -> bool:
        if self.newest is None or self.newest is self._fetcher.whole or self._is_lent:
            return False
        if self._is_reserved:
            return self.has_ended and self._has_missed
        return self.prefetches or self.has_ended or self._reserved is not None

    def _describe(self, wish: Wish) -> Ask:
        whole, release = self._fetcher.whole, self._fetcher.release
        version = whole and whole.version
        fetching = release.stamp if release and not whole else ()
        has_ended = bool(version and version.is_final)
        return Ask(self._edition, self.nonce, self._name, wish, version and version.epoch, has_ended, fetching)

    def _describe_blocks(self) -> Has:
        fetcher = self._fetcher
        stamp = fetcher.release.stamp if fetcher.release else ()
        return Has(self.nonce, self.prefetches, stamp, to_bits(fetcher.blocks), fetcher.has_patches)

    async def _give_piece(self, want: Want, caller: PeerID) -> Piece | Refusal:
        return self._fetcher.give(want)

    async def _give_manifests(self, request: None, caller: PeerID) -> list[Attestation]:
        return [part.signed for part in self._fetcher.release.parts] if self._fetcher.release else []

    async def _ask(self, wish: Wish) -> bool:
        """Return whether it was fulfilled."""
        try:
            release = await self._sources.ask(wish)
        except CoveyError as error:
            self.absence = self.absence[0] if self.absence else self._now(), error
            raise
        self.absence = None
        if release:
            self._direct = release.stamp
            self._fetcher.is_direct |= (
                self._fetcher.release is not None and self._fetcher.release.stamp == release.stamp
            )
            if not (self.newest and (release.stamp == self.newest.stamp or follows(self.newest.stamp, release.stamp))):
                self._learn(release)
            self._news.notify()
        return release is not None

    def _learn(self, release: Release) -> None:
        self.newest, self._learnt = release, self._learnt + 1
        self._changed.notify()

    def _hurry(self) -> None:
        self._should_ask = True
        self._changed.notify()

    async def _keep_asking(self) -> None:
        """It tells the trainers how we are, and waits there for the next release that we would fetch."""
        while True:
            self._should_ask, is_eager = False, self.prefetches and self.newest in (None, self._fetcher.whole)
            wish = Wish(0 if is_eager else None, self.newest.stamp if self.newest else (), self._sources.period)
            try:
                hurried = self._changed.until(lambda: self._should_ask)
                is_fulfilled = await first_result([self._outcome_of(wish), hurried], discard=bool)
            finally:
                await asyncio.sleep(0)  # The loser cleans up.
            if self.absence and not self._should_ask:
                await asyncio.sleep(min(_RETRY_SECONDS + (self._now() - self.absence[0]) / 4, self._sources.period))
            elif is_fulfilled or not self._sources.has_seat:
                rest = self._sources.period * self._host.rng.uniform(0.5, 1)
                await self._changed.until(lambda: self._should_ask, rest)

    async def _outcome_of(self, wish: Wish) -> bool:
        with contextlib.suppress(CoveyError):  # The program hears of it in its next call.
            return await self._ask(wish)
        return False

    async def _keep_listening(self) -> None:
        """To the neighbours' news of later releases."""
        doubted_at = -math.inf
        while True:
            ours = self.newest.stamp if self.newest else ()
            ahead = [each for each in self._neighbours.members if follows(each.news.stamp, ours)]
            if ahead:
                await self._learn_from(self._host.rng.choice(ahead))
                continue
            strange = any(
                each.news.stamp and not is_of_series(each.news.stamp, ours) for each in self._neighbours.members
            )
            if strange and self._now() - doubted_at > self._sources.period:  # The run may have another source now.
                doubted_at = self._now()
                self._hurry()
            await self._news.wait()

    async def _learn_from(self, neighbour: Neighbour) -> None:
        claimed = neighbour.news.stamp
        try:
            async with asyncio.timeout(_MANIFEST_SECONDS + 4 * neighbour.link.liveness.round_trip):
                parts = list(map(self._sources.checked, await neighbour.link.call(_manifests(neighbour.nonce), None)))
            if not Release.is_whole(parts):
                raise ProtocolError("its manifests are not of one version")
            if self.newest and follows((release := Release(parts)).stamp, self.newest.stamp):
                self._learn(release)
        except ProtocolError as error:
            self._neighbours.distrust(neighbour, error)
        except (PeerError, TimeoutError) as error:
            logger.debug("Peer %s did not tell us of its release: %r", neighbour.link.peer_id, error)
        if neighbour.news.stamp == claimed and self.newest and follows(claimed, self.newest.stamp):
            neighbour.news = Has(neighbour.nonce, prefetches=False)  # Until it says something new.

    async def _keep_fetching(self) -> None:
        while True:
            await self._changed.until(lambda: self._is_fetch_due)
            if release := self.newest:
                await self._fetch(release)
            self._changed.notify()

    async def _fetch(self, release: Release) -> None:
        self._fetched = self._learnt
        try:
            await self._fetcher.fetch(release, is_direct=release.stamp == self._direct)
        except (PeerError, MemoryError) as error:
            logger.debug("Could not fetch epoch %d: %r", release.version.epoch, error)
            self._failures = (
                [*self._failures[1 - _FETCH_TRIES :], error] if self._reserved is None else [*self._failures, error]
            )
            self.newest = None  # Only a release that a trainer has named is sure to be kept for us.
            self._changed.notify()
            await asyncio.sleep(_RETRY_SECONDS)
            self._hurry()
        else:
            if self._fetcher.is_direct or release.version.is_final:
                self._hurry()
