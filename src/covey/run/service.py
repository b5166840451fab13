"""The boundary between the training thread and the event loop."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from covey.averaging.membership.terms import Terms
from covey.averaging.round.workload import Outcome
from covey.dht import DHT, DHTNode
from covey.errors import NotRunningError
from covey.net.tcp.gateway import Offer
from covey.run.background.changing import ChangeServer
from covey.run.background.control import ControlServer, record_save
from covey.run.background.discovery import RunListing, join_roster
from covey.run.background.relay_fallback import RelayFallback
from covey.run.background.rollback import RollbackServer
from covey.run.background.rounds import Rounds
from covey.run.background.telemetry import TelemetryServer
from covey.run.background.transfer import StateTransfer
from covey.run.changes import Requests
from covey.run.config import RunConfig
from covey.run.learner import Learner
from covey.run.membership import Membership, most_heard
from covey.run.metrics import MetricsLog
from covey.run.saves import Save
from covey.run.screening import Screener
from covey.run.timing import Timing
from covey.run.version import Ancestry
from covey.run.vitals import Vitals
from covey.utils.concurrency.runtime import background_loop
from covey.utils.concurrency.service import Service

T = TypeVar("T")
Part = TypeVar("Part", bound="_Closable")


class _Closable(Protocol):
    async def aclose(self) -> None: ...


class Overdue(Exception):
    """The peer is leaving, and can wait no longer."""


class LoopThread(Service):
    """Runs coroutines on the loop of a DHT, and blocks meanwhile. The simulator has its own, on virtual time."""

    def __init__(self, dht: DHT, shutdown_timeout: float, gateways: Sequence[Offer] = ()) -> None:
        if not isinstance(dht, DHT):
            raise TypeError(f"dht must be a covey.DHT, not {dht!r}; only a site's ranks after its first may pass None")
        super().__init__(dht, shutdown_timeout=shutdown_timeout)
        self.dht, self.loop, self._gateways = dht, background_loop(), gateways
        self.resources = contextlib.AsyncExitStack()  # Closed on the loop, at shutdown.

    @property
    def node(self) -> DHTNode:
        return self.dht.node

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        return self._call(work)

    async def _start(self) -> None:
        """Its owner adds to `resources`."""
        for let_go in await asyncio.gather(*map(self.node.host.add_gateway, self._gateways)):
            self.resources.callback(let_go)

    async def _stop(self) -> None:
        await self.resources.aclose()


class Waiter:
    """How the training thread waits for the loop."""

    membership: Membership
    telemetry: TelemetryServer

    def __init__(self, thread: LoopThread) -> None:
        self.now, self.call, self.node, self._loop = thread.loop.time, thread.call, thread.node, thread.loop
        self.resources, host = thread.resources, thread.node.host
        self.log = MetricsLog(Vitals(self.now, lambda: (host.bytes_sent, host.bytes_received)))
        self._deadline: float | None = None
        self._timeout: asyncio.Timeout | None = None

    @property
    def config(self) -> RunConfig:
        """With the run's changes."""
        return self.membership.config

    def wait(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the loop, and block until it ends. Ctrl-C cancels it, and so does a deadline."""
        with self.log.vitals.blocked():
            return self.call(lambda: self._until_the_deadline(work))

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Block until news from a peer makes `condition` hold. Return whether it did within `timeout`."""
        return self.wait(lambda: self.membership.roster.changed.until(condition, timeout))

    def wait_while(self, patience: Callable[[], float]) -> None:
        """Block for as many seconds as `patience` gives, which is asked again at any news from a peer."""

        async def wait() -> None:
            while (seconds := patience()) > 0:
                await self.membership.roster.changed.wait(seconds)

        self.wait(wait)

    def note_save(self, save: Save) -> None:
        """Tell monitors of it. The DHT is to remember where the run's final state is, since its peers will be gone."""
        version = self.membership.version
        self.telemetry.note_save(save)
        if version.is_final and (save.generation, save.epoch) == (version.generation, version.epoch):
            with contextlib.suppress(NotRunningError):
                self.call(lambda: record_save(self.node, self.config.run_id, save))

    def set_deadline(self, deadline: float | None) -> None:
        """Make waits raise `Overdue` once `now()` has reached this. It is safe in a signal handler."""
        self._deadline = deadline
        self._loop.call_soon_threadsafe(self._reschedule)

    async def _until_the_deadline(self, work: Callable[[], Awaitable[T]]) -> T:
        self._timeout = timeout = asyncio.timeout_at(self._deadline)
        try:
            async with timeout:
                return await work()
        except TimeoutError:
            if timeout.expired():
                raise Overdue from None
            raise
        finally:
            self._timeout = None

    def _reschedule(self) -> None:
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(self._deadline)


class RunService(Waiter):
    """Making one connects to the run's peers. `terms` are what they must have in common with us.

    The training thread may use `membership`, `timing`, `screener`, `ancestry`, `results`, `requests` and `log`
    directly. It runs the coroutines of the other parts, such as `rounds`, through `wait` or `call`.
    """

    def __init__(self, thread: LoopThread, config: RunConfig, terms: Terms, learner: Learner) -> None:
        super().__init__(thread)
        self.learner = learner
        self.ancestry, self.requests = Ancestry(), Requests()
        self.results: dict[bytes, Outcome] = {}  # Of recent rounds, each under the key of the version that it follows.
        thread.run_in_background()
        thread.call(lambda: self._start(config, terms, thread.resources))

    async def _start(self, config: RunConfig, terms: Terms, resources: contextlib.AsyncExitStack) -> None:
        node, learner, host = self.node, self.learner, self.node.host
        if config.auxiliary and (host.client_mode if config.client_mode is None else config.client_mode):
            raise ValueError("an auxiliary peer only reduces, and a peer in client mode cannot; choose one of the two")
        last = await resources.enter_async_context(contextlib.AsyncExitStack())
        roster = await join_roster(
            node, config.run_id, resources, config.client_mode, terms, most_heard(config.group_size)
        )
        self.limits = host.limits
        self.membership = membership = Membership(roster, config, self.now, self.log.vitals.note_status)
        self.timing, self.screener = Timing(membership, self.now), Screener(membership, self.now)

        def keep(part: Part) -> Part:
            resources.push_async_callback(part.aclose)
            return part

        self.transfer = keep(
            StateTransfer(node, config, membership, learner, self.screener, self.ancestry, self.results)
        )
        self.telemetry = keep(TelemetryServer(host, membership, self.log, lambda: learner.comparable_fingerprint))
        self.control = keep(ControlServer(node, roster, config))
        self.changing = keep(ChangeServer(host, membership, learner, self.requests))
        self.rollbacks = keep(RollbackServer(host, config.run_id, roster.me))
        await self.control.read()
        fallback = keep(RelayFallback(node, roster, config.run_id)) if roster.me.is_client else None
        self.rounds = keep(Rounds(node, terms, membership, self.timing, self.screener, learner))
        # It may stay to serve a result, and the others must know by then that we have left.
        last.push_async_callback(self.rounds.peer.aclose, config.shutdown_timeout)
        if fallback:
            await fallback.start()
            self.rounds.follow(fallback)
        await keep(RunListing(node, roster, config.run_id, lambda: fallback and fallback.obstacle())).start()
        await self.transfer.start()
