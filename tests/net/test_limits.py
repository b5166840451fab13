"""Past each limit the offender is refused, and a bystander is still served."""

import asyncio
import dataclasses
import itertools
import re

import msgspec
import pytest

from covey.errors import LimitError, RemoteError, UnreachableError
from covey.net import Identity, Limits, Method, frames
from covey.net.links import linking
from covey.net.links.calls import WINDOW_BYTES
from covey.net.tcp import transport as tcp
from tests.net.support import BULK_ECHO, ECHO, HANG, assert_serves, hang, link, read_to_end, until

UNREAD = Method("test.unread", bytes, bytes)


@pytest.fixture
async def limited(bench, monkeypatch):
    """Make a host with limits. A bystander's link to it must outlive the test."""
    # So that only a limit, and no timeout, can end a connection.
    monkeypatch.setattr(tcp, "_HANDSHAKE_SECONDS", 1000)
    monkeypatch.setattr(linking, "DIAL_SECONDS", 1000)
    links = []

    async def make(**limits):
        host = await bench.host(limits=Limits(**limits))
        host.serve_stream(UNREAD, lambda stream: asyncio.Event().wait())
        bystander = await bench.host()
        links.append(await link(bystander, host))
        host.link_to(bystander.peer_id).watch("in use", lambda reason: None)
        return host

    yield make
    assert await links[0].call(ECHO, b"undisturbed") == b"undisturbed"


def item(call, value, last=False):
    return frames.Item(call, True, msgspec.Raw(frames.encode(value)), last)


async def end_of(host, peer_id):
    connection = host.link_to(peer_id)
    await connection.changed.until(lambda: connection.error)
    return str(connection.error)


async def raw_link(bench, host):
    """A raw peer, and a task that gives the host's reason for dropping it."""
    identity = Identity()
    peer = await bench.raw_peer(host, identity=identity)
    ended = asyncio.create_task(end_of(host, identity.peer_id))
    await asyncio.sleep(0)
    return peer, ended


@pytest.mark.parametrize("value", [0, -1, 1.5, True, None])
def test_limits_must_be_positive_counts(value):
    with pytest.raises(ValueError, match=r"Limits\.streams"):
        Limits(streams=value)


def test_the_docs_list_every_limit_with_its_default():
    rows = re.findall(r"^ +(\w+): \(([\d,]+) ?([KMG]iB)?\)", Limits.__doc__, re.MULTILINE)
    units = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
    listed = {name: int(number.replace(",", "")) * units[unit] for name, number, unit in rows}
    assert listed == dataclasses.asdict(Limits())


async def test_message_bytes(bench, limited, caplog):
    host, other = await limited(message_bytes=10_000), await bench.host()
    connection = await link(other, host)
    back = host.link_to(other.peer_id)
    with pytest.raises(LimitError, match="message_bytes"):
        await back.call(ECHO, bytes(10_000))
    with pytest.raises(LimitError, match="message_bytes"):
        back.post("topic", 0, memoryview(bytes(10_000)))
    assert await connection.call(ECHO, bytes(9000)) == bytes(9000)
    with pytest.raises(UnreachableError):
        await connection.call(ECHO, bytes(10_000))
    assert "Limits.message_bytes" in caplog.text


async def test_a_stranger_cannot_start_with_a_large_frame(bench, limited, caplog):
    peer = await bench.raw_peer(await limited(), hello=False)
    peer.channel.send(bytes(1 << 20))
    await peer.closed
    assert f"a message of {1 << 20} bytes" in caplog.text


@pytest.mark.parametrize("addresses", [("a:1",) * 17, ("a" * 401,)])
async def test_a_peer_announces_few_and_short_addresses(bench, limited, addresses):
    peer = await bench.raw_peer(await limited(), hello=False)
    peer.send(frames.Hello(b"", addresses, b"", False))
    await peer.closed
    assert peer.frames.empty()


async def test_buffered_bytes_that_we_have_not_read(bench, limited):
    peer, ended = await raw_link(bench, await limited(buffered_bytes=100_000))
    for call in range(3):
        peer.send(frames.Open(call, UNREAD.name), item(call, bytes(40_000)))
    assert "more than we have read (Limits.buffered_bytes)" in await ended


async def test_a_stream_keeps_to_its_window(bench, limited):
    peer, ended = await raw_link(bench, await limited())
    peer.send(frames.Open(0, UNREAD.name), item(0, bytes(WINDOW_BYTES)), item(0, b""))
    assert "had room for" in await ended


async def test_buffered_bytes_that_the_peer_does_not_read(bench, limited):
    peer, ended = await raw_link(bench, await limited(buffered_bytes=1 << 20))
    peer.channel.attach(None)
    for call in range(200):
        peer.send(frames.Open(call, ECHO.name), item(call, bytes(1 << 18), last=True))
    assert "does not read what we send (Limits.buffered_bytes)" in await ended


async def test_buffered_bytes_that_wait_for_a_data_connection(bench, limited):
    peer, ended = await raw_link(bench, await limited(buffered_bytes=100_000))
    for call in range(3):
        peer.send(frames.Open(call, BULK_ECHO.name), item(call, bytes(40_000), last=True), frames.Ping(0.0))
        if call < 2:
            await peer.expect(frames.Pong)
    assert "does not open a data connection" in await ended


async def test_endless_credit_does_not_let_a_stream_hog_the_loop(bench, limited):
    host, method, sent = await limited(), Method("test.flood", int, bytes), itertools.count()

    async def flood(stream):
        await stream.receive()
        while next(sent) < 100:
            await stream.send(bytes(1 << 20))

    host.serve_stream(method, flood)
    peer = await bench.raw_peer(host)
    peer.send(frames.Open(0, method.name), frames.Credit(0, True, 1 << 62), item(0, 0))
    await peer.expect(frames.Item)
    assert next(sent) == (WINDOW_BYTES >> 20) + 1


async def test_connections(bench, limited):
    host, idle, busy, late = await limited(connections=2), await bench.host(), await bench.host(), await bench.host()
    started, _ = hang(host)
    idle_link, busy_link = await link(idle, host), await link(busy, host)
    await idle_link.changed.until(lambda: idle_link.error)
    assert "idle connection" in str(idle_link.error)
    call = asyncio.create_task(busy_link.call(HANG, 0))
    await started.get()
    with pytest.raises(UnreachableError, match=r"Limits\.connections"):
        await link(late, host)
    assert not call.done()
    call.cancel()


async def test_handshakes_that_never_begin(bench, limited):
    host = await limited(handshakes=3)
    readers = [(await bench.connection(host))[0] for _ in range(5)]
    assert [await read_to_end(reader) for reader in readers[:2]] == [b"", b""]
    assert not any(reader.at_eof() for reader in readers[2:])
    await assert_serves(host, await bench.host())


async def test_handshakes_without_a_hello(bench, limited):
    host = await limited(handshakes=3)
    before = len(asyncio.all_tasks())
    peers = [await bench.raw_peer(host, hello=False) for _ in range(10)]
    await asyncio.gather(*(peer.closed for peer in peers[:7]))
    assert not any(peer.closed.done() for peer in peers[7:])
    await until(lambda: len(asyncio.all_tasks()) <= before + 3)
    await assert_serves(host, await bench.host())


async def test_streams(bench, limited):
    host = await limited(streams=2)
    started, cancelled = hang(host)
    connection = await link(await bench.host(), host)
    calls = [asyncio.create_task(connection.call(HANG, number)) for number in range(2)]
    await until(lambda: started.qsize() == 2)
    with pytest.raises(RemoteError, match=r"Limits\.streams"):
        await connection.call(ECHO, b"")
    await assert_serves(host, await bench.host())
    for call in calls:
        call.cancel()
    await until(lambda: cancelled.qsize() == 2)
    assert await connection.call(ECHO, b"again") == b"again"


async def test_requests_per_second(bench, limited):
    connection = await link(await bench.host(), await limited(requests_per_second=5))
    answers = await asyncio.gather(*(connection.call(ECHO, b"x") for _ in range(300)), return_exceptions=True)
    assert answers[:5] == [b"x"] * 5
    assert any("Limits.requests_per_second" in str(answer) for answer in answers)
    assert not connection.error


async def test_messages_per_second_delays_posts_and_pings_but_drops_none(bench, limited):
    host, clock, arrivals = await limited(messages_per_second=100), asyncio.get_running_loop().time, []
    host.subscribe("topic", int, lambda link, number, payload: arrivals.append((number, clock())))
    began = clock()
    peer = await bench.raw_peer(host)
    for number in range(75):
        peer.send(frames.Post("topic", msgspec.Raw(frames.encode(number))), frames.Ping(0.0))
    await until(lambda: len(arrivals) == 75)
    assert [number for number, _ in arrivals] == list(range(75))
    assert sum(at < began + 0.99 for _, at in arrivals) <= 50


@pytest.mark.parametrize("header", [b"", b"\xc1", frames.encode(["Nonsense"]), frames.encode(frames.Welcome(b"", ()))])
async def test_a_malformed_frame_ends_only_its_link(bench, limited, header):
    peer = await bench.raw_peer(await limited())
    peer.channel.send(header)
    assert "malformed message" in (await peer.expect(frames.Goodbye)).reason
