"""A run's figures that follow from one report of each trainer. The trainers come furthest first."""

import collections
import statistics

from covey.monitor.peer import WatchedPeer
from covey.run.progress import StageSummary
from covey.run.vitals import Weights


def epoch_progress(trainers: list[WatchedPeer]) -> float:
    peers = [peer for peer in trainers if peer.progress.is_in_step_with(trainers[0].progress) and not peer.is_silent]
    if not peers:
        return 0.0
    if steps := peers[0].report.inner_steps:
        return min(sum(peer.progress.steps for peer in peers) / (steps * len(peers)), 1.0)
    samples = sum(peer.progress.samples_accumulated for peer in peers if not peer.progress.fault)
    return min(samples / (peers[0].report.target_batch_size or 1), 1.0)


def speed(trainers: list[WatchedPeer]) -> float:
    """That of the last epochs, unless the peers, or those of one stage, have since become too slow for it."""
    capacities = collections.defaultdict[int, float](float)
    for peer in trainers:
        capacities[peer.progress.place.stage if peer.progress.place else 0] += peer.speed
    return min([sum(peer.rate_of(peer.recent.samples) for peer in trainers), *capacities.values()])


def seconds_left(trainers: list[WatchedPeer], epochs_done: float) -> float | None:
    rates = [peer.rate_of(peer.recent.epochs) for peer in trainers if peer.is_at_work and peer.recent.epochs]
    if not (rates and (max_epochs := trainers[0].report.max_epochs)):
        return None
    return max(max_epochs - epochs_done, 0) / statistics.median(rates)


def describe_weights(trainers: list[WatchedPeer]) -> str:
    if odd := sorted(peer.name for peer in trainers if peer.differs):
        return f"{odd[0]} differs" if len(odd) == 1 else f"{len(odd)} differ"
    compared = sum(peer.recent.weights is Weights.USUAL for peer in trainers)
    return "all identical" if compared > 1 else "not compared"


def describe_stages(stages: list[StageSummary], trainers: list[WatchedPeer]) -> str:
    """The busiest replica sets the pace, whatever the others of its stage could do."""
    if not stages:
        return ""
    text = f"Replicas of each stage: {', '.join(str(stage.replicas) for stage in stages)}. "
    if missing := [str(stage.stage) for stage in stages if not stage.replicas]:
        return f"{text}The run waits for stage {', '.join(missing)}"
    share, name, stage = max(
        (peer.shares.computing, peer.name, peer.progress.place.stage) for peer in trainers if peer.progress.place
    )
    return f"{text}Stage {stage} limits the run, where {name} computes {share:.0%} of the time"
