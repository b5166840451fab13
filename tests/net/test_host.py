"""Listening, dialling, and one link for each pair of peers."""

import asyncio
import os
import socket
import threading

import pytest

from covey.errors import AddressError, IdentityInUseError, ListenError, NotRunningError, UnreachableError, VersionError
from covey.net import Host, Identity, Limits
from covey.net.links import link as link_module
from covey.net.links import linking, liveness
from covey.net.tcp import transport as tcp
from tests.net.support import ECHO, HANG, assert_serves, hang, link, needs_ipv6, until


@pytest.mark.parametrize(
    "address", ["127.0.0.1:*", "localhost:0", "/dns4/localhost/tcp/0", pytest.param("[::1]:0", marks=needs_ipv6)]
)
async def test_address_families(bench, address):
    server = await bench.host(host_maddrs=address)
    (visible,) = server.get_visible_maddrs()
    assert visible.is_loopback
    assert visible.peer_id == server.peer_id
    await assert_serves(server, await bench.host())


async def test_an_announced_address_takes_the_bound_port(bench):
    server = await bench.host(announce_maddrs="localhost:0")
    assert server.get_visible_maddrs()[0].host == "localhost"
    await assert_serves(server, await bench.host())
    with pytest.raises(AddressError, match="cannot announce"):
        await Host.create(announce_maddrs="0.0.0.0:1")


@pytest.mark.posix("/dev/fd")
async def test_a_port_in_use_releases_the_other_ports(bench):
    taken, descriptors = bench.silent_address(), set(os.listdir("/dev/fd"))
    with pytest.raises(ListenError, match=r"already in use.*another port"):
        await Host.create(host_maddrs=["127.0.0.1:0", taken])
    assert len(os.listdir("/dev/fd")) <= len(descriptors)


async def test_dead_and_silent_addresses_are_explained(bench, monkeypatch):
    monkeypatch.setattr(linking, "DIAL_SECONDS", 0.1)
    host = await bench.host()
    with pytest.raises(UnreachableError, match="no answer"):
        await host.dial(bench.silent_address())
    monkeypatch.undo()
    with pytest.raises(UnreachableError, match="connection refused"):
        await host.dial(bench.dead_address())
    with pytest.raises(UnreachableError, match="no address is known"):
        await host.connect(Identity().peer_id)
    with pytest.raises(UnreachableError, match="malformed address"):
        await host.connect(Identity().peer_id, ["nonsense"])


async def test_names_that_do_not_resolve_take_a_bounded_number_of_threads(bench, monkeypatch):
    release, lookups = threading.Event(), []

    def stuck_resolver(name, *args, **kwargs):
        if name.endswith(".invalid"):
            lookups.append(name)
            release.wait()
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(name, *args, **kwargs)

    real, host, other = socket.getaddrinfo, await bench.host(), await bench.host()
    monkeypatch.setattr(socket, "getaddrinfo", stuck_resolver)
    bench.stack.callback(release.set)
    dials = asyncio.gather(*(host.dial(f"n{number}.invalid:1") for number in range(40)), return_exceptions=True)
    await until(lambda: len(lookups) >= 16)
    await assert_serves(other, host)
    assert len(lookups) == 16
    release.set()
    assert all("does not resolve" in str(error) for error in await dials)


async def test_a_version_error_is_not_hidden_by_a_names_other_address(bench, monkeypatch):
    identity, client = Identity(), await bench.host()
    server = await bench.host(identity=identity, transport=tcp.TcpTransport(identity, Limits(), version=1))
    ports = [server.get_visible_maddrs()[0].port, int(bench.dead_address().split(":")[1])]
    answers = [(socket.AF_INET, 0, 0, "", ("127.0.0.1", port)) for port in ports]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: answers)
    with pytest.raises(VersionError):
        await client.dial("two.invalid:1")


async def test_the_live_one_of_a_peers_addresses_wins(bench):
    server, client, stranger = await bench.host(), await bench.host(), await bench.host()
    addresses = [bench.dead_address(), bench.silent_address(), *stranger.addresses, *server.addresses]
    assert (await client.connect(server.peer_id, addresses)).peer_id == server.peer_id


async def test_a_stuck_dial_to_an_old_address_does_not_hold_up_a_new_one(bench, monkeypatch):
    monkeypatch.setattr(linking, "DIAL_SECONDS", 1000)
    server, client = await bench.host(), await bench.host()
    stuck = asyncio.create_task(client.connect(server.peer_id, [bench.silent_address()]))
    await asyncio.sleep(0)
    assert (await client.connect(server.peer_id, server.addresses)).peer_id == server.peer_id
    assert not stuck.done()
    stuck.cancel()


async def test_callers_share_one_dial_which_outlives_a_cancelled_one(bench):
    server, client = await bench.host(), await bench.host()
    proxy = await bench.proxy(server)
    first, *rest = [asyncio.create_task(client.connect(server.peer_id, [str(proxy.address)])) for _ in range(5)]
    await asyncio.sleep(0)
    first.cancel()
    assert len(set(await asyncio.gather(*rest))) == 1
    assert proxy.connections == 1


@pytest.mark.parametrize("head_start", range(0, 24, 2))
@pytest.mark.parametrize("lower_first", [False, True])
async def test_crossed_dials_give_one_link(bench, head_start, lower_first):
    a, b = sorted([await bench.host(), await bench.host()], key=lambda host: host.peer_id, reverse=not lower_first)
    dial = asyncio.create_task(link(a, b))
    for _ in range(head_start):
        await asyncio.sleep(0)
    from_b, from_a = await link(b, a), await dial
    assert from_a.token == from_b.token
    assert await from_a.call(ECHO, b"x") == await from_b.call(ECHO, b"x")
    assert (a.link_to(b.peer_id), b.link_to(a.peer_id)) == (from_a, from_b)


async def test_a_client_has_no_address_but_serves_over_its_own_connection(bench):
    server, client = await bench.host(), await bench.host(client_mode=True)
    assert client.client_mode
    assert client.get_visible_maddrs() == []
    with pytest.raises(UnreachableError, match="did not connect"):
        await server.accept_from(client.peer_id, 0.01)
    accepted, _ = await asyncio.gather(server.accept_from(client.peer_id, 60), link(client, server))
    assert await accepted.call(ECHO, b"back") == b"back"


async def test_admission_is_asked_on_both_sides(bench):
    friend, stranger = await bench.host(), await bench.host()
    guarded = await bench.host(admit=lambda peer_id: None if peer_id == friend.peer_id else "not on the list")
    with pytest.raises(UnreachableError, match="refused us: not on the list"):
        await link(stranger, guarded)
    with pytest.raises(UnreachableError, match="we do not admit"):
        await link(guarded, stranger)
    await assert_serves(guarded, friend)


async def test_a_twin_is_refused_while_the_first_lives(bench):
    identity, server = Identity(), await bench.host()
    first, twin = await bench.host(identity=identity), await bench.host(identity=identity)
    connection = await link(first, server)
    for target in (server, first):
        with pytest.raises(IdentityInUseError, match="its own identity file"):
            await link(twin, target)
    assert await connection.call(ECHO, b"kept") == b"kept"
    await first.shutdown()
    await assert_serves(server, twin)


async def test_a_restart_is_accepted_even_if_the_old_connection_never_closed(bench, monkeypatch):
    monkeypatch.setattr(linking, "_PROBE_SECONDS", 0.05)
    identity, server = Identity(), await bench.host()
    crashed = await bench.raw_peer(server, identity=identity)
    await assert_serves(server, await bench.host(identity=identity))
    assert await crashed.closed


async def test_a_peer_that_falls_silent_during_a_call_is_lost(bench, monkeypatch):
    server, client = await bench.host(), await bench.host()
    proxy = await bench.proxy(server)
    connection = await client.dial(proxy.address)
    started, _ = hang(server)
    monkeypatch.setattr(link_module, "TICK_SECONDS", 0.005)
    monkeypatch.setattr(liveness, "_MAX_PATIENCE", 7.0)
    proxy.downstream = lambda data: b""
    with pytest.raises(UnreachableError, match="has not answered for 7 s"):
        await connection.call(HANG, 1)
    assert await started.get() == 1


async def test_shutdown_ends_whoever_waits_and_can_be_repeated(bench):
    host, reached = await bench.host(), asyncio.Event()

    async def stay_silent(reader, writer):
        reached.set()
        await reader.read()

    dial = asyncio.create_task(host.dial(await bench.server(stay_silent)))
    accept = asyncio.create_task(host.accept_from(Identity().peer_id, 1000))
    await reached.wait()
    await asyncio.gather(host.shutdown(), host.shutdown())
    await host.shutdown()
    for waiting in (dial, accept, host.call(host.peer_id, ECHO, b"")):
        with pytest.raises(NotRunningError):
            await waiting
