"""Where a cache keeps its bytes."""

import abc
import collections
import os
import weakref
from collections.abc import Callable, Mapping, Sequence

import xxhash


class Store(abc.ABC):
    """Keeps bytes by key, for a cache.

    A store may forget any value, and raises when it cannot work. It must survive a fork, and being pickled.
    """

    @abc.abstractmethod
    def mset(self, values: Mapping[str, bytes]) -> None: ...

    @abc.abstractmethod
    def mget(self, keys: Sequence[str]) -> list[bytes | None]: ...

    @abc.abstractmethod
    def num_keys(self) -> int: ...

    @abc.abstractmethod
    def clear(self) -> None: ...

    @abc.abstractmethod
    def status(self) -> bool:
        """Whether it works."""

    @abc.abstractmethod
    def shutdown(self) -> None:
        """Stop or remove what this store started for itself, and nothing else."""

    def set(self, key: str, value: bytes) -> None:
        self.mset({key: value})

    def get(self, key: str) -> bytes | None:
        return self.mget([key])[0]


class ClusterStore(Store):
    """Spreads keys over several stores by their hash."""

    def __init__(self, stores: Sequence[Store]) -> None:
        if not stores:
            raise ValueError("there must be at least one store")
        self.stores = list(stores)

    def mset(self, values: Mapping[str, bytes]) -> None:
        for store, keys in self._shards(list(values)):
            store.mset({key: values[key] for key in keys})

    def mget(self, keys: Sequence[str]) -> list[bytes | None]:
        found = {k: v for store, own in self._shards(keys) for k, v in zip(own, store.mget(own), strict=True)}
        return [found[key] for key in keys]

    def num_keys(self) -> int:
        return sum(store.num_keys() for store in self.stores)

    def clear(self) -> None:
        for store in self.stores:
            store.clear()

    def status(self) -> bool:
        return all(store.status() for store in self.stores)

    def shutdown(self) -> None:
        for store in self.stores:
            store.shutdown()

    def _shards(self, keys: Sequence[str]) -> list[tuple[Store, list[str]]]:
        shards = collections.defaultdict(list)
        for key in keys:
            shards[xxhash.xxh64_intdigest(key.encode()) % len(self.stores)].append(key)
        return [(self.stores[number], own) for number, own in shards.items()]


class Cleanup:
    """Runs once: when called, when dropped, or at exit. Never in a DataLoader's worker, nor through a copy."""

    def __init__(self, action: Callable[[], object] = lambda: None) -> None:
        pid = os.getpid()
        self._finalizer = weakref.finalize(self, lambda: os.getpid() == pid and action())

    def __call__(self) -> None:
        self._finalizer()

    def __reduce__(self) -> tuple[type["Cleanup"], tuple[()]]:
        return Cleanup, ()
