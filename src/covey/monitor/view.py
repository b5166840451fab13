"""A run at one moment, as the page, the terminal and the loggers get it. Times are the monitor's, since 1970."""

from typing import Literal

import msgspec

State = Literal["waiting", "training", "finished"]
EventKind = Literal["join", "leave", "failure", "warning", "milestone"]


class PeerView(msgspec.Struct):
    id: str
    name: str
    activity: str
    reachability: str
    epoch: int
    samples: int  # In the open epoch.
    samples_per_second: float  # While it computes.
    bytes_sent: int
    bytes_received: int
    sent_per_second: float
    received_per_second: float
    fingerprint: str
    differs: bool  # From the most common fingerprint of its epoch.
    held_up_seconds: float
    metrics: dict[str, float]
    stage: int | None = None  # In a pipeline.


class RoundView(msgspec.Struct):
    time: float
    epoch: int  # That it led to.
    members: int
    grouping_seconds: float
    transfer_seconds: float
    held_up_by: list[str]
    failed: bool


class Event(msgspec.Struct):
    serial: int
    time: float
    kind: EventKind
    text: str


class Point(msgspec.Struct):
    time: float
    epoch: int
    samples_per_second: float
    metrics: dict[str, float]


class RunView(msgspec.Struct):
    run_id: str
    state: State
    time: float
    generation: int
    epoch: int
    max_epochs: int | None
    epoch_progress: float  # From 0 to 1.
    samples_per_second: float
    waiting_for: list[str]  # Those whom the closing epoch has awaited for a while.
    remark: str  # On a run that has no peer or one, or a name like another's.
    metrics: dict[str, float]  # The latest value of each.
    fresh_metrics: dict[str, float]  # Those that came since the last view.
    peers: list[PeerView]
    rounds: list[RoundView]
    events: list[Event]
    series: list[Point]
    stages: str = ""  # A pipeline's replicas, and the stage that limits it.
