"""What workers and trainers say to each other about rollouts.

An item stays with its worker until a trainer *claims* it, and the worker grants one claim. A trainer *borrows* copies
beforehand, so that it need not wait for their bytes. So nothing counts twice, and a trainer takes no backlog with it.
"""

import msgspec

from covey.averaging.membership.member import Member
from covey.follow.messages import name_of
from covey.net import Limits, Method
from covey.net.frames import Count, Message, Token

_ENVELOPE_BYTES = 64 << 10


class Item(msgspec.Struct, array_like=True):
    serial: Count  # Among its worker's.
    generation: Count
    epoch: Count
    header: bytes
    chunks: list[bytes]

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(len(chunk) + 8 for chunk in self.chunks)


class Stock(Message):
    """A worker's news."""

    nonce: Token
    number: Count  # It travels by two ways, so the later may come first.
    waiting: Count  # Items of which no trainer has a copy.
    lent: Count
    is_leaving: bool


class Borrow(Message):
    queue: Token
    generation: Count
    least_epoch: Count  # The worker is to drop older items.
    most_bytes: Count  # And larger ones.
    is_hungry: bool  # A copy of what another trainer has borrowed will do.


class Loan(Message):
    item: Item | None
    stale: Count
    oversized: Count
    stock: Stock


def most_item_bytes(limits: Limits) -> int:
    return max(limits.message_bytes - _ENVELOPE_BYTES, 0)


def queues_key(run_id: str) -> str:
    return f"{run_id}_rollouts"


def stock_method(run_id: str, queue: Member) -> Method[Stock, None]:
    return Method(f"{run_id}/rollouts/{queue.index}", Stock, type(None), is_open=True)


def borrow_method(nonce: bytes) -> Method[Borrow, Loan]:
    return Method(f"{name_of(nonce)}/borrow", Borrow, Loan, bulk=True, is_open=True)


def claim_method(nonce: bytes) -> Method[int, bool]:
    return Method(f"{name_of(nonce)}/claim", int, bool, is_open=True)
