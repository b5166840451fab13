"""A class whose `rpc_` methods are served by their annotations, and stubs that call them."""

import asyncio
import functools
import inspect
import typing
from collections.abc import AsyncIterable
from typing import Any, NamedTuple

from covey.compat.hivemind.p2p import P2P
from covey.net import PeerID


class _Side(NamedTuple):
    message_type: type
    is_stream: bool


class StubBase:
    """Each `rpc_` method of its servicer is a coroutine function of `(input, timeout=None)` here."""

    def __init__(self, servicer: type["ServicerBase"], p2p: P2P, peer: PeerID, namespace: str | None) -> None:
        self._p2p, self._peer = p2p, peer
        for method, (_, response) in _methods_of(servicer).items():
            setattr(self, method, functools.partial(self._call, _handle_name(servicer, namespace, method), response))

    async def _call(self, name: str, response: _Side, input: Any, timeout: float | None = None) -> Any:
        if not response.is_stream:
            async with asyncio.timeout(timeout):
                return await self._p2p.call_protobuf_handler(self._peer, name, input, response.message_type)
        if timeout is not None:
            raise ValueError("a call that returns a stream takes no timeout; put asyncio.timeout around your loop")
        return await self._p2p.iterate_protobuf_handler(self._peer, name, input, response.message_type)


class ServicerBase:
    async def add_p2p_handlers(
        self, p2p: P2P, wrapper: Any = None, *, namespace: str | None = None, balanced: bool = False
    ) -> None:
        for method, (request, _) in _methods_of(type(self)).items():
            name, handler = _handle_name(type(self), namespace, method), getattr(wrapper or self, method)
            await p2p.add_protobuf_handler(name, handler, request.message_type, stream_input=request.is_stream)

    async def remove_p2p_handlers(self, p2p: P2P, *, namespace: str | None = None) -> None:
        for method in _methods_of(type(self)):
            await p2p.remove_protobuf_handler(_handle_name(type(self), namespace, method))

    @classmethod
    def get_stub(cls, p2p: P2P, peer: PeerID, *, namespace: str | None = None) -> Any:
        return StubBase(cls, p2p, peer, namespace)


def _handle_name(servicer: type, namespace: str | None, method: str) -> str:
    return f"{'' if namespace is None else f'{namespace}::'}{servicer.__name__}.{method}"


def _methods_of(servicer: type) -> dict[str, tuple[_Side, _Side]]:
    found = {}
    for name, function in inspect.getmembers(servicer, inspect.isfunction):
        if name.startswith("rpc_"):
            arguments, hints = list(inspect.signature(function).parameters), typing.get_type_hints(function)
            if len(arguments) < 3 or not {arguments[1], "return"} <= hints.keys():
                raise ValueError(f"{name} must take (self, request, context), with its request and result annotated")
            found[name] = _side(hints[arguments[1]]), _side(hints["return"])
    return found


def _side(hint: Any) -> _Side:
    origin = typing.get_origin(hint)
    is_stream = isinstance(origin, type) and issubclass(origin, AsyncIterable)
    return _Side(typing.get_args(hint)[0] if is_stream else hint, is_stream)
