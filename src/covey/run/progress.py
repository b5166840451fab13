"""What each peer of a run tells the others about itself, and what those statuses add up to."""

import abc
import collections
import dataclasses
import enum
import math
import statistics
from collections.abc import Callable, Iterable
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from covey.averaging.membership.roster import Roster
from covey.net.frames import Amount, Count, Token
from covey.run.version import Version
from covey.utils.clock import get_dht_time

T = TypeVar("T")

MAX_STAGES = 256


class Fault(enum.IntEnum):
    """Why a peer's work does not count."""

    NONE = 0
    UPDATE = 1
    BATCH_SIZE = 2
    WEIGHTS = 3
    PACE = 4
    ORIGIN = 5

    @property
    def description(self) -> str:
        return {
            Fault.UPDATE: "its update is absurdly large",
            Fault.BATCH_SIZE: "it claims an absurd batch size",
            Fault.WEIGHTS: "its program changed the weights",
            Fault.PACE: "its batches outlast the epochs",
            Fault.ORIGIN: "its state is from another run or start",
        }.get(self, "")


class Activity(enum.IntEnum):
    TRAINING = 0
    CLOSING = 1  # It has asked for the epoch's round.
    AVERAGING = 2  # It is in that round.
    DOWNLOADING = 3  # Nobody waits for it.
    CATCHING_UP = 4  # It is close behind, and worth a window's wait.
    AWAY = 5  # It was left out for its slow link, and does not even try to keep up.
    PAUSED = 6  # Nobody waits for it, or counts its samples. It will want the results that it has missed.


class Place(msgspec.Struct, array_like=True, frozen=True):
    """Where a peer of a pipeline is."""

    stage: Annotated[int, msgspec.Meta(ge=0, lt=MAX_STAGES)]
    stages: Annotated[int, msgspec.Meta(ge=1, le=MAX_STAGES)]
    serial: Count = 0  # Of its last report.
    failed: Count = 0  # The serial of the last report after which it gave an attempt up.
    done: Token = b""  # The last attempt whose microbatches it has all done.


class Progress(msgspec.Struct, array_like=True, frozen=True):
    version: Version = Version()
    activity: Activity = Activity.TRAINING
    samples_accumulated: Count = 0
    samples_per_second: Amount = 0.0
    steps: Count = 0
    has_offered: bool = False  # This epoch's batches are set aside, and the counts are already for the next.
    is_auxiliary: bool = False
    population: Count = 0  # The peers that it knows to be training.
    partitions: Annotated[tuple[Count, ...], msgspec.Meta(max_length=1 << 16)] = ()  # Of the data, being read.
    batch_seconds: Amount = 0.0  # Zero until its first batch.
    fault: Fault = Fault.NONE  # As of its last round.
    batch_size: Count = 0  # Of its last batch, and so probably of the one under way.
    max_epochs: Count | None = None  # As its state has it, which a peer that is behind may not know yet.
    layout: Count = 0  # The name of its state's `Layout`.
    place: Place | None = None
    is_followed: bool = False
    is_idle: bool = False  # It waits for its data, so it has no batch under way. It keeps up, even if paused.

    @property
    def epoch(self) -> int:
        return self.version.epoch

    @property
    def is_at_the_end(self) -> bool:
        return self.max_epochs is not None and self.epoch >= self.max_epochs

    @property
    def occupation(self) -> str:
        if self.is_auxiliary:
            return "auxiliary"
        if self.fault and not self.version.is_final:
            return "left out"
        if self.is_idle and self.activity in (Activity.TRAINING, Activity.PAUSED) and not self.version.is_final:
            return "waiting"
        return "finished" if self.version.is_final else self.activity.name.lower()

    def is_in_step_with(self, other: "Progress") -> bool:
        """Whether both count for the same round."""
        is_one_run = self.version.history == other.version.history or self.has_offered != other.has_offered
        is_one_run &= self.version.generation == other.version.generation and self.activity is not Activity.PAUSED
        return is_one_run and self.epoch + self.has_offered == other.epoch + other.has_offered


class StageSummary(NamedTuple):
    stage: int
    replicas: int
    samples_per_second: float  # Of all its replicas, while they compute.


def stages_of(peers: Iterable[Progress]) -> list[StageSummary]:
    """None unless the run is a pipeline. A replica that has not been measured counts as average."""
    placed = [(peer.place, min(peer.samples_per_second, 1e15)) for peer in peers if peer.place]
    summaries = []
    for stage in range(max((place.stages for place, _ in placed), default=0)):
        speeds = [speed for place, speed in placed if place.stage == stage]
        usual = statistics.fmean(list(filter(None, speeds)) or [0.0])
        summaries.append(StageSummary(stage, len(speeds), usual * len(speeds)))
    return summaries


class Side(NamedTuple):
    """The peers of one origin."""

    best: Version
    size: int

    @property
    def standing(self) -> tuple[object, ...]:
        """The side that was training here before the other came, as far as that can be told."""
        return self.size > 0, not self.best.is_untrained, self.size, not self.best.revision, self.best.rank

    def __str__(self) -> str:
        best = self.best
        return (
            f"{self.size} peer{'s' * (self.size != 1)} at epoch {best.epoch} with {best.samples:,} samples, "
            f"from start {best.origin.hex()}"
        )


def sides_of(peers: Iterable[Progress]) -> dict[bytes, Side]:
    """By origin. Those that have given way count for nothing."""
    groups = collections.defaultdict[bytes, list[Progress]](list)
    for peer in peers:
        if peer.version.origin:
            groups[peer.version.origin].append(peer)
    return {
        origin: Side(
            max((peer.version for peer in group), key=lambda version: version.rank),
            sum(peer.fault is not Fault.ORIGIN for peer in group),
        )
        for origin, group in groups.items()
    }


def prevailing(sides: dict[bytes, Side]) -> Side:
    return max(sides.values(), key=lambda side: side.standing)


def furthest_first(items: Iterable[T], progress_of: Callable[[T], Progress]) -> list[T]:
    """As an outsider sees a run. Those that have brought a rival state come last."""
    items = list(items)
    ignored = origins_to_ignore(Progress(), map(progress_of, items))

    def order(item: T) -> tuple[object, ...]:
        own = progress_of(item)
        return own.version.origin not in ignored, own.version.rank, own.has_offered

    return sorted(items, key=order, reverse=True)


def origins_to_ignore(ours: Progress, others: Iterable[Progress]) -> set[bytes]:
    """Our rivals', and those of the run's, which a fresh peer must not take."""
    sides = sides_of([ours, *others])
    if len(sides) < 2:
        return set()
    judges = [prevailing(sides).best, sides[ours.version.origin].best if ours.version.origin else ours.version]
    return {
        origin
        for origin, side in sides.items()
        if origin != ours.version.origin and any(map(side.best.is_rival_of, judges))
    }


@dataclasses.dataclass(frozen=True)
class GlobalTrainingProgress:
    epoch: int
    samples_accumulated: int
    target_batch_size: int
    num_peers: int  # Of those that accept connections.
    num_clients: int
    samples_per_second: float
    eta_next_epoch: float  # On the clock of `get_dht_time`; infinite until some peer has a speed.


class ProgressReader(abc.ABC):
    """Sums up the statuses in a run's roster."""

    target_batch_size: int
    _inner_steps: int | None = None
    _is_observer = False  # It has none of the run's settings, so it hears the run's peers only every few seconds.

    @property
    @abc.abstractmethod
    def _roster(self) -> Roster[Progress]: ...

    @property
    def local_progress(self) -> Progress:
        """This peer's `epoch`, `samples_accumulated` and `samples_per_second`."""
        return self._roster.status

    @property
    def global_progress(self) -> GlobalTrainingProgress:
        """The furthest epoch of this peer and of those that are not clients, and the samples gathered for it."""
        roster = self._roster
        peers = [(entry.status, entry.member.is_client) for entry in roster.members.copy().values()]
        if self._is_observer:
            peers += [(stranger.status, stranger.member.is_client) for stranger in roster.recent_strangers()]
        leaders = [roster.status, *(progress for progress, is_client in peers if not is_client)]
        furthest = furthest_first(leaders, lambda progress: progress)[0]
        peers.append((roster.status, roster.me.is_client))
        in_step = [progress for progress, _ in peers if progress.is_in_step_with(furthest)]
        clients, count = sum(is_client for _, is_client in peers), max(len(peers), roster.estimated_size or 0)
        samples = round(sum(progress.samples_accumulated for progress in in_step) * count / len(peers))
        speed = sum(progress.samples_per_second for progress, _ in peers) * count / len(peers)
        target = self.target_batch_size
        if self._inner_steps:  # Such an epoch has as many samples as its steps so far suggest.
            steps = sum(progress.steps for progress in in_step)
            target = max(round(self._inner_steps * len(in_step) * (samples / steps if steps else 1)), 1)
        lacking = max(target - samples, 0)
        eta = get_dht_time() + (lacking / speed if speed else math.inf if lacking else 0)
        return GlobalTrainingProgress(furthest.epoch, samples, target, count - clients, clients, speed, eta)

    @property
    def global_epoch(self) -> int:
        return self.global_progress.epoch

    @property
    def estimated_next_update_time(self) -> float:
        return get_dht_time() if self.ready_to_update_epoch else self.global_progress.eta_next_epoch

    @property
    def ready_to_update_epoch(self) -> bool:
        """Whether the swarm has reached its target, or has already moved on."""
        swarm = self.global_progress
        return swarm.epoch > self.local_progress.epoch or swarm.samples_accumulated >= swarm.target_batch_size
