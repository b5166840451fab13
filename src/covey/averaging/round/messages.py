"""What the members of a round say to each other. A view lists positions in the group, in order."""

from typing import Annotated

import msgspec

from covey.averaging.round.group import MAX_GROUP_SIZE
from covey.net.frames import Amount, Count, Message, Token

View = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_GROUP_SIZE)]
Weights = Annotated[tuple[Amount, ...], msgspec.Meta(max_length=MAX_GROUP_SIZE)]
Claim = Annotated[bytes, msgspec.Meta(max_length=4096)]  # What a member says about its input, for the round's screen.
Claims = Annotated[tuple[Claim, ...], msgspec.Meta(max_length=MAX_GROUP_SIZE)]


class Present(Message):
    """Sent to everyone, early in a round. A member that is not in this round answers it with `Leave`."""


class Ready(Message):
    """In a standing group: the sender's input is final."""


class CallOff(Message):
    """Asks a member of a standing group to leave, unless its input is final by now."""


class WhichGroup(Message):
    """Answers `Present`, from a member whose leader died before telling it the group."""


class Input(Message):
    """One member's part of a chunk, to the chunk's owner."""

    view: View
    chunk: Count
    weight: Amount
    claim: Claim = b""


class Published(Message):
    """A reduced chunk, from its owner, or from a finished member if `is_fetched`."""

    view: View
    chunk: Count
    weights: Weights
    is_fetched: bool
    claims: Claims = ()  # With the last chunk only.


class NewView(Message):
    view: View
    regroups: bool = False  # The sender will look for a new group in place of trying again.


class Done(Message):
    view: View
    weights: Weights


class Fetch(Message):
    pass


class Evict(Message):
    accuser: Count


class Leave(Message):
    reason: str
    regroups: bool = False


RoundMessage = Present | Ready | CallOff | WhichGroup | Input | Published | NewView | Done | Fetch | Evict | Leave


class Envelope(Message):
    round_id: Token
    sender: Token  # Its ticket.
    message: RoundMessage
