"""The client's side of remote experts."""

import asyncio
import concurrent.futures
import functools
from typing import Any

from covey import dht, moe
from covey.compat.hivemind.lookalikes import Lookalike
from covey.compat.hivemind.p2p import P2P
from covey.compat.notices import without
from covey.net import PeerID


class RemoteExpert(moe.RemoteExpert, metaclass=Lookalike):
    """From `(expert_info, p2p)`, or as in 1.0 from `(uid, endpoint)`."""

    def __init__(self, *args: Any, **named: Any) -> None:
        what, where = *args, *(named.pop(name) for name in ("expert_info", "uid", "p2p", "endpoint") if name in named)
        if named:
            raise TypeError(f"RemoteExpert takes no {next(iter(named))}")
        if isinstance(where, str):
            where, server = _client_of(where)
            what = moe.ExpertInfo(what, server)
        super().__init__(what, where.dht if isinstance(where, P2P) else where)


def get_experts(dht: dht.DHT, uids: Any, expiration_time: float | None = None, return_future: bool = False) -> Any:
    without({"expiration_time": expiration_time}, {"it always looks for the latest": "expiration_time"})
    return moe.get_experts(dht, uids, return_future)


def create_remote_experts(infos: Any, dht: dht.DHT, return_future: bool = False) -> Any:
    async def create(*_: object) -> Any:
        return moe.create_remote_experts(await _ready(infos), dht)

    return dht.run_coroutine(create, return_future)


def batch_create_remote_experts(infos: Any, dht: dht.DHT, return_future: bool = False) -> Any:
    async def create(*_: object) -> Any:
        return [moe.create_remote_experts(row, dht) for row in await _ready(infos)]

    return dht.run_coroutine(create, return_future)


async def _ready(infos: Any) -> Any:
    return await asyncio.wrap_future(infos) if isinstance(infos, concurrent.futures.Future) else infos


@functools.cache
def _client_of(endpoint: str) -> tuple[dht.DHT, PeerID]:
    async def identify(_: dht.DHT, node: dht.DHTNode) -> PeerID:
        return (await node.host.dial(endpoint)).peer_id

    client = dht.DHT(endpoint, start=True, client_mode=True)
    return client, client.run_coroutine(identify)
