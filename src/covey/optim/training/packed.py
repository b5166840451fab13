"""Statistics that look like tensors and consist of others, as torchao's 8-bit ones do of codes and scales."""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from covey.optim.training.chain import members_of
from covey.optim.training.inner_optimizer import twin_of
from covey.tensors.kinds import is_sharded
from covey.tensors.transfer import copy_all

_PARTS = "parts of a packed tensor"


def plain_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among them, with the parts of any that is packed in its place."""
    return [part for value in values if torch.is_tensor(value) for part in (_parts_of(value) or {"": value}).values()]


def copy_of(value: Any) -> Any:
    """A deep one."""
    if not (parts := _parts_of(value)):
        return copy.deepcopy(value)
    copies = {name: part.clone() for name, part in parts.items()}
    return type(value).__tensor_unflatten__(copies, value.__tensor_flatten__()[1], value.shape, value.stride())


def unpacked(state: dict[Any, Any]) -> dict[Any, Any]:
    """The "state" of an optimizer's state dict, as it can be stored and sent."""

    def plain(value: Any) -> Any:
        return {_PARTS: parts} if (parts := _parts_of(value)) else value

    return {
        index: {k: plain(v) for k, v in own.items()} if isinstance(own, dict) else own for index, own in state.items()
    }


def repacked(state: dict[Any, Any], optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    """Undo `unpacked`. No class is ever named in stored data, so the optimizer shows how its statistics are built."""
    owners = {id(group): member for member in members_of(optimizer) for group in member.param_groups}
    places = [(group, weight) for group in optimizer.param_groups for weight in group["params"]]
    result = dict(state)
    for index, own in state.items():
        entries = own.items() if isinstance(own, dict) else ()
        if stored := {key: value[_PARTS] for key, value in entries if isinstance(value, dict) and _PARTS in value}:
            group, weight = places[index]
            fresh = _fresh_statistics(owners[id(group)], group, weight)
            for key, parts in stored.items():
                targets = _parts_of(fresh[key])
                if {name: t.shape for name, t in targets.items()} != {name: t.shape for name, t in parts.items()}:
                    raise ValueError(f"the optimizer packs its {key} in another way here")
                copy_all(targets.values(), [parts[name] for name in targets])
            result[index] = own | {key: fresh[key] for key in stored}
    return result


def _parts_of(value: Any) -> dict[str, torch.Tensor]:
    if not hasattr(value, "__tensor_flatten__") or is_sharded(value):
        return {}
    return {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}


def _fresh_statistics(optimizer: torch.optim.Optimizer, group: dict[str, Any], weight: torch.Tensor) -> Any:
    twin, blank = twin_of(optimizer), torch.zeros_like(weight, requires_grad=True)
    twin.param_groups, blank.grad = [{**group, "params": [blank]}], torch.zeros_like(weight, requires_grad=False)
    twin.step()
    return twin.state[blank]
