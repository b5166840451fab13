"""How a peer that is behind gets the results or the state that it lacks, and how it serves others that are."""

import asyncio
import dataclasses
import functools
import logging
from collections.abc import Callable

import msgspec

from covey.averaging.round.workload import Outcome
from covey.averaging.state.transfer import Donor, Download, Snapshot
from covey.errors import AveragingError, PeerError, StateError
from covey.net import Host
from covey.net.frames import decode, encode
from covey.optim.closer import Closer
from covey.optim.company import Company
from covey.optim.errand import OnLoop
from covey.optim.progress import Activity, Stamp
from covey.optim.pursuit import Pursuit
from covey.optim.results import outcome_from, snapshot_of
from covey.optim.roles import EpochOptions, Trainee
from covey.optim.screening import Usual, claims_of

logger = logging.getLogger(__name__)

_DOWNLOAD_TRIES = 5
_RETRY_SECONDS = 0.5


class _Header(msgspec.Struct, array_like=True):
    """What the epoch logic adds to a trainee's snapshot."""

    ancestry: bytes
    usual: Usual
    rest: bytes


class Follower:
    """Make it on the loop."""

    def __init__(
        self, host: Host, company: Company, closer: Closer, trainee: Trainee, options: EpochOptions, on_loop: OnLoop
    ) -> None:
        self._host, self._company, self._closer, self._trainee = host, company, closer, trainee
        self._options, self._on_loop = options, on_loop
        self._now = asyncio.get_running_loop().time
        self._donor = Donor(host, options.run_id, company.roster.me, self._provide)

    def close(self) -> None:
        self._donor.close()

    async def catch_up(self, apply: Callable[[Outcome], None]) -> None:
        """Call `apply` with each missed result, or download the state, until nobody is ahead."""
        company, lag = self._company, self._company.lag()
        # Where a batch is slow, taking the common start must not cost a peer the whole first epoch.
        is_slow = company.roster.status.batch_seconds > self._options.matchmaking_time
        pursuit = Pursuit(lag, is_awaited=is_slow and company.stamp.epoch == lag == 0)
        try:
            while company.is_behind():
                started = self._now()
                if pursuit.should_replay and (outcome := await self._missed_result(pursuit.while_replaying)):
                    self._closer.results.trim(company.others())
                    apply(outcome)
                    pursuit.replayed(self._now() - started, company.lag())
                else:
                    if stamp := await self._download(pursuit.while_downloading):
                        self._closer.become(stamp)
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
            claims_of(outcome)  # A malformed result must fail before it changes anything.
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
                stamp = self._load(snapshot) if snapshot else None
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

    def _load(self, snapshot: Snapshot) -> Stamp | None:
        header: _Header = decode(snapshot.header, _Header)
        self.save_if_abandoned(header.ancestry, "the run goes on from a state with more samples, or was rolled back")
        stamp = self._trainee.load(dataclasses.replace(snapshot, header=header.rest), instead_of=self._company.stamp)
        if stamp:
            self._closer.ancestry.adopt(header.ancestry, stamp)
            self._closer.claimant.start_from(header.usual, is_own_state=False)
        return stamp

    def save_if_abandoned(self, ancestry: bytes, cause: str) -> None:
        """Before our state is replaced by one with this ancestry."""
        if self._closer.ancestry.has_training_beyond(ancestry) and (place := self._trainee.save_abandoned()):
            stamp = self._company.stamp
            logger.warning(
                "This peer gives up its state of epoch %d, with %s samples, because %s. It is saved in %s",
                stamp.epoch,
                f"{stamp.samples:,}",
                cause,
                place,
            )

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
            if (snapshot := await self._trainee.snapshot()) is None:
                return None
            header = _Header(self._closer.ancestry.keys, self._closer.claimant.usual, snapshot.header)
            return dataclasses.replace(snapshot, header=encode(header))
        outcome = self._closer.results.get(subject)
        return await snapshot_of(outcome) if outcome else None
