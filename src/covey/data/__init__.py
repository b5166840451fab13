"""Feeding the ranks of a job: samplers that balance their load, and caches."""

from covey.data.cache import CachedDataset, CacheLoader
from covey.data.disk_store import DiskStore
from covey.data.redis_store import RedisStore
from covey.data.samplers import LoadBalancingDistributedBatchSampler, LoadBalancingDistributedSampler
from covey.data.store import ClusterStore, Store

__all__ = [
    "CacheLoader",
    "CachedDataset",
    "ClusterStore",
    "DiskStore",
    "LoadBalancingDistributedBatchSampler",
    "LoadBalancingDistributedSampler",
    "RedisStore",
    "Store",
]
