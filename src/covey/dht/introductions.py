"""Tells clients of new nodes while there are few. No newcomer can find a client, which may know only us."""

from covey.dht.protocol import FIND, PING, DHTProtocol
from covey.dht.routing import Contact
from covey.net import Host
from covey.net.address import heard_from
from covey.net.links.link import Link
from covey.net.transport import Payload
from covey.utils.concurrency.tasks import Tasks

TOPIC = "covey.dht.introduction"

_ENOUGH_NODES = 5


class Introductions:
    def __init__(self, host: Host, protocol: DHTProtocol, tasks: Tasks) -> None:
        self._host, self._protocol, self._tasks = host, protocol, tasks
        self._meeting: set[int] = set()
        host.subscribe(TOPIC, Contact, self._hear)

    def announce(self, newcomer: Contact) -> None:
        if self._host.holds_records and self._linked_nodes() <= _ENOUGH_NODES:
            for link in self._host.links:
                if not _is_node(link):
                    link.post(TOPIC, newcomer)

    def _linked_nodes(self) -> int:
        return sum(map(_is_node, self._host.links))

    def _hear(self, link: Link, newcomer: Contact, _: Payload) -> None:
        contact = Contact(newcomer.peer, heard_from(link.route.is_local, newcomer.addresses))
        is_needed = not self._host.holds_records and self._linked_nodes() + len(self._meeting) < _ENOUGH_NODES
        if is_needed and contact.node_id not in self._meeting and contact.peer_id != self._host.peer_id:
            self._meeting.add(contact.node_id)
            meeting = self._tasks.spawn(self._protocol.ask(contact, FIND, PING))
            meeting.add_done_callback(lambda _: self._meeting.discard(contact.node_id))


def _is_node(link: Link) -> bool:
    return bool(link.addresses) and not link.only_follows
