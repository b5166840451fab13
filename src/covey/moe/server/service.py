"""A peer that hosts experts."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from covey.dht import DHT
from covey.errors import CheckpointError
from covey.moe import discovery
from covey.moe.server.backend import ModuleBackend
from covey.moe.server.checkpoints import load_experts, saved_uids, store_experts
from covey.moe.server.creation import ExpertConfig, choose_uids
from covey.moe.server.handler import RequestHandler
from covey.moe.server.layers import run_custom_module
from covey.moe.server.replicas import Replicas
from covey.moe.server.runtime import Runtime, Tally
from covey.moe.server.sharing import share_states
from covey.net import Multiaddr, PeerID
from covey.net.auth.invitation import InitialPeers
from covey.utils.checks import check_amount, check_count, check_timeout
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.service import Service
from covey.utils.concurrency.tasks import Tasks

logger = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 5.0
_QUEUED_BYTES = 1 << 30


class Server(Service):
    """A peer that hosts experts. `Server.create` makes one together with its DHT and its experts.

    One thread runs the experts. It joins the waiting requests of all clients for one expert into a batch, the oldest
    first. If a batch raises, it is halved until the request at fault stands alone, and only that one gets the error. A
    gradient that holds NaN or infinity is such a fault, and updates nothing. So is a lack of memory on the device.

    Args:
        dht: The server's DHT, which it shuts down with itself.
        module_backends: The experts, by UID.
        num_connection_handlers: Has no effect, since one event loop serves all connections.
        update_period: Every so many seconds, the server announces its experts, saves them, and averages them with their
            replicas.
        expiration: For how many seconds an announcement holds. The default is two periods. A clean shutdown withdraws
            the announcements.
        start: Whether to start now. Otherwise, call `run_in_background`.
        checkpoint_dir: The folder from which experts are restored at the start, as by `load_experts`. They are saved
            there in each period and at shutdown.
        stats_report_interval: Every so many seconds, log each expert's batches and time.
        max_queued_bytes: Beyond this, requests wait at their senders. A single larger request is refused.
    """

    _dht_class: ClassVar[type[DHT]] = DHT
    _backend_class: ClassVar[type[ModuleBackend]] = ModuleBackend

    def __init__(
        self,
        dht: DHT,
        module_backends: Mapping[str, ModuleBackend],
        num_connection_handlers: int = 1,
        update_period: float = 30,
        expiration: float | None = None,
        start: bool = False,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        *,
        stats_report_interval: float | None = None,
        max_queued_bytes: int = _QUEUED_BYTES,
    ) -> None:
        super().__init__(dht, shutdown_timeout=_SHUTDOWN_SECONDS)
        for uid, backend in module_backends.items():
            if uid != backend.name:
                raise ValueError(f"the expert under {uid!r} is named {backend.name!r}")
            with backend.lock:  # So that the server's kernels come after those that this thread has launched.
                pass
        self.dht, self.module_backends, self.checkpoint_dir = dht, dict(module_backends), checkpoint_dir
        self.update_period = check_amount("update_period", update_period, allow_zero=False)
        self.expiration = 2 * update_period if expiration is None else check_amount("expiration", expiration)
        if self.expiration <= self.update_period:
            raise ValueError("expiration must be longer than update_period, or the experts would vanish in between")
        self._stats_period = check_timeout("stats_report_interval", stats_report_interval)
        self._max_queued_bytes = check_count("max_queued_bytes", max_queued_bytes)
        self.ready, self.runtime = threading.Event(), Runtime()
        self.replicas: Replicas | None = None
        self._saved: dict[str, tuple[int, bytes, int]] = {}
        self._saving = threading.Lock()
        self._resources = contextlib.AsyncExitStack()
        if start:
            self.run_in_background()

    @classmethod
    def create(
        cls,
        num_experts: int | None = None,
        expert_uids: Sequence[str] | None = None,
        expert_pattern: str | None = None,
        *,
        start: bool,
        initial_peers: InitialPeers | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        custom_module_path: str | os.PathLike[str] | None = None,
        update_period: float = 30,
        expiration: float | None = None,
        stats_report_interval: float | None = None,
        max_queued_bytes: int = _QUEUED_BYTES,
        num_handlers: int | None = None,
        **options: Any,
    ) -> Self:
        """Make a DHT, experts and a server. `Server` describes the arguments that are not listed here.

        Args:
            num_experts: How many UIDs to take. Those in `checkpoint_dir` come first, and then unclaimed ones.
            expert_uids: Take exactly these UIDs instead. One that another server has makes a replica.
            expert_pattern: The UIDs from which to choose at random, as in `ffn.[0:4].[0:8]`. A range leaves out its
                end. The default is `expert.0`, `expert.1` and so on.
            initial_peers: The addresses of peers in the swarm, or an invitation.
            custom_module_path: A Python file that uses `register_expert_class`.
            num_handlers: Has no effect.
            **options: The keyword arguments below. Any others go to the DHT.

        Keyword Args:
            expert_cls: The kind of expert: `ffn` (the default), `transformer` (128 positions and a padding mask),
                `det_dropout` (whose mask is an input of int64), `nop`, `nop_delay`, or a name that you registered.
            hidden_dim: The experts' width, by default 1024.
            optim_cls: A function from parameters to an optimizer, by default Adam. With None, experts do not learn.
            scheduler: `none`, or `linear`, which rises to the full rate and then falls to zero.
            num_warmup_steps: The step at which the linear schedule reaches the full rate.
            num_training_steps: The step at which it reaches zero.
            clip_grad_norm: As in `ModuleBackend`.
            min_batch_size: As in `ModuleBackend`.
            max_batch_size: As in `ModuleBackend`.
            device: Where the experts run. The default is the machine's accelerator if it has one, or else the CPU.
            compression: The `CompressionType` of values and gradients, in both directions. The default is `NONE`.
        """
        if custom_module_path is not None:
            run_custom_module(Path(custom_module_path).expanduser().resolve())
        config = ExpertConfig(
            **{f.name: options.pop(f.name) for f in dataclasses.fields(ExpertConfig) if f.name in options}
        )
        with contextlib.ExitStack() as on_failure:
            dht = on_failure.enter_context(cls._dht_class(initial_peers, start=True, **options))
            saved = [] if checkpoint_dir is None else saved_uids(checkpoint_dir)
            uids = choose_uids(dht, num_experts, expert_uids, expert_pattern, saved)
            server = cls(
                dht,
                {uid: config.build(uid, cls._backend_class) for uid in uids},
                update_period=update_period,
                expiration=expiration,
                start=start,
                checkpoint_dir=checkpoint_dir,
                stats_report_interval=stats_report_interval,
                max_queued_bytes=max_queued_bytes,
            )
            on_failure.pop_all()
        return server

    def shutdown(self) -> None:
        """Withdraw the experts, save them, and leave the swarm. Safe to repeat."""
        super().shutdown()
        self.dht.shutdown()

    async def _start(self) -> None:
        node, resources, backends = self.dht.node, self._resources, self.module_backends
        if node.host.client_mode:
            raise ValueError("nobody could call a server in client mode; `covey doctor` says why this peer is in it")
        if self.checkpoint_dir is not None:
            await in_worker(load_experts, backends, self.checkpoint_dir)
        self.replicas = replicas = Replicas(self.dht, backends, self.update_period)
        await replicas.start_from_live_ones()
        await in_worker(self._save)  # Now, while someone is watching for errors.
        resources.push_async_callback(self._save_or_complain)
        resources.push_async_callback(replicas.aclose)
        self.runtime.start()
        resources.push_async_callback(in_worker, self.runtime.close, self.shutdown_timeout)
        resources.callback(RequestHandler(node.host, backends, self.runtime, self._max_queued_bytes).close)
        resources.callback(share_states(node.host, backends).close)
        resources.push_async_callback(self._withdraw)
        await self._announce()
        tasks = Tasks()
        resources.push_async_callback(tasks.aclose)
        for job in (self._announce, replicas.review, self._save_or_complain):
            tasks.spawn(_every(self.update_period, job))
        if self._stats_period:
            tasks.spawn(_every(self._stats_period, self._report))
        self.ready.set()

    async def _stop(self) -> None:
        self.ready.clear()
        await self._resources.aclose()

    async def _announce(self) -> None:
        stored = await discovery.declare(self.dht.node, list(self.module_backends), self.expiration)
        if not all(stored.values()):
            logger.warning("The DHT did not take the announcement of %d experts", list(stored.values()).count(False))

    async def _withdraw(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.shutdown_timeout):
                await discovery.declare(self.dht.node, list(self.module_backends), 0)

    def _save(self) -> None:
        with self._saving:
            for uid, backend in self.module_backends.items():
                version = backend.update_count, backend.lineage, self.replicas.rounds if self.replicas else 0
                if self.checkpoint_dir is not None and self._saved.get(uid) != version:
                    store_experts({uid: backend}, self.checkpoint_dir)
                    self._saved[uid] = version

    async def _save_or_complain(self) -> None:
        try:
            await in_worker(self._save)
        except CheckpointError as error:
            logger.error("The experts were not saved: %s", error)

    async def _report(self) -> None:
        tallies = self.runtime.tallies
        for uid, task in sorted(tallies.copy()):
            tally: Tally = tallies.pop((uid, task))
            batches = f"{tally.batches} batches of {tally.rows / max(tally.batches, 1):.0f} rows"
            logger.info("%s %s: %s, in %.2f s", uid, task.name.lower(), batches, tally.seconds)


class RunningServer(NamedTuple):
    peer_id: PeerID
    addrs: list[Multiaddr]


@contextlib.contextmanager
def background_server(*args: Any, **options: Any) -> Iterator[RunningServer]:
    """Run `Server.create` in this process for the length of a block, which gets the server's `peer_id` and `addrs`."""
    with Server.create(*args, start=True, **options) as server:
        yield RunningServer(server.dht.peer_id, server.dht.get_visible_maddrs())


async def _every(seconds: float, job: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await job()
        except Exception:  # One bad turn must not end the announcements, or the saves, for good.
            logger.exception("A periodic job of the server failed, and will be tried again in %g s", seconds)
