"""Who does which microbatch, and who moves to another stage. All peers work both out alike."""

import hashlib
import heapq
import itertools
import math
import statistics
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from covey.errors import LimitError
from covey.net import PeerID
from covey.net.frames import encode
from covey.pipeline.plan import Plan

MAX_MICROBATCHES = 1 << 16

_WORTH_A_MOVE = 1.1


class Route(NamedTuple):
    origin: PeerID  # It has the batch.
    hops: tuple[PeerID, ...]  # One for each stage.


class _Dealer:
    """Gives each piece of work to whoever would have it done soonest, but first one to each that is `on_trial`."""

    def __init__(self, speeds: Mapping[PeerID, float], on_trial: Container[PeerID] = ()) -> None:
        self._speeds, self._trials = speeds, [id_ for id_ in speeds if id_ in on_trial]
        self._ends = [((1 + (id_ in on_trial)) / speed, id_) for id_, speed in speeds.items()]
        heapq.heapify(self._ends)

    def deal(self) -> PeerID:
        if self._trials:
            return self._trials.pop()
        end, id_ = self._ends[0]
        heapq.heapreplace(self._ends, (end + 1 / self._speeds[id_], id_))
        return id_


def speeds_of(plan: Plan, ids: Sequence[PeerID]) -> dict[PeerID, float]:
    """Of replicas of one stage. One that has not been measured is taken for average."""
    speeds = {id_: min(plan.reports[id_].speed, 1e15) for id_ in ids}
    usual = statistics.fmean([speed for speed in speeds.values() if speed > 1e-15] or [1.0])
    return {id_: speed if speed > 1e-15 else usual for id_, speed in speeds.items()}


def training_routes(plan: Plan, workers: Sequence[Sequence[PeerID]], target_batch_size: int) -> list[Route]:
    """After a strike every replica gets a microbatch, which shows whether the gradients have risen on all of them."""
    sizes = {id_: max(size, 1) for id_ in workers[0] if (size := plan.reports[id_].batch_size)}
    on_trial = {id_ for id_, own in plan.reports.items() if own.wants_a_trial and own.batch_size <= target_batch_size}
    on_trial, fewest = (set(plan.reports), max(map(len, workers))) if plan.has_strikes else (on_trial, 0)
    first = {id_: speed / sizes[id_] for id_, speed in speeds_of(plan, list(sizes)).items()}
    dealers = [_Dealer(speeds, on_trial) for speeds in (first, *(speeds_of(plan, own) for own in workers[1:]))]
    routes, samples = list[Route](), 0.0
    while sizes and (samples < target_batch_size or len(routes) < fewest):
        hops = tuple(dealer.deal() for dealer in dealers)
        routes.append(Route(hops[0], hops))
        samples += sizes[hops[0]]
        if len(routes) > MAX_MICROBATCHES:
            raise LimitError(f"an epoch has at most {MAX_MICROBATCHES} batches; use larger ones, or a lower target")
    return _mixed(routes, plan.name) if plan.has_strikes else routes


def _mixed(routes: Sequence[Route], seed: bytes) -> list[Route]:
    """The same shares, but replicas of different stages have other microbatches in common."""

    def shuffled(stage: int, hops: Sequence[PeerID]) -> list[PeerID]:
        lots = [hashlib.blake2b(encode([seed, stage, index])).digest() for index in range(len(hops))]
        return [id_ for _, id_ in sorted(zip(lots, hops, strict=True))]

    stages = itertools.starmap(shuffled, enumerate(zip(*(route.hops for route in routes), strict=True)))
    return [Route(hops[0], hops) for hops in zip(*stages, strict=True)]


def evaluation_routes(plan: Plan, workers: Sequence[Sequence[PeerID]]) -> list[Route]:
    dealers = [_Dealer(speeds_of(plan, own)) for own in workers]
    origins = [id_ for id_, report in plan.reports.items() for _ in range(report.evaluations)]
    return [Route(origin, tuple(dealer.deal() for dealer in dealers)) for origin in origins]


def in_flight_for(stage: int, workers: Sequence[Sequence[PeerID]]) -> int:
    """Enough to keep every later peer busy, if sending a microbatch takes as long as computing it."""
    return math.ceil(2 * sum(map(len, workers[stage:])) / len(workers[stage]))


def choose_move(plan: Plan) -> tuple[PeerID, int] | None:
    """A peer and its new stage. Its old one keeps a worker, and stays faster than the new one was, so none returns."""
    if plan.is_ending or plan.evaluates:
        return None
    speeds = [speeds_of(plan, own) for own in plan.members]
    speeds[0] = {id_: speed * plan.reports[id_].has_batches for id_, speed in speeds[0].items()}
    capacities = [math.fsum(own.values()) for own in speeds]
    is_measured = {any(plan.reports[id_].speed for id_ in own) for own in plan.members}
    if vacant := [stage for stage in plan.stages if _is_vacant(plan, stage)]:
        moves = [(id_, stage) for stage in vacant for id_ in _movers(plan, stage) if _could_fill(plan, id_, stage)]
        return max(moves, key=lambda move: len(plan.members[plan.reports[move[0]].stage]), default=None)
    if plan.missing or len(is_measured) > 1:
        return None
    slowest = min(plan.stages, key=capacities.__getitem__)
    left = {id_: capacities[s := plan.reports[id_].stage] - speeds[s][id_] for id_ in _movers(plan, slowest)}
    mover = max(left, key=left.__getitem__, default=None)
    return (mover, slowest) if mover and left[mover] > _WORTH_A_MOVE * capacities[slowest] else None


def _movers(plan: Plan, to: int) -> list[PeerID]:
    return [
        id_
        for stage, own in enumerate(plan.members)
        for id_ in own
        if plan.reports[id_].may_move and (to or plan.reports[id_].has_batches) and _others_with_state(plan, stage, id_)
    ]


def _others_with_state(plan: Plan, stage: int, id_: PeerID) -> bool:
    if plan.target is None and stage in plan.missing:  # Any of its members' checkpoints may be what the run needs.
        return not _has_training(plan, id_)
    return any(other != id_ for other in plan.workers[stage])


def _is_vacant(plan: Plan, stage: int) -> bool:
    own = plan.members[stage]
    return (
        not plan.workers[stage]
        and not any(_has_training(plan, id_) for id_ in own)
        and (bool(plan.best.epoch) or not own)
    )


def _has_training(plan: Plan, id_: PeerID) -> bool:
    report = plan.reports[id_]
    return report.version.epoch > 0 or any(report.stage in saved.stages for saved in report.saved)


def _could_fill(plan: Plan, id_: PeerID, stage: int) -> bool:
    return not plan.best.epoch or any(stage in saved.stages for saved in plan.reports[id_].saved)
