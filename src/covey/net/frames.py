"""The headers that travel on a channel."""

import functools
from typing import Annotated, Any, Literal

import msgspec

from covey.errors import ProtocolError
from covey.net.address import MAX_LENGTH
from covey.utils.text import printable

Name = Annotated[str, msgspec.Meta(max_length=1024)]
Token = Annotated[bytes, msgspec.Meta(max_length=64)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]  # The bounds also keep out NaN.

MAX_ADDRESSES, MAX_GATEWAYS, KEY_BYTES = 16, 15, 16
Address = Annotated[str, msgspec.Meta(max_length=MAX_LENGTH)]
AddressList = Annotated[tuple[Address, ...], msgspec.Meta(max_length=MAX_ADDRESSES)]


class Message(msgspec.Struct, array_like=True, tag=True):
    """The base of covey's own messages, which travel as arrays that start with their type's name."""


Scheme = Literal["secret", "token", "authorizer"]


class Credential(msgspec.Struct, array_like=True):
    scheme: Scheme
    proof: Annotated[bytes, msgspec.Meta(max_length=1 << 15)]


class Hello(Message):
    """The dialler's first frame."""

    process: Token  # Tells a restart from a second process with the same identity.
    addresses: AddressList
    link: Token
    is_data: bool
    credential: Credential | None = None  # A data connection needs none, since its link has been admitted.


class Welcome(Message):
    process: Token
    addresses: AddressList
    credential: Credential | None = None


class Refusal(Message):
    """Answers a `Hello`, or ends a link whose peer is not admitted, or no longer."""

    kind: Literal["already linked", "identity in use", "not admitted", "other"]
    reason: str


class Moved(Message):
    addresses: AddressList


class Entrance(msgspec.Struct, array_like=True):
    """A gateway, which passes a connection that begins with `key` on to the sender."""

    addresses: AddressList
    key: Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]


class Entrances(Message):
    gateways: Annotated[tuple[Entrance, ...], msgspec.Meta(max_length=MAX_GATEWAYS)]


class Post(Message):
    topic: Name
    body: msgspec.Raw


class Unheard(Message):
    """Nobody listens to a topic that was posted to."""

    topic: Name


class Ping(Message):
    sent_at: float


class Pong(Message):
    sent_at: float | None  # None when it only acknowledges a long transfer.


class WantConnections(Message):
    count: Count


class Receipt(Message):
    """The bytes that have arrived on data connections so far, by which the sender measures its link."""

    time: Amount  # On the receiver's monotonic clock, so only differences mean anything.
    on_link: Count
    in_all: Count


class Goodbye(Message):
    reason: str


class Open(Message):
    call: int
    method: Name


class Item(Message):
    call: int
    from_caller: bool
    body: msgspec.Raw
    last: bool


class End(Message):
    call: int
    from_caller: bool


class Credit(Message):
    call: int
    from_caller: bool
    nbytes: Count


class Abort(Message):
    call: int
    from_caller: bool
    reason: str


CallFrame = Open | Item | End | Credit | Abort


class Numbered(Message):
    """A frame of a bulk call. Data connections overtake one another, so the receiver restores the order."""

    number: Count
    frame: CallFrame


_Upkeep = Ping | Pong | WantConnections | Receipt | Goodbye | Refusal | Moved | Entrances
LinkFrame = Post | Unheard | Numbered | CallFrame | _Upkeep

encode = msgspec.msgpack.encode


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)


def decode(data: bytes | msgspec.Raw, kind: Any) -> Any:
    """Parse a peer's bytes as the type `kind`, or raise `ProtocolError`."""
    try:
        return _decoder(kind).decode(data)
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {printable(str(error), 200)}") from None
