"""The ranks of a process group as one peer.

The first rank, the leader, is an ordinary `Peer` of a whole model. That is its own model if the ranks hold replicas,
and a gathered copy on its CPU if they hold shards. During each call of the Optimizer, the other ranks carry out its
commands.
"""

from covey.optim.site.site import Site

__all__ = ["Site"]
