"""Users' own protobuf calls, over a DHT's connections."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any, NamedTuple, Self

from covey import dht
from covey.compat.hivemind.node import BackgroundNode
from covey.compat.hivemind.pipes import Piece, Pipe, method_named, on_loop
from covey.errors import PeerError
from covey.net import Identity, Multiaddr, PeerID, Stream


class P2PContext(NamedTuple):
    handle_name: str
    local_id: PeerID
    remote_id: PeerID


class PeerInfo(NamedTuple):
    peer_id: PeerID
    addrs: list[Multiaddr]


class P2P:
    """Use it from any event loop. A handler runs on the loop that added it."""

    def __init__(self, node: dht.DHT, *, is_owner: bool) -> None:
        self.dht, self.peer_id, self._is_owner = node, node.peer_id, is_owner
        self._host, self._names = node.node.host, set[str]()

    @classmethod
    async def create(cls, initial_peers: Any = None, **options: Any) -> Self:
        node = BackgroundNode(initial_peers, start=True, await_ready=False, **options)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(node.shutdown)
            await _on_host(node, lambda: None)
            on_failure.pop_all()
        return cls(node, is_owner=True)

    @classmethod
    async def replicate(cls, daemon_listen_maddr: dht.DHT) -> Self:
        if not isinstance(daemon_listen_maddr, dht.DHT):
            raise TypeError("there is no daemon; pass the daemon_listen_maddr of a P2P in this process")
        await _on_host(daemon_listen_maddr, lambda: None)
        return cls(daemon_listen_maddr, is_owner=False)

    @staticmethod
    def generate_identity(identity_path: str) -> None:
        Identity.load_or_create(identity_path)

    @property
    def daemon_listen_maddr(self) -> dht.DHT:
        return self.dht

    @property
    def is_alive(self) -> bool:
        return self.dht.is_alive()

    async def get_visible_maddrs(self, latest: bool = False) -> list[Multiaddr]:
        return self.dht.get_visible_maddrs()

    async def list_peers(self) -> list[PeerInfo]:
        def linked() -> list[PeerInfo]:
            return [PeerInfo(link.peer_id, list(map(Multiaddr, link.addresses))) for link in self._host.links]

        return list(await _on_host(self.dht, linked))

    async def wait_for_at_least_n_peers(self, n_peers: int, attempts: int = 3, delay: float = 1) -> None:
        for _ in range(attempts):
            if len(await self.list_peers()) >= n_peers:
                return
            await asyncio.sleep(delay)
        raise RuntimeError(f"fewer than {n_peers} peers are connected")

    async def add_protobuf_handler(
        self,
        name: str,
        handler: Callable[[Any, P2PContext], Any],
        input_protobuf_type: type,
        *,
        stream_input: bool = False,
        stream_output: bool = False,
        balanced: bool = False,
    ) -> None:
        """What the handler returns shows whether it streams its output. A name can have only one handler."""
        loop = asyncio.get_running_loop()

        async def answer(stream: Stream[Piece, Piece]) -> None:
            pipe, context = Pipe(stream, input_protobuf_type), P2PContext(name, self.peer_id, stream.peer_id)
            output = handler(aiter(pipe) if stream_input else await pipe.only_message(), context)
            output = await output if inspect.isawaitable(output) else output
            try:
                await pipe.send_all(output)
            finally:
                if inspect.isasyncgen(output):
                    await output.aclose()

        method = method_named(name)
        await _on_host(self.dht, lambda: self._host.serve_stream(method, lambda s: on_loop(loop, lambda: answer(s))))
        self._names.add(name)

    async def remove_protobuf_handler(
        self, name: str, *, stream_input: bool = False, stream_output: bool = False
    ) -> None:
        if name not in self._names:
            raise ValueError(f"this P2P has no handler named {name!r}")
        self._names.remove(name)
        await _on_host(self.dht, lambda: self._host.stop_serving(method_named(name)))

    async def call_protobuf_handler(self, peer_id: PeerID, name: str, input: Any, output_protobuf_type: type) -> Any:
        async with self._call(peer_id, name, input, output_protobuf_type) as (pipe, sending):
            return await _unless_it_fails(sending, pipe.only_message())

    async def iterate_protobuf_handler(
        self, peer_id: PeerID, name: str, input: Any, output_protobuf_type: type
    ) -> AsyncIterator[Any]:
        async def responses() -> AsyncIterator[Any]:
            async with self._call(peer_id, name, input, output_protobuf_type) as (pipe, sending):
                messages = aiter(pipe)
                while (message := await _unless_it_fails(sending, anext(messages, None))) is not None:
                    yield message

        return responses()

    async def shutdown(self) -> None:
        """A replica takes only its own handlers with it."""
        for name in list(self._names) if self.is_alive else ():
            await self.remove_protobuf_handler(name)
        if self._is_owner:
            await asyncio.to_thread(self.dht.shutdown)

    @contextlib.asynccontextmanager
    async def _call(
        self, peer_id: PeerID, name: str, requests: Any | AsyncIterable[Any], response_type: type
    ) -> AsyncIterator[tuple[Pipe, asyncio.Task[None]]]:
        async with Pipe.to(self._host, peer_id, name, response_type) as pipe:
            sending = asyncio.create_task(pipe.send_all(requests))
            try:
                yield pipe, sending
            finally:
                sending.add_done_callback(lambda task: task.cancelled() or task.exception())
                sending.cancel()


async def _on_host(node: dht.DHT, function: Callable[[], Any]) -> Any:
    async def run(*_: object) -> Any:
        return function()

    return await node.run_coroutine(run, return_future=True)


async def _unless_it_fails(sending: asyncio.Task[None], receiving: Any) -> Any:
    """If the user's own requests raise, no answer will come. A peer's error shows in what is received."""
    received = asyncio.ensure_future(receiving)
    try:
        await asyncio.wait([sending, received], return_when=asyncio.FIRST_COMPLETED)
        if not received.done() and (error := sending.exception()) and not isinstance(error, PeerError):
            raise error
        return await received
    finally:
        received.cancel()
