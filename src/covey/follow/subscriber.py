"""A follower on the event loop. It fetches the releases that it learns of, and lends its copy to the program."""

import asyncio
import logging

from covey.dht import DHTNode
from covey.errors import PeerError
from covey.follow.blocks import Blocks
from covey.follow.fetch import Fetcher, Superseded
from covey.follow.messages import (
    Ask,
    Edition,
    Has,
    Piece,
    Refusal,
    Release,
    Want,
    Wish,
    manifests_method,
    name_of,
    piece_method,
    to_bits,
)
from covey.follow.neighbours import Neighbours
from covey.follow.news import RETRY_SECONDS, News
from covey.follow.sources import Sources
from covey.net import PeerID
from covey.net.auth.attestation import Attestation
from covey.utils.concurrency.tasks import Signal, Tasks

logger = logging.getLogger(__name__)

_FETCH_TRIES = 5


class Subscriber:
    """It fetches when the program asks, and unasked if it `prefetches` or the run has ended.

    Its `patience` is for how many seconds the program's calls bear with a run that has no trainer.
    """

    def __init__(self, node: DHTNode, run_id: str, edition: Edition, name: str | None, patience: float) -> None:
        self.nonce, self.prefetches, self._patience = node.host.rng.randbytes(8), False, patience
        self._host, self._edition, self._name, self._now = node.host, edition, name, asyncio.get_running_loop().time
        self._transfers, self._changed, self._tasks = Signal(), Signal(), Tasks()
        self._neighbours = Neighbours(node.host, self.nonce, self._describe_blocks, self._transfers)
        self._sources = Sources(node, run_id, edition, self._describe, self._neighbours.learn)
        self._fetcher = Fetcher(node.host, run_id, self._neighbours, self._sources, self._transfers)
        self._news = News(node.host, self._sources, self._neighbours, self._changed)
        self._fetching: Release | None = None
        self._reserved: int | None = None  # A copy of the release of this number, or a later one, is to stay as it is.
        self._is_lent = self._has_missed = False
        self._failures: list[Exception] = []  # The latest in a row.
        self._methods = piece_method(name_of(self.nonce)), manifests_method(self.nonce)
        node.host.serve(self._methods[0], self._give_piece)
        node.host.serve(self._methods[1], self._give_manifests)

    async def start(self, *, prefetches: bool) -> None:
        """Once `find` has returned."""
        self.prefetches = prefetches
        self._neighbours.announce()
        self._tasks.spawn(self._news.keep_asking(lambda: prefetches and self._news.newest is self._fetcher.whole))
        self._tasks.spawn(self._news.keep_listening(self._transfers))
        self._tasks.spawn(self._keep_fetching())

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
    def is_over(self) -> bool:
        return self._news.is_over

    def goes_on(self) -> bool:
        """Whether the run does. Raise if it has had no trainer for too long."""
        if not self.is_over:
            self._news.check_for_trainers(self._patience)
        return not self.is_over

    async def find(self, least_epoch: int, patience: float | None = None) -> Release:
        patience = self._patience if patience is None else patience
        return await self._news.find(least_epoch, patience, lambda release: release is self._fetcher.whole)

    async def await_other_than(self, release: Release | None) -> None:
        while not await self._changed.until(lambda: self._news.newest is not release, RETRY_SECONDS) and self.goes_on():
            pass

    async def borrow(self, release: Release) -> Release:
        """Wait for the copy to be of this release, or of a later one. It then stays so until `give_back`."""
        self._reserved, self._failures, started = release.number, [], self._now()
        self._changed.notify()
        while not (whole := self._reserved_copy):
            if self._failures and (len(self._failures) >= _FETCH_TRIES or isinstance(self._failures[-1], MemoryError)):
                raise self._failures[-1]
            if not self._fetching:
                self._news.check_for_trainers(self._patience, started)
            await self._changed.wait(RETRY_SECONDS)
        self._is_lent = True
        return whole

    async def borrow_if_whole(self, held: Release) -> Release | None:
        """Raise if there is nothing but what the program has `held`, and the trainers have been gone too long.

        On a busy link the copy is seldom whole, so after two misses it is kept for the next call.
        """
        whole = self._fetcher.whole
        has_the_end = self._news.has_ended and whole is self._news.newest
        if whole in (None, held) and not (has_the_end or (self._news.has_ended and self._fetching)):
            self._news.check_for_trainers(self._patience)
        if whole:
            self._is_lent = True
        else:
            self._reserved, self._has_missed = 0 if self._has_missed else None, True
        return whole

    async def borrow_if_newest(self, least_epoch: int) -> Release | None:
        """For a program that has no time to ask the trainers. Only one who prefetches hears of each release."""
        whole, news = self._fetcher.whole, self._news
        is_newest = whole is news.newest and (news.has_ended or (self.prefetches and news.is_in_touch))
        if not (whole and is_newest and (news.has_ended or whole.version.epoch >= least_epoch)):
            return None
        self._is_lent = True
        return whole

    async def give_back(self) -> None:
        """Safe if nothing was lent."""
        if self._is_lent or self._reserved:
            self._reserved, self._is_lent, self._has_missed = None, False, False
            self._changed.notify()

    @property
    def _reserved_copy(self) -> Release | None:
        whole = self._fetcher.whole
        return whole if whole and self._reserved is not None and whole.number >= self._reserved else None

    @property
    def _is_fetch_due(self) -> bool:
        if self._news.newest is self._fetcher.whole or self._is_lent:
            return False
        if self._reserved_copy:  # If nobody is waiting for it, the final weights come first.
            return self._news.has_ended and not self._reserved
        return self.prefetches or self._news.has_ended or self._reserved is not None

    def _describe(self, wish: Wish) -> Ask:
        whole, told = self._fetcher.whole, self._news.told
        epoch = whole.version.epoch if whole else None
        final = whole.version.history if whole and whole.version.is_final else None
        fetching = self._fetching.stamp if self._fetching else ()
        return Ask(self._edition, self.nonce, self._name, wish, epoch, final, fetching, told.stamp if told else ())

    def _describe_blocks(self) -> Has:
        fetcher = self._fetcher
        stamp = fetcher.release.stamp if fetcher.release else ()
        return Has(self.nonce, self.prefetches, stamp, to_bits(fetcher.blocks), fetcher.has_patches)

    async def _give_piece(self, want: Want, caller: PeerID) -> Piece | Refusal:
        return self._fetcher.give(want)

    async def _give_manifests(self, request: None, caller: PeerID) -> list[Attestation]:
        return [part.signed for part in self._fetcher.release.parts] if self._fetcher.release else []

    async def _keep_fetching(self) -> None:
        """A trainer keeps only what it has named to us, so we ask it first if the run is quicker than we are."""
        is_outrun = False
        while True:
            await self._changed.until(lambda: self._is_fetch_due)
            release = await self._news.ask(Wish()) if is_outrun else self._news.newest
            long_at = self._now() + self._sources.period / 2
            if release and self._is_fetch_due and await self._fetch(release):
                is_outrun = self._news.newest.number > release.number + 1 or self._now() > long_at
            else:
                is_outrun = True
                await asyncio.sleep(RETRY_SECONDS)

    async def _fetch(self, release: Release) -> bool:
        """Return whether it has succeeded."""
        self._fetching = release
        try:
            await self._fetcher.fetch(release)
        except (PeerError, MemoryError) as error:
            logger.debug("Could not fetch epoch %d: %r", release.version.epoch, error)
            if not isinstance(error, Superseded):
                self._failures = [*self._failures[1 - _FETCH_TRIES :], error]
                if len(self._failures) == _FETCH_TRIES - 1 and self._reserved is None:
                    logger.warning("This follower keeps failing to fetch the weights: %s", error)
            return False
        finally:
            self._fetching = None
            self._changed.notify()
        self._failures = []
        if release.is_told or release.version.is_final:
            self._news.hurry()
        return True
