"""The leader's side of grouping. It keeps no clock: askers say when their windows end."""

import random

from covey.averaging.round.group import MAX_GROUP_SIZE, Ask, Begin, Group, TooFew, TooSlow, Withdraw, Withdrawn
from covey.averaging.round.mailbox import mailbox_topic
from covey.averaging.round.speeds import slowdowns
from covey.errors import ProtocolError
from covey.net import Host
from covey.net.links.link import Link, Watch
from covey.net.transport import Payload

# A group, with all that its members gather, must fit one message.
_GROUP_BYTES, _SEAT_BYTES = 12 << 20, 2048


def choose_group(asks: list[Ask]) -> list[Ask] | None:
    """Pick the next group from asks of one tag, in order of arrival, or None if they should wait."""
    reachable = [ask for ask in asks if not ask.seat.member.is_client]
    if not reachable:  # Clients cannot dial each other.
        return next(([ask] for ask in asks if ask.seat.min_group_size == 1 and _may_start([ask])), None)
    fitting = _GROUP_BYTES // (max(len(ask.seat.gather) for ask in asks) + _SEAT_BYTES)
    target = min(fitting, *(ask.target_size or MAX_GROUP_SIZE for ask in asks))
    if len(asks) >= target:
        chosen = asks[:target]
        if target > 1 and reachable[0] not in chosen:
            chosen[-1] = reachable[0]
    elif _may_start(asks):
        chosen = asks
    else:
        return None
    if any(ask.needs_hub for ask in chosen) and all(ask.seat.member.is_client or ask.seat.auxiliary for ask in chosen):
        return None
    return chosen if len(chosen) >= max(ask.seat.min_group_size for ask in chosen) else None


def _may_start(asks: list[Ask]) -> bool:
    if any(ask.is_overdue for ask in asks):
        return True
    if not any(ask.is_settled for ask in asks):
        return False
    present = {ask.seat.member.id.to_bytes() for ask in asks}
    return all(present.issuperset(ask.awaited) for ask in asks)


def find_too_slow(asks: list[Ask]) -> dict[bytes, float]:
    """Return the tickets of those whom a group leaves out, with their slowdowns. The rest must still be a group."""
    limit = min((ask.max_slowdown for ask in asks if ask.max_slowdown), default=None)
    if limit is None:
        return {}
    too_slow: dict[bytes, float] = {}
    seats = [ask.seat for ask in asks]
    for slowdown, seat in sorted(zip(slowdowns(seats), seats, strict=True), key=lambda pair: -pair[0]):
        if slowdown <= limit:
            break
        rest = [other for other in seats if other is not seat and other.ticket not in too_slow]
        if len(rest) >= max(other.min_group_size for other in rest) and not all(o.member.is_client for o in rest):
            too_slow[seat.ticket] = slowdown
    return too_slow


def _is_same(one: Ask, other: Ask) -> bool:
    ours, theirs = one.seat.member, other.seat.member
    return ours.index == theirs.index and ours.contact.peer == theirs.contact.peer


def form_group(asks: list[Ask], rng: random.Random) -> Group:
    size = max(len(asks), min(ask.target_size or len(asks) for ask in asks))
    seats = tuple(sorted((ask.seat for ask in asks), key=lambda seat: seat.member.id))
    return Group(
        round_id=rng.randbytes(12),
        seats=seats,
        next_indices=tuple(rng.sample(range(size), len(asks))),
        index_bits=(size - 1).bit_length(),
        is_overdue=any(ask.is_overdue for ask in asks),
        last_to_ask=seats.index(asks[-1].seat),
    )


class AskQueue:
    """Collects asks and forms groups, whether or not this member is asking itself."""

    def __init__(self, host: Host, topic: str) -> None:
        self._host, self._topic = host, topic
        self._asks: dict[bytes, tuple[Ask, Watch]] = {}
        host.subscribe(topic, Ask | Withdraw, self._on_message)

    def close(self) -> None:
        self._host.unsubscribe(self._topic)
        for ticket in list(self._asks):
            self._remove(ticket)

    def _on_message(self, link: Link, message: Ask | Withdraw, payload: Payload) -> None:
        ticket = message.seat.ticket if isinstance(message, Ask) else message.ticket
        earlier = self._asks.get(ticket)
        if earlier and earlier[1].link.peer_id != link.peer_id:
            raise ProtocolError("it used another peer's ticket")
        if isinstance(message, Withdraw):
            self._remove(ticket)
            link.post(mailbox_topic(ticket), Withdrawn())
            return
        if message.seat.member.contact.peer_id != link.peer_id:
            raise ProtocolError("it asked in another peer's name")
        if earlier:
            earlier[1].cancel()
        elif message.is_update:  # It crossed the `Begin` that answers it.
            return
        else:  # A member has one ask at a time, which also bounds what one peer can leave here.
            for stale in [key for key, (ask, _) in self._asks.items() if _is_same(ask, message)]:
                self._remove(stale)
            if len(self._asks) > self._host.limits.members:  # Our own ask may be one more.
                raise ProtocolError("too many asks are waiting (Limits.members)")
        self._asks[ticket] = (message, link.watch(mailbox_topic(ticket), lambda _: self._remove(ticket)))
        self._settle(message.tag)

    def _settle(self, tag: bytes) -> None:
        while chosen := choose_group(asks := [ask for ask, _ in self._asks.values() if ask.tag == tag]):
            too_slow = find_too_slow(chosen)
            begin = Begin(form_group([ask for ask in chosen if ask.seat.ticket not in too_slow], self._host.rng))
            for ask in chosen:
                self._answer(ask, TooSlow(too_slow[ask.seat.ticket]) if ask.seat.ticket in too_slow else begin)
                self._remove(ask.seat.ticket)
        for ask in asks:
            if ask.is_overdue:
                ask.is_overdue = False
                self._answer(ask, TooFew())

    def _answer(self, ask: Ask, message: Begin | TooFew | TooSlow) -> None:
        watch = self._asks[ask.seat.ticket][1]
        watch.link.post(watch.topic, message)

    def _remove(self, ticket: bytes) -> None:
        if held := self._asks.pop(ticket, None):
            held[1].cancel()
