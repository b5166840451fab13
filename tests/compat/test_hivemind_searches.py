"""The keywords of Hivemind's DHT calls, and what each means."""

import asyncio
import contextlib

import pytest

from covey.compat.hivemind.node import DHTNode
from covey.dht import DHTID
from covey.errors import LimitError, UnreachableError
from covey.net import Limits
from covey.utils import get_dht_time

LATER = get_dht_time() + 3600
KEY = DHTID.generate("key")


@pytest.fixture
async def nodes():
    """Six that keep no copies, the nearest to `KEY` first."""
    async with contextlib.AsyncExitStack() as stack:
        made = []
        for _ in range(6):
            peers = await made[0].get_visible_maddrs() if made else None
            node = await DHTNode.create(peers, num_replicas=2, cache_locally=False, cache_nearest=0)
            made.append(await stack.enter_async_context(node))
        yield sorted(made, key=lambda node: KEY.xor_distance(node.node_id))


def holders(nodes):
    return [rank for rank, node in enumerate(nodes) if node.protocol.local_records(KEY)]


def plant(node, value, expiration_time):
    """On this node alone, where no repair will look."""
    node.protocol.cache.put(KEY, node._record(value, expiration_time, None), asyncio.get_running_loop().time())


async def test_beam_size_widens_a_search(nodes):
    plant(nodes[4], "far away", LATER)
    assert await nodes[5].get("key", latest=True, beam_size=4) is None
    assert (await nodes[5].get("key", latest=True, beam_size=5)).value == "far away"


@pytest.mark.parametrize("workers", [1, 3])
async def test_num_workers_is_how_many_nodes_are_asked_first(nodes, workers, monkeypatch):
    for node in nodes[:5]:
        plant(node, "everywhere", LATER)
    asked, ask = [], nodes[5].protocol.ask

    def counting(contact, method, request):
        if getattr(request, "with_records", False):
            asked.append(contact)
        return ask(contact, method, request)

    monkeypatch.setattr(nodes[5].protocol, "ask", counting)
    assert (await nodes[5].get("key", num_workers=workers)).value == "everywhere"
    assert len(asked) == workers


async def test_a_search_ends_at_a_sufficient_expiration_time(nodes):
    for node, age in [(nodes[5], 0), (nodes[0], 1), (nodes[1], 2)]:
        plant(node, age, LATER + age)
    found = [await nodes[5].get_many(["key"], LATER + age, num_workers=1) for age in range(4)]
    assert [each["key"].value for each in found] == [0, 1, 2, 2]


async def test_exclude_self_leaves_a_record_to_the_next_nodes(nodes):
    assert await nodes[0].store_many(["key"], [1], LATER, exclude_self=True) == {"key": True}
    assert holders(nodes) == [1, 2]


async def test_a_store_need_not_await_all_replicas(nodes, monkeypatch):
    may_go, has_gone, store_at = asyncio.Event(), asyncio.Event(), nodes[5].protocol.store_at

    async def slow_to_the_nearest(contact, *args, **options):
        if contact.peer_id != nodes[0].peer_id:
            return await store_at(contact, *args, **options)
        await may_go.wait()
        verdicts = await store_at(contact, *args, **options)
        has_gone.set()
        return verdicts

    monkeypatch.setattr(nodes[5].protocol, "store_at", slow_to_the_nearest)
    assert await nodes[5].store("key", 1, LATER, await_all_replicas=False)
    assert 1 in holders(nodes)
    may_go.set()
    await has_gone.wait()
    assert holders(nodes) == [0, 1]
    assert not await nodes[5].store("key", 0, LATER - 1, await_all_replicas=False)


async def test_each_key_can_have_a_future(nodes):
    await nodes[0].store("key", 1, LATER)
    futures = await nodes[5].get_many(["key", "absent", "unwanted"], return_futures=True)
    assert futures["unwanted"].cancel()
    assert (await futures["key"], await futures["absent"]) == ((1, LATER), None)
    assert await nodes[5].get_many_by_id([KEY]) == {KEY: (1, LATER)}


async def test_the_nearest_nodes(nodes):
    pairs, calls = [(node.node_id, node.peer_id) for node in nodes], []

    async def note(*arguments):
        calls.append(arguments)

    assert list((await nodes[1].find_nearest_nodes([KEY]))[KEY].items()) == pairs
    found = await nodes[0].find_nearest_nodes([KEY], k_nearest=3, exclude_self=True, found_callback=note)
    assert list(found[KEY].items()) == pairs[1:4]
    [(target, nearest, visited)] = calls
    assert (target, nearest) == (KEY, list(found[KEY]))
    assert visited >= set(nearest)


def test_the_blocking_calls_take_the_keywords_and_no_others(old_swarm):
    first, second = old_swarm(num_workers=2), old_swarm()
    search = {"beam_size": 1000, "num_workers": first.num_workers}
    storing = {"exclude_self": True, "await_all_replicas": False, "await_all_tasks": False, **search}
    assert first.store(["a", "list"], 1, LATER, return_future=True, **storing).result()
    assert first.store_many(["b"], [2], LATER, **storing) == {"b": True}
    assert second.get(["a", "list"], sufficient_expiration_time=LATER, **search) == (1, LATER)
    assert second.get_many(["b"], latest=True, **search) == {"b": (2, LATER)}
    for call in [
        lambda **options: first.store("c", 3, LATER, **options),
        lambda **options: first.store_many(["c"], [3], LATER, **options),
        lambda **options: first.get("c", **options),
        lambda **options: first.get_many(["c"], **options),
    ]:
        with pytest.raises(TypeError, match="beam_sise"):
            call(beam_sise=3)
        with pytest.raises(ValueError, match="beam_size"):
            call(beam_size=0)
    with pytest.raises(ValueError, match="pass return_future"):
        first.get("c", return_futures=True)
    assert second.get("c", latest=True) is None


async def test_a_node_takes_every_option_at_its_default():
    options = dict.fromkeys(["p2p", "node_id", "initial_peers", "parallel_rpc", "refresh_timeout", "bootstrap_timeout"])
    options |= dict.fromkeys(["cache_size", "record_validator", "authorizer", "announce_maddrs", "force_reachability"])
    options |= dict.fromkeys(["identity_path", "quic", "use_relay_hop", "use_relay_discovery", "trusted_relays"])
    options |= dict.fromkeys(
        ["cache_locally", "cache_on_store", "reuse_get_requests", "ensure_bootstrap_success"], True
    )
    options |= dict.fromkeys(["strict", "auto_nat", "conn_manager", "nat_port_map", "tls", "use_relay"], True)
    options |= dict.fromkeys(["client_mode", "use_auto_relay", "use_ipfs", "no_listen"], False)
    options |= {"bucket_size": 20, "num_replicas": 5, "depth_modulo": 5, "wait_timeout": 3, "cache_nearest": 1}
    options |= {"cache_refresh_before_expiry": 5, "num_workers": 4, "chunk_size": 16, "blacklist_time": 5.0}
    options |= {"backoff_rate": 2.0, "dht_mode": "server", "idle_timeout": 30, "relay_hop_limit": 0}
    options |= {"startup_timeout": 15, "persistent_conn_max_msg_size": 4 << 20, "check_if_identity_free": True}
    async with await DHTNode.create(host_maddrs=("/ip4/127.0.0.1/tcp/0",), **options) as node:
        assert (node.is_alive, node.num_replicas, node.host.limits) == (True, 5, Limits())
        options["initial_peers"] = await node.get_visible_maddrs()
    with pytest.raises(UnreachableError):
        await DHTNode.create(**options)
    async with await DHTNode.create(**options | {"strict": False}) as alone:
        assert (alone.is_alive, node.is_alive) == (True, False)


def test_the_size_of_a_message_raises_that_of_a_value(old_swarm):
    holder, value = old_swarm(persistent_conn_max_msg_size=20 << 20), bytes(19 << 20)
    client = old_swarm(persistent_conn_max_msg_size=20 << 20, client_mode=True)
    assert client.store("key", value, LATER)
    assert [len(each.get("key").value) for each in (holder, client)] == [len(value)] * 2
    with pytest.raises(LimitError, match="value_bytes"):
        client.store("key", bytes(20 << 20), LATER + 1)


def test_the_arithmetic_of_ids():
    first, second = DHTID(0b1010 << 156), DHTID(0b1011 << 156)
    assert bytes(first) == first.to_bytes() == b"\xa0" + bytes(19)
    assert DHTID.from_bytes(bytes(KEY)) == KEY
    assert first.xor_distance([first, second]) == [0, 1 << 156]
    assert [DHTID.longest_common_prefix_length(first, *others) for others in ([], [second], [second, 0])] == [160, 3, 0]
    assert len({DHTID.generate(nbits=1) for _ in range(100)}) == 2
