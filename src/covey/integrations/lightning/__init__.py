"""Strategies that make a Lightning Trainer a peer of a swarm, or a rank of a cluster."""

from covey.utils.extras import import_extra

import_extra("lightning", "lightning")

from covey.integrations.lightning.cluster import ClusterStrategy  # noqa: E402
from covey.integrations.lightning.swarm import SwarmStrategy  # noqa: E402

__all__ = ["ClusterStrategy", "SwarmStrategy"]
