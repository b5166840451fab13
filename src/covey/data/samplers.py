"""Samplers that give all ranks samples of about the same cost at each step, so that none waits for another."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from covey.utils.checks import check_amount, check_count, check_fraction


class LoadBalancingDistributedSampler(Sampler[int]):
    """Gives all ranks samples of about the same cost at each step.

    It sorts the samples by cost, cuts them into rows of one sample for each rank, and shuffles the rows.
    `num_replicas`, `rank`, `shuffle` and `seed` are as in torch's `DistributedSampler`.

    Args:
        dataset: A dataset that has a length and can be indexed.
        complexity_fn: Returns a sample's cost. It is called once on every sample, when the sampler is made.
        drop_last: Whether to drop a last row that is not full. Otherwise it is filled with the first samples.
        random_level: From 0 to 1. When shuffling, noise of up to this share of the costs' range is added to them before
            sorting.
    """

    def __init__(
        self,
        dataset: Any,
        complexity_fn: Callable[[Any], float],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        random_level: float = 0,
    ) -> None:
        if (num_replicas is None or rank is None) and not dist.is_initialized():
            raise ValueError("pass num_replicas and rank, or call covey.cluster.init_process_group() first")
        self.num_replicas = dist.get_world_size() if num_replicas is None else check_count("num_replicas", num_replicas)
        self.rank = dist.get_rank() if rank is None else check_count("rank", rank, minimum=0)
        if self.rank >= self.num_replicas:
            raise ValueError(f"rank {self.rank} is not among {self.num_replicas} replicas")
        self.shuffle, self.seed, self.drop_last, self.epoch = shuffle, seed, drop_last, 0
        self.random_level = check_fraction("random_level", random_level)
        costs = [check_amount(f"sample {index}'s cost", complexity_fn(dataset[index])) for index in range(len(dataset))]
        self._costs = torch.tensor(costs, dtype=torch.float64, device="cpu")

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        rows, rest = divmod(len(self._costs), self.num_replicas)
        return rows + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[int]:
        return iter(self.columns()[self.rank])

    def columns(self) -> list[list[int]]:
        """Every rank's indices in this epoch."""
        if not len(self):
            return [[] for _ in range(self.num_replicas)]
        generator, costs = torch.Generator().manual_seed(self.seed + self.epoch), self._costs
        order = torch.arange(len(costs), device="cpu")
        if self.shuffle:
            noise = torch.rand(len(costs), generator=generator, device="cpu")
            costs = costs + noise * self.random_level * (costs.max() - costs.min())
            order = torch.randperm(len(costs), generator=generator, device="cpu")  # Equal costs meet anew.
        order = order[costs[order].argsort(stable=True)]
        places = torch.arange(len(self) * self.num_replicas, device="cpu") % len(order)
        rows = order[places].view(-1, self.num_replicas)
        return (rows[torch.randperm(len(rows), generator=generator, device="cpu")] if self.shuffle else rows).T.tolist()


class LoadBalancingDistributedBatchSampler(Sampler[list[int]]):
    """Makes batches of varying size, and gives every rank the same number of them.

    Args:
        sampler: Deals the samples to the ranks. It must not have `drop_last`.
        batch_fn: Turns one rank's list of indices into a list of batches. It must give the same answer on all ranks.
        drop_last: Whether ranks with more batches lose their last ones. Otherwise, those with fewer repeat their first
            ones.
    """

    def __init__(
        self,
        sampler: LoadBalancingDistributedSampler,
        batch_fn: Callable[[list[int]], list[list[int]]],
        drop_last: bool = False,
    ) -> None:
        if not isinstance(sampler, LoadBalancingDistributedSampler):
            raise ValueError(f"sampler must be a LoadBalancingDistributedSampler, not {type(sampler).__name__}")
        if sampler.drop_last:
            raise ValueError("the inner sampler must not have drop_last; give it to this one")
        self.sampler, self.batch_fn, self.drop_last = sampler, batch_fn, drop_last
        self._made: tuple[int, list[list[int]]] | None = None

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._batches())

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches())

    def _batches(self) -> list[list[int]]:
        if self._made is None or self._made[0] != self.sampler.epoch:
            everyones = [list(self.batch_fn(column)) for column in self.sampler.columns()]
            count = (min if self.drop_last else max)(map(len, everyones))
            if count and not all(everyones):
                raise ValueError(f"batch_fn made no batch for rank {everyones.index([])}")
            self._made = (
                self.sampler.epoch,
                list(itertools.islice(itertools.cycle(everyones[self.sampler.rank]), count)),
            )
        return self._made[1]
