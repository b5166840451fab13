"""A trainer's end of following. It does nothing until a follower asks."""

import asyncio
import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Self

from covey.averaging.membership.member import Member
from covey.errors import CheckpointError, LimitError, ProtocolError
from covey.follow.messages import Answer, Ask, Door, Edition, Piece, Refusal, Want, Wish, ask_method, piece_method
from covey.follow.series import Series, Take
from covey.net import Host, PeerID
from covey.run.audience import MOST_LISTED, Followers, FollowerStatus
from covey.run.membership import Membership
from covey.run.progress import Activity, Progress, furthest_first
from covey.run.service import Waiter
from covey.run.version import Version
from covey.utils.concurrency.runtime import prompt_gil
from covey.utils.concurrency.tasks import Signal, Tasks, shielded

MOST_EDITIONS = 4  # Of members' followers.
MOST_FURTHER_EDITIONS, MOST_EDITIONS_OF_ONE = 3, 2  # Of peers that are admitted only to follow.

_SEATS, _DOORS = 16, 12
_LEAST_PERIOD, _ASKS_PER_SECOND, _PERIODS_OF_SILENCE = 10.0, 50, 3
_CATCHING_UP_SECONDS = 2.0


@dataclasses.dataclass
class _Follower:
    ask: Ask
    door: Door
    only_follows: bool
    heard_at: float
    lag: int | None
    named: list[tuple[bytes, int]]  # The releases of which we have told it, as long as it may not have heard.

    @property
    def fetching(self) -> list[tuple[bytes, int]]:
        return [*self.ask.fetching, *self.named]


def sources_among(peers: Iterable[tuple[Member, Progress]]) -> list[list[Member]]:
    """For each part, the trainers that have the run's state, the best first.

    One that has followers keeps them, since only it has patches for them.
    """
    able = [
        (member, own)
        for member, own in furthest_first(peers, lambda peer: peer[1])
        if own.version.history and not (member.is_client or own.is_auxiliary)
    ]
    if not able:
        return [[]]
    best = able[0][1]

    def is_current(own: Progress) -> bool:
        if (own.version.origin, own.version.generation) != (best.version.origin, best.version.generation):
            return False
        keeps_up = own.activity <= Activity.AVERAGING or own.is_idle
        is_about_to_be = keeps_up and best.epoch > 0 and own.epoch + 1 >= best.epoch
        return is_about_to_be or (own.epoch, own.version.history) == (best.epoch, best.version.history)

    def order(peer: tuple[Member, Progress]) -> tuple[object, ...]:
        """Before any training, a stage's replicas have one history and different weights."""
        return -peer[1].version.seniority if not best.epoch else 0, not peer[1].is_followed, peer[0].id

    current = sorted((peer for peer in able if is_current(peer[1])), key=order)
    parts = range(best.place.stages if best.place else 1)
    return [[member for member, own in current if _part_of(own) == part] for part in parts]


class Publisher:
    @classmethod
    async def start(cls, service: Waiter, take: Take) -> Self:
        publisher = cls(service.node.host, service.membership, take)
        service.resources.push_async_callback(publisher.aclose)
        service.telemetry.report_followers = publisher.report
        return publisher

    def __init__(self, host: Host, membership: Membership, take: Take) -> None:
        self._host, self._membership, self._roster, self._take = host, membership, membership.roster, take
        self._run_id, self._loop = membership.config.run_id, asyncio.get_running_loop()
        self._series: dict[Edition, Series] = {}
        self._unused: dict[Edition, Series] = {}  # The last, for a while, in case its follower comes back.
        self._publishing: dict[Edition, asyncio.Task[Exception | None]] = {}
        self._followers: dict[tuple[PeerID, bytes], _Follower] = {}
        self._seats = collections.Counter[bool]()  # Those who wait only for the end must not keep the others out.
        self._changed, self._tasks = Signal(), Tasks()
        self._was_asked, self._wanted_at, self._ended_at = False, -math.inf, dict[Version, float]()
        asking = ask_method(self._run_id, self._roster.me)
        self._methods = asking, piece_method(asking.name)
        host.serve(self._methods[0], self._answer)
        host.serve(self._methods[1], self._give)
        membership.version_listeners.append(self._on_new_version)

    async def aclose(self) -> None:
        for method in self._methods:
            self._host.stop_serving(method)
        self._membership.version_listeners.remove(self._on_new_version)
        self._unused.clear()
        await self._tasks.aclose()

    async def await_followers(self) -> None:
        """At the run's end: stay while any follower lacks the final weights, unless none asks for them."""
        config, version, now = self._membership.config, self._membership.version, self._loop.time
        started = self._ended_at.setdefault(version, now())
        while not all(follower.ask.final == version.history for follower in self._followers.values()):
            active_at = now() if self._publishing else max(started, self._wanted_at)
            deadline = min(active_at + config.shutdown_timeout, started + config.load_state_timeout)
            if now() >= deadline:
                return
            await self._changed.wait(deadline - now())

    def report(self) -> Followers | None:
        """For monitors. Those that lag most come first."""
        followers = sorted(self._followers.items(), key=lambda item: -(item[1].lag or 0))
        listed = [
            FollowerStatus(str(peer), follower.ask.name, follower.ask.epoch, follower.lag)
            for (peer, _), follower in followers[:MOST_LISTED]
        ]
        return Followers(len(followers), listed) if followers else None

    @property
    def _period(self) -> float:
        return max(_LEAST_PERIOD, len(self._followers) / _ASKS_PER_SECOND)

    def _on_new_version(self) -> None:
        """On any thread."""
        if self._was_asked:
            self._loop.call_soon_threadsafe(self._changed.notify)

    async def _answer(self, ask: Ask, caller: PeerID) -> Answer:
        self._was_asked = True
        if ask.leaves:
            self._forget((caller, ask.nonce))
            return Answer()
        if not ask.wish.known:
            await self._await_catching_up()
        if not ask.insists and (better := self._better_source()):
            self._forget((caller, ask.nonce))
            return Answer(better=better)
        try:
            follower, series = self._note(ask, caller)
            has_waited = await self._await(ask.wish, series)
            is_fulfilled = self._can_fulfil(ask.wish, series)
            if is_fulfilled:
                await self._bring_up_to_date(ask.edition, series)
                follower.named[:] = *follower.named[-1:], series.stamp
        except (CheckpointError, LimitError, ProtocolError) as error:
            self._forget((caller, ask.nonce))
            return Answer(refusal=str(error))
        self._trim()
        manifest = series.signed if is_fulfilled else None
        return Answer(manifest, has_waited=has_waited, period=self._period, doors=self._doors_for(follower))

    async def _give(self, want: Want, caller: PeerID) -> Piece | Refusal:
        self._wanted_at = self._loop.time()
        return next((each.give(want) for each in self._series.values() if each.name == want.series), Refusal())

    async def _await_catching_up(self) -> None:
        """Peers end an epoch moments apart, and a new source would cost the followers a whole snapshot."""
        await self._changed.until(lambda: not self._membership.is_behind(), _CATCHING_UP_SECONDS)

    def _better_source(self) -> Member | None:
        roster = self._roster
        peers = [(entry.member, entry.status) for entry in roster.members.values()]
        sources = sources_among([*peers, (roster.me, roster.status)])
        own = [] if _part_of(roster.status) >= len(sources) else sources[_part_of(roster.status)]
        return own[0] if own and own[0].id != roster.me.id else None

    def _note(self, ask: Ask, caller: PeerID) -> tuple[_Follower, Series]:
        link, known = self._host.link_to(caller), self._followers.get((caller, ask.nonce))
        only_follows = link is None or link.only_follows
        if known and known.ask.edition != ask.edition:
            raise ProtocolError("its follower has changed its form")
        if not known:
            self._check_room(ask.edition, caller, only_follows=only_follows)
        if ask.edition not in self._series:
            unused = self._unused.pop(ask.edition, None)
            self._series[ask.edition] = unused or Series(self._host, self._run_id, ask.edition, self._take)
        if not self._followers:
            self._membership.publish(is_followed=True)
            self._tasks.spawn(self._keep_forgetting())
        lag = None if ask.epoch is None else max(self._membership.version.epoch - ask.epoch, 0)
        named, told = known.named if known else [], dict(ask.told)
        named[:] = [(series, serial) for series, serial in named if serial > told.get(series, 0)]
        door = Door(caller.to_bytes(), ask.nonce, link.addresses if link else ())
        follower = _Follower(ask, door, only_follows, self._loop.time(), lag, named)
        self._followers[caller, ask.nonce] = follower
        if ask.final:
            self._changed.notify()
        return follower, self._series[ask.edition]

    def _check_room(self, edition: Edition, caller: PeerID, *, only_follows: bool) -> None:
        """Those who are admitted only to follow have room of their own, so that they cannot take the members'."""
        alike = {key: each.ask.edition for key, each in self._followers.items() if each.only_follows == only_follows}
        if len(alike) >= self._host.limits.members:
            raise LimitError("it has too many followers (Limits.members)")
        editions, most = set(alike.values()), MOST_FURTHER_EDITIONS if only_follows else MOST_EDITIONS
        if only_follows:
            if edition in self._series:
                return
            editions -= {each.ask.edition for each in self._followers.values() if not each.only_follows}
            if len(editions & {own for (peer, _), own in alike.items() if peer == caller}) >= MOST_EDITIONS_OF_ONE:
                raise LimitError(f"this peer already holds the weights in {MOST_EDITIONS_OF_ONE} other forms or dtypes")
        if len(editions - {edition}) >= most:
            raise LimitError(f"its followers already hold the weights in {most} other forms or dtypes")

    def _forget(self, key: tuple[PeerID, bytes]) -> None:
        if gone := self._followers.pop(key, None):
            if all(follower.ask.edition != gone.ask.edition for follower in self._followers.values()):
                series = self._series.pop(gone.ask.edition)
                series.trim(())
                series.forget_gifts()
                self._unused.clear()
                self._unused = {gone.ask.edition: series}
                self._loop.call_later(_LEAST_PERIOD, self._unused.clear)
            self._changed.notify()

    async def _keep_forgetting(self) -> None:
        with prompt_gil():
            while not await self._changed.until(lambda: not self._followers, _LEAST_PERIOD):
                since = self._loop.time() - _PERIODS_OF_SILENCE * self._period
                for key in [key for key, follower in self._followers.items() if follower.heard_at < since]:
                    self._forget(key)
                self._trim()
        self._membership.publish(is_followed=bool(self._followers))

    def _trim(self) -> None:
        fetched = {stamp for follower in self._followers.values() for stamp in follower.fetching}
        for series in self._series.values():
            series.trim(fetched)

    async def _await(self, wish: Wish, series: Series) -> bool:
        """Return whether there was a seat."""
        kind = wish.least_epoch is None
        if self._seats[kind] >= _SEATS:
            return False
        self._seats[kind] += 1
        try:
            await self._changed.until(lambda: self._can_fulfil(wish, series), min(wish.patience, self._period))
        finally:
            self._seats[kind] -= 1
        return True

    def _can_fulfil(self, wish: Wish, series: Series) -> bool:
        version = self._membership.version
        is_reached = version.is_final or (wish.least_epoch is not None and version.epoch >= wish.least_epoch)
        return is_reached and bool(version.history) and (series.stamp not in wish.known or self._is_stale(series))

    def _is_stale(self, series: Series) -> bool:
        """The rounds within an epoch leave the weights as they are."""
        version = self._membership.version
        return version != series.version and not (version.phase and version.epoch == series.version.epoch)

    async def _bring_up_to_date(self, edition: Edition, series: Series) -> None:
        """A copy that is under way may be older than the question, and the next cannot be."""
        for _ in range(1 + (edition in self._publishing)):
            if self._is_stale(series):
                if edition not in self._publishing:
                    self._publishing[edition] = self._tasks.spawn(self._publish(edition, series))
                if error := await shielded(self._publishing[edition]):
                    raise error

    async def _publish(self, edition: Edition, series: Series) -> Exception | None:
        try:
            await series.publish(self._membership.version)
        except Exception as error:
            return error
        finally:
            del self._publishing[edition]
            self._wanted_at = self._loop.time()
            self._changed.notify()
        return None

    def _doors_for(self, asker: _Follower) -> tuple[Door, ...]:
        """Some of the others at random, with a few first that are fetching what it is."""
        alike = [
            follower
            for follower in self._followers.values()
            if follower is not asker and follower.door.addresses and follower.ask.edition == asker.ask.edition
        ]
        busy = [follower for follower in alike if asker.fetching and asker.fetching[-1] in follower.fetching]
        chosen = [self._host.rng.sample(own, min(len(own), count)) for own, count in ((busy, 2), (alike, _DOORS))]
        return tuple(dict.fromkeys(follower.door for own in chosen for follower in own))


def _part_of(own: Progress) -> int:
    return own.place.stage if own.place else 0
