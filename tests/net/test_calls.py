import asyncio
import itertools
import os
import re

import msgspec
import pytest

from covey.errors import ProtocolError, RemoteError, UnreachableError
from covey.net import Method
from covey.net.links.calls import WINDOW_BYTES
from tests.net.support import BULK_ECHO, ECHO, HANG, hang, link, until
from tests.support import ROOT, Child

NUMBERS = Method("test.numbers", int, int)


class Point(msgspec.Struct):
    x: int
    tags: list[str]


@pytest.fixture
async def pair(bench):
    server, client = await bench.host(), await bench.host()
    return server, client, await link(client, server)


async def test_a_typed_call_knows_its_caller(pair):
    server, client, _ = pair
    method = Method("test.point", Point, Point)

    async def handler(point, caller):
        return Point(point.x + 1, [*point.tags, str(caller)])

    server.serve(method, handler)
    assert await client.call(server.peer_id, method, Point(1, ["a"])) == Point(2, ["a", str(client.peer_id)])
    assert await server.call(server.peer_id, method, Point(1, [])) == Point(2, [str(server.peer_id)])
    with pytest.raises(ValueError, match="already serves"):
        server.serve(method, handler)


async def test_more_calls_than_streams_wait_their_turn(pair):
    requests = [b"%d" % number for number in range(3000)]
    assert await asyncio.gather(*(pair[2].call(ECHO, request) for request in requests)) == requests


async def test_failed_calls_say_why_and_leave_the_link_open(pair):
    server, _, connection = pair

    async def fail(request, caller):
        raise KeyError("no such \x1b thing")

    server.serve(NUMBERS, fail)
    with pytest.raises(RemoteError, match=rf"test.numbers failed on peer {server.peer_id}: KeyError: 'no such"):
        await connection.call(NUMBERS, 1)
    with pytest.raises(RemoteError, match="Expected `int`, got `str`"):
        await connection.call(NUMBERS, "one")
    with pytest.raises(ProtocolError, match="Expected `int`, got `bytes`"):
        await connection.call(Method(ECHO.name, bytes, int), b"")
    with pytest.raises(TypeError):
        await connection.call(ECHO, object())
    server.stop_serving(NUMBERS)
    with pytest.raises(RemoteError, match="does not serve"):
        await connection.call(NUMBERS, 1)
    assert await connection.call(ECHO, b"fine") == b"fine"
    assert not connection.in_use


async def test_cancelling_a_call_cancels_its_handler(pair):
    server, client, connection = pair
    started, cancelled = hang(server)
    call = asyncio.create_task(connection.call(HANG, 5))
    await started.get()
    call.cancel()
    assert await cancelled.get() == 5
    await until(lambda: not server.link_to(client.peer_id).in_use)
    assert await connection.call(ECHO, b"next") == b"next"


async def test_a_shutdown_fails_calls_and_cancels_handlers(pair):
    server, _, connection = pair
    started, cancelled = hang(server)
    call = asyncio.create_task(connection.call(HANG, 5))
    await started.get()
    await server.shutdown()
    assert cancelled.get_nowait() == 5
    for attempt in (call, connection.call(ECHO, b"")):
        with pytest.raises(UnreachableError, match=f"lost peer {server.peer_id}: it shut down"):
            await attempt


async def test_a_stream_goes_both_ways(pair):
    server, client, _ = pair

    async def running_total(stream):
        total = 0
        async for number in stream:
            await stream.send(total := total + number)
        await stream.send(-1)

    server.serve_stream(NUMBERS, running_total)
    async with client.stream(server.peer_id, NUMBERS) as stream:
        await stream.send(10)
        assert await stream.receive() == 10
        for number in range(5):
            await stream.send(number)
        stream.finish()
        assert [total async for total in stream] == [10, 11, 13, 16, 20, -1]
        with pytest.raises(ProtocolError, match="without a message"):
            await stream.receive()


async def test_items_before_a_failure_arrive_and_then_the_failure(pair):
    server, _, connection = pair

    async def fail_halfway(stream):
        await stream.send(1)
        raise OSError("disk full")

    server.serve_stream(NUMBERS, fail_halfway)
    async with connection.stream(NUMBERS) as stream:
        assert await stream.receive() == 1
        with pytest.raises(RemoteError, match="disk full"):
            await anext(stream)


@pytest.mark.parametrize("bulk", [False, True])
async def test_a_slow_reader_holds_back_only_its_own_stream(pair, bulk):
    server, _, connection = pair
    method, size, sent, ended = Method("test.flood", int, bytes, bulk), 1 << 18, [], asyncio.Event()

    async def flood(stream):
        try:
            for number in itertools.count():
                await stream.send(bytes([number]) * size)
                sent.append(number)
        finally:
            ended.set()

    server.serve_stream(method, flood)
    async with connection.stream(method) as stream:
        await until(lambda: sent)
        assert await connection.call(BULK_ECHO if bulk else ECHO, b"past it") == b"past it"
        assert len(sent) == WINDOW_BYTES // size
        for number in range(50):
            assert await stream.receive() == bytes([number]) * size
    await ended.wait()
    assert len(sent) <= 50 + WINDOW_BYTES // size


@pytest.mark.parametrize("from_listener", [False, True])
async def test_large_payloads_take_one_data_connection_which_the_dialler_opens(bench, from_listener):
    server, client, received = await bench.host(), await bench.host(client_mode=True), asyncio.Queue()
    proxy = await bench.proxy(server)
    await client.dial(proxy.address)
    sender, receiver = (server, client) if from_listener else (client, server)
    connection = sender.link_to(receiver.peer_id)

    def listener(link, number, payload):
        payload.read_into(memoryview(data := bytearray(payload.nbytes)))
        received.put_nowait((number, data))

    receiver.subscribe("chunks", int, listener)
    connection.post("chunks", -1, memoryview(b"small"))
    assert await received.get() == (-1, b"small")
    assert proxy.connections == 1
    chunks = list(enumerate(os.urandom(1 << 20) for _ in range(5)))
    connection.post("chunks", 99, memoryview(chunks[0][1]), "revoked before the data connection opens")
    connection.revoke("revoked before the data connection opens")
    for number, chunk in chunks:
        connection.post("chunks", number, memoryview(chunk))
    connection.post("chunks", -2)
    assert [await received.get() for _ in range(6)] == [(-2, b""), *chunks]
    connection.post("chunks", 99, memoryview(chunks[0][1]), "revoked from the data connection")
    connection.post("chunks", 0, memoryview(chunks[0][1]))
    connection.revoke("revoked from the data connection")
    assert await received.get() == chunks[0]
    assert proxy.connections == 2


async def test_a_watch_hears_of_a_missing_listener_and_of_the_end(pair):
    server, _, connection = pair
    gone = asyncio.Queue()
    connection.watch("absent", gone.put_nowait)
    connection.watch("other", gone.put_nowait)
    connection.watch("cancelled", gone.put_nowait).cancel()
    connection.post("absent", 0)
    assert "no longer there" in await gone.get()
    await server.shutdown()
    assert "it shut down" in await gone.get()
    assert gone.empty()


@pytest.mark.logs_errors
async def test_a_listener_that_raises_ends_the_link_and_is_logged(pair, caplog):
    server, _, connection = pair
    server.subscribe("topic", int, lambda *_: 1 / 0)
    connection.post("topic", 0)
    await connection.changed.until(lambda: connection.error)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("page", ["reference/protocol.md", "how-to/dht.md"])
def test_the_example_in_the_docs_prints_what_it_says(page):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    expected = re.findall(r"print\(.*\)  # (.*)", code)
    with Child("-c", code) as child:
        assert child.stdout.read().splitlines() == expected != []
        assert child.wait() == 0
