"""Finds each sample's best experts in a grid, without reading all of it from the DHT (Ryabinin and Gusev, 2020)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from covey.dht import DHT, DHTNode
from covey.moe.client.remote_expert import RemoteExpert
from covey.moe.client.router import Router
from covey.moe.uids import ExpertInfo, check_uid_prefix
from covey.tensors.transfer import fetch
from covey.utils.checks import check_amount, check_count

_WIDENING = 4
_WIDEST_BEAM = 256


class Choice(NamedTuple):
    """For each sample, its experts, best first. A sample may have fewer than were asked for."""

    coordinates: torch.Tensor  # [samples, experts, dimensions]
    is_found: torch.Tensor  # [samples, experts]


class MoEBeamSearcher:
    """Finds the best experts in a grid, where an expert's score is the sum of its coordinates' scores.

    Each server signs one DHT entry for each prefix of its UIDs, which lists the coordinates that come next. The search
    extends the best prefixes one dimension at a time, for a whole batch at once. On a sparse grid it widens its beam,
    up to 256, until the result is that of an exhaustive search.

    Args:
        dht: The peer's DHT.
        uid_prefix: What all the experts' UIDs start with, such as `ffn.`.
        grid_size: How many coordinates each dimension has.
        negative_caching: Whether to remember also the prefixes that have no experts.
        cache_expiration: What was read is kept until it expires, but for at most this many seconds. So a new server may
            go unnoticed for as long as the other servers' announcements hold.
    """

    def __init__(
        self,
        dht: DHT,
        uid_prefix: str,
        grid_size: Sequence[int],
        negative_caching: bool = True,
        cache_expiration: float = 300,
    ) -> None:
        self.dht, self.uid_prefix = dht, check_uid_prefix(uid_prefix)
        self.grid_size = tuple(check_count("each grid_size", size) for size in grid_size)
        if not self.grid_size:
            raise ValueError("grid_size needs at least one dimension")
        self.negative_caching = negative_caching
        self.cache_expiration = check_amount("cache_expiration", cache_expiration)
        self._experts: dict[ExpertInfo, RemoteExpert] = {}

    def find_best_experts(self, grid_scores: Sequence[Any], beam_size: int) -> list[RemoteExpert]:
        """`grid_scores` has, for each dimension, a score for each coordinate."""
        return self.batch_find_best_experts([torch.as_tensor(scores)[None] for scores in grid_scores], beam_size)[0]

    def batch_find_best_experts(self, batch_grid_scores: Sequence[Any], beam_size: int) -> list[list[RemoteExpert]]:
        """`batch_grid_scores` has, for each dimension, a row of scores for each sample."""
        choice = self.choose(list(map(torch.as_tensor, batch_grid_scores)), beam_size)
        rows = zip(choice.coordinates.tolist(), choice.is_found.sum(1).tolist(), strict=True)
        uids = [list(map(self.uid_at, row[:count])) for row, count in rows]
        experts = self.experts_of({uid for row in uids for uid in row})
        return [[experts[uid] for uid in row if uid in experts] for row in uids]

    def uid_at(self, coordinates: Sequence[int]) -> str:
        return self.uid_prefix + ".".join(map(str, coordinates))

    def coordinates_of(self, uid: str) -> list[int]:
        """Undo `uid_at`, or raise `ValueError` if the UID is not in the grid."""
        own = list(map(int, uid.removeprefix(self.uid_prefix).split("."))) if uid.startswith(self.uid_prefix) else []
        if len(own) != len(self.grid_size) or any(n >= size for n, size in zip(own, self.grid_size, strict=True)):
            raise ValueError(f"{uid} is not in the grid of {self.grid_size} under {self.uid_prefix}")
        return own

    def check_scores(self, grid_scores: Sequence[torch.Tensor], samples: int) -> None:
        shapes = [list(scores.shape) for scores in grid_scores]
        if shapes != [[samples, size] for size in self.grid_size]:
            raise ValueError(f"a grid of {self.grid_size} needs a row of scores for each dimension, not {shapes}")

    def experts_of(self, uids: set[str]) -> dict[str, RemoteExpert]:
        async def locate(_: DHT, node: DHTNode) -> list[ExpertInfo]:
            router = Router.of(node)
            best = {uid: router.best(uid, servers) for uid, servers in (await router.servers_of(uids)).items()}
            return [ExpertInfo(uid, server) for uid, server in best.items() if server]

        infos = self.dht.run_coroutine(locate)
        self._experts |= {info: RemoteExpert(info, self.dht) for info in infos if info not in self._experts}
        return {info.uid: self._experts[info] for info in infos}

    def choose(self, grid_scores: Sequence[torch.Tensor], count: int) -> Choice:
        """A score of minus infinity, or NaN, rules its coordinate out."""
        self.check_scores(grid_scores, samples := len(grid_scores[0]) if grid_scores else 0)
        scores = [each.detach().double().nan_to_num(-math.inf, 1e300, -math.inf) for each in fetch(grid_scores)]
        coordinates = torch.zeros(samples, check_count("beam_size", count), len(scores), dtype=torch.long, device="cpu")
        is_found, unsure, width = coordinates[..., 0].bool(), torch.arange(samples, device="cpu"), count
        while len(unsure):
            paths, totals, missed = self._search([each[unsure] for each in scores], width, count)
            coordinates[unsure, : paths.shape[1]], is_found[unsure, : paths.shape[1]] = paths, totals > -math.inf
            last = totals[:, -1] if paths.shape[1] == count else -math.inf
            if width >= _WIDEST_BEAM:
                break
            unsure, width = unsure[missed > last], min(_WIDENING * width, _WIDEST_BEAM)
        return Choice(coordinates, is_found)

    def _search(self, scores: list[torch.Tensor], width: int, count: int) -> tuple[torch.Tensor, ...]:
        """Return the best paths, their scores, and the most that an expert under a dropped prefix could score."""
        samples = len(scores[0])
        paths, totals = scores[0].new_zeros(samples, 1, 0, dtype=torch.long), scores[0].new_zeros(samples, 1)
        missed = scores[0].new_full([samples], -math.inf)
        for depth, level in enumerate(scores):
            is_last = depth == len(scores) - 1
            extended = totals[:, :, None] + level[:, None, :]
            extended = extended.masked_fill_(~self._continuations(paths, totals, is_last), -math.inf).flatten(1)
            kept = count if is_last else width
            totals, places = extended.topk(min(kept + 1, extended.shape[1]))
            missed = missed + level.amax(1)
            if not is_last and totals.shape[1] > kept:
                missed = torch.maximum(missed, totals[:, kept])
            totals, places = totals[:, :kept], places[:, :kept]
            parents = (places // level.shape[1])[:, :, None].expand(-1, -1, depth)
            paths = torch.cat([paths.gather(1, parents), places[:, :, None] % level.shape[1]], 2)
        return paths, totals, missed

    def _continuations(self, paths: torch.Tensor, totals: torch.Tensor, is_last: bool) -> torch.Tensor:
        """For each path, which coordinates some server has next."""
        is_alive, size = totals > -math.inf, self.grid_size[paths.shape[2]]
        kind = "experts" if is_last else "prefixes"
        numbers: dict[tuple[int, ...], int] = {}
        indices = [numbers.setdefault(tuple(path), len(numbers)) for path in paths[is_alive].tolist()]
        prefixes = [self.uid_prefix + "".join(f"{n}." for n in path) for path in numbers]

        async def read(_: DHT, node: DHTNode) -> list[set[int]]:
            router = Router.of(node)
            # Servers may just be starting, so an empty grid is never taken for granted.
            caches_absence = self.negative_caching and paths.shape[2] > 0
            branches = await router.branches(prefixes, max_age=self.cache_expiration, caches_absence=caches_absence)
            return [
                {n for offer in router.live_offers(branches[prefix]) for n in getattr(offer, kind) if n < size}
                for prefix in prefixes
            ]

        masks, result = is_alive.new_zeros(len(prefixes), size), is_alive.new_zeros(*is_alive.shape, size)
        for mask, coordinates in zip(masks.numpy(), self.dht.run_coroutine(read), strict=True):
            mask[list(coordinates)] = True
        result[is_alive] = masks[indices]
        return result
