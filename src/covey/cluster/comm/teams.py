"""Ranks that act as one in a decentralized exchange: those of a node, or each rank alone."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch

from covey.cluster.comm.communicator import Communicator
from covey.cluster.comm.groups import ProcessGroup


class Teams(NamedTuple):
    own: Communicator | None  # None for a team of one.
    speakers: Communicator
    sizes: list[int]

    @classmethod
    def of(cls, group: ProcessGroup, hierarchical: bool) -> Self:
        if not hierarchical:
            return cls(None, group.get_global_communicator(), [1] * len(group.ranks))
        node = group.get_intra_node_communicator()
        return cls(node if node.nranks() > 1 else None, group.get_inter_node_communicator(), [*map(len, group.nodes)])

    @contextlib.contextmanager
    def as_one(self, weights: torch.Tensor) -> Iterator[None]:
        """Collective. In the block the speaker has its team's mean, and after it the team has the speaker's weights."""
        if self.own:
            self.own.start_reduce(weights.div_(self.own.nranks()), 0).wait()
        yield
        if self.own:
            self.own.start_broadcast(weights, 0).wait()
