"""The DHT, whose calls take options for their search, and whose connections can also carry users' own calls."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, cast

from covey.compat.hivemind.node import BackgroundNode, DHTNode
from covey.compat.hivemind.p2p import P2P


class DHT(BackgroundNode):
    @property
    def node(self) -> DHTNode:
        return cast(DHTNode, super().node)

    @property
    def num_workers(self) -> int:
        return int(self._given.options["num_workers"])

    def store(
        self,
        key: Any,
        value: Any,
        expiration_time: float,
        subkey: Hashable = None,
        return_future: bool = False,
        **options: Any,
    ) -> Any:
        return self._run(lambda: self.node.store(key, value, expiration_time, subkey, **options), return_future)

    def store_many(
        self,
        keys: Sequence[Hashable],
        values: Sequence[Any],
        expiration_time: float | Sequence[float],
        subkeys: Sequence[Hashable] | None = None,
        return_future: bool = False,
        **options: Any,
    ) -> Any:
        return self._run(lambda: self.node.store_many(keys, values, expiration_time, subkeys, **options), return_future)

    def get(self, key: Any, latest: bool = False, return_future: bool = False, **options: Any) -> Any:
        _refuse_loop_futures(options)
        return self._run(lambda: self.node.get(key, latest, **options), return_future)

    def get_many(
        self, keys: Iterable[Hashable], latest: bool = False, return_future: bool = False, **options: Any
    ) -> Any:
        _refuse_loop_futures(options)
        return self._run(lambda: self.node.get_many(keys, latest=latest, **options), return_future)

    async def replicate_p2p(self) -> P2P:
        return await P2P.replicate(self)


def _refuse_loop_futures(options: dict[str, Any]) -> None:
    if options.get("return_futures"):
        raise ValueError("return_futures is for a DHTNode, on whose loop they can be awaited; pass return_future")
