"""The server's side of remote experts."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from covey import dht, moe
from covey.compat.hivemind.dht import DHT
from covey.compat.hivemind.moe.expert_files import as_own_state, convert_checkpoints
from covey.compat.hivemind.services import ProcessLike
from covey.compat.notices import renamed, without
from covey.net import Multiaddr, PeerID

_NEEDLESS = {
    "one thread runs the experts, and one loop serves all clients": "pool_size prefetch_batches sender_threads",
    "a server always has a DHT": "no_dht",
}
_POSITIONAL = (  # Those of `Server.create` in 1.1.
    "num_experts expert_uids expert_pattern expert_cls hidden_dim optim_cls scheduler num_warmup_steps "
    "num_training_steps clip_grad_norm num_handlers min_batch_size max_batch_size device initial_peers checkpoint_dir "
    "compression stats_report_interval custom_module_path update_period expiration"
)


class ModuleBackend(moe.ModuleBackend):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **without(options, _NEEDLESS))

    def get_info(self) -> dict[str, Any]:
        inputs = self.inputs.tree
        return {"forward_schema": inputs, "outputs_schema": self.outputs.tree, "keyword_names": tuple(inputs[1])}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(as_own_state(state_dict) if "module" in state_dict else state_dict)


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
    _dht_class, _backend_class = DHT, ModuleBackend

    def __init__(self, dht: dht.DHT, module_backends: Any, *args: Any, device: Any = None, **options: Any) -> None:
        for backend in module_backends.values() if device else ():
            backend.module.to(device)
        if options.get("checkpoint_dir") is not None:
            convert_checkpoints(options["checkpoint_dir"])
        super().__init__(dht, module_backends, *args, **without(options, _NEEDLESS))

    @classmethod
    def create(cls, *args: Any, **options: Any) -> Self:
        if len(args) > len(names := _POSITIONAL.split()):
            raise TypeError(f"Server.create takes at most {len(names)} positional arguments")
        options = dict(**dict(zip(names, args, strict=False)), **options)
        if options.get("checkpoint_dir") is not None:
            convert_checkpoints(options["checkpoint_dir"])
        return super().create(**renamed(without(options, _NEEDLESS), num_total_steps="num_training_steps"))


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
