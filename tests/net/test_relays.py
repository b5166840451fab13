"""Relays, proxies and the addresses that peers pass on, on loopback. `tests/faults/test_nat.py` has real NAT."""

import asyncio
import base64
import os
import socket

import pytest

from covey.errors import AddressError, PeerError, UnreachableError
from covey.net import Identity, Limits, Multiaddr
from covey.net.address import heard_from
from covey.net.nat import circuits, relay
from covey.net.transport import Way
from tests.net.support import BULK_ECHO, ECHO, Proxy, link, read_to_end, until


@pytest.fixture
def no_punching(monkeypatch):
    monkeypatch.setattr(circuits.Circuits, "_may_try", lambda self, peer, way: way is Way.REVERSED)


async def guest_of(bench, address, **options):
    guest = await bench.host(**options)
    await guest.circuits.reserve(await guest.dial(address))
    return guest


async def relay_and_guest(bench, **limits):
    middle = await bench.host(limits=Limits(**limits))
    return middle, await guest_of(bench, middle.get_visible_maddrs()[0])


def test_a_relays_address():
    middle, target = Identity().peer_id, Identity().peer_id
    text = f"/dns/relay.example/tcp/7/p2p/{middle}/p2p-circuit/p2p/{target}"
    address = Multiaddr(text)
    assert (address.relay, address.peer_id, str(address)) == (middle, target, text)
    assert address.of_relay() == Multiaddr(f"/dns/relay.example/tcp/7/p2p/{middle}")
    assert address == Multiaddr("relay.example:7").via(middle).with_peer(target)
    for broken in ["a:1/p2p-circuit", "/dns/a/tcp/7/p2p-circuit", f"{text}/p2p-circuit", f"{text}/tcp/1"]:
        with pytest.raises(AddressError, match="malformed"):
            Multiaddr(broken)


@pytest.mark.parametrize(
    ("way", "options"), [(Way.REVERSED, {}), (Way.PUNCHED, {"client_mode": True}), (Way.RELAYED, {"client_mode": True})]
)
async def test_each_way_carries_calls_and_data(bench, request, way, options):
    if way is Way.RELAYED:
        request.getfixturevalue("no_punching")
    (middle, guest), data = await relay_and_guest(bench), os.urandom(3 << 20)
    found = await link(await bench.host(**options), guest)
    assert await found.call(BULK_ECHO, data) == data
    assert {channel.route.way for channel in found.data_connections.channels} == {found.route.way} == {way}
    assert (middle.relay.bytes_forwarded > 2 * len(data)) == (way is Way.RELAYED)


async def test_a_relay_sees_only_ciphertext(bench, no_punching):
    tap = await bench.proxy(await bench.host())
    guest, text = await guest_of(bench, tap.address), b"the weights" * 1000
    assert await (await link(await bench.host(client_mode=True), guest)).call(ECHO, text) == text
    assert len(tap.sent) > 2 * len(text)
    assert b"the weights" not in tap.sent + tap.received


async def test_a_relay_calls_only_peers_that_have_asked_it_to(bench):
    middle, bystander, caller = [await bench.host() for _ in range(3)]
    await link(bystander, middle)
    with pytest.raises(UnreachableError, match="not connected to this relay"):
        await caller.dial(middle.get_visible_maddrs()[0].via(middle.peer_id).with_peer(bystander.peer_id))
    with pytest.raises(PeerError, match="not one of our relays"):
        await (await link(caller, bystander)).call(relay.CALL_BACK, relay.CallMe(b"", bytes(16), bench.dead_address()))

    reader, writer = await bench.connection(middle)
    writer.write(b"covet\0\4" + bytes(16))
    assert await read_to_end(reader) == b""


async def test_a_circuit_ends_with_a_link_to_the_relay(bench, no_punching):
    (middle, guest), caller = await relay_and_guest(bench), await bench.host(client_mode=True)
    found = await link(caller, guest)
    middle.link_to(caller.peer_id).close("a test")
    await until(lambda: found.error)


async def test_quotas_of_peers_and_circuits(bench, no_punching):
    middle, guest = await relay_and_guest(bench, relayed_peers=1, relay_circuits=4)
    with pytest.raises(PeerError, match=r"Limits\.relayed_peers"):
        await guest_of(bench, middle.get_visible_maddrs()[0])
    first, second, third = [await bench.host(client_mode=True) for _ in range(3)]
    for caller in (first, second):
        await link(caller, guest)
    with pytest.raises(UnreachableError, match=r"Limits\.relay_circuits"):
        await link(third, guest)
    await first.shutdown()
    await until(lambda: first.peer_id not in middle.relay._circuits)
    await link(third, guest)


async def test_the_quota_of_bytes_makes_a_sender_wait(bench, no_punching, monkeypatch):
    (_, guest), waits, sleep = await relay_and_guest(bench, relay_bytes_per_second=10_000), [], asyncio.sleep
    found = await link(await bench.host(client_mode=True), guest)
    monkeypatch.setattr(
        relay, "asyncio", type("", (), {**vars(asyncio), "sleep": lambda s: sleep(waits.append(s) or 0)})
    )
    await found.call(ECHO, bytes(2_000_000))
    assert 100 < max(waits) < 201


@pytest.mark.parametrize("host", ["127.0.0.2", "localhost", "169.254.1.1", "0.0.0.0", "[::1]", "[fe80::1]", "[::]"])
def test_only_a_peer_on_this_machine_may_name_local_addresses(host):
    addresses = f"{host}:1", "[::ffff:127.0.0.1]:1", "192.168.0.2:1"
    assert heard_from(True, addresses) == addresses
    assert heard_from(False, [*addresses, "nonsense"]) == addresses[2:]


async def test_a_remote_peers_loopback_addresses_are_dropped(bench, no_punching):
    (_, guest), caller = await relay_and_guest(bench), await bench.host(client_mode=True)
    found = await link(caller, guest)
    guest.announce([Multiaddr(bench.dead_address()), Multiaddr("guest.invalid:1")])
    await until(lambda: found.addresses)
    assert found.addresses == caller.known_peers.addresses_of(guest.peer_id) == ("/dns/guest.invalid/tcp/1",)


async def test_a_name_stands_for_loopback_only_if_the_user_gave_it(bench, monkeypatch):
    server, client = await bench.host(), await bench.host()
    port = server.get_visible_maddrs()[0].port
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(socket.AF_INET, 0, 0, "", ("127.0.0.1", port))])
    with pytest.raises(UnreachableError, match="stands for a loopback or link-local address"):
        await client.connect(server.peer_id, [f"server.invalid:{port}"])
    await client.dial(f"server.invalid:{port}")


async def socks5(reader, writer):
    """RFC 1928 and 1929. Return the user, the password and the host."""

    async def counted():
        return await reader.readexactly((await reader.readexactly(1))[0])

    await reader.readexactly(1)
    await counted()
    writer.write(b"\5\2")
    await reader.readexactly(1)
    user, password = await counted(), await counted()
    writer.write(b"\1\0")
    assert await reader.readexactly(4) == b"\5\1\0\3"
    host, _ = await counted(), await reader.readexactly(2)
    writer.write(b"\5\0\0\1" + bytes(6))
    return [user, password, host]


async def http_connect(reader, writer):
    words = (await reader.readuntil(b"\r\n\r\n")).split()
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    return [*base64.b64decode(words[words.index(b"Basic") + 1]).split(b":"), words[1].partition(b":")[0]]


@pytest.mark.parametrize(("scheme", "greet"), [("socks5", socks5), ("http", http_connect)])
async def test_all_connections_go_through_the_proxy(bench, scheme, greet):
    server, asked = await bench.host(), []

    async def serve(reader, writer):
        asked.append(await greet(reader, writer))
        await Proxy(server.get_visible_maddrs()[0]).relay(reader, writer)

    client = await bench.host(proxy=f"{scheme}://ada:pass@127.0.0.1:{(await bench.server(serve)).port}")
    found = await client.dial("server.invalid:1")
    assert await found.call(BULK_ECHO, b"data") == b"data"
    assert found.route.way is Way.PROXIED
    assert asked == [[b"ada", b"pass", b"server.invalid"]] * 2


async def test_a_bad_proxy_is_named_without_its_password(bench):
    client = await bench.host(proxy=f"socks5://ada:hunter2@{bench.dead_address()}")
    with pytest.raises(UnreachableError, match=r"the proxy at 127\S+ cannot be reached") as dead:
        await client.dial("server.invalid:1")
    for url in ("ftp://ada:hunter2@proxy.invalid:1", "http://ada:2#hunter2@proxy.invalid:1"):
        with pytest.raises(AddressError, match="a proxy must be") as malformed:
            await bench.host(proxy=url)
        assert "hunter2" not in f"{dead.value} {malformed.value}"
