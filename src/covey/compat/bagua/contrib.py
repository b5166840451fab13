"""What differs in Bagua's `contrib`: its caches use Redis unless they are told otherwise."""

from typing import Any

from covey import data


class CacheLoader(data.CacheLoader):
    def __init__(self, backend: str | data.Store = "redis", *args: Any, **kwargs: Any) -> None:
        super().__init__(backend, *args, **kwargs)


class CachedDataset(data.CachedDataset):
    def __init__(self, dataset: Any, backend: str | data.Store = "redis", *args: Any, **kwargs: Any) -> None:
        super().__init__(dataset, backend, *args, **kwargs)


def is_fused_optimizer(optimizer: object) -> bool:
    return hasattr(optimizer, "fuse_step")
