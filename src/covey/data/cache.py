"""Keeping samples that are slow to load. Whatever goes wrong with the store, the result is that of loading them."""

import functools
import logging
import math
import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from covey.data import records
from covey.data.disk_store import DiskStore
from covey.data.redis_store import RedisStore
from covey.data.store import Cleanup, Store
from covey.utils.checks import check_count
from covey.utils.serialization import pack, unpack
from covey.utils.text import describe

logger = logging.getLogger(__name__)

_BACKENDS: dict[str, Callable[..., Store]] = {"disk": DiskStore, "redis": RedisStore}
_READS_PER_FLUSH = 1000
_REST_SECONDS = 10.0  # After a failure, so that a silent server does not cost a timeout for each sample.


class CacheLoader:
    """Caches the results of any function, as `CachedDataset` does for a dataset. Use it from one thread.

    Values may be CPU tensors, NumPy arrays and numbers, None, booleans, numbers, text and bytes, and lists, tuples and
    dicts of those. A value of another type, a damaged record, or a dead or full store means that the value is loaded
    again, with one warning. A store that has failed is left alone for 10 s.

    Args:
        backend: `"disk"` for a `DiskStore`, `"redis"` for a `RedisStore`, or any `Store`.
        dataset_name: Caches that have the same name and store share their values.
        writer_buffer_size: How many new values to collect before writing them. They are also written after 1,000 reads,
            and by `flush`.
        **kwargs: The arguments of the named backend.
    """

    def __init__(
        self, backend: str | Store = "disk", dataset_name: str = "", writer_buffer_size: int = 1, **kwargs: Any
    ) -> None:
        self.dataset_name, self._buffer_size = dataset_name, check_count("writer_buffer_size", writer_buffer_size)
        if not isinstance(backend, Store) and backend not in _BACKENDS:
            raise ValueError(f"backend must be 'disk', 'redis' or a Store, not {backend!r}")
        if isinstance(backend, Store) and kwargs:
            raise ValueError(f"a Store that is already made takes no {', '.join(kwargs)}")
        self.store = backend if isinstance(backend, Store) else _BACKENDS[backend](**kwargs)
        self._unwritten: dict[str, bytes] = {}
        self._reads, self._read_again_at, self._write_again_at = 0, -math.inf, -math.inf
        # Shared with the workers, of which a DataLoader starts new ones in each epoch.
        self._has_warned = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()  # type: ignore[no-untyped-call]

    def get(self, key: Any, load_fn: Callable[[Any], Any]) -> Any:
        """Return what `load_fn(key)` returns or has returned. A key is a number, text, bytes, or a tuple of them."""
        return self.get_many([key], load_fn)[0]

    def get_many(self, keys: Sequence[Any], load_fn: Callable[[Any], Any]) -> list[Any]:
        """With one request to the store."""
        names = [f"{self.dataset_name!r}_{_plain(key)!r}" for key in keys]
        values = []
        for key, name, record in zip(keys, names, self._read(names), strict=True):
            found = self._decode(name, self._unwritten.get(name, record))
            values.append(found[0] if found else self._load(name, key, load_fn))
        self._reads += len(keys)
        if len(self._unwritten) >= self._buffer_size or self._reads >= _READS_PER_FLUSH:
            self.flush()
        return values

    def flush(self) -> None:
        unwritten, self._unwritten, self._reads = self._unwritten, {}, 0
        if unwritten and time.monotonic() >= self._write_again_at:
            try:
                self.store.mset(unwritten)
            except Exception as error:
                self._write_again_at = time.monotonic() + _REST_SECONDS
                self._warn(error)

    def num_keys(self) -> int:
        """In the whole store."""
        self.flush()
        return self.store.num_keys()

    def _read(self, names: list[str]) -> Sequence[bytes | None]:
        try:
            if time.monotonic() >= self._read_again_at:
                return self.store.mget(names)
        except Exception as error:
            self._read_again_at = time.monotonic() + _REST_SECONDS
            self._warn(error)
        return [None] * len(names)

    def _decode(self, name: str, record: bytes | None) -> list[Any]:
        try:
            return [] if record is None else [records.decode(name, record)]
        except Exception as error:
            self._warn(error)
            return []

    def _load(self, name: str, key: Any, load_fn: Callable[[Any], Any]) -> Any:
        value = load_fn(key)
        try:
            self._unwritten[name] = records.encode(name, value)
        except (TypeError, OverflowError, UnicodeError, RecursionError) as error:
            self._warn(error)
        return value

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned.fill_(True)
            logger.warning("The cache %r loads some samples anew: %s", self.dataset_name, describe(error))


def _plain(key: Any) -> Any:
    """The same number may come as Python's, NumPy's or torch's."""
    return unpack(pack(key.tolist() if isinstance(key, torch.Tensor) else key))


class CachedDataset(Dataset[Any]):
    """A dataset whose samples are loaded only once, also across the workers of a DataLoader.

    Apply random augmentation outside it. `CacheLoader` lists the types that a sample may have.

    Args:
        dataset: The dataset whose samples are slow to load.
        backend: `"disk"` for a `DiskStore`, `"redis"` for a `RedisStore`, or any `Store`.
        dataset_name: Datasets of one name share their samples, so change it when the data changes. A dataset without a
            name keeps its samples to itself, and removes them from a disk's `path` at exit.
        writer_buffer_size: How many new samples to collect before writing them. They are also written after each batch
            of a DataLoader.
        **kwargs: The arguments of the named backend.
    """

    def __init__(
        self,
        dataset: Any,
        backend: str | Store = "disk",
        dataset_name: str = "",
        writer_buffer_size: int = 20,
        **kwargs: Any,
    ) -> None:
        if not dataset_name:  # Nothing cheap tells two datasets apart, and one must never answer for another.
            dataset_name = f"{type(dataset).__name__} {secrets.token_hex(8)}"
            if isinstance(backend, Store) or kwargs.get("path") is not None or kwargs.get("hosts"):
                logger.warning("Without a dataset_name, other ranks and later runs cannot use this cache's samples")
            if backend == "disk" and kwargs.get("path") is not None:
                kwargs["path"] = Path(kwargs["path"]).expanduser().absolute() / dataset_name
                self._cleanup = Cleanup(functools.partial(shutil.rmtree, kwargs["path"], True))
        self.dataset, self.cache_loader = dataset, CacheLoader(backend, dataset_name, writer_buffer_size, **kwargs)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.cache_loader.get(index, self.dataset.__getitem__)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """A DataLoader's batch. It is written at once, since a worker may end after any."""
        samples = self.cache_loader.get_many(indices, self.dataset.__getitem__)
        self.cache_loader.flush()
        return samples
