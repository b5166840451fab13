"""The handshake and the records, seen from the wire."""

import asyncio
import hmac
import logging
import os

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from covey.errors import ProtocolError, UnreachableError, VersionError
from covey.net import Identity, Limits
from covey.net.tcp import secure
from covey.net.tcp.transport import TcpTransport
from tests.net.support import BULK_ECHO, ECHO, assert_serves, link, read_to_end, until

# The first bytes from Hivemind 1.1.12, recorded as it listened and as it dialled.
HIVEMIND_ANSWERS = b"\x13/multistream/1.0.0\n"
HIVEMIND_DIALS = b"\x13/multistream/1.0.0\n\x07/noise\n"


def flip(data, position):
    changed = bytearray(data)
    changed[position] ^= 1
    return bytes(changed)


def flip_at(tape, offset):
    return lambda data: flip(data, offset - len(tape)) if 0 <= offset - len(tape) < len(data) else data


async def test_another_peer_than_the_one_named_is_refused(bench):
    server, client, expected = await bench.host(), await bench.host(), Identity().peer_id
    with pytest.raises(UnreachableError, match=f"{server.peer_id} answers there, not {expected}"):
        await client.dial(server.get_visible_maddrs()[0].with_peer(expected))
    assert client.link_to(server.peer_id) is None


def test_a_proof_copied_from_another_peer_is_refused():
    victim, impostor = secure.Credentials(Identity()), secure.Credentials(Identity())
    impostor.proof = victim.proof
    dialler = secure.Handshake(secure.Credentials(Identity()), dialler=True, version=1)
    listener = secure.Handshake(impostor, dialler=False, version=1)
    listener.read_opening(dialler.write_opening())
    with pytest.raises(ProtocolError, match="does not hold that key"):
        dialler.read_identity(listener.write_identity())


def test_the_version_is_bound_into_the_handshake():
    dialler = secure.Handshake(secure.Credentials(Identity()), dialler=True, version=1)
    listener = secure.Handshake(secure.Credentials(Identity()), dialler=False, version=2)
    listener.read_opening(dialler.write_opening())
    with pytest.raises(ProtocolError, match="changed on the way"):
        dialler.read_identity(listener.write_identity())


async def test_another_version_is_named_on_both_sides(bench, caplog):
    identity = Identity()
    server = await bench.host(identity=identity, transport=TcpTransport(identity, Limits(), version=8))
    with pytest.raises(VersionError, match="it speaks protocol version 8 and we speak version 7"):
        await link(await bench.host(), server)
    await until(lambda: "it speaks protocol version 7 and we speak version 8" in caplog.text)


@pytest.mark.parametrize(
    ("greeting", "cause"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak covey"),
        (HIVEMIND_ANSWERS, "as Hivemind does.*must use covey"),
        (b"", "is it a covey peer"),
        (b"covey\0\7\xff\xff", "too long"),
        (b"covey\0\7\0\3abc", "malformed"),
    ],
)
async def test_a_server_that_is_not_covey(bench, greeting, cause):
    async def greet(reader, writer):
        await reader.readexactly(41)
        writer.write(greeting)
        writer.write_eof()
        await reader.read()

    with pytest.raises(UnreachableError, match=cause):
        await (await bench.host()).dial(await bench.server(greet))


async def test_a_client_that_is_not_covey_learns_nothing(bench):
    server = await bench.host()
    reader, writer = await bench.connection(server)
    writer.write(b"GET / HTTP/1.1\r\n\r\n")
    assert await read_to_end(reader) == b""
    await assert_serves(server, await bench.host())


async def test_a_hivemind_peer_is_refused_with_one_warning(bench, caplog):
    server = await bench.host()
    for _ in range(3):
        reader, writer = await bench.connection(server)
        writer.write(HIVEMIND_DIALS)
        assert await read_to_end(reader) == b""
    await assert_serves(server, await bench.host())
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    assert "from 127.0.0.1: it speaks libp2p, as Hivemind does" in record.getMessage()


async def test_nothing_travels_in_the_clear(bench):
    server, client = await bench.host(), await bench.host()
    proxy, secret = await bench.proxy(server), b"a secret that is long enough to find"
    connection = await client.dial(proxy.address)
    assert await connection.call(ECHO, secret) == secret
    posted = asyncio.Event()
    server.subscribe("topic of ours", str, lambda *_: posted.set())
    connection.post("topic of ours", "", memoryview(secret * 5000))
    await posted.wait()
    wire = proxy.sent + proxy.received
    assert len(wire) > len(secret) * 5000
    for text in [secret, b"test.echo", b"topic of ours", b"127.0.0.1"]:
        assert text not in wire
    for host in (client, server):
        assert host.peer_id.to_bytes()[-32:] not in wire


@pytest.mark.parametrize(("direction", "offset"), [("up", 20), ("up", 60), ("up", 150), ("down", 20), ("down", 150)])
async def test_a_changed_handshake_makes_no_link(bench, direction, offset):
    server, client = await bench.host(), await bench.host()
    proxy = await bench.proxy(server)
    setattr(proxy, f"{direction}stream", flip_at(proxy.sent if direction == "up" else proxy.received, offset))
    with pytest.raises(UnreachableError):
        await client.dial(proxy.address)
    assert server.link_to(client.peer_id) is None
    await assert_serves(server, client)


@pytest.mark.parametrize(
    ("change", "delivered"),
    [
        (lambda data: flip(data, 7), []),
        (lambda data: flip(data, 10), []),
        (lambda data: flip(data, -20), []),
        (lambda data: flip(data, -1), []),
        (lambda data: data + data, [b"x" * 101]),
    ],
    ids=["length", "header", "payload", "tag", "replayed"],
)
async def test_a_changed_record_ends_the_link(bench, change, delivered):
    server, client, received = await bench.host(), await bench.host(), []

    def listener(link, message, payload):
        payload.read_into(memoryview(data := bytearray(payload.nbytes)))
        received.append(data)

    server.subscribe("topic", int, listener)
    proxy = await bench.proxy(server)
    near = await client.dial(proxy.address)
    far = server.link_to(client.peer_id)
    proxy.upstream = change
    near.post("topic", 0, memoryview(b"x" * 101))
    await far.changed.until(lambda: far.error)
    assert "changed on the way" in str(far.error)
    assert received == delivered


async def test_a_replayed_connection_runs_nothing(bench):
    server, client, received = await bench.host(), await bench.host(), []
    server.subscribe("topic", int, lambda link, message, payload: received.append(message))
    proxy = await bench.proxy(server)
    connection = await client.dial(proxy.address)
    connection.post("topic", 1)
    await connection.call(ECHO, b"")
    await client.shutdown()
    reader, writer = await bench.connection(server)
    writer.write(proxy.sent)
    await read_to_end(reader)
    assert received == [1]


async def test_frames_survive_any_fragmentation(bench):
    server, client = await bench.host(), await bench.host()
    connection = await link(client, server)
    sizes = [*range(65_460, 65_545, 3), 0, 1, (1 << 20) + 65_500, 3 << 20, 5]
    requests = [os.urandom(size) for size in sizes]
    assert await asyncio.gather(*(connection.call(ECHO, request) for request in requests)) == requests


def test_record_keys_follow_the_documented_schedule(monkeypatch):
    monkeypatch.setattr(secure, "REKEY_BYTES", 3000)
    secret = os.urandom(32)
    keys = secure.RecordKeys(secret)
    for _ in range(3):
        first = hmac.digest(secret, b"covey record key\1", "sha256")  # HKDF-Expand, from RFC 5869.
        secret, key = first, hmac.digest(secret, first + b"covey record key\2", "sha256")[:16]
        for counter in (1, 2):
            cipher, nonce = keys.next(1000)
            assert nonce == counter.to_bytes(12)
            assert cipher.encrypt(nonce, b"x", None) == AESGCM(key).encrypt(nonce, b"x", None)


async def test_both_ends_rekey_in_step(bench, monkeypatch):
    monkeypatch.setattr(secure, "REKEY_BYTES", 5000)
    connection = await link(await bench.host(), await bench.host())
    connection.post("nobody reads this payload", 0, memoryview(bytes(6000)))
    for size in range(0, 20_000, 700):
        request = os.urandom(size)
        assert await connection.call(ECHO, request) == await connection.call(BULK_ECHO, request) == request
