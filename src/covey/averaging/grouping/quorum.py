"""Goes on without a silent peer in about a second, if most of the others have not heard from it either.

A link by itself is patient for seconds, since the silence may be on our side. Here each member says whom it has not
heard, and closes its own link to one that a majority has named. So loss stays first-hand, and a minority waits on.
"""

import asyncio
import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from covey.averaging.membership.member import Index
from covey.averaging.membership.roster import Roster
from covey.averaging.round.group import MAX_GROUP_SIZE
from covey.net import Host, PeerID
from covey.net.frames import Message, Token
from covey.net.links.link import Link
from covey.net.transport import Payload

_TICK_SECONDS = 0.1
_TICKS_BEFORE_A_PING = 2
_STALL_SECONDS = 0.5
_VOTE_SECONDS = 5.0  # After we have closed the link. Those with a longer round trip still need our vote.
# A peer that is dropped this many times in a row gets more time, or it could hardly ever count. Any other does not,
# since the others would then wait that long at its next real outage.
_DROPS_OF_A_HABIT = 3
_WAITS_BETWEEN_HICCUPS = 3


class Silent(Message):
    """It replaces the sender's earlier list."""

    index: Index
    peers: Annotated[tuple[Token, ...], msgspec.Meta(max_length=MAX_GROUP_SIZE)]


@dataclasses.dataclass
class _Silence:
    """It is counted in ticks, so that our own stalls are not blamed on the peer."""

    arrivals: int
    ticks: int = 0


@dataclasses.dataclass
class _Drop:
    time: float
    silence: float
    in_a_row: int
    back_at_wait: int | None = None

    @property
    def is_back(self) -> bool:
        return self.back_at_wait is not None

    def is_recent(self, wait: int) -> bool:
        return self.back_at_wait is None or wait - self.back_at_wait < _WAITS_BETWEEN_HICCUPS


class Quorum:
    """It sends nothing unless a member has been kept waiting."""

    def __init__(self, host: Host, key: str, roster: Roster[Any]) -> None:
        self._host, self._key, self._roster, self._loop = host, key, roster, asyncio.get_running_loop()
        self._silences: dict[Link, _Silence] = {}
        self._suspects: set[Link] = set()
        self._drops = collections.OrderedDict[PeerID, _Drop]()
        self._votes: dict[Link, tuple[bytes, ...]] = {}
        self._own_vote: tuple[bytes, ...] = ()
        self._waits, self._is_waiting = 0, False
        self._ticked_at, self._has_seen_silence = self._loop.time(), False
        self._timer: asyncio.TimerHandle | None = None
        host.subscribe(self._topic(roster.me.index), Silent, self._on_vote)

    def close(self) -> None:
        self._host.unsubscribe(self._topic(self._roster.me.index))
        if self._timer:
            self._timer.cancel()

    @property
    def has_seen_silence(self) -> bool:
        """In this wait: ours or another's, and long enough that the others may have gone on without us."""
        return self._has_seen_silence or self._loop.time() - self._ticked_at > _STALL_SECONDS

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._waits, self._is_waiting = self._waits + 1, True
        self._ticked_at, self._has_seen_silence = self._loop.time(), False
        self._note_returns()
        self._keep_ticking()
        try:
            yield
        finally:
            self._is_waiting = False

    def _topic(self, index: int) -> str:
        return f"{self._key}/quorum/{index}"

    def _links(self) -> dict[Link, bool]:
        """To each other peer, with whether it accepts connections."""
        entries, me = self._roster.members.values(), self._host.peer_id
        return {e.watch.link: not e.member.is_client for e in entries if e.watch.link.peer_id != me}

    def _on_vote(self, link: Link, message: Silent, payload: Payload) -> None:
        if (entry := self._roster.members.get(link.peer_id.derive(message.index))) and entry.watch.link is link:
            self._votes[link] = message.peers
            self._drop_the_outvoted(self._links())
            self._keep_ticking()

    def _keep_ticking(self) -> None:
        self._timer = self._timer or self._loop.call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._timer, links = None, self._links()
        self._votes = {link: peers for link, peers in self._votes.items() if link in links and peers}
        if not (self._is_waiting or self._own_vote or self._votes):
            self._silences = {}
            return
        self._note_returns()
        self._silences = {link: self._listen_to(link) for link in links}
        self._suspects = {link for link in links if self._seconds_unanswered(link) >= link.liveness.short_patience}
        self._has_seen_silence = self.has_seen_silence or any(map(self._is_late, links))
        self._ticked_at = self._loop.time()
        self._vote()
        self._drop_the_outvoted(links)
        self._keep_ticking()

    def _note_returns(self) -> None:
        for entry in self._roster.members.values() if self._drops else ():
            link = entry.watch.link
            if (drop := self._drops.get(link.peer_id)) and not (drop.is_back or link.error):
                drop.back_at_wait = self._waits
                if drop.in_a_row >= _DROPS_OF_A_HABIT:
                    link.liveness.allow_for(drop.silence + entry.met_at - drop.time)

    def _listen_to(self, link: Link) -> _Silence:
        silence = self._silences.get(link)
        if silence is None or silence.arrivals != link.liveness.arrivals:
            return _Silence(link.liveness.arrivals)
        silence.ticks += 1
        if silence.ticks == _TICKS_BEFORE_A_PING:
            link.ping()
        return silence

    def _seconds_unanswered(self, link: Link) -> float:
        return (self._silences[link].ticks - _TICKS_BEFORE_A_PING) * _TICK_SECONDS

    def _is_late(self, link: Link) -> bool:
        return self._seconds_unanswered(link) > _STALL_SECONDS + link.liveness.round_trip

    def _vote(self) -> None:
        since = self._loop.time() - _VOTE_SECONDS
        peers = [link.peer_id for link in self._suspects]
        peers += [peer for peer, drop in self._drops.items() if drop.time > since and not drop.is_back]
        if (vote := tuple(sorted(peer.to_bytes() for peer in peers)[:MAX_GROUP_SIZE])) != self._own_vote:
            self._own_vote = vote
            for entry in self._roster.members.values():
                entry.watch.link.post(self._topic(entry.member.index), Silent(self._roster.me.index, vote))

    def _drop_the_outvoted(self, links: dict[Link, bool]) -> None:
        for link in [link for link in links if link in self._suspects and not link.error]:
            if self._silences[link].arrivals == link.liveness.arrivals and self._is_outvoted(link, links):
                silence = self._seconds_unanswered(link)
                earlier = self._drops.pop(link.peer_id, None)
                in_a_row = earlier.in_a_row + 1 if earlier and earlier.is_recent(self._waits) else 1
                self._drops[link.peer_id] = _Drop(self._loop.time(), silence, in_a_row)
                if len(self._drops) > MAX_GROUP_SIZE:
                    self._drops.popitem(last=False)
                link.give_up(f"most peers have not heard from it for {silence:.1f} s")

    def _is_outvoted(self, suspect: Link, links: dict[Link, bool]) -> bool:
        """Of two halves, that with the lowest ID may go on. One member's word alone is never enough."""
        me, name = self._host.peer_id, suspect.peer_id.to_bytes()
        electors = [link for link, is_open in links.items() if is_open or links[suspect] or link is suspect]
        ayes = [me, *(link.peer_id for link in electors if name in self._votes.get(link, ()))]
        everyone = [me, *(link.peer_id for link in electors)]
        return len(ayes) > 1 and 2 * len(ayes) + (min(everyone) in ayes) > len(everyone)
