"""What a site makes of the model, the parameters and the options that its ranks were given."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim.lr_scheduler import LRScheduler

from covey.cluster.comm import shards
from covey.cluster.comm.communicator import Communicator
from covey.cluster.data_parallel import DistributedDataParallel
from covey.cluster.moe import is_moe_param
from covey.cluster.replicas import check_alike
from covey.optim.config import Config, conflict
from covey.optim.site.spooling import Spooling
from covey.optim.training.state import ModelSpec
from covey.tensors.kinds import is_sharded
from covey.tensors.names import plain_name
from covey.tensors.nested import map_tensors, tensors_in


class GatheredModel(nn.Module):
    """A sharded model as the leader's peer sees it, with whole parameters on the CPU. `wholes` go by `id`.

    It offers what a `TrainingState` reads. Buffers and modules are the model's own.
    """

    def __init__(self, model: nn.Module, wholes: Mapping[int, nn.Parameter]) -> None:
        super().__init__()
        self._wholes = {name: wholes[id(parameter)] for name, parameter in model.named_parameters()}
        self._model = model
        self.config, self.peft_config = getattr(model, "config", None), getattr(model, "peft_config", None)

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self._wholes.items())

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return self._model.named_buffers(*args, **kwargs)

    def get_buffer(self, target: str) -> torch.Tensor:
        return self._model.get_buffer(target)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)


def unwrapped(model: Any) -> Any:
    """Without DDP's wrapper, parameters have the names that other peers know."""
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, nn.parallel.DistributedDataParallel | DistributedDataParallel):
            return model if plain_name(f"{name}.".lstrip(".")) else module.module
    return model


def reshard(model: Any) -> None:
    """After a forward pass with no backward, FSDP keeps whole parameters, and would not see new shards."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, FSDPModule):
            module.reshard()


def all_parameters(spec: ModelSpec) -> dict[str, torch.Tensor]:
    model, optimizer = spec.model, spec.optimizer
    own = model.named_parameters() if isinstance(model, nn.Module) else ()
    named: dict[int, tuple[str, torch.Tensor]] = {id(p): (plain_name(name), p) for name, p in own}
    members = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    params = spec.params if spec.has_factory else [g for each in members for g in getattr(each, "param_groups", ())]
    groups = [group["params"] if isinstance(group, dict) else group for group in params or ()]
    for parameter in tensors_in(groups):
        named.setdefault(id(parameter), (f"#{len(named)}", parameter))
    return dict(named.values())


def check_supported(config: Config, spec: ModelSpec, comm: Communicator) -> None:
    """Collective, so that all ranks raise alike."""
    parameters = all_parameters(spec)
    lines = [f"parameter {n}, {p.dtype}{list(p.shape)}, trained: {p.requires_grad}" for n, p in parameters.items()]
    check_alike(comm, [f"the strategy {config.strategy!r}", f"max_grad_norm={config.max_grad_norm}", *lines])
    if config.auxiliary:
        conflict("auxiliary=True", "process_group", "an auxiliary peer trains nothing, so one process is enough")
    if config.reuse_grad_buffers:
        conflict("reuse_grad_buffers=True", "process_group", "a site's ranks must clear their own gradients")
    if config.delays_local_step:
        conflict("delay_optimizer_step=True", "process_group", "a site's ranks take their local steps together")
    for name, parameter in parameters.items():
        if is_moe_param(parameter):
            raise ValueError(f"parameter {name} belongs to one rank's experts, which a site cannot share")
        shards.check_placement(f"parameter {name}", parameter, comm.members)
    if not any(map(is_sharded, parameters.values())):
        return
    schedulers = spec.scheduler if isinstance(spec.scheduler, list | tuple) else [spec.scheduler]
    if not spec.has_factory or any(isinstance(each, LRScheduler) for each in schedulers):
        raise ValueError(
            "with sharded parameters, optimizer and scheduler must be functions that make them, as in "
            "optimizer=lambda params: torch.optim.AdamW(params), since the first rank needs one for whole parameters"
        )
    if config.offload_optimizer and config.mode.may_take_local_steps:
        raise ValueError(
            "local steps on sharded parameters cannot be offloaded, nor taken in 16 bits; keep the parameters in fp32, "
            "and use FSDP's MixedPrecisionPolicy or CPUOffloadPolicy"
        )


def gather_whole(spec: ModelSpec, comm: Communicator) -> ModelSpec:
    """Collective. On the leader, return the same arguments for whole copies of the parameters."""
    parameters = all_parameters(spec).values()
    wholes, spooling = {}, Spooling(parameters)
    for parameter in () if comm.rank() else parameters:
        with spooling:
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device="cpu")
        wholes[id(parameter)] = nn.Parameter(whole, parameter.requires_grad)
    shards.gather(comm, [shards.Piece.of(parameter, wholes.get(id(parameter))) for parameter in parameters])
    if not wholes:
        return spec
    model, params = spec.model, map_tensors(lambda tensor: wholes.get(id(tensor), tensor), spec.params)
    return spec._replace(model=None if model is None else GatheredModel(model, wholes), params=params)
