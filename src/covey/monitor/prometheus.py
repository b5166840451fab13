"""Runs in Prometheus's text format."""

import math
from collections.abc import Callable, Iterator

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from covey.monitor.view import PeerView, RunView

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4

_LEVELS = "ok", "warning", "alarm"
_OF_THE_RUN: dict[str, tuple[str, Callable[[RunView], float]]] = {
    "epoch": ("The furthest epoch.", lambda run: run.epoch),
    "epoch_progress": ("The share of the open epoch that is done.", lambda run: run.epoch_progress),
    "generation": ("It grows with each rollback.", lambda run: run.generation),
    "finished": ("Whether the run has ended.", lambda run: int(run.state == "finished")),
    "trouble": ("0 if it is healthy, 1 for a warning, 2 for an alarm.", lambda run: _LEVELS.index(run.verdict.level)),
    "followers": ("Those that follow its weights.", lambda run: run.follower_count),
    "peers": ("The peers that answer.", lambda run: len(run.peers)),
    "samples_per_second": ("Of all peers, waiting included.", lambda run: run.samples_per_second),
}
_OF_A_PEER: dict[str, tuple[str, Callable[[PeerView], float]]] = {
    "epoch": ("Its epoch.", lambda peer: peer.epoch),
    "samples_per_second": ("Its speed while it computes.", lambda peer: peer.samples_per_second),
    "held_up_seconds": ("How long rounds have waited for it.", lambda peer: peer.held_up_seconds),
    "sent_bytes_total": ("Its upload.", lambda peer: peer.bytes_sent),
    "received_bytes_total": ("Its download.", lambda peer: peer.bytes_received),
}


def render(runs: list[RunView]) -> bytes:
    return generate_latest(_RunCollector(runs))


class _RunCollector(Collector):
    def __init__(self, runs: list[RunView]) -> None:
        self._runs = runs

    def collect(self) -> Iterator[Metric]:
        runs = self._runs
        for name, (meaning, of_run) in _OF_THE_RUN.items():
            yield _family(name, meaning, [], [([run.run_id], of_run(run)) for run in runs])
        means = [
            ([run.run_id, name], math.nan if name in run.non_finite else value)
            for run in runs
            for name, value in run.metrics.items()
        ]
        yield _family("metric", "The latest weighted mean of what peers publish.", ["name"], means)
        for name, (meaning, of_peer) in _OF_A_PEER.items():
            samples = [([run.run_id, peer.id, peer.name], of_peer(peer)) for run in runs for peer in run.peers]
            yield _family(f"peer_{name}", meaning, ["peer_id", "name"], samples)


def _family(name: str, meaning: str, labels: list[str], samples: list[tuple[list[str], float]]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"covey_{name}", meaning, labels=["run_id", *labels])
    for values, number in samples:
        family.add_metric(values, number)
    return family
