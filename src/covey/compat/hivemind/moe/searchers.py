"""Beam search with its single steps, and the mixtures that use it."""

import asyncio
import functools
from collections.abc import Sequence
from typing import Any

from covey import moe
from covey.compat.notices import without
from covey.dht import DHT, DHTNode
from covey.moe import ExpertInfo
from covey.moe.client.router import Router
from covey.moe.uids import MAX_UID_LENGTH, check_uid_prefix
from covey.utils.checks import check_count
from covey.utils.concurrency.futures import on_worker

UID_DELIMITER = "."
FLAT_EXPERT = -1  # The coordinate under which an expert of a grid with one dimension is its own successor.

Successors = dict[int, ExpertInfo]


class MoEBeamSearcher(moe.MoEBeamSearcher):
    def __init__(
        self,
        dht: DHT,
        uid_prefix: str,
        grid_size: Sequence[int],
        num_workers: int | None = None,
        negative_caching: bool = True,
        cache_expiration: float = 300,
    ) -> None:
        without({"num_workers": num_workers}, {"a whole batch is searched at once": "num_workers"})
        super().__init__(dht, uid_prefix, grid_size, negative_caching, cache_expiration)
        self.total_grid_size = sum(self.grid_size)

    def find_best_experts(self, grid_scores: Sequence[Any], beam_size: int, return_future: bool = False) -> Any:
        find = functools.partial(super().find_best_experts, grid_scores, beam_size)
        return on_worker(find) if return_future else find()

    def batch_find_best_experts(
        self, batch_grid_scores: Sequence[Any], beam_size: int, return_future: bool = False
    ) -> Any:
        find = functools.partial(super().batch_find_best_experts, batch_grid_scores, beam_size)
        return on_worker(find) if return_future else find()

    def get_initial_beam(self, scores: Sequence[float], beam_size: int, return_future: bool = False) -> Any:
        """The score, prefix and successors of the best first coordinates that have experts."""
        values, count = list(map(float, scores)), check_count("beam_size", beam_size)

        async def find(_: DHT, node: DHTNode) -> list[tuple[float, str, Successors]]:
            router = Router.of(node)
            [first] = await self._successors(router, [self.uid_prefix], len(values))
            best = sorted(first, key=lambda n: -values[n])[:count]
            prefixes = [f"{self.uid_prefix}{n}." for n in best]
            found = zip(best, prefixes, await self._successors(router, prefixes), strict=True)
            return [(values[n], prefix, successors or {FLAT_EXPERT: first[n]}) for n, prefix, successors in found]

        return self.dht.run_coroutine(find, return_future)

    def get_active_successors(
        self, prefixes: Sequence[str], grid_size: int | None = None, return_future: bool = False
    ) -> Any:
        """For each prefix, the coordinates that come next, each with one of the experts under it."""
        if isinstance(prefixes, str):
            raise TypeError("prefixes must be a list of prefixes, not one string")
        checked = {prefix: check_uid_prefix(prefix) for prefix in prefixes}

        async def find(_: DHT, node: DHTNode) -> dict[str, Successors]:
            found = await self._successors(Router.of(node), list(checked.values()), grid_size)
            return dict(zip(checked, found, strict=True))

        return self.dht.run_coroutine(find, return_future)

    async def _successors(self, router: Router, prefixes: list[str], size: int | None = None) -> list[Successors]:
        branches = await router.branches(prefixes, max_age=self.cache_expiration)

        async def under(prefix: str) -> Successors:
            offers = branches[prefix].offers
            found = {n: ExpertInfo(f"{prefix}{n}", server) for server, offer in offers.items() for n in offer.experts}
            deeper = {n for offer in offers.values() for n in offer.prefixes if size is None or n < size} - set(found)
            examples = await asyncio.gather(*(self._example(router, f"{prefix}{n}.") for n in deeper))
            found |= {n: example for n, example in zip(deeper, examples, strict=True) if example}
            return {n: found[n] for n in sorted(found) if size is None or n < size}

        return await asyncio.gather(*map(under, prefixes))

    async def _example(self, router: Router, prefix: str) -> ExpertInfo | None:
        """covey's entries name only the next coordinates, so it takes a walk down to an expert."""
        while len(prefix) < MAX_UID_LENGTH:
            offers = (await router.branches([prefix], max_age=self.cache_expiration))[prefix].offers
            for server, offer in offers.items():
                if offer.experts:
                    return ExpertInfo(f"{prefix}{min(offer.experts)}", server)
            if not offers:
                break
            prefix += f"{min(n for offer in offers.values() for n in offer.prefixes)}."
        return None


class RemoteMixtureOfExperts(moe.RemoteMixtureOfExperts):
    _searcher_class = MoEBeamSearcher


class RemoteSwitchMixtureOfExperts(moe.RemoteSwitchMixtureOfExperts, RemoteMixtureOfExperts):
    pass
