"""Feeding peers and ranks: a loader for a swarm, samplers that balance a cluster's load, and caches."""

from covey.data.cache import CachedDataset, CacheLoader
from covey.data.disk_store import DiskStore
from covey.data.loader import SwarmLoader
from covey.data.partitions import Shards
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
    "Shards",
    "Store",
    "SwarmLoader",
]
