"""How a peer that is behind gets the results or the state that it lacks, and how it serves others that are."""

import asyncio
import functools
import logging
from collections.abc import Callable

from covey.averaging.sharing import Donor, Download, Snapshot
from covey.averaging.workload import Outcome
from covey.errors import AveragingError, PeerError, StateError
from covey.net import Host
from covey.optim.company import Company
from covey.optim.errand import OnLoop
from covey.optim.progress import Activity, Stamp
from covey.optim.pursuit import Pursuit
from covey.optim.results import ResultLog, outcome_from, snapshot_of
from covey.optim.roles import EpochOptions, Trainee

logger = logging.getLogger(__name__)

_DOWNLOAD_TRIES = 5
_RETRY_SECONDS = 0.5


class Follower:
    """Make it on the loop."""

    def __init__(self, host: Host, company: Company, trainee: Trainee, options: EpochOptions, on_loop: OnLoop) -> None:
        self.results = ResultLog(options.rounds_per_epoch, trainee.snapshot_bytes)
        self._host, self._company, self._trainee = host, company, trainee
        self._options, self._on_loop = options, on_loop
        self._now = asyncio.get_running_loop().time
        self._donor = Donor(host, options.run_id, company.roster.me, self._provide)

    def close(self) -> None:
        self._donor.close()

    async def catch_up(self, apply: Callable[[Outcome], None], become: Callable[[Stamp], None]) -> None:
        """Call `apply` with each missed result, or `become` after a download, until nobody is ahead."""
        company = self._company
        pursuit = Pursuit(company.lag())
        try:
            while company.is_behind():
                started = self._now()
                if pursuit.should_replay and (outcome := await self._missed_result(pursuit.while_replaying)):
                    self.results.trim(company.others())
                    apply(outcome)
                    pursuit.replayed(self._now() - started, company.lag())
                else:
                    if stamp := await self._download(pursuit.while_downloading):
                        become(stamp)
                        company.tolerate_lag()
                    pursuit.downloaded(self._now() - started, company.lag())
        finally:
            company.publish(activity=Activity.TRAINING)

    async def _missed_result(self, activity: Activity) -> Outcome | None:
        """Fetch the result that follows our state, if a peer ahead has kept it."""
        stamp = self._company.stamp

        async def fetch() -> Outcome | None:
            snapshot = await self._fetch(stamp.key, most_donors=2)
            if snapshot is None:
                return None
            outcome = outcome_from(snapshot)
            await self._trainee.adopt(outcome, stamp)
            return outcome

        if not stamp.history:
            return None
        self._company.publish(activity=activity)
        try:
            return await self._on_loop(fetch)
        except (PeerError, AveragingError) as error:
            logger.debug("Could not apply the result of epoch %d: %s", stamp.epoch, error)
            return None

    async def _download(self, activity: Activity) -> Stamp | None:
        """Return None if whoever was ahead has gone."""
        company, ours = self._company, self._company.stamp
        company.publish(activity=activity)
        for tries_left in reversed(range(_DOWNLOAD_TRIES)):
            try:
                snapshot = await self._on_loop(lambda: self._fetch(b"", expected_bytes=self._options.state_bytes))
                stamp = self._trainee.load(snapshot, instead_of=ours) if snapshot else None
                if stamp is None:
                    raise StateError("the peers that are ahead offered no newer state")
            except PeerError as error:
                changed = company.roster.changed
                if await self._on_loop(
                    functools.partial(changed.until, lambda: not company.is_behind(), _RETRY_SECONDS)
                ):
                    break
                if not tries_left:
                    raise StateError(f"could not catch up with run '{self._options.run_id}': {error}") from error
            else:
                level = logging.INFO if ours.epoch else logging.DEBUG
                logger.log(level, "Loaded the swarm's state of epoch %d over ours of %d", stamp.epoch, ours.epoch)
                return stamp
        return None

    async def _fetch(
        self, subject: bytes, *, most_donors: int | None = None, expected_bytes: int = 0
    ) -> Snapshot | None:
        tiers = [self._host.rng.sample(tier, len(tier))[:most_donors] for tier in self._company.donors()[:most_donors]]
        download = Download(
            self._host,
            self._options.run_id,
            tiers,
            subject=subject,
            stall_timeout=self._options.load_state_timeout,
            expected_bytes=expected_bytes,
        )
        return await self._company.while_moving(download.run())

    async def _provide(self, subject: bytes) -> Snapshot | None:
        if not subject:
            return await self._trainee.snapshot()
        outcome = self.results.get(subject)
        return await snapshot_of(outcome) if outcome else None
