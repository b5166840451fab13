"""Swarms of nodes on loopback sockets."""

import asyncio
import math
import random
import time

import pytest

from covey.dht import DHTID, DHTNode, protocol
from covey.dht.routing import Contact
from covey.errors import IdentityInUseError, LimitError, NotRunningError, RemoteError, UnreachableError
from covey.net import Identity, Limits
from covey.net.links import linking
from tests.dht.model import Model
from tests.net.support import link, until

LATER = time.time() + 10_000


def holds(node, key, where="storage"):
    return bool(getattr(node.protocol, where).get(DHTID.generate(key), asyncio.get_running_loop().time()))


async def test_a_swarm_follows_the_model(join):
    nodes = [await join(cache_locally=False) for _ in range(12)] + [await join(client_mode=True, cache_size=0)]
    rng, model = random.Random(0), Model()
    for step in range(150):
        key, subkey = rng.choice(["a", b"a", ("a", 1), 0]), rng.choice([None, 0, "", "x", (1, 2)])
        expiration = rng.choice([5.0, *(LATER + step + offset for offset in range(-12, 3))])
        stored = await rng.choice(nodes).store(key, (step, [step]), expiration, subkey)
        assert stored == model.store(key, (step, [step]), expiration, subkey, time.time())
        assert await rng.choice(nodes).get(key, latest=True) == model.get(key, time.time())


@pytest.mark.parametrize("subkey", [0, "", False, b"", ()])
async def test_subkeys_that_are_false(join, subkey):
    writer, reader = await join(), await join(client_mode=True)
    assert await writer.store("key", None, LATER, subkey)
    found = await reader.get("key")
    assert found == ({subkey: (None, LATER)}, LATER)
    assert [type(name) for name in found.value] == [type(subkey)]


async def test_a_cached_plain_value_hides_no_entry_of_the_dictionary_that_displaced_it(join):
    writer, reader = await join(), await join(client_mode=True)
    await writer.store("key", "plain", LATER + 2)
    await reader.get("key")
    assert await writer.store("key", "b", LATER + 3, "b")
    assert await writer.store("key", "a", LATER + 1, "a")
    for latest in (True, False):
        assert (await reader.get("key", latest)).value == {"a": ("a", LATER + 1), "b": ("b", LATER + 3)}


async def test_records_expire_everywhere_and_entries_separately(join):
    writer, reader, loop, jump = await join(), await join(client_mode=True), asyncio.get_running_loop(), 0
    for node in (writer, reader):
        node._now = node.protocol._now = lambda: loop.time() + jump
    await writer.store_many(["plain", "dict", "dict"], [1, 2, 3], [LATER, LATER, LATER + 5000], [None, "a", "b"])
    assert len((await reader.get_many(["plain", "dict"]))["dict"].value) == 2
    jump = 12_000
    for node in (writer, reader):
        expected = {"plain": None, "dict": ({"b": (3, LATER + 5000)}, LATER + 5000)}
        assert await node.get_many(["plain", "dict"]) == expected


@pytest.mark.parametrize("skew", [-1e6, 1e6])
async def test_wall_clocks_may_disagree_and_jump(join, skew):
    jump = 0
    holder = await join(wall_clock=lambda: 5e6 + jump)
    writer = await join(wall_clock=lambda: 5e6 + skew + jump, client_mode=True)
    assert await writer.store("key", "value", 5e6 + skew + 1000)
    for jump in (0, 1e8, -1e8):  # noqa: B007
        assert await holder.get("key") == await writer.get("key", latest=True) == ("value", 5e6 + skew + 1000)
    (record,) = holder.protocol.local_records(DHTID.generate("key"))
    assert 800 < record.remaining <= 1000


async def test_bulk_calls_and_replicas_on_exactly_the_nearest_nodes(join):
    nodes = [await join(num_replicas=3) for _ in range(10)]
    keys = list(range(1100))
    assert await nodes[3].store_many(keys, [-key for key in keys], LATER) == dict.fromkeys(keys, True)
    for key in keys[::10]:
        nearest = sorted(nodes, key=lambda node: node.node_id ^ DHTID.generate(key))[:3]
        assert {node for node in nodes if holds(node, key)} == set(nearest)
    assert await nodes[3].store_many([1, "k"], [0, 0], LATER, [None, "s"]) == {1: False, ("k", "s"): True}
    await nodes[0].shutdown()
    await nodes[1].shutdown()
    assert await nodes[9].get_many([*keys, "absent"]) == {key: (-key, LATER) for key in keys} | {"absent": None}


@pytest.mark.parametrize(("size", "limits"), [(700_000, Limits()), (20_000, Limits(message_bytes=100_000))])
async def test_bulk_calls_that_need_several_messages(join, size, limits):
    await join(limits=limits)
    client, values = await join(limits=limits, client_mode=True), [bytes([key]) * size for key in range(30)]
    assert all((await client.store_many(range(30), values, LATER)).values())
    assert [found.value for found in (await client.get_many(range(30))).values()] == values


@pytest.mark.parametrize(("options", "seen"), [({}, 1), ({"cache_locally": False}, 2), ({"cache_size": 0}, 2)])
async def test_any_copy_will_do_unless_the_latest_is_wanted(join, options, seen):
    writer, reader = await join(), await join(client_mode=True, **options)
    await writer.store("key", 1, LATER)
    await reader.get("key")
    await writer.store("key", 2, LATER + 1)
    assert (await reader.get("key")).value == seen
    assert (await reader.get("key", latest=True)).value == (await reader.get("key")).value == 2
    await reader.store("key", 3, LATER + 2)
    assert (await reader.get("key")).value == 3


async def test_a_reader_leaves_a_copy_on_the_nearest_node_that_had_none(join):
    nodes = sorted([await join(), await join()], key=lambda node: node.node_id ^ DHTID.generate("key"))
    reader = await join(client_mode=True, num_workers=1)
    nodes[1].protocol.storage.put(DHTID.generate("key"), reader._record(1, LATER, None), reader._now())
    assert await reader.get("key") == (1, LATER)
    await until(lambda: holds(nodes[0], "key", "cache"))


async def test_records_outlive_all_their_first_holders(join):
    node, keys = await join(), list(range(600))
    await node.store_many(keys, keys, LATER)
    for _ in range(3):
        heir = await join()
        await until(lambda heir=heir: holds(heir, keys[-1]))
        await node.shutdown()
        node = heir
    assert await node.get_many(keys) == {key: (key, LATER) for key in keys}


async def test_a_swarm_shrinks_without_a_pause(join):
    nodes, keys = [await join(num_replicas=2) for _ in range(8)], range(40)
    await nodes[0].store_many(keys, keys, LATER)
    for node in nodes[:-1]:
        await node.shutdown()
    assert await nodes[-1].get_many(keys) == {key: (key, LATER) for key in keys}


async def test_a_client_hears_of_a_node_that_could_not_have_found_it(join):
    first, client = await join(), await join(client_mode=True)
    await first.store("key", 1, LATER)
    second = await join()
    await until(lambda: second.node_id in client.protocol.table.contacts)
    await first.shutdown()
    assert await client.get("key") == (1, LATER)


async def test_hand_overs_are_few_however_many_nodes_come(bench, join):
    node, offers, proceed = await join(num_replicas=20, wait_timeout=1000), [], asyncio.Event()
    await node.store("key", 1, LATER)

    async def stall(request, caller):
        offers.append(request)
        await proceed.wait()
        return protocol.Wanted([False], 0.0)

    async def find(request, caller):
        return protocol.Found([], [])

    for _ in range(8):
        host = await bench.host()
        host.serve(protocol.OFFER, stall)
        host.serve(protocol.FIND, find)
        await (await link(host, node.host)).call(protocol.FIND, protocol.PING)
    await until(lambda: len(offers) >= 4)
    assert await (await join(client_mode=True)).get("key") == (1, LATER)
    assert len(offers) == 4
    proceed.set()
    await until(lambda: len(offers) == 8)


async def test_a_silent_node_is_skipped_until_it_answers_a_probe(bench, join):
    node, host = await join(wait_timeout=0.05, blacklist_time=0), await bench.host()
    asked, is_silent = [], True

    async def find(request, caller):
        asked.extend(request.keys)
        return protocol.Found([], [])

    host.serve(protocol.FIND, find)
    proxy = await bench.proxy(node.host)
    await (await host.dial(proxy.address)).call(protocol.FIND, protocol.PING)
    held = bytearray()

    def hold_back(data):
        held.extend(data)
        released = b"" if is_silent else bytes(held)
        del held[: len(released)]
        return released

    proxy.upstream = hold_back
    assert await node.store("key", 1, LATER)
    assert len(node.protocol.table) == 0
    assert await node.store("other key", 1, LATER)
    is_silent = False
    await until(lambda: len(node.protocol.table) == 1)
    assert DHTID.generate("key").to_bytes(20) in asked
    assert DHTID.generate("other key").to_bytes(20) not in asked


async def test_a_failure_at_an_old_address_does_not_evict_a_node_that_moved(bench, join):
    node, peer = await join(), Identity().peer_id.to_bytes()
    node.protocol.table.add(moved := Contact(peer, (bench.silent_address(),)))
    assert await node.protocol.ask(Contact(peer, (bench.dead_address(),)), protocol.FIND, protocol.PING) is None
    assert list(node.protocol.table.contacts.values()) == [moved]


async def test_a_peer_is_found_by_its_id_alone(join):
    nodes = [await join() for _ in range(3)]
    client = await join(client_mode=True)
    client.host.link_to(nodes[2].peer_id).close("forgotten")
    client.protocol.table.remove(nodes[2].node_id)
    assert (await client.host.connect(nodes[2].peer_id)).addresses == nodes[2].host.addresses
    assert all(client.node_id not in node.protocol.table.contacts for node in nodes)
    with pytest.raises(UnreachableError, match="no address is known"):
        await client.host.connect(Identity().peer_id)


async def test_joins_through_the_live_one_without_waiting_for_the_dead_or_the_silent(bench, join, monkeypatch):
    monkeypatch.setattr(linking, "DIAL_SECONDS", 1000)
    live = await join()
    await live.store("key", 1, LATER)
    async with await DHTNode.create([bench.dead_address(), bench.silent_address(), *live.host.addresses]) as node:
        assert await node.get("key") == (1, LATER)


async def test_an_unreachable_swarm(bench, caplog):
    dead, no_dht = bench.dead_address(), await bench.host()
    with pytest.raises(UnreachableError, match="could not reach any") as caught:
        await DHTNode.create([dead, *no_dht.addresses])
    assert f"{dead.split(':')[1]}: connection refused" in str(caught.value)
    assert "does not serve" in str(caught.value)
    async with await DHTNode.create(dead, ensure_bootstrap_success=False) as node:
        assert await node.store("key", 1, LATER)
    assert "Starting alone" in caplog.text
    with pytest.raises(NotRunningError):
        await node.get("other key")


async def test_a_node_may_list_itself_as_an_initial_peer(bench):
    host = await bench.host()
    async with await DHTNode.create(host.get_visible_maddrs(), host=host) as node:
        assert len(node.protocol.table) == 0


async def test_a_twin_is_refused_and_a_restart_accepted(join, tmp_path):
    bootstrap, first = await join(), await join(identity_path=tmp_path / "id")
    await first.store("key", 1, LATER)
    with pytest.raises(IdentityInUseError, match=str(first.peer_id)):
        await join(identity_path=tmp_path / "id", ensure_bootstrap_success=False)
    await first.shutdown()
    again = await join(identity_path=tmp_path / "id")
    assert again.peer_id == first.peer_id
    assert await bootstrap.find_addresses(first.peer_id) == again.host.addresses
    await until(lambda: holds(again, "key"))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((None, 1, LATER), ValueError, "cannot be None"),
        (("key", 1, math.nan), ValueError, "finite"),
        (("key", 1, math.inf), ValueError, "finite"),
        (("key", object(), LATER), TypeError, "cannot send"),
        (("key", 1, LATER, ([],)), TypeError, "hashable"),
        (("key", bytes(Limits().value_bytes), LATER), LimitError, "value_bytes"),
        (("key", 1, LATER, "s" * 1024), LimitError, "key_bytes"),
    ],
)
async def test_bad_writes(join, arguments, error, cause):
    with pytest.raises(error, match=cause):
        await (await join()).store(*arguments)


@pytest.mark.parametrize(
    ("limits", "values", "subkeys", "accepted", "cause"),
    [
        (Limits(value_bytes=100), [bytes(90), bytes(100)], "ab", 1, "too_large"),
        (Limits(key_bytes=10), [1, 1], ["a", "b" * 10], 1, "too_large"),
        (Limits(subkeys=3), [1] * 5, "abcde", 3, "too_many_subkeys"),
        (Limits(message_bytes=100_000), [bytes(20_000)] * 4, "abcd", 3, "too_large"),
        (Limits(stored_bytes=50_000), [bytes(10_000)] * 6, "abcdef", 2, "full"),
    ],
    ids=["value_bytes", "key_bytes", "subkeys", "message_bytes", "stored_bytes"],
)
async def test_a_writer_past_a_limit_is_refused_and_another_is_not(
    join, caplog, limits, values, subkeys, accepted, cause
):
    await join(limits=limits)
    greedy, modest = await join(client_mode=True), await join(client_mode=True)
    results = [await greedy.store("key", value, LATER, subkey) for value, subkey in zip(values, subkeys, strict=True)]
    assert results == [True] * accepted + [False] * (len(values) - accepted)
    assert cause in caplog.text
    assert await greedy.store("key", values[0], LATER + 1, subkeys[0])
    assert await modest.store("other key", values[0], LATER)
    assert len((await modest.get("key")).value) == accepted


async def test_stored_bytes_bounds_all_writers_together(join):
    await join(limits=Limits(stored_bytes=50_000))
    writers = [await join(client_mode=True) for _ in range(3)]
    assert [await node.store(key, bytes(20_000), LATER) for key, node in enumerate(writers)] == [True, True, False]


async def test_oversized_batches_are_refused(bench, join):
    node, key = await join(), bytes(20)
    connection = await link(await bench.host(client_mode=True), node.host)
    for method, request in [
        (protocol.STORE, protocol.Store([(key, node._record(1, LATER, None))] * 4097, False)),
        (protocol.FIND, protocol.Find([key] * 513, 1, False)),
    ]:
        with pytest.raises(RemoteError, match="length <="):
            await connection.call(method, request)
    assert await connection.call(protocol.FIND, protocol.Find([key], 1, True)) == protocol.Found([], [([], [])])
