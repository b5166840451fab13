"""A DHT node whose calls take Hivemind's options for a search."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from covey import dht
from covey.compat.notices import without
from covey.dht import DHTID
from covey.dht.node import present
from covey.dht.traversal import Effort
from covey.net import PeerID
from covey.utils.checks import check_count

FoundCallback = Callable[[DHTID, list[DHTID], set[DHTID]], Awaitable[Any]]

_NEEDLESS = {"a search never waits for answers that it does not need": "await_all_tasks"}


class SearchingNode(dht.DHTNode):
    @property
    def num_replicas(self) -> int:
        return self._num_replicas

    @property
    def num_workers(self) -> int:
        return self._parallelism

    @property
    def is_alive(self) -> bool:
        return not self._closed

    async def store(
        self, key: Any, value: Any, expiration_time: float, subkey: Hashable = None, **options: Any
    ) -> bool:
        record = self._record(value, expiration_time, subkey)
        return (await self.store_records([(self._key(key), record)], **_for_storing(**options)))[0]

    async def store_many(
        self,
        keys: Sequence[Hashable],
        values: Sequence[Any],
        expiration_time: float | Sequence[float],
        subkeys: Sequence[Hashable] | None = None,
        exclude_self: bool = False,
        await_all_replicas: bool = True,
        **options: Any,
    ) -> dict[Hashable, bool]:
        how = _for_storing(exclude_self=exclude_self, await_all_replicas=await_all_replicas, **options)
        return await self._store_many(keys, values, expiration_time, subkeys, **how)

    async def get(self, key: Any, latest: bool = False, **options: Any) -> Any:
        # By ID, since a key may be a list.
        return (await self.get_many([key_id := DHTID(self._key(key))], latest=latest, **options))[key_id]

    async def get_many(  # type: ignore[override]
        self,
        keys: Iterable[Hashable],
        sufficient_expiration_time: float | None = None,
        *,
        latest: bool = False,
        **options: Any,
    ) -> dict[Hashable, Any]:
        ids = {key: DHTID(self._key(key)) for key in keys}
        found = await self.get_many_by_id(ids.values(), math.inf if latest else sufficient_expiration_time, **options)
        return {key: found[key_id] for key, key_id in ids.items()}

    async def get_many_by_id(
        self,
        key_ids: Iterable[DHTID],
        sufficient_expiration_time: float | None = None,
        num_workers: int | None = None,
        beam_size: int | None = None,
        return_futures: bool = False,
    ) -> dict[DHTID, Any]:
        """With `return_futures`, each key has a search of its own, which ends if its future is cancelled."""
        ids, effort = list(dict.fromkeys(map(DHTID, key_ids))), _effort(beam_size, num_workers)
        sufficient = -math.inf if sufficient_expiration_time is None else float(sufficient_expiration_time)

        async def find(*keys: DHTID) -> list[Any]:
            found = await self.get_records(
                list(map(self._key, keys)), latest=sufficient == math.inf, sufficient=sufficient, effort=effort
            )
            return list(map(present, found))

        async def find_one(key: DHTID) -> Any:
            return (await find(key))[0]

        self._check_open()
        if return_futures:
            return {key: asyncio.create_task(find_one(key)) for key in ids}
        return dict(zip(ids, await find(*ids), strict=True))

    async def find_nearest_nodes(
        self,
        queries: Iterable[DHTID],
        k_nearest: int | None = None,
        beam_size: int | None = None,
        num_workers: int | None = None,
        node_to_peer_id: Mapping[DHTID, PeerID] | None = None,
        exclude_self: bool = False,
        *,
        found_callback: FoundCallback | None = None,
        **options: Any,
    ) -> dict[DHTID, dict[DHTID, PeerID]]:
        """For each point, the live nodes nearest to it, the nearest first."""
        without({"node_to_peer_id": node_to_peer_id}, {"a search starts from the routing table": "node_to_peer_id"})
        count = self.protocol.table.bucket_size if k_nearest is None else check_count("k_nearest", k_nearest)
        width, parallelism = _effort(beam_size, num_workers, **without(options, _NEEDLESS))
        own = {} if exclude_self or self.host.client_mode else {self.node_id: self.peer_id}
        targets, result = [self._key(DHTID(query)) for query in queries], {}
        async for lookup, contacts in self._search(targets, Effort(max(width or 0, count), parallelism)):
            target, others = DHTID(lookup.target), list(map(DHTID, lookup.nearest))
            peers = own | {node: contacts[node].peer_id for node in others}
            result[target] = {node: peers[node] for node in sorted(peers, key=target.xor_distance)[:count]}
            if found_callback:
                await found_callback(target, others, set(map(DHTID, lookup.answered)))
        return result


def _effort(beam_size: int | None = None, num_workers: int | None = None) -> Effort:
    return Effort(
        None if beam_size is None else check_count("beam_size", beam_size),
        None if num_workers is None else check_count("num_workers", num_workers),
    )


def _for_storing(
    *, exclude_self: bool = False, await_all_replicas: bool = True, everywhere: bool = False, **options: Any
) -> dict[str, Any]:
    return {
        "effort": _effort(**without(options, _NEEDLESS)),
        "everywhere": everywhere,
        "exclude_self": exclude_self,
        "await_all_replicas": await_all_replicas,
    }
