"""How far the swarm is through its epoch."""

import contextlib
from collections.abc import Iterator

import msgspec

from covey.averaging.membership.member import check_prefix
from covey.averaging.membership.roster import Roster
from covey.dht import DHT
from covey.errors import NotRunningError
from covey.run.background.discovery import join_roster
from covey.run.progress import Progress, ProgressReader
from covey.run.version import Version
from covey.utils.checks import check_amount, check_count
from covey.utils.concurrency.service import Service
from covey.utils.performance_ema import PerformanceEMA


class ProgressTracker(Service, ProgressReader):
    """Counts the samples that a run's peers have gathered for the current epoch.

    Peers push their counts to each other as they change, and a peer counts for as long as its connection
    lives. So the arguments that tune polling and expiry elsewhere are accepted, but have no effect.

    With an Optimizer's `run_id` as its prefix, `global_progress` follows that run, up to five seconds late.
    """

    _is_observer = True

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
        self._joined: Roster[Progress] | None = None
        self._resources = contextlib.AsyncExitStack()
        if start:
            self.run_in_background()

    async def _start(self) -> None:
        self._joined = await join_roster(self.dht.node, self.prefix, self._resources, self._client_mode)

    async def _stop(self) -> None:
        await self._resources.aclose()

    @property
    def _roster(self) -> Roster[Progress]:
        if self._joined is None:
            raise NotRunningError("ProgressTracker has not started: pass start=True or call run_in_background()")
        return self._joined

    def report_local_progress(self, local_epoch: int, samples_accumulated: int) -> None:
        """Tell the others how many samples this peer holds for `local_epoch`."""
        epoch = check_count("local_epoch", local_epoch, 0)
        samples = check_count("samples_accumulated", samples_accumulated, 0)
        before = self.local_progress
        added = samples - (before.samples_accumulated if epoch == before.epoch else 0)
        if added > 0 and not self.performance_ema.paused:
            self.performance_ema.update(added)
        speed = self.performance_ema.samples_per_second if self.performance_ema.num_updates else 0.0
        version = before.version if epoch == before.epoch else Version(epoch)
        self._roster.publish(
            msgspec.structs.replace(before, version=version, samples_accumulated=samples, samples_per_second=speed)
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
