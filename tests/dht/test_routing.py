"""The parts of Kademlia that need no network."""

import random

import pytest

from covey.dht.backoff import Backoff
from covey.dht.lookup import Lookup
from covey.dht.routing import Contact, RoutingTable

RNG = random.Random(0)
CONTACTS = [Contact(b"\x12\x20" + RNG.randbytes(32), ("a:1",)) for _ in range(150)]


def test_a_full_bucket_keeps_its_elders_and_refills_from_spares():
    a, b, c, d = [contact for contact in CONTACTS if contact.node_id >> 159][:4]
    table = RoutingTable(0, bucket_size=2)
    assert [table.add(contact) for contact in (a, b, a, c, d)] == [None, None, None, b, b]
    assert set(table.contacts.values()) == {a, b}
    table.remove(b.node_id)
    assert set(table.contacts.values()) == {a, d}


@pytest.mark.parametrize("dead_count", [0, 15])
def test_a_lookup_finds_the_nearest_live_nodes_without_asking_most(dead_count):
    rng, tables = random.Random(1), {contact.node_id: RoutingTable(contact.node_id, 8) for contact in CONTACTS}
    for own_id, table in tables.items():
        for contact in rng.sample(CONTACTS, len(CONTACTS)):
            if contact.node_id != own_id:
                table.add(contact)
    live = list(tables)[dead_count:]
    for _ in range(20):
        target, asked = rng.getrandbits(160), []
        lookup = Lookup(target, tables[live[0]].contacts, width=4, parallelism=2)
        while not lookup.done:
            for node in lookup.take_queries():
                asked.append(node)
                if node in live:
                    lookup.on_answer(node, [], tables[node].nearest(target, 8))
                else:
                    lookup.on_failure(node)
        assert lookup.nearest == sorted(live, key=lambda node: node ^ target)[:4]
        assert len(set(asked)) == len(asked) < 25


def test_probes_back_off_up_to_a_ceiling():
    backoff, contact = Backoff(5, 2), CONTACTS[0]
    backoff.failed(contact, 0)
    assert [now for now in range(100) if backoff.take_due(now, 4, may_forget=True)] == [5, 15, 35, 65, 95]
    assert contact in backoff
    assert Contact(contact.peer, ("elsewhere:1",)) not in backoff
    backoff.take_due(4000, 4, may_forget=False)
    assert contact in backoff
    backoff.take_due(5000, 4, may_forget=True)
    assert contact not in backoff
