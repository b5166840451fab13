"""Hosts, servers and a proxy on loopback, for the tests of `net` and `dht`."""

import asyncio
import contextlib
import socket

import pytest

from covey.net import Host, Identity, Limits, Method, Multiaddr, frames
from covey.net.tcp.transport import TcpTransport

ECHO = Method("test.echo", bytes, bytes)
BULK_ECHO = Method("test.bulk_echo", bytes, bytes, bulk=True)
HANG = Method("test.hang", int, int)


def _has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not _has_ipv6(), reason="this machine has no IPv6 loopback")


async def until(condition, timeout=30.0):
    """`eventually`, for tests that run on the loop which they watch."""
    async with asyncio.timeout(timeout):
        while not (result := condition()):
            await asyncio.sleep(0.002)
    return result


async def link(dialler, listener):
    """Link two hosts, and return the dialler's end."""
    return await dialler.dial(listener.get_visible_maddrs()[0])


async def assert_serves(host, caller):
    assert await (await link(caller, host)).call(ECHO, b"still there") == b"still there"


def hang(host):
    """Serve a call that never returns. The queues get its argument when it starts and when it is cancelled."""
    started, cancelled = asyncio.Queue(), asyncio.Queue()

    async def handler(request, caller):
        started.put_nowait(request)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.put_nowait(request)

    host.serve(HANG, handler)
    return started, cancelled


class RawPeer:
    """A peer that has done the handshake, and sends whichever frames the test likes."""

    def __init__(self, channel):
        self.channel, self.frames = channel, asyncio.Queue()
        self.closed = asyncio.get_running_loop().create_future()
        channel.attach(self)

    def send(self, *messages):
        for message in messages:
            self.channel.send(frames.encode(message))

    async def expect(self, kind):
        while not isinstance(frame := await self.frames.get(), kind):
            pass
        return frame

    def on_frame(self, channel, header, payload):
        self.frames.put_nowait(frames.decode(header, frames.LinkFrame | frames.Welcome))

    def buffer_for(self, nbytes):
        return None

    def on_progress(self, channel):
        pass

    def on_closed(self, channel, reason):
        self.closed.set_result(reason)


class Proxy:
    """Stands between two hosts. `upstream` and `downstream` may change each piece that passes."""

    def __init__(self, target):
        self.target, self.connections = target, 0
        self.sent, self.received = bytearray(), bytearray()
        self.upstream = self.downstream = lambda data: data

    async def relay(self, reader, writer):
        self.connections += 1
        far_reader, far_writer = await asyncio.open_connection(self.target.host, self.target.port)
        await asyncio.gather(
            self._pump(reader, far_writer, self.sent, "upstream"),
            self._pump(far_reader, writer, self.received, "downstream"),
        )

    async def _pump(self, reader, writer, tape, direction):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                changed = getattr(self, direction)(data)
                tape += data
                writer.write(changed)
                await writer.drain()


class Bench:
    """Makes what a test needs, and closes it afterwards."""

    def __init__(self):
        self.stack = contextlib.AsyncExitStack()

    async def host(self, **options):
        host = await self.stack.enter_async_context(await Host.create(**options))

        async def echo(request, caller):
            return request

        host.serve(ECHO, echo)
        host.serve(BULK_ECHO, echo)
        return host

    async def raw_peer(self, host, *, hello=True, identity=None):
        transport = TcpTransport(identity or Identity(), Limits())
        peer = RawPeer(await transport.dial(host.get_visible_maddrs()[0]))
        self.stack.callback(peer.channel.close)
        if hello:
            peer.send(frames.Hello(b"process", (), b"link", False))
            await peer.expect(frames.Welcome)
        return peer

    async def server(self, handler):
        tasks = []

        async def handle(reader, writer):
            with contextlib.suppress(ConnectionError), contextlib.closing(writer):
                await handler(reader, writer)

        async def close():
            server.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        server = await asyncio.start_server(
            lambda *streams: tasks.append(asyncio.create_task(handle(*streams))), "127.0.0.1", 0
        )
        self.stack.push_async_callback(close)
        return Multiaddr(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")

    async def proxy(self, host):
        proxy = Proxy(host.get_visible_maddrs()[0])
        proxy.address = await self.server(proxy.relay)
        return proxy

    async def connection(self, host):
        """A plain TCP connection to a host."""
        address = host.get_visible_maddrs()[0]
        reader, writer = await asyncio.open_connection(address.host, address.port)
        self.stack.callback(writer.close)
        return reader, writer

    def dead_address(self):
        """A port that we hold, so that nobody else can answer there, and on which we do not listen."""
        sock = self.stack.enter_context(socket.socket())
        sock.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{sock.getsockname()[1]}"

    def silent_address(self):
        sock = self.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        return f"127.0.0.1:{sock.getsockname()[1]}"


async def read_to_end(reader):
    data = b""
    with contextlib.suppress(ConnectionError):
        while more := await reader.read(1 << 16):
            data += more
    return data


@pytest.fixture
async def bench():
    bench = Bench()
    async with bench.stack:
        yield bench
