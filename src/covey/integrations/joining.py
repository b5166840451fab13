"""From the optimizers and schedulers that a framework has made to a `covey.Optimizer`."""

import contextlib
import copy
import functools
import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from covey.dht import DHT
from covey.integrations.ranks import Ranks
from covey.net.auth.invitation import InitialPeers
from covey.optim import Optimizer

logger = logging.getLogger(__name__)

SWARM_FILE = "swarm.safetensors"
OPTIMIZER_OPTIONS = inspect.signature(Optimizer).parameters.keys()


class Entry:
    """How a peer is to join its run. `options` are arguments of the Optimizer."""

    def __init__(self, dht: DHT | None, initial_peers: InitialPeers | None, options: Mapping[str, Any]) -> None:
        if dht is not None and initial_peers:
            raise ValueError("dht conflicts with initial_peers: a DHT has joined its swarm already")
        inspect.signature(Optimizer).bind_partial(**options)  # A misspelt name fails now, and not when we join.
        self._dht, self._initial_peers, self.options = dht, initial_peers, dict(options)
        self.steps_per_epoch: int = getattr(options.get("strategy"), "inner_steps", None) or 1

    def join(
        self,
        resources: contextlib.ExitStack,
        ranks: Ranks,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        max_steps: int | None,
        **options: Any,
    ) -> Optimizer:
        """Collective. The peer leaves when `resources` is closed."""
        params = [weight for each in optimizers for group in each.param_groups for weight in group["params"]]
        factories = [
            None if scheduler is None else functools.partial(_scheduler_for, scheduler, optimizer)
            for optimizer, scheduler in zip(optimizers, _one_for_each(optimizers, schedulers), strict=True)
        ]
        swarm = Optimizer(
            dht=None if ranks.own else self._dht or resources.enter_context(self._start_dht()),
            model=model,
            params=params,
            optimizer=functools.partial(_optimizers_for, optimizers, params),  # A function's may be offloaded.
            scheduler=factories if schedulers else None,
            max_epochs=None if max_steps is None else max_steps // self.steps_per_epoch,
            process_group=torch.distributed.group.WORLD if ranks.count > 1 else None,
            **self.options | options,
        )
        return resources.enter_context(swarm)

    def _start_dht(self) -> DHT:
        dht = DHT(self._initial_peers, client_mode=bool(self.options.get("client_mode")), start=True)
        if not self._initial_peers:
            addresses = list(map(str, dht.get_visible_maddrs()))
            logger.warning("Starting a new swarm. Others join with initial_peers=%s", addresses)
        return dht


def _one_for_each(optimizers: Sequence[torch.optim.Optimizer], schedulers: Sequence[Any]) -> list[Any]:
    by_owner = {id(getattr(scheduler, "optimizer", optimizers[0])): scheduler for scheduler in schedulers}
    if len(by_owner) < len(schedulers):
        raise ValueError("two schedulers have one optimizer; join them with torch's ChainedScheduler or SequentialLR")
    if not by_owner.keys() <= set(map(id, optimizers)):
        raise ValueError("a scheduler belongs to an optimizer that is not among those that train")
    return [by_owner.get(id(optimizer)) for optimizer in optimizers]


def _optimizers_for(
    optimizers: Sequence[torch.optim.Optimizer], own: Sequence[torch.Tensor], params: Sequence[torch.Tensor]
) -> Sequence[torch.optim.Optimizer]:
    """The first rank of a sharded site also asks for optimizers of the whole parameters."""
    counterparts = dict(zip(map(id, own), params, strict=True))
    if all(key == id(weight) for key, weight in counterparts.items()):
        return list(optimizers)
    twins = []
    for optimizer in optimizers:
        groups = [
            group | {"params": [counterparts[id(p)] for p in group["params"]]} for group in optimizer.param_groups
        ]
        accepted = inspect.signature(type(optimizer)).parameters.keys() & optimizer.defaults.keys()
        twins.append(type(optimizer)(groups, **{name: optimizer.defaults[name] for name in accepted}))
    return twins


def _scheduler_for(scheduler: Any, own: torch.optim.Optimizer, optimizer: torch.optim.Optimizer) -> Any:
    if optimizer is own:
        return scheduler
    torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)  # Schedulers warn unless one has been made for the optimizer.
    return copy.deepcopy(scheduler, {id(own): optimizer})
