"""Where one ask's answers arrive, and then its round's messages.

The mailbox opens before the ask is sent, so a groupmate that hears of the group first can start at once.
That of a standing group opens during the round before.
Once it has closed, posts to it bounce, and the sender knows not to wait.
"""

from collections.abc import Callable

from covey.averaging.round.group import Begin, Group, TooFew, TooSlow, Withdrawn
from covey.averaging.round.messages import CallOff, Envelope, Leave, Present, Ready, RoundMessage, WhichGroup
from covey.errors import ProtocolError
from covey.net import Host
from covey.net.frames import encode
from covey.net.links.link import Link
from covey.net.transport import OwnedPayload, Payload
from covey.utils.concurrency.tasks import Signal

_ENVELOPE_COST = 1024

Recipient = Callable[[Link, Envelope, Payload], None]


def mailbox_topic(ticket: bytes) -> str:
    return f"round/{ticket.hex()}"


class Mailbox:
    def __init__(self, host: Host, changed: Signal, ticket: bytes | None = None) -> None:
        self.ticket = ticket or host.rng.randbytes(12)
        self.is_closed, self._is_standing = False, ticket is not None
        self.group: Group | None = None
        self.answer: TooFew | TooSlow | Withdrawn | None = None  # The leader's latest, until the asker clears it.
        self._host, self._changed = host, changed
        self._early: list[tuple[Link, Envelope, Payload]] = []
        self._early_bytes = 0
        self.is_orphan = False
        self._recipient: Recipient | None = None
        host.subscribe(mailbox_topic(self.ticket), Begin | TooFew | TooSlow | Withdrawn | Envelope, self._on_message)

    def orphan(self) -> None:
        """The leader is gone, perhaps after telling others of a group that we are in: ask whoever greets us."""
        self.is_orphan = True
        for link, envelope, _ in self._early:
            self._answer_greeting(link, envelope, WhichGroup())

    def forward_to(self, recipient: Recipient) -> None:
        """Hand over the round's messages, the early ones first."""
        self._recipient = recipient
        early, self._early = self._early, []
        for link, envelope, payload in early:
            try:
                self._deliver(recipient, link, envelope, payload)
            except ProtocolError as error:
                link.close(str(error))

    def close(self) -> None:
        self.is_closed = True
        self._host.unsubscribe(mailbox_topic(self.ticket))
        for link, envelope, _ in self._early:
            self._answer_greeting(link, envelope, Leave("it stopped looking for a group", self._is_standing))
        self._early.clear()
        self._recipient = None

    def _on_message(
        self, link: Link, message: Begin | TooFew | TooSlow | Withdrawn | Envelope, payload: Payload
    ) -> None:
        match message:
            case Envelope() if self._recipient:
                self._deliver(self._recipient, link, message, payload)
                return
            case Envelope():
                self._keep(link, message, payload)
                if self._is_standing and isinstance(message.message, CallOff | Leave):
                    self.close()
                return
            case Begin() if message.group.position(self.ticket) is None:
                raise ProtocolError("it sent a group that we are not in")
            case Begin():
                self.group = self.group or message.group
            case _:
                self.answer = message
        self._changed.notify()

    def _keep(self, link: Link, envelope: Envelope, payload: Payload) -> None:
        self._early_bytes += payload.nbytes + len(encode(envelope)) + _ENVELOPE_COST
        if self._early_bytes > self._host.limits.buffered_bytes:
            raise ProtocolError("it sent too much before the round began (Limits.buffered_bytes)")
        data = memoryview(bytearray(payload.nbytes))
        payload.read_into(data)
        self._early.append((link, envelope, OwnedPayload(data)))
        if self.is_orphan:
            self._answer_greeting(link, envelope, WhichGroup())

    def _deliver(self, recipient: Recipient, link: Link, envelope: Envelope, payload: Payload) -> None:
        if self.group and envelope.round_id == self.group.round_id:
            recipient(link, envelope, payload)
        else:
            self._answer_greeting(link, envelope, Leave("it joined another group", self._is_standing))

    def _answer_greeting(self, link: Link, envelope: Envelope, answer: RoundMessage) -> None:
        if isinstance(envelope.message, Present | Ready):
            link.post(mailbox_topic(envelope.sender), Envelope(envelope.round_id, self.ticket, answer))
