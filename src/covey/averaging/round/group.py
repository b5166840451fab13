"""A group, and the messages that form one."""

import enum
import math
from typing import Annotated

import msgspec

from covey.averaging.membership.member import Member
from covey.net.frames import Amount, Count, Message, Token

MAX_GROUP_SIZE = 1024
MAX_GATHER_BYTES = 1 << 16
MIN_CHUNK_BYTES = 64
MAX_CHUNK_BYTES = 2 << 20

Positive = Annotated[int, msgspec.Meta(ge=1)]


class AveragingMode(enum.Enum):
    """What a member does in a round: contribute and reduce, only contribute, or only reduce."""

    NODE = 0
    CLIENT = 1  # Contributes, but only dials out, so it owns no slice.
    AUX = 2  # Owns a slice, but contributes nothing and gets no result.


class Seat(msgspec.Struct, array_like=True, frozen=True):
    """What a member brings to one round."""

    member: Member
    ticket: Token  # Names its mailbox for this round.
    auxiliary: bool
    bandwidth: Amount | None  # Mbit/s.
    is_measured: bool  # Rather than declared.
    min_group_size: Positive
    min_slice: Count
    chunk_bytes: Annotated[int, msgspec.Meta(ge=MIN_CHUNK_BYTES, le=MAX_CHUNK_BYTES)]
    gather: Annotated[bytes, msgspec.Meta(max_length=MAX_GATHER_BYTES)]
    may_stand: bool = False  # It would meet the same members for its next round, without asking again.


class Group(msgspec.Struct, array_like=True, frozen=True):
    """The members of a round, in the order in which their inputs are summed."""

    round_id: Token
    seats: Annotated[tuple[Seat, ...], msgspec.Meta(min_length=1, max_length=MAX_GROUP_SIZE)]
    next_indices: tuple[Count, ...]  # Distinct and random: they scatter the members over the next pools.
    index_bits: Annotated[int, msgspec.Meta(ge=0, le=64)]
    is_overdue: bool  # It formed because a window ended.
    last_to_ask: Count  # A position.
    is_standing: bool = False  # No leader formed it. It follows from the round before, so a member may never come.

    def __post_init__(self) -> None:
        if not len(self.seats) == len(self.next_indices) == len({seat.ticket for seat in self.seats}):
            raise ValueError("each seat needs its own ticket and index")
        if self.last_to_ask >= len(self.seats):
            raise ValueError("the last to ask has no seat")

    @property
    def slowest_link(self) -> float:
        """In Mbit/s, among those that are known."""
        return min((seat.bandwidth for seat in self.seats if seat.bandwidth), default=math.inf)

    @property
    def min_size(self) -> int:
        return max(seat.min_group_size for seat in self.seats)

    def position(self, ticket: bytes) -> int | None:
        return next((index for index, seat in enumerate(self.seats) if seat.ticket == ticket), None)


class Ask(Message):
    """A request to the leader."""

    seat: Seat
    tag: Token  # Only equal tags are grouped.
    target_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_GROUP_SIZE)] | None
    awaited: Annotated[list[Token], msgspec.Meta(max_length=MAX_GROUP_SIZE)]  # The IDs that it would wait for.
    is_settled: bool  # It trusts that `awaited` is everyone.
    is_overdue: bool  # Its window has ended.
    is_update: bool  # It replaces an ask with the same ticket, if that still waits.
    max_slowdown: Annotated[float, msgspec.Meta(gt=1, le=1e300)] | None = None
    needs_hub: bool = False  # Only a contributor that accepts connections can tell that nobody is left out.


class Withdraw(Message):
    ticket: Token


class Begin(Message):
    group: Group


class TooFew(Message):
    """An overdue ask found too few others. It stays in the leader's queue."""


class TooSlow(Message):
    """The group went on without the asker, whose ask has left the leader's queue."""

    slowdown: Amount


class Withdrawn(Message):
    pass
