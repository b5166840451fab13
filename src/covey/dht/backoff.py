"""Nodes that stopped answering, and when to try them again."""

import dataclasses

from covey.dht.routing import Contact

_MAX_DELAY = 30.0
_MAX_ENTRIES = 1024
_FORGET_AFTER = 3600.0


@dataclasses.dataclass
class _Entry:
    contact: Contact
    since: float
    delay: float
    due: float


class Backoff:
    """Lookups skip these nodes; only background probes wait for them. The probes are what reunites a split DHT."""

    def __init__(self, first_delay: float, rate: float) -> None:
        self._first_delay, self._rate = first_delay, rate
        self._entries: dict[int, _Entry] = {}

    def __contains__(self, contact: Contact) -> bool:
        entry = self._entries.get(contact.node_id)
        return entry is not None and entry.contact == contact  # At a new address it gets a new chance.

    def failed(self, contact: Contact, now: float) -> None:
        if contact not in self:
            self._entries[contact.node_id] = _Entry(contact, now, self._first_delay, now + self._first_delay)
            if len(self._entries) > _MAX_ENTRIES:
                del self._entries[next(iter(self._entries))]

    def answered(self, node_id: int) -> bool:
        """Take a node off the list, and return whether it was there."""
        return self._entries.pop(node_id, None) is not None

    def take_due(self, now: float, count: int, *, may_forget: bool) -> list[Contact]:
        """Pick the nodes to probe now, and put off their next turn."""
        overdue = [entry for entry in self._entries.values() if entry.due <= now]
        due = sorted(overdue, key=lambda entry: entry.due)[:count]
        for entry in due:
            entry.delay = min(entry.delay * self._rate, max(_MAX_DELAY, self._first_delay))
            entry.due = now + entry.delay
            if may_forget and now - entry.since > _FORGET_AFTER:
                del self._entries[entry.contact.node_id]
        return [entry.contact for entry in due]
