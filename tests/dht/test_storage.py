import itertools
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from covey.dht.storage import Record, RecordStore, Verdict, merge
from covey.net import Limits
from tests.dht.model import Model


def record(version, subkey=None, value=b"v", lifetime=100.0, remaining=None):
    return Record(subkey, value, version, lifetime, lifetime if remaining is None else remaining)


@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from([None, b"", b"a"]), st.integers(0, 8), st.integers(0, 2))))
def test_a_store_follows_the_model(steps):
    store, model, now = RecordStore(Limits()), Model(), 0
    for number, (key, subkey, lifetime, pause) in enumerate(steps):
        value = b"%d" % number
        verdict = store.put(key, record(now + lifetime, subkey, value, lifetime), now, sender=number % 2)
        assert (verdict is Verdict.STORED) == model.store(key, value, now + lifetime, subkey, now)
        now += pause
        assert {held.subkey: (held.value, now + held.remaining) for held in store.get(key, now)} == model.live(key, now)
    assert (store.keys(now + 9), store.nbytes) == ([], 0)


def test_a_copy_cannot_outlive_its_lifetime_or_come_back():
    store = RecordStore(Limits())
    assert store.put(1, record(5, lifetime=10, remaining=1000), 0) is Verdict.STORED
    assert store.put(1, record(5, lifetime=10), 9) is Verdict.KNOWN
    assert store.get(1, 10) == []
    assert store.put(1, record(5, lifetime=10), 11) is Verdict.STALE
    assert store.put(1, record(5, lifetime=10), 1000) is Verdict.STORED


def test_a_copy_cannot_bring_back_what_was_superseded():
    store = RecordStore(Limits())
    store.put(1, record(9, lifetime=10), 5)
    assert store.put(1, record(8, remaining=80), 20, is_copy=True) is Verdict.STALE
    assert store.put(1, record(7, remaining=98), 20, is_copy=True) is Verdict.STORED  # Written after the other's end.

    for now, written in enumerate([record(1, b"a"), record(3), record(4, b"b")], 21):
        assert store.put(2, written, now) is Verdict.STORED
    for subkey in (b"a", b"never seen"):
        assert store.put(2, record(1, subkey, remaining=91), 30, is_copy=True) is Verdict.STALE
    assert store.put(2, record(2, b"later", remaining=95), 30, is_copy=True) is Verdict.STORED


def test_copies_leave_room_for_writes():
    store, large = RecordStore(Limits(stored_bytes=80_000)), record(1, value=bytes(9600))
    copied = [store.put(key, large, 0, sender=key // 4, is_copy=True) is Verdict.STORED for key in range(12)]
    assert copied == [True, True, True, False] * 2 + [False] * 4
    assert store.put(20, large, 0, sender=0) is store.put(21, large, 0, sender=2) is Verdict.STORED


def test_merging_does_not_depend_on_the_order_of_replicas():
    old_a, a, plain, b, newest = record(1, b"a"), record(2, b"a"), record(3), record(4, b"b"), record(5)
    for records, expected in [([old_a, a, plain, b], [b, a]), ([a, b, newest, plain], [newest])]:
        for order in itertools.permutations(records):
            assert merge(order) == expected


def test_a_cache_drops_its_oldest_keys():
    by_count = RecordStore(Limits(), evict=True, max_keys=2)
    by_size = RecordStore(Limits(stored_bytes=25_000), evict=True)
    for cache in (by_count, by_size):
        for key in range(5):
            cache.put(key, record(1, value=bytes(10_000)), 0, sender="one")
        assert cache.keys(0) == [3, 4]


def test_rewriting_a_record_that_never_expires_takes_no_more_memory():
    store = RecordStore(Limits())
    tracemalloc.start()
    try:
        for version in range(6000):
            store.put(1, record(version, lifetime=1e300), version)
        assert tracemalloc.get_traced_memory()[0] < 300_000
    finally:
        tracemalloc.stop()
