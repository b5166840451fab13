"""A run at one moment, as the page, the terminal and the exporters get it. Times are the monitor's, since 1970."""

from typing import Literal

import msgspec

from covey.run.progress import StageSummary

State = Literal["waiting", "training", "finished"]
EventKind = Literal["join", "leave", "failure", "warning", "milestone"]
Level = Literal["ok", "warning", "alarm"]


class Verdict(msgspec.Struct, frozen=True):
    level: Level
    cause: str  # A word for programs, such as "healthy" or "slow".
    text: str  # What is wrong, and what to do.
    peers: tuple[str, ...] = ()  # The names of those at fault.


class Shares(msgspec.Struct):
    """Of a peer's time over the last few epochs."""

    computing: float
    waiting: float
    sending: float
    catching_up: float
    paused: float


class PeerView(msgspec.Struct):
    id: str
    name: str
    address: str  # As the monitor sees it, if it is linked to that machine.
    activity: str
    left_out_because: str | None
    reachability: str
    generation: int
    epoch: int
    samples: int  # In the open epoch.
    samples_per_second: float  # While it computes.
    shares: Shares
    bytes_sent: int
    bytes_received: int
    sent_per_second: float
    received_per_second: float
    fingerprint: str
    is_compared: bool  # A round has compared its weights with others'.
    differs: bool  # Its weights were not those of most members in a recent round.
    held_up_seconds: float  # Since it joined.
    held_up_lately: float
    metrics: dict[str, float]
    non_finite: list[str]
    stage: int | None  # In a pipeline.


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


class SaveView(msgspec.Struct, frozen=True):
    generation: int
    epoch: int
    place: str
    is_export: bool
    time: float | None  # None if only the DHT remembers it.


class FollowerView(msgspec.Struct):
    name: str
    epoch: int | None
    lag: int | None


class QueueView(msgspec.Struct):
    workers: int
    waiting: int
    taken: int
    stale: int
    malformed: int


class RunView(msgspec.Struct):
    run_id: str
    state: State
    verdict: Verdict
    time: float
    origin: str  # Tells runs of one name apart.
    generation: int
    epoch: int
    max_epochs: int | None
    epoch_progress: float  # From 0 to 1.
    seconds_left: float | None
    samples_per_second: float  # Of all peers, waiting included.
    holding_up: str | None  # The peer for whom the latest rounds have waited most.
    weights: str  # Whether the peers' are identical.
    remark: str  # On a name like another run's.
    metrics: dict[str, float]  # The latest finite value of each.
    non_finite: list[str]
    fresh_metrics: dict[str, float]  # Those that came since the last view.
    saves: list[SaveView]  # The newest checkpoint and export, or all of the final state.
    restorable: list[tuple[int, int]]  # The generations and epochs that the peers' folders hold.
    peers: list[PeerView]
    follower_count: int
    followers: list[FollowerView]  # Those that lag most.
    queue: QueueView | None
    stages: list[StageSummary]
    about_stages: str  # A pipeline's replicas, and the stage that limits it.
    rounds: list[RoundView]
    events: list[Event]
