"""Keeps a server's experts in step with those of the same UID on other servers."""

import asyncio
import itertools
import logging
from collections.abc import Mapping

import torch

from covey.averaging.averager import DecentralizedAverager
from covey.dht import DHT
from covey.errors import AveragingError, PeerError, StateError
from covey.moe import wire
from covey.moe.discovery import find_servers
from covey.moe.server.backend import ModuleBackend
from covey.moe.server.sharing import download_state
from covey.net import PeerID
from covey.tensors.copies import Copies
from covey.tensors.devices import is_out_of_memory
from covey.tensors.nested import unflatten
from covey.tensors.transfer import fetch
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import Tasks
from covey.utils.text import describe, printable

logger = logging.getLogger(__name__)

_LEAST_SEARCH_SECONDS = 10.0
_IDLE_WEIGHT = 1e-6  # Above zero, so that replicas that are all idle still have a mean.


class Replicas:
    """Only those of one lineage average. Of two that began apart, the less trained takes the other's state.

    Each counts by its updates since its last round. Clients favour one, and the idle would undo most of its learning.
    """

    def __init__(self, dht: DHT, backends: Mapping[str, ModuleBackend], period: float) -> None:
        self.rounds = 0
        self._dht, self._host, self._backends, self._period = dht, dht.node.host, backends, period
        self._syncing: dict[str, asyncio.Task[None]] = {}
        self._others: dict[str, list[PeerID]] = {}
        self._shared_updates = {uid: backend.update_count for uid, backend in backends.items()}
        self._tasks = Tasks()

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def start_from_live_ones(self) -> None:
        """Raise `StateError` if a live replica is another kind of module."""
        await self._look()
        await asyncio.gather(*(self._follow(self._backends[uid], is_new=True) for uid in self._others))

    async def review(self) -> None:
        await self._look()
        for uid in self._others:
            if uid not in self._syncing or self._syncing[uid].done():
                self._syncing[uid] = self._tasks.spawn(self._keep_in_step(self._backends[uid]))

    async def _look(self) -> None:
        found = await find_servers(self._dht.node, list(self._backends))
        others = {uid: [peer for peer in servers if peer != self._host.peer_id] for uid, servers in found.items()}
        self._others = {uid: servers for uid, servers in others.items() if servers}

    async def _keep_in_step(self, backend: ModuleBackend) -> None:
        while backend.name in self._others:
            try:
                await self._follow(backend, is_new=False)
                await self._average_while_alike(backend)
            except (AveragingError, StateError, torch.OutOfMemoryError) as error:
                logger.warning("Expert %s is not in step with its replicas: %s", backend.name, error)
            await asyncio.sleep(self._period)

    async def _average_while_alike(self, backend: ModuleBackend) -> None:
        lineage, copies = backend.lineage, await in_worker(_copy_weights, backend)
        if not copies.tensors:
            return
        prefix = f"expert {backend.name.replace('.', '/')} {lineage.hex()}"
        averager = DecentralizedAverager(
            copies.tensors,
            self._dht,
            start=False,
            prefix=prefix,
            min_matchmaking_time=self._period,
            allow_state_sharing=False,
        )
        try:
            averager.run_in_background(await_ready=False)
            while await self._follow(backend, is_new=False) and backend.lineage == lineage:
                updates = await in_worker(_read, backend, copies)
                weight = max(updates - self._shared_updates[backend.name], _IDLE_WEIGHT)
                await averager.step(weight=weight, timeout=3 * self._period + _LEAST_SEARCH_SECONDS, wait=False)
                await in_worker(_write, backend, copies)
                self._shared_updates[backend.name] = updates
                self.rounds += 1
                await asyncio.sleep(self._period)
        finally:
            averager.shutdown()

    async def _follow(self, backend: ModuleBackend, *, is_new: bool) -> bool:
        """Take the state of a replica that is ahead. Return whether any replica then has our lineage."""
        others = self._others.get(backend.name, [])
        asked = (self._host.call(peer, wire.DESCRIBE, backend.name) for peer in others)
        answers = zip(others, await asyncio.gather(*asked, return_exceptions=True), strict=True)
        descriptions = [
            (description.updates, description.lineage, peer)
            for peer, description in answers
            if isinstance(description, wire.Description)
        ]
        for updates, lineage, peer in sorted(descriptions, reverse=True):
            is_ahead = lineage != backend.lineage and (updates, lineage) > (backend.update_count, backend.lineage)
            if not (updates >= backend.update_count if is_new else is_ahead) or await self._take_state(backend, peer):
                break
        return any(lineage == backend.lineage for _, lineage, _ in descriptions)

    async def _take_state(self, backend: ModuleBackend, peer: PeerID) -> bool:
        try:
            outline, tensors = await download_state(self._host, peer, backend.name)
        except PeerError as error:
            logger.warning("Could not take expert %s from its replica: %s", backend.name, error)
            return False
        try:
            await in_worker(lambda: backend.load_state_dict(unflatten(outline, tensors)))
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            reason = printable(describe(error), 300)
            raise StateError(f"peer {peer} serves another kind of module as {backend.name}: {reason}") from None
        self._shared_updates[backend.name] = backend.update_count
        logger.info("Expert %s starts from its replica on peer %s", backend.name, peer)
        return True


def _weights(backend: ModuleBackend) -> list[torch.Tensor]:
    tensors = {id(t): t for t in backend.module.state_dict(keep_vars=True).values() if isinstance(t, torch.Tensor)}
    frozen = {id(parameter) for parameter in backend.module.parameters() if not parameter.requires_grad}
    return [t.detach() for key, t in tensors.items() if t.is_floating_point() and key not in frozen]


def _copy_weights(backend: ModuleBackend) -> Copies:
    with backend.lock:
        # Masks of minus infinity are constants, and could not be told from poison.
        is_averaged = [not weight.isinf().any() for weight in fetch(_weights(backend))]
        return Copies(lambda: itertools.compress(_weights(backend), is_averaged), keeps_progress=True)


def _read(backend: ModuleBackend, copies: Copies) -> int:
    """Return how many updates the copies hold."""
    with backend.lock:
        copies.read()
        return backend.update_count


def _write(backend: ModuleBackend, copies: Copies) -> None:
    with backend.lock:
        copies.write()
