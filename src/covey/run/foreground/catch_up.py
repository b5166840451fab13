"""How a joiner, or any other peer that is behind, gets the run's state.

It applies the results of the rounds that it has missed, if a peer has kept them. Otherwise it downloads a snapshot.
"""

import functools
import logging
import math
from collections.abc import Callable

from covey.averaging.round.workload import Outcome
from covey.errors import AveragingError, PeerError, StateError
from covey.run.foreground.epochs import EpochState
from covey.run.progress import Activity
from covey.run.service import RunService
from covey.run.version import Version

logger = logging.getLogger(__name__)

_DOWNLOAD_TRIES = 5
_RETRY_SECONDS = 0.5
_FRUITLESS_REPLAYS = 3

SaveAbandoned = Callable[[], str | None]
"""Saves the shared state, which is about to be given up. It returns where, or None if that failed."""


class CatchUp:
    def __init__(self, run: RunService, epochs: EpochState, save_abandoned: SaveAbandoned) -> None:
        self._run, self._membership, self._epochs, self._save_abandoned = run, run.membership, epochs, save_abandoned

    def run(self, after_replay: Callable[[], None] = lambda: None) -> None:
        """Return once nobody is ahead."""
        membership, now, lag = self._membership, self._run.now, self._membership.lag()
        # Where a batch is slow, taking the common start must not cost a peer the whole first epoch.
        is_slow = membership.status.batch_seconds > self._run.config.matchmaking_time
        plan = _Plan(lag, is_awaited=is_slow and membership.version.epoch == lag == 0)
        try:
            while membership.is_behind():
                started = now()
                if plan.should_replay and (outcome := self._missed_result(plan.while_replaying)):
                    self._epochs.replay(outcome)
                    after_replay()
                    plan.replayed(now() - started, membership.lag())
                else:
                    if version := self._download(plan.while_downloading):
                        self._epochs.restart(version)
                        membership.tolerate_lag()
                    plan.downloaded(now() - started, membership.lag())
        finally:
            membership.publish(activity=Activity.TRAINING)

    def save_if_abandoned(self, ancestry: bytes, cause: str) -> None:
        """Before our state is replaced by one with this ancestry."""
        if self._run.ancestry.has_training_beyond(ancestry) and (place := self._save_abandoned()):
            version = self._membership.version
            logger.warning(
                "This peer gives up its state of epoch %d, with %s samples, because %s. It is saved in %s",
                version.epoch,
                f"{version.samples:,}",
                cause,
                place,
            )

    def _missed_result(self, activity: Activity) -> Outcome | None:
        version = self._membership.version
        if not version.history:
            return None
        self._membership.publish(activity=activity)
        self._run.learner.expect_result(version)
        try:
            return self._run.wait(functools.partial(self._run.transfer.download_result, version))
        except (PeerError, AveragingError) as error:
            logger.debug("Could not apply the result of epoch %d: %s", version.epoch, error)
            return None

    def _download(self, activity: Activity) -> Version | None:
        """Return None if whoever was ahead has gone."""
        membership, ours = self._membership, self._membership.version
        membership.publish(activity=activity)
        for tries_left in reversed(range(_DOWNLOAD_TRIES)):
            try:
                version = self._load_snapshot()
            except PeerError as error:
                if self._run.wait_until(lambda: not membership.is_behind(), _RETRY_SECONDS):
                    break
                if not tries_left:
                    raise StateError(f"could not catch up with run '{self._run.config.run_id}': {error}") from error
            else:
                level = logging.INFO if ours.epoch else logging.DEBUG
                logger.log(level, "Loaded the swarm's state of epoch %d over ours of %d", version.epoch, ours.epoch)
                return version
        return None

    def _load_snapshot(self) -> Version:
        run = self._run
        if found := run.wait(run.transfer.download_state):
            header, snapshot = found
            self.save_if_abandoned(
                header.ancestry, "the run goes on from a state with more samples, or was rolled back"
            )
            if version := run.learner.load(snapshot, self._membership.version, run.limits.state_bytes):
                run.ancestry.adopt(header.ancestry, version)
                run.screener.start_from(header.baseline, is_own_state=False)
                return version
        raise StateError("the peers that are ahead offered no newer state")


class _Plan:
    """Chooses between kept results and a download, and whether to ask the others to wait.

    Nobody waits for us while we gain on the swarm. If it outruns us we ask it to wait, or we could never join.
    """

    def __init__(self, lag: int, *, is_awaited: bool = False) -> None:
        self._is_awaited = is_awaited
        self._lag = self._least_lag = lag
        self._fruitless_replays = 0
        self._replay_seconds, self._download_seconds = 0.0, math.inf
        self._is_outrun = False

    @property
    def should_replay(self) -> bool:
        return self._lag > 0 and not (self._is_outrun and self._lag * self._replay_seconds > self._download_seconds)

    @property
    def while_replaying(self) -> Activity:
        return Activity.CATCHING_UP if self._is_outrun or self._lag == 1 else Activity.DOWNLOADING

    @property
    def while_downloading(self) -> Activity:
        is_first = self._download_seconds == math.inf
        return Activity.DOWNLOADING if is_first and not self._is_awaited else Activity.CATCHING_UP

    def replayed(self, seconds: float, lag: int) -> None:
        self._fruitless_replays = 0 if lag < self._least_lag else self._fruitless_replays + 1
        self._is_outrun |= self._fruitless_replays >= _FRUITLESS_REPLAYS
        self._replay_seconds, self._lag, self._least_lag = seconds, lag, min(lag, self._least_lag)

    def downloaded(self, seconds: float, lag: int) -> None:
        self._download_seconds, self._lag, self._least_lag = seconds, lag, lag
