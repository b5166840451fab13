"""A run in Prometheus's text format."""

from collections.abc import Callable, Iterable, Iterator

from covey.monitor.view import PeerView, RunView

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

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


def render(run: RunView) -> str:
    own, lines = {"run_id": run.run_id}, list[str]()
    for name, (meaning, of_run) in _OF_THE_RUN.items():
        lines += _family(name, meaning, [(own, of_run(run))])
    metrics = [(own | {"name": name}, value) for name, value in run.metrics.items()]
    lines += _family("metric", "The latest weighted mean of what peers publish.", metrics)
    for name, (meaning, of_peer) in _OF_A_PEER.items():
        samples = [(own | {"peer_id": peer.id, "name": peer.name}, of_peer(peer)) for peer in run.peers]
        lines += _family(f"peer_{name}", meaning, samples)
    return "\n".join(lines) + "\n"


def _family(name: str, meaning: str, samples: Iterable[tuple[dict[str, str], float]]) -> Iterator[str]:
    yield f"# HELP covey_{name} {meaning}"
    yield f"# TYPE covey_{name} {'counter' if name.endswith('_total') else 'gauge'}"
    for labels, value in samples:
        pairs = ",".join(f'{key}="{_escaped(text)}"' for key, text in labels.items())
        yield f"covey_{name}{{{pairs}}} {value}"


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
