"""How a follower learns of releases: from the trainers, where a few followers wait, and from its neighbours."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable

from covey.errors import CoveyError, OriginError, PeerError, ProtocolError
from covey.follow.messages import Has, Release, Wish, follows, is_of_series, manifests_method
from covey.follow.neighbours import Neighbour, Neighbours
from covey.follow.sources import RunHasEnded, Sources
from covey.net import Host
from covey.run.version import Version
from covey.utils.concurrency.tasks import Signal, first_result

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.5

_MANIFEST_SECONDS = 2.0


class News:
    """`newest` is the last release that it has learnt of, and `told` the last that a trainer has named.

    `changed` fires on either.
    """

    newest: Release
    told: Release | None = None

    def __init__(self, host: Host, sources: Sources, neighbours: Neighbours, changed: Signal) -> None:
        self._host, self._sources, self._neighbours, self._changed = host, sources, neighbours, changed
        self._now = asyncio.get_running_loop().time
        self._absence: tuple[float, CoveyError] | None = None  # Since when no trainer has answered, and why.
        self._objection: tuple[float, OriginError] | None = None  # Since when they have had weights that we refuse.
        self._learnt, self._should_ask = 0, False

    @property
    def has_ended(self) -> bool:
        """Whether `newest` has the final weights, and the run has not gone on since."""
        if not (self._learnt and (version := self.newest.version).is_final):
            return False
        return self._sources.milestone <= (version.generation, version.epoch)

    @property
    def is_in_touch(self) -> bool:
        """Whether the trainers' last answers were of use."""
        return not (self._absence or self._objection)

    @property
    def is_over(self) -> bool:
        """Whether the run has ended, also if we have missed its final weights."""
        return self.has_ended or (self._absence is not None and isinstance(self._absence[1], RunHasEnded))

    def check_for_trainers(self, patience: float, since: float = -math.inf) -> None:
        """Raise if none has given us the run's weights for that many seconds, or if none ever will."""
        if self._absence:
            first, error = self._absence
            if (
                self._now() - max(first, since) >= patience
                or isinstance(error, RunHasEnded)
                or not isinstance(error, PeerError)
            ):
                raise error
        elif self._objection and self._now() - max(self._objection[0], since) >= patience:
            raise self._objection[1]

    async def ask(self, wish: Wish) -> Release | None:
        """Return None if the wish's patience has run out, if no trainer has answered, or if we refuse its weights."""
        learnt = self._learnt
        try:
            release = await self._sources.ask(wish)
        except CoveyError as error:
            self._absence = self._absence[0] if self._absence else self._now(), error
            return None
        self._absence = None
        if release is None:
            return None
        if self._learnt and release.stamp == self.newest.stamp:
            self.newest.parts, release = release.parts, self.newest  # They may have been signed anew.
        elif self._learnt and follows(self.newest.stamp, release.stamp):  # A neighbour's news has overtaken it.
            release.number = learnt
        elif self._learnt and (problem := _why_not(release.version, self.newest.version)):
            if not self._objection:
                logger.warning("This follower keeps its weights, since %s", problem)
            self._objection = self._objection[0] if self._objection else self._now(), OriginError(problem)
            return None
        else:
            self._learn(release)
        self.told, release.is_told, self._objection = release, True, None
        return release

    async def find(self, least_epoch: int, patience: float, is_whole: Callable[[Release], bool]) -> Release:
        """Return the trainers' newest, once it is of that epoch. Raise if none answers for `patience` seconds."""
        started, learnt, had_sources = self._now(), self._learnt, bool(self._sources.members)
        while not (release := await self.ask(Wish(least_epoch, patience=max(self._sources.period, 1)))):
            if had_sources and not self._sources.members:  # Only a search tells what has become of the run.
                had_sources = False
                continue
            if not self.is_in_touch and self.has_ended and is_whole(self.newest):
                return self.newest
            self.check_for_trainers(patience, started)
            if not (self.is_in_touch and self._sources.has_seat):
                await self._changed.wait(RETRY_SECONDS * self._host.rng.uniform(0.5, 1.5))
            if self._learnt > learnt and self.newest.version.epoch >= least_epoch > 0:
                return self.newest
        return release

    def hurry(self) -> None:
        self._should_ask = True
        self._changed.notify()

    async def keep_asking(self, is_eager: Callable[[], bool]) -> None:
        """It tells the trainers how we are, and waits there for the end, or if we are eager for the next release."""
        while True:
            self._should_ask, period = False, self._sources.period
            asking = self.ask(Wish(0 if is_eager() or self._objection else None, self.newest.stamp, period))
            try:
                outcome = await first_result([asking, self._changed.until(lambda: self._should_ask)], discard=bool)
            finally:
                await asyncio.sleep(0)  # The other one cleans up.
            if (trouble := self._absence or self._objection) and not self._should_ask:
                await asyncio.sleep(min(RETRY_SECONDS + (self._now() - trouble[0]) / 4, period))
            elif outcome or not self._sources.has_seat:
                await self._changed.until(lambda: self._should_ask, period * self._host.rng.uniform(0.5, 1))

    async def keep_listening(self, heard: Signal) -> None:
        """To the neighbours, whose news fires `heard`."""
        doubted_at = -math.inf
        while True:
            ours, stamps = self.newest.stamp, {each: each.news.stamp for each in self._neighbours.members}
            if ahead := [each for each, stamp in stamps.items() if follows(stamp, ours)]:
                await self._learn_from(self._host.rng.choice(ahead))
                continue
            has_other_source = any(stamp and not is_of_series(stamp, ours) for stamp in stamps.values())
            if has_other_source and self._now() - doubted_at > self._sources.period:
                doubted_at = self._now()
                self.hurry()
            await heard.wait()

    async def _learn_from(self, neighbour: Neighbour) -> None:
        claimed, method = neighbour.news.stamp, manifests_method(neighbour.nonce)
        with contextlib.suppress(PeerError, TimeoutError):
            try:
                async with asyncio.timeout(_MANIFEST_SECONDS + 4 * neighbour.link.liveness.round_trip):
                    signed = await neighbour.link.call(method, None)
                if not Release.is_whole([self._sources.checked(each, with_right=False) for each in signed]):
                    raise ProtocolError("its manifests are not of one version")
            except ProtocolError as error:
                self._neighbours.distrust(neighbour, error)
                return
            # If the signer's token has lapsed since, that is no fault of the neighbour's.
            release = Release(list(map(self._sources.checked, signed)))
            if follows(release.stamp, self.newest.stamp) and not _why_not(release.version, self.newest.version):
                self._learn(release)
        if neighbour.news.stamp == claimed and follows(claimed, self.newest.stamp):
            neighbour.news = Has(neighbour.nonce, prefetches=False)  # Until it says something new.

    def _learn(self, release: Release) -> None:
        self.newest, self._learnt = release, self._learnt + 1
        release.number = self._learnt
        self._changed.notify()


def _why_not(offered: Version, held: Version) -> str | None:
    """Trainers that have all restarted have other weights, until one has loaded the run's checkpoint."""
    if offered.generation > held.generation or (held.is_untrained and held.first_epoch <= offered.first_epoch):
        return None
    is_lower = offered.training < held.training
    if is_lower and offered.is_untrained:
        state = "have started afresh"
    elif offered.origin != held.origin and (is_lower or offered.is_rival_of(held)):
        state = "have weights of another run or start"
    else:
        return None
    return (
        f"the trainers {state}, at epoch {offered.epoch}, and this follower has the run's epoch {held.epoch}. Resume "
        "them from the run's checkpoint, or restart the follower to take their weights"
    )
