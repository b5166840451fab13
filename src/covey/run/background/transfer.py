"""Moves training state between peers: a snapshot of all of it, or the result of one round that a peer has missed."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Mapping

import msgspec

from covey.averaging.membership.member import discharge, enlist
from covey.averaging.round.group import Group
from covey.averaging.round.messages import Claims, View
from covey.averaging.round.workload import Outcome
from covey.averaging.state.donors import DonorList
from covey.averaging.state.transfer import MAX_DONORS, Donor, Download, Provider, Snapshot
from covey.dht import DHTNode
from covey.net.frames import Amount, decode, encode
from covey.run.background.rounds import heartbeats
from covey.run.config import OBSERVER_SUFFIX, RunConfig
from covey.run.learner import Learner
from covey.run.membership import Membership
from covey.run.progress import Activity
from covey.run.screening import Baseline, Screener, claims_of
from covey.run.version import Ancestry, Version
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import Signal

_WHOLE_STATE = b""  # The subject of a download. Any other is the key of the version that a result follows.
_QUICK_HASH_BYTES = 16 << 20
_LONGEST_WAIT_FOR_AN_UPDATE = 5.0
_LEAST_OFFER_GAP = 5.0  # The run's own peers hear of each epoch first-hand. The offer in the DHT is for observers.


class StateHeader(msgspec.Struct, array_like=True):
    """What the run adds to a learner's snapshot."""

    ancestry: bytes
    baseline: Baseline
    rest: bytes


class _ResultHeader(msgspec.Struct, array_like=True):
    group: Group
    view: View
    weights: tuple[Amount, ...]
    claims: Claims

    def __post_init__(self) -> None:
        if len(self.view) != len(self.weights) or max(self.view, default=0) >= len(self.group.seats):
            raise ValueError("the view is not part of the group")


def export_prefix(run_id: str) -> str:
    return f"{run_id}/export"


class StateTransfer:
    """It downloads for this peer, and is a *donor* for the run's other peers and for observers."""

    def __init__(
        self,
        node: DHTNode,
        config: RunConfig,
        membership: Membership,
        learner: Learner,
        screener: Screener,
        ancestry: Ancestry,
        results: Mapping[bytes, Outcome],
    ) -> None:
        self._node, self._config, self._membership, self._learner = node, config, membership, learner
        self._screener, self._ancestry, self._results = screener, ancestry, results
        self._me, self._resources = membership.roster.me, contextlib.ExitStack()
        self.serves_observers, self._new_version = False, Signal()
        self._serve(config.run_id, self._provide)

    async def start(self) -> None:
        host, prefix = self._node.host, self._config.run_id + OBSERVER_SUFFIX
        me = enlist(host, prefix, client_mode=self._me.is_client, index=self._me.index)
        self._resources.callback(discharge, host, prefix, me)
        self._serve(prefix, self._provide_to_observer)
        period, allows = self._config.declare_state_period, self._config.allow_state_sharing
        self._donors = DonorList(self._node, prefix, me, period=period, least_gap=_LEAST_OFFER_GAP)
        self._resources.callback(self._donors.close)
        self._set_sharing(not (me.is_client or self._config.auxiliary) if allows is None else allows)
        await self._donors.start(self._offer())
        soon = asyncio.get_running_loop().call_soon_threadsafe
        self._membership.version_listeners.append(lambda: soon(self._on_new_version))

    async def share_with_observers(self, allow: bool) -> None:
        self._set_sharing(allow)
        self._donors.offer(self._offer())

    async def aclose(self) -> None:
        self._resources.close()

    async def serve_exports(self, take: Callable[[bytes], Snapshot]) -> None:
        """For `covey export` and monitors. `take` runs on a worker."""
        self._serve(export_prefix(self._config.run_id), lambda subject: in_worker(take, subject))

    async def download_state(self) -> tuple[StateHeader, Snapshot] | None:
        """From the peers that are furthest ahead. The snapshot is as their learner made it."""
        if (snapshot := await self._download(_WHOLE_STATE, expected_bytes=self._learner.snapshot_bytes())) is None:
            return None
        header: StateHeader = decode(snapshot.header, StateHeader)
        return header, dataclasses.replace(snapshot, header=header.rest)

    async def download_result(self, version: Version) -> Outcome | None:
        """Put the result that follows `version` into the learner's source, if a peer ahead has kept it."""
        if (snapshot := await self._download(version.key, most_donors=MAX_DONORS)) is None:
            return None
        header: _ResultHeader = decode(snapshot.header, _ResultHeader)
        outcome = Outcome(header.group, header.view, header.weights, snapshot.chunks, header.claims)
        claims_of(outcome)  # A malformed result must fail before it changes anything.
        await self._learner.source(version).workload(outcome.group).apply(outcome, lambda: None)
        return outcome

    async def _download(
        self, subject: bytes, most_donors: int | None = None, expected_bytes: int = 0
    ) -> Snapshot | None:
        host, run_id, timeout = self._node.host, self._config.run_id, self._config.load_state_timeout
        tiers = [host.rng.sample(tier, len(tier))[:most_donors] for tier in self._membership.donors()[:most_donors]]
        download = Download(host, run_id, tiers, subject=subject, stall_timeout=timeout, expected_bytes=expected_bytes)
        with heartbeats(self._membership):
            return await download.run()

    def _serve(self, prefix: str, provider: Provider) -> None:
        self._resources.callback(Donor(self._node.host, prefix, self._me, provider).close)

    async def _provide(self, subject: bytes) -> Snapshot | None:
        if subject == _WHOLE_STATE:
            await self._await_the_update()
            snapshot = await in_worker(self._learner.snapshot)
            header = encode(StateHeader(self._ancestry.keys, self._screener.baseline, snapshot.header))
            return dataclasses.replace(snapshot, header=header)
        if (outcome := self._results.get(subject)) is None:
            return None
        header = encode(_ResultHeader(outcome.group, outcome.view, outcome.weights, outcome.claims))
        if sum(map(len, outcome.chunks)) <= _QUICK_HASH_BYTES:
            return Snapshot.of(header, outcome.chunks)
        return await in_worker(Snapshot.of, header, outcome.chunks)

    async def _await_the_update(self) -> None:
        """An update would have to wait for a snapshot's copy, and the run with it. Just after one there is time."""
        version, status = self._membership.version, self._membership.status
        if status.activity is Activity.AVERAGING:
            await self._new_version.until(lambda: self._membership.version != version, _LONGEST_WAIT_FOR_AN_UPDATE)

    def _on_new_version(self) -> None:
        self._donors.offer(self._offer())
        self._new_version.notify()

    async def _provide_to_observer(self, subject: bytes) -> Snapshot | None:
        return await in_worker(self._learner.snapshot) if self.serves_observers else None

    def _set_sharing(self, allow: bool) -> None:
        if allow and self._me.is_client:
            raise ValueError("a peer in client mode cannot be dialled, so it cannot share its state")
        self.serves_observers = bool(allow)

    def _offer(self) -> float | None:
        return float(self._membership.version.epoch) if self.serves_observers else None
