"""How far the swarm is through its epoch."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import msgspec

from covey.averaging.membership.member import check_prefix, discharge, enlist
from covey.averaging.membership.roster import Roster
from covey.averaging.membership.terms import Terms
from covey.dht import DHT
from covey.errors import NotRunningError
from covey.optim.origins import furthest_first
from covey.optim.progress import Progress, Stamp
from covey.utils.checks import check_amount, check_count
from covey.utils.clock import get_dht_time
from covey.utils.concurrency.service import Service
from covey.utils.performance_ema import PerformanceEMA


@dataclasses.dataclass(frozen=True)
class GlobalTrainingProgress:
    epoch: int
    samples_accumulated: int
    target_batch_size: int
    num_peers: int  # Of those that accept connections.
    num_clients: int
    samples_per_second: float
    eta_next_epoch: float  # On the clock of `get_dht_time`; infinite until some peer has a speed.


class ProgressTracker(Service):
    """Counts the samples that a run's peers have gathered for the current epoch.

    Peers push their counts to each other as they change, and a peer counts for as long as its connection
    lives. So the arguments that tune polling and expiry elsewhere are accepted, but have no effect.
    """

    def __init__(
        self,
        dht: DHT,
        prefix: str,
        target_batch_size: int,
        *,
        start: bool,
        client_mode: bool | None = None,
        performance_ema_alpha: float = 0.1,
        shutdown_timeout: float = 5.0,
        min_refresh_period: float = 0.5,
        max_refresh_period: float = 10.0,
        default_refresh_period: float = 3.0,
        expected_drift_peers: float = 3.0,
        expected_drift_rate: float = 0.2,
        metadata_expiration: float = 60.0,
    ) -> None:
        super().__init__(dht, shutdown_timeout=check_amount("shutdown_timeout", shutdown_timeout))
        self.dht, self.prefix = dht, check_prefix("prefix", prefix)
        self.target_batch_size = check_count("target_batch_size", target_batch_size)
        self.performance_ema = PerformanceEMA(performance_ema_alpha)
        self._client_mode = client_mode
        self._terms: Terms = ()
        self._sample_above = math.inf
        self._roster: Roster[Progress] | None = None
        self._resources = contextlib.AsyncExitStack()
        if start:
            self.run_in_background()

    async def _start(self) -> None:
        node, key = self.dht.node, f"{self.prefix}_progress"
        me = enlist(node.host, key, client_mode=self._client_mode)
        self._resources.callback(discharge, node.host, key, me)
        self._roster = roster = Roster(node, key, me, self._terms, Progress(), self._sample_above)
        self._resources.callback(roster.close)
        await roster.changed.until(lambda: roster.is_synced)

    async def _stop(self) -> None:
        await self._resources.aclose()

    @property
    def _running_roster(self) -> Roster[Progress]:
        if self._roster is None:
            raise NotRunningError("ProgressTracker has not started: pass start=True or call run_in_background()")
        return self._roster

    @property
    def local_progress(self) -> Progress:
        """This peer's `epoch`, `samples_accumulated` and `samples_per_second`."""
        return self._running_roster.status

    @property
    def global_progress(self) -> GlobalTrainingProgress:
        """The furthest epoch of this peer and of those that are not clients, and the samples gathered for it."""
        roster = self._running_roster
        peers = [(entry.status, entry.member.is_client) for entry in roster.members.copy().values()]
        if not self._terms:  # Watching an Optimizer's run, whose peers tell it their progress every few seconds.
            peers += [(stranger.status, stranger.member.is_client) for stranger in roster.recent_strangers()]
        leaders = [roster.status, *(progress for progress, is_client in peers if not is_client)]
        furthest = furthest_first(leaders, lambda progress: progress)[0]
        peers.append((roster.status, roster.me.is_client))
        samples = sum(progress.samples_accumulated for progress, _ in peers if progress.is_in_step_with(furthest))
        speed = sum(progress.samples_per_second for progress, _ in peers)
        clients, count = sum(is_client for _, is_client in peers), max(len(peers), roster.estimated_size or 0)
        samples, speed = round(samples * count / len(peers)), speed * count / len(peers)
        target = self._target_of([progress for progress, _ in peers if progress.is_in_step_with(furthest)], samples)
        lacking = max(target - samples, 0)
        return GlobalTrainingProgress(
            epoch=furthest.epoch,
            samples_accumulated=samples,
            target_batch_size=target,
            num_peers=count - clients,
            num_clients=clients,
            samples_per_second=speed,
            eta_next_epoch=get_dht_time() + (lacking / speed if speed else math.inf if lacking else 0),
        )

    def _target_of(self, fellows: list[Progress], samples: int) -> int:
        return self.target_batch_size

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

    def report_local_progress(self, local_epoch: int, samples_accumulated: int) -> None:
        """Tell the others how many samples this peer holds for `local_epoch`."""
        epoch = check_count("local_epoch", local_epoch, 0)
        samples = check_count("samples_accumulated", samples_accumulated, 0)
        before = self.local_progress
        added = samples - (before.samples_accumulated if epoch == before.epoch else 0)
        if added > 0 and not self.performance_ema.paused:
            self.performance_ema.update(added)
        speed = self.performance_ema.samples_per_second if self.performance_ema.num_updates else 0.0
        stamp = before.stamp if epoch == before.epoch else Stamp(epoch)
        self._running_roster.publish(
            msgspec.structs.replace(before, stamp=stamp, samples_accumulated=samples, samples_per_second=speed)
        )

    def update_epoch(self, new_epoch: int | None = None) -> int:
        """Move to `new_epoch`, or to the next one, with no samples."""
        self.report_local_progress(self.local_progress.epoch + 1 if new_epoch is None else new_epoch, 0)
        return self.local_progress.epoch

    @contextlib.contextmanager
    def pause_updates(self) -> Iterator[None]:
        """Leave the time spent in this block, such as averaging, out of this peer's speed."""
        with self.performance_ema.pause():
            yield
