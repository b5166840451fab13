"""A run in Prometheus's text format."""

from collections.abc import Callable, Iterator

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from covey.monitor.view import PeerView, RunView

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4

_OF_THE_RUN: dict[str, tuple[str, Callable[[RunView], float]]] = {
    "epoch": ("The furthest epoch.", lambda run: run.epoch),
    "epoch_progress": ("The share of the open epoch that is done.", lambda run: run.epoch_progress),
    "generation": ("It grows with each rollback.", lambda run: run.generation),
    "finished": ("Whether the run has ended.", lambda run: int(run.state == "finished")),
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


def render(run: RunView) -> bytes:
    return generate_latest(_RunCollector(run))


class _RunCollector(Collector):
    def __init__(self, run: RunView) -> None:
        self._run = run

    def collect(self) -> Iterator[Metric]:
        run = self._run
        for name, (meaning, of_run) in _OF_THE_RUN.items():
            yield self._family(name, meaning, [], [([], of_run(run))])
        means = [([name], value) for name, value in run.metrics.items()]
        yield self._family("metric", "The latest weighted mean of what peers publish.", ["name"], means)
        for name, (meaning, of_peer) in _OF_A_PEER.items():
            samples = [([peer.id, peer.name], of_peer(peer)) for peer in run.peers]
            yield self._family(f"peer_{name}", meaning, ["peer_id", "name"], samples)

    def _family(self, name: str, meaning: str, labels: list[str], samples: list[tuple[list[str], float]]) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"covey_{name}", meaning, labels=["run_id", *labels])
        for values, number in samples:
            family.add_metric([self._run.run_id, *values], number)
        return family
