"""Finding a group: windows, who is worth waiting for, and Moshpit's rotating pools."""

import asyncio
import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import msgspec

from covey.averaging.grouping.candidates import CandidatePool, PendingAsk
from covey.averaging.grouping.quorum import Quorum
from covey.averaging.grouping.search import Search
from covey.averaging.grouping.standing import StandingGroup, is_up_to_date
from covey.averaging.membership.member import Member
from covey.averaging.membership.terms import Terms
from covey.averaging.round.group import MAX_GROUP_SIZE, Ask, Group, Seat, TooFew, TooSlow
from covey.averaging.round.mailbox import Mailbox
from covey.averaging.round.workload import Outcome
from covey.averaging.step import Step
from covey.dht import DHTNode
from covey.errors import GroupingError, LimitError, MismatchError, TooSlowError
from covey.net import PeerID
from covey.utils.concurrency.tasks import Signal, Tasks

logger = logging.getLogger(__name__)

MAX_GROUP_BITS = 256

_QUIET_SECONDS = 2.0  # With no arrival for this long, peers that started together have all met.
_WARNING_SECONDS = 30.0
_COUNT_SECONDS = 3600.0
_COUNT_SLOTS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupingOptions:
    target_size: int | None = None
    min_size: int = 2
    window: float = 5.0
    request_timeout: float = 3.0
    max_slowdown: float | None = None

    def __post_init__(self) -> None:
        if max(self.min_size, self.target_size or 0) > MAX_GROUP_SIZE:
            raise LimitError(f"a group has at most {MAX_GROUP_SIZE} members; use initial_group_bits for a larger swarm")


def check_group_bits(bits: object) -> str:
    if not isinstance(bits, str) or bits.strip("01") or len(bits) > MAX_GROUP_BITS:
        raise ValueError(f"group bits must be a string of at most {MAX_GROUP_BITS} zeros and ones, not {bits!r}")
    return bits


class Fallback(Protocol):
    """What a client knows of the run that its groups are for."""

    changed: Signal

    @property
    def me(self) -> Member:
        """With addresses, while others can call it."""

    def hubs(self) -> list[Member]:
        """The others that it can call."""

    def obstacle(self) -> str | None:
        """Why it must not be a group by itself."""

    def is_cut_off(self) -> bool:
        """Whether any group would lack all the other trainers. An auxiliary is no company."""

    def note_absent(self, absent: Iterable[PeerID]) -> None: ...


class Matchmaker:
    """One member's search for groups, one at a time."""

    def __init__(
        self, node: DHTNode, prefix: str, me: Member, terms: Terms, options: GroupingOptions, bits: str
    ) -> None:
        self.bits = bits
        self._node, self._prefix, self._me, self._terms, self._options = node, prefix, me, terms, options
        self._now = asyncio.get_running_loop().time
        self._round_count = 0
        self._pool: CandidatePool | None = None
        self._visited: dict[str, CandidatePool] = {}
        self._has_grouped = False
        self._fallback: Fallback | None = None
        self._standing: StandingGroup | None = None
        self._tasks = Tasks()

    async def start(self) -> None:
        # A count just one ahead belongs to peers that started with us, and our pool may still be filling.
        if self.bits and (count := await self._highest_count()) > 1:
            self._round_count = count
        self._enter(self.bits)

    def follow(self, fallback: Fallback) -> None:
        """For a client that visits its pools: be wherever `fallback` is, and never fork its run."""

        def keep_up() -> None:
            self._me = fallback.me
            for pool in self._visited.values():
                pool.roster.move(self._me.contact.addresses)
                for hub in fallback.hubs():
                    pool.roster.introduce(hub)

        self._fallback = fallback
        fallback.changed.listen(keep_up)
        keep_up()

    def visit(self, names: Sequence[str]) -> None:
        """In place of `start`: look for groups in the first of these pools, and be a member of them all."""
        for name in [name for name in self._visited if name not in names]:
            self._visited.pop(name).close()
        for name in names:
            if name not in self._visited:
                key = f"{self._prefix}.0b{name}"
                window, is_brief = self._options.window, len(set(names)) > 1
                self._visited[name] = CandidatePool(self._node, key, self._me, self._terms, window, is_brief=is_brief)
        self._pool = self._visited[names[0]] if names else None

    def close(self) -> None:
        self._tasks.cancel()
        self.decline()
        if self._pool and not self._visited:
            self._pool.close()
        self.visit([])

    @property
    def may_meet_again(self) -> bool:
        """Whether the members of a round would find each other if they asked for a group once more."""
        return not (self.bits or self._rotates)

    @property
    def standing_size(self) -> int:
        """Zero unless a group stands. Any thread may ask."""
        return standing.size if (standing := self._standing) else 0

    def decline(self) -> None:
        """Stay away from the standing group, if there is one."""
        if self._standing:
            self._standing.close()
            self._standing = None

    @contextlib.contextmanager
    def meeting(self, group: Group, ticket: bytes) -> Iterator[Callable[[Outcome], None]]:
        """Around a round. Its group stands for the next one if the function that this yields gets its result."""
        if not all(seat.may_stand for seat in group.seats):
            yield lambda outcome: None
            return
        self._standing = standing = StandingGroup(self._node.host, ticket)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.decline)
            yield standing.follow
            on_failure.pop_all()

    @property
    def quorum(self) -> Quorum:
        """Of those among whom we look for our next group."""
        return self._enter(self.bits).quorum

    def is_current(self, group: Group, step: Step, seat: Seat) -> bool:
        """Whether a standing group is still the one that we would ask for."""
        pool = self._enter(self.bits)
        if not (self.may_meet_again and step.is_wanted() and self._is_informed(pool, step)) or self._misses_anyone():
            return False
        awaited = self._awaited(pool, step)
        seat = self._seat_now(seat, awaits_anyone=bool(awaited))
        return is_up_to_date(group, seat, None if step.is_passive else set(awaited))

    async def await_members(self, step: Step, unready: Callable[[], Sequence[Member]], changed: Signal) -> bool:
        """Return whether a standing group has gathered, or False as soon as a leader should decide instead.

        That leaves half of the window, in which those who have come can ask.
        """
        pool, search = self._enter(self.bits), Search(step, self._options.window, self._options.request_timeout)

        def is_settled() -> bool:
            missing = {member.id for member in unready()}
            return not (
                missing and step.is_wanted() and (step.is_passive or missing.issubset(self._awaited(pool, step)))
            )

        with pool.roster.changed.listening(changed.notify), step.changed.listening(changed.notify):
            await changed.until(is_settled, None if step.is_passive else search.halfway - self._now())
        return not unready()

    def renew_window(self, step: Step) -> None:
        """After a round that regroups. Its members end it at different moments, and must all get to ask."""
        step.window_end = max(step.window_end or 0.0, self._now() + self._options.window / 2)

    async def find_group(self, step: Step, seat_for: Callable[[bytes], Seat]) -> tuple[Group, Mailbox]:
        """Return a group with its mailbox, which the caller must close; or raise `GroupingError`."""
        if (standing := self._standing) and standing.size and (step.is_triggered or step.is_drafted):
            same, mailbox = standing.group(step.tag), standing.mailbox
            if self.is_current(same, step, seat_for(mailbox.ticket)):
                self._standing, mailbox.group = None, same
                return same, mailbox
        self.decline()
        if step.is_drafted:
            raise GroupingError("no group stands, to which a draft could go")
        search = Search(step, self._options.window, self._options.request_timeout)
        dropped_bits = 0
        while True:
            bits = self.bits[dropped_bits:]
            pool = self._enter(bits)
            with contextlib.ExitStack() as unless_grouped:
                mailbox = Mailbox(self._node.host, search.changed)
                unless_grouped.callback(mailbox.close)
                if group := await self._ask(pool, mailbox, search, seat_for(mailbox.ticket), bits):
                    unless_grouped.pop_all()
                    self._rotate(group, mailbox.ticket)
                    return group, mailbox
            count = await self._highest_count()
            if count > self._round_count:
                self._round_count = count
            else:
                dropped_bits += 1
            search.start_window()

    async def _ask(self, pool: CandidatePool, mailbox: Mailbox, search: Search, seat: Seat, bits: str) -> Group | None:
        """Wait in one pool. Return None after a whole lonely window, if there is a wider pool to try."""
        step, pending = search.step, PendingAsk(pool, mailbox)
        awaited: list[PeerID] = []
        is_cut_off, patient_until = False, math.inf if step.is_passive else search.halfway
        with contextlib.ExitStack() as stack:
            stack.callback(pending.conclude)
            stack.enter_context(pool.roster.changed.listening(search.changed.notify))
            stack.enter_context(step.changed.listening(search.changed.notify))
            if self._fallback:
                stack.enter_context(self._fallback.changed.listening(search.changed.notify))
            while mailbox.group is None:
                if isinstance(mailbox.answer, TooSlow):
                    raise TooSlowError(
                        f"the others under '{self._prefix}' went on without this peer, whose link would make their "
                        f"rounds {mailbox.answer.slowdown:.1f} times as long; raise max_slowdown to keep it"
                    )
                if isinstance(mailbox.answer, TooFew):
                    mailbox.answer = None
                    pending.forget_overdue()
                    if self._end_lonely_window(pool, search) and bits:
                        return None
                was_cut_off, is_cut_off = is_cut_off, self._fallback is not None and self._fallback.is_cut_off()
                if was_cut_off and not is_cut_off:
                    search.start_whole_window()
                now = self._now()
                if pending.has_just_lost_its_leader():
                    # It may have told others of a group with us in it. They need a moment to tell us.
                    step.window_end = max(step.window_end or 0.0, now + self._options.request_timeout)
                if now >= search.window_end and (step.is_passive or not step.may_time_out()):
                    search.extend_window()
                if now >= step.deadline or not step.is_wanted():
                    raise self._failure(pool, search)
                settled_at = self._settled_at(pool, step)
                if now >= patient_until:  # Beside such a wait, a round trip to the leader is nothing.
                    seat = msgspec.structs.replace(seat, may_stand=False)
                if self._is_informed(pool, step):
                    awaited = self._awaited(pool, step)
                    ask = Ask(
                        seat=self._seat_now(seat, awaits_anyone=bool(awaited) and now < search.window_end),
                        tag=step.tag,
                        target_size=self._options.target_size,
                        awaited=[id_.to_bytes() for id_ in awaited[:MAX_GROUP_SIZE]],
                        is_settled=now >= settled_at,
                        is_overdue=now >= search.window_end,
                        is_update=False,
                        max_slowdown=self._options.max_slowdown,
                        needs_hub=self._misses_anyone(),
                    )
                    pending.update(ask)
                moments = [at for at in (settled_at, patient_until, search.window_end, step.deadline) if at > now]
                await search.changed.wait(min([*moments, now + _WARNING_SECONDS]) - now)

        present = {seat.member.id for seat in mailbox.group.seats}
        step.absent = [id_ for id_ in awaited if id_ not in present] if mailbox.group.is_overdue else []
        pool.attendance.note_group(present, step.absent, search.started_at)
        if self._fallback and step.absent:
            self._fallback.note_absent(step.absent)
        return mailbox.group

    @property
    def _rotates(self) -> bool:
        return len(self._visited) > 1

    def _is_informed(self, pool: CandidatePool, step: Step) -> bool:
        """Whether we know who is there."""
        is_cut_off = self._fallback is not None and self._fallback.is_cut_off()
        return pool.roster.is_synced and not (pool.roster.is_in_doubt or is_cut_off) and step.is_informed()

    def _misses_anyone(self) -> bool:
        """Rotating groups always do, and make up for it by averaging their weights."""
        return bool(self._fallback and not self._rotates and self._fallback.obstacle())

    def _seat_now(self, seat: Seat, *, awaits_anyone: bool) -> Seat:
        """A client that loses its hub in a round loses everyone, so it asks for a round that then counts for nobody."""
        if self._fallback is None:
            return seat
        least = 2 if self._misses_anyone() or (awaits_anyone and not self._rotates) else 1
        return msgspec.structs.replace(seat, member=self._me, min_group_size=max(seat.min_group_size, least))

    def _awaited(self, pool: CandidatePool, step: Step) -> list[PeerID]:
        if self.bits:
            return []
        if step.awaited:
            # Those of a rotating group are known only through its pool.
            return sorted(id_ for id_ in step.awaited() if not self._rotates or id_ in pool.roster.members)
        pool.attendance.signal_interest(self._now())
        excused = step.excused()
        return [id_ for id_ in pool.attendance.awaited() if id_ not in excused]

    def _settled_at(self, pool: CandidatePool, step: Step) -> float:
        """From when a group may start short, just because everyone whom we know has asked."""
        # In a rotating pool, an early short group would strand those who are still on their way.
        if self.bits or step.is_passive:
            return float("inf")
        if step.awaited or self._visited or self._has_grouped:
            return 0.0
        quiet = self._options.window if self._options.target_size else min(_QUIET_SECONDS, self._options.window)
        return pool.roster.last_arrival + quiet

    def _end_lonely_window(self, pool: CandidatePool, search: Search) -> bool:
        """Raise if waiting on is pointless or unwanted. Return whether the window was a whole one."""
        roster = pool.roster
        if self._fallback:
            self._fallback.note_absent(roster.members)
        blocked = roster.recent_strangers() or any(absentee.is_alive for absentee in roster.absentees.values())
        if not search.step.allow_retries or (blocked and not roster.members):
            raise self._failure(pool, search)
        if self._now() - search.warned_at >= _WARNING_SECONDS:
            search.warned_at = self._now()
            logger.warning("Still waiting: %s", self._failure(pool, search))
        roster.hurry()
        was_whole = search.is_whole_window
        search.start_window()
        return was_whole

    def _failure(self, pool: CandidatePool, search: Search) -> GroupingError:
        roster = pool.roster
        strangers = [f"peer {s.member.id} differs from us: {s.difference}" for s in roster.recent_strangers()]
        causes = strangers[:3] + [str(absentee.error) for absentee in roster.absentees.values()][:3]
        if roster.members:
            names = ", ".join(map(str, list(roster.members)[:3])) + (", ..." if len(roster.members) > 3 else "")
            causes.append(f"{len(roster.members)} other peers are live ({names}), but too few called step() in time")
        if obstacle := self._fallback and self._fallback.obstacle():
            causes.append(obstacle)
        elif self._me.is_client and all(entry.member.is_client for entry in roster.members.values()):
            causes.append("this peer is in client mode, so it needs a partner that accepts connections")
        if not causes:
            causes.append("no other peer is there; check that all use the same prefix, group bits and initial_peers")
        kind = MismatchError if strangers and not roster.members else GroupingError
        waited = self._now() - search.started_at
        size = max(self._options.min_size, 2 if obstacle else 1)
        return kind(f"no group of {size} formed under '{self._prefix}' in {waited:.1f} s: {'; '.join(causes)}")

    def _enter(self, bits: str) -> CandidatePool:
        if self._visited and self._pool:
            return self._pool
        # The count keeps a fast peer out of a pool that is still filling for the round before.
        key = f"{self._prefix}.0b{bits}.{self._round_count}" if bits else f"{self._prefix}.0b"
        if self._pool is None or self._pool.key != key:
            if self._pool:
                self._pool.close()
            self._pool = CandidatePool(self._node, key, self._me, self._terms, self._options.window)
        return self._pool

    def _rotate(self, group: Group, ticket: bytes) -> None:
        """Move to the next pool now, so that its members are found and dialled while this round runs."""
        self._has_grouped = True
        if not self.bits:
            return
        position = group.position(ticket) or 0
        suffix = f"{group.next_indices[position]:0{group.index_bits}b}" if group.index_bits else ""
        self.bits = (self.bits + suffix)[-len(self.bits) :]
        self._round_count += 1
        self._enter(self.bits)
        if position == 0:
            # Unsigned, so that leaders share a few slots. Any peer could sign a false count, so owners would not help.
            count, expiration = self._round_count, self._node.wall_clock() + _COUNT_SECONDS
            self._tasks.spawn(self._node.store(f"{self._prefix}.count", count, expiration, subkey=count % _COUNT_SLOTS))

    async def _highest_count(self) -> int:
        found = await self._node.get(f"{self._prefix}.count", latest=True)
        entries = found.value.values() if found and isinstance(found.value, dict) else ()
        counts = [getattr(entry, "value", None) for entry in entries]
        return max((count for count in counts if isinstance(count, int) and count < 1 << 62), default=0)
