"""The server's side of remote experts."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from covey import moe
from covey.compat.hivemind.moe.expert_files import as_own_state, convert_checkpoints
from covey.compat.hivemind.node import NodeOptions
from covey.compat.hivemind.services import ProcessLike
from covey.compat.notices import renamed, without
from covey.dht import DHT, DHTNode
from covey.net import Multiaddr, PeerID
from covey.utils.concurrency.runtime import background_loop

_NEEDLESS = {
    "one thread runs the experts, and one loop serves all clients": "pool_size prefetch_batches sender_threads",
    "a server always has a DHT": "no_dht",
}


class ModuleBackend(moe.ModuleBackend):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **without(options, _NEEDLESS))

    def get_info(self) -> dict[str, Any]:
        inputs = self.inputs.tree
        return {"forward_schema": inputs, "outputs_schema": self.outputs.tree, "keyword_names": tuple(inputs[1])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(as_own_state(state) if "module" in state else state)


class ExpertBackend(ModuleBackend):
    """That of 1.0, whose `scheduler` is a factory."""

    def __init__(
        self,
        name: str,
        expert: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        scheduler: Any = None,
        num_warmup_steps: int | None = None,
        num_total_steps: int | None = None,
        **options: Any,
    ) -> None:
        self.expert, scheduler = expert, scheduler and scheduler(optimizer, num_warmup_steps, num_total_steps)
        super().__init__(name, expert, optimizer=optimizer, scheduler=scheduler, **options)


class Server(moe.Server, ProcessLike):
    def __init__(self, dht: DHT, module_backends: Any, *args: Any, device: Any = None, **options: Any) -> None:
        for backend in module_backends.values() if device else ():
            backend.module.to(device)
        if options.get("checkpoint_dir") is not None:
            convert_checkpoints(options["checkpoint_dir"])
        super().__init__(dht, module_backends, *args, **without(options, _NEEDLESS))

    @classmethod
    def create(cls, *args: Any, initial_peers: Any = None, **options: Any) -> Self:
        if options.get("checkpoint_dir") is not None:
            convert_checkpoints(options["checkpoint_dir"])
        given = NodeOptions(initial_peers, renamed(without(options, _NEEDLESS), num_total_steps="num_training_steps"))
        peers = asyncio.run_coroutine_threadsafe(given.initial_peers(), background_loop()).result()
        server = super().create(*args, initial_peers=peers, **given.options)

        async def adopt(_: DHT, node: DHTNode) -> None:
            given.adopt(node)

        server.dht.run_coroutine(adopt)
        return server


@dataclasses.dataclass(frozen=True)
class RunningServer:
    """It unpacks as 1.0's pair of an endpoint and addresses."""

    peer_id: PeerID
    addrs: list[Multiaddr]

    def __iter__(self) -> Iterator[Any]:
        return iter([str(self.addrs[0]), self.addrs])


@contextlib.contextmanager
def background_server(*args: Any, shutdown_timeout: float = 5, **options: Any) -> Iterator[RunningServer]:
    with Server.create(*args, start=True, **options) as server:
        server.shutdown_timeout = shutdown_timeout
        yield RunningServer(server.dht.peer_id, server.dht.get_visible_maddrs())
