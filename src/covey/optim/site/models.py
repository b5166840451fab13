"""What a site makes of the model, the parameters and the options that its ranks were given."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim.lr_scheduler import LRScheduler

from covey.cluster.comm.communicator import Communicator
from covey.cluster.data_parallel import DistributedDataParallel
from covey.cluster.moe import is_moe_param
from covey.cluster.replicas import check_alike
from covey.optim.assembly import Recipe
from covey.optim.inner_optimizer import is_sharded
from covey.optim.modes import conflict
from covey.optim.site import shards
from covey.optim.site.stand_in import StandIn
from covey.optim.training_state import plain_name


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


def all_parameters(training: dict[str, Any]) -> dict[str, torch.Tensor]:
    model, optimizer = training["model"], training["optimizer"]
    own = model.named_parameters() if isinstance(model, nn.Module) else ()
    named: dict[int, tuple[str, torch.Tensor]] = {id(p): (plain_name(name), p) for name, p in own}
    params = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else training["params"]
    _map_params(lambda parameter: named.setdefault(id(parameter), (f"#{len(named)}", parameter)), params)
    return dict(named.values())


def check_supported(recipe: Recipe, comm: Communicator) -> None:
    """Collective, so that all ranks raise alike."""
    mode, training, parameters = recipe.mode, recipe.training, all_parameters(recipe.training)
    lines = [f"parameter {n}, {p.dtype}{list(p.shape)}, trained: {p.requires_grad}" for n, p in parameters.items()]
    check_alike(comm, [f"the strategy {mode.description}", f"max_grad_norm={mode.max_grad_norm}", *lines])
    if recipe.averaging["auxiliary"]:
        conflict("auxiliary=True", "process_group", "an auxiliary peer trains nothing, so one process is enough")
    if mode.reuses_grad_buffers:
        conflict("reuse_grad_buffers=True", "process_group", "a site's ranks must clear their own gradients")
    if mode.delays_local_step:
        conflict("delay_optimizer_step=True", "process_group", "a site's ranks take their local steps together")
    for name, parameter in parameters.items():
        if is_moe_param(parameter):
            raise ValueError(f"parameter {name} belongs to one rank's experts, which a site cannot share")
        shards.check_placement(f"parameter {name}", parameter, comm.members)
    if not any(map(is_sharded, parameters.values())):
        return
    if isinstance(training["optimizer"], torch.optim.Optimizer) or isinstance(training["scheduler"], LRScheduler):
        raise ValueError(
            "with sharded parameters, optimizer and scheduler must be functions that make them, as in "
            "optimizer=lambda params: torch.optim.AdamW(params), since the first rank needs one for whole parameters"
        )
    if mode.offloads and mode.strategy.takes_local_steps:
        raise ValueError(
            "local steps on sharded parameters cannot be offloaded, nor taken in 16 bits; keep the parameters in fp32, "
            "and use FSDP's MixedPrecisionPolicy or CPUOffloadPolicy"
        )


def gather_stand_in(training: dict[str, Any], comm: Communicator) -> dict[str, Any]:
    """Collective. On the leader, return the same arguments for whole copies of the parameters."""
    wholes = {}
    for parameter in all_parameters(training).values():
        if (whole := shards.gather(comm, parameter)) is not None:
            wholes[id(parameter)] = nn.Parameter(whole, parameter.requires_grad)
    if not wholes:
        return training
    model, params = training["model"], _map_params(lambda parameter: wholes[id(parameter)], training["params"])
    return training | {"model": None if model is None else StandIn(model, wholes), "params": params}


def _map_params(function: Callable[[torch.Tensor], Any], item: Any) -> Any:
    """Over what an optimizer takes: tensors, named tensors, or groups of either."""
    if isinstance(item, torch.Tensor):
        return function(item)
    if isinstance(item, dict):
        return item | {"params": _map_params(function, item.get("params"))}
    if isinstance(item, Iterable) and not isinstance(item, str):
        return (tuple if isinstance(item, tuple) else list)(_map_params(function, part) for part in item)
    return item
