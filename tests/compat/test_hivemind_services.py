"""Users' own protobuf services."""

import asyncio
import threading
from collections.abc import AsyncIterator

import pytest
from google.protobuf.wrappers_pb2 import BytesValue, Int64Value

from covey.compat.hivemind.p2p import P2P, P2PContext
from covey.compat.hivemind.servicer import ServicerBase
from covey.errors import RemoteError, UnreachableError


class Calculator(ServicerBase):
    def __init__(self):
        self.seen, self.has_begun, self.has_ended = [], asyncio.Event(), asyncio.Event()

    async def rpc_invert(self, request: Int64Value, context: P2PContext) -> Int64Value:
        self.seen.append((context, threading.current_thread()))
        return Int64Value(value=100 // request.value)

    async def rpc_sum(self, requests: AsyncIterator[Int64Value], context: P2PContext) -> Int64Value:
        return Int64Value(value=sum([request.value async for request in requests]))

    async def rpc_count(self, request: Int64Value, context: P2PContext) -> AsyncIterator[Int64Value]:
        try:
            for number in range(request.value):
                yield Int64Value(value=number)
            self.has_begun.set()
            await asyncio.sleep(3600 if request.value == 1 else 0)
        finally:
            self.has_ended.set()

    async def rpc_echo(self, requests: AsyncIterator[BytesValue], context: P2PContext) -> AsyncIterator[BytesValue]:
        async for request in requests:
            yield request


async def numbers(*values):
    for value in values:
        yield Int64Value(value=int(value))


@pytest.fixture
async def service():
    server, calculator = await P2P.create(nat_port_map=False), Calculator()
    client = await P2P.create(await server.get_visible_maddrs(), no_listen=True)
    await calculator.add_p2p_handlers(server)
    yield calculator, Calculator.get_stub(client, server.peer_id), server, client
    await asyncio.gather(server.shutdown(), client.shutdown())


async def test_all_four_kinds_of_call(service):
    calculator, stub, server, client = service
    assert (await stub.rpc_invert(Int64Value(value=5))).value == 20
    context = P2PContext("Calculator.rpc_invert", server.peer_id, client.peer_id)
    assert calculator.seen == [(context, threading.current_thread())]
    assert [(await stub.rpc_sum(numbers(*values))).value for values in [(0, 2, 3), ()]] == [5, 0]
    assert [item.value async for item in await stub.rpc_count(Int64Value(value=3))] == [0, 1, 2]

    sent, answered = [BytesValue(value=b"x" * size) for size in (0, 20 << 20, 1)], asyncio.Queue()

    async def in_turns():
        for message in sent:
            yield message
            assert await answered.get() == message

    async for message in await stub.rpc_echo(in_turns()):
        answered.put_nowait(message)
    assert answered.empty()
    assert [peer.peer_id for peer in await client.list_peers()] == [server.peer_id]


async def test_errors_on_either_side_reach_the_caller(service):
    _, stub, server, _ = service
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        await stub.rpc_invert(Int64Value(value=0))
    with pytest.raises(ValueError, match="invalid literal"):
        await stub.rpc_sum(numbers(1, "two"))
    with pytest.raises(TypeError, match="expected a protobuf message"):
        await stub.rpc_invert(5)

    class Careless(ServicerBase):
        async def rpc_guess(self, request, context):
            return request

    with pytest.raises(ValueError, match="rpc_guess must take"):
        await Careless().add_p2p_handlers(server)
    await server.shutdown()
    with pytest.raises(UnreachableError):
        await stub.rpc_invert(Int64Value(value=1))


async def test_a_caller_that_leaves_ends_its_handler(service):
    calculator, stub, _, _ = service
    stream = await stub.rpc_count(Int64Value(value=1))
    assert (await anext(stream)).value == 0
    await calculator.has_begun.wait()
    await stream.aclose()
    await calculator.has_ended.wait()


async def test_a_replica_serves_on_a_dht_and_leaves_it_running(old_swarm):
    dhts = old_swarm(), old_swarm()
    server, client = [await dht.replicate_p2p() for dht in dhts]
    await Calculator().add_p2p_handlers(server, namespace="one")
    stub = Calculator.get_stub(client, dhts[0].peer_id, namespace="one")
    assert (await stub.rpc_invert(Int64Value(value=4), timeout=60)).value == 25
    await server.shutdown()
    with pytest.raises(RemoteError, match="does not serve"):
        await stub.rpc_invert(Int64Value(value=4))
    assert dhts[0].is_alive()
