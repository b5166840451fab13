"""Data connections that pass through other machines of a site. Here all of those are on loopback."""

import asyncio
import dataclasses
import os
import socket

import pytest

from covey.net import Method, Multiaddr
from covey.net.auth.shared_secret import SecretGate
from covey.net.links.link import Link
from covey.net.tcp.gateway import Gateway, Offer, outward_request
from tests.net.support import BULK_ECHO, link, read_to_end, until


@pytest.fixture(autouse=True)
def all_links_are_remote(monkeypatch):
    monkeypatch.setattr(Link, "is_remote", True)


async def add_gateways(bench, host, count):
    gateways = [await asyncio.to_thread(Gateway, 0, "127.0.0.1") for _ in range(count)]
    for gateway in gateways:
        bench.stack.push_async_callback(asyncio.to_thread, gateway.shutdown)
        gateway.let_go = await host.add_gateway(gateway.offer)
    return gateways


async def exchange(own, connections):
    """Enough for each of them to carry some."""
    await until(lambda: own.data_connections.count == connections)
    await own.call(BULK_ECHO, b"")
    await until(lambda: len(own.data_connections.channels) == connections)
    payloads = [os.urandom(1 << 20) for _ in range(24)]
    assert await asyncio.gather(*(own.call(BULK_ECHO, payload) for payload in payloads)) == payloads


@pytest.mark.parametrize(("ours", "theirs"), [(2, 0), (0, 2), (3, 1)])
async def test_every_gateway_of_either_end_carries_data(bench, ours, theirs):
    dialler, listener = await bench.host(), await bench.host()
    gateways = await add_gateways(bench, dialler, ours)
    own = await link(dialler, listener)
    gateways += await add_gateways(bench, listener, theirs)
    await until(lambda: len(own.entrances) == theirs)
    await exchange(own, 1 + max(ours, theirs))
    assert all(gateway.bytes_forwarded > 1 << 20 for gateway in gateways)


async def test_a_member_and_a_follower_use_none_of_each_others_gateways(bench):
    member = await bench.host(gate=(gate := SecretGate("a secret of this test's own")))
    follower = await bench.host(gate=SecretGate(gate.secret_for_followers))
    for host in (member, follower):
        await add_gateways(bench, host, 1)
    own, echo = await link(follower, member), Method("open echo", int, int, is_open=True)
    member.serve(echo, lambda request, caller: asyncio.sleep(0, request))
    await own.call(echo, 1)  # Any word of gateways has come before it.
    assert not own.entrances
    assert not member.link_to(follower.peer_id).entrances


async def test_a_gateway_that_others_cannot_dial_is_passed_by(bench):
    dialler, listener = await bench.host(), await bench.host()
    (ours,), (theirs,) = await add_gateways(bench, dialler, 1), await add_gateways(bench, listener, 1)
    own = await link(dialler, listener)
    (entrance,) = await until(lambda: own.entrances)
    entrance.addresses = (str(Multiaddr(bench.dead_address())),)
    await exchange(own, 2)
    assert ours.bytes_forwarded > 1 << 20
    assert not theirs.bytes_forwarded


async def test_one_that_its_owner_cannot_reach_is_left_out(bench, caplog):
    dialler, listener = await bench.host(), await bench.host()
    await dialler.add_gateway(Offer((bench.dead_address(),)))
    assert "stays unused: connection refused" in caplog.text
    await exchange(await link(dialler, listener), 1)


async def test_it_ends_only_once_its_owner_has_let_go_and_then_cuts_no_link(bench):
    dialler, listener = await bench.host(), await bench.host()
    (gateway,) = await add_gateways(bench, listener, 1)
    own, gateway.shutdown_timeout = await link(dialler, listener), 60
    await exchange(own, 2)
    ending = asyncio.ensure_future(asyncio.to_thread(gateway.shutdown))
    await exchange(own, 2)
    assert not ending.done()
    gateway.let_go()
    await ending
    await until(lambda: not own.entrances)
    assert await own.call(BULK_ECHO, b"still there") == b"still there"


async def test_only_its_owners_key_opens_a_way_to_another_host(bench):
    (gateway,), reached = await add_gateways(bench, await bench.host(), 1), []

    async def greet(reader, writer):
        reached.append(None)
        writer.write(b"hello")

    target, address, offer = await bench.server(greet), Multiaddr(gateway.offer.addresses[0]), gateway.offer
    for key, is_let_through in [(bytes(16), False), (offer.inward_key, False), (offer.outward_key, True)]:
        reader, writer = await asyncio.open_connection(address.host, address.port, family=socket.AF_INET)
        bench.stack.callback(writer.close)
        writer.write(outward_request(dataclasses.replace(offer, outward_key=key), target))
        await read_to_end(reader)
        assert bool(reached) == is_let_through
