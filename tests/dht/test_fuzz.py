"""Damaged requests and replies give covey's own error, or something that the node can use."""

import contextlib
import math

from hypothesis import given, settings

from covey.dht.node import present
from covey.dht.protocol import Find, Found, Store
from covey.dht.routing import Contact
from covey.dht.storage import Record, RecordStore, merge
from covey.errors import ProtocolError
from covey.net import Limits
from covey.net.frames import decode, encode
from covey.utils.serialization import pack
from tests.utils.strategies import damaged

RECORDS = [Record(None, pack((1, "a")), 5.0, 2.0, 1.0), Record(pack(("s",)), pack({1: 2}), 6.0, 2.0, 1.0)]
CONTACT = Contact(b"\x12\x20" + bytes(32), ("a:1",))


@settings(max_examples=200)
@given(damaged(encode(Store([(bytes(20), record) for record in RECORDS], False)), encode(Find([bytes(20)], 5, True))))
def test_requests(data):
    store = RecordStore(Limits())
    with contextlib.suppress(ProtocolError):
        match decode(data, Store | Find):
            case Find(keys):
                assert all(len(key) == 20 for key in keys)
            case Store(records):
                for key, record in records:
                    store.put(int.from_bytes(key), record, 0.0)
                assert (store.keys(math.inf), store.nbytes) == ([], 0)


@settings(max_examples=200)
@given(damaged(encode(Found([CONTACT], [(RECORDS, [0]), ([], [])]))))
def test_replies(data):
    with contextlib.suppress(ProtocolError):
        found = decode(data, Found)
        for records, indices in found.answers:
            assert all(found.contacts[index].peer_id for index in indices)
            presented = present(merge(records))
            assert presented is None or math.isfinite(presented.expiration_time)
