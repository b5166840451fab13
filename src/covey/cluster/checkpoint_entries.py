"""A model and its optimizer as flat entries, under names that do not depend on the number of ranks.

A value that is not a tensor is boxed in a tuple, which torch.distributed.checkpoint stores whole.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from covey.cluster.moe import MoE, is_moe_param
from covey.errors import CheckpointError

Shapes = Mapping[str, tuple[torch.Size, torch.dtype] | None]  # What a checkpoint holds. None is a box.


class Entries:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None, scheduler: Any) -> None:
        self._model, self._optimizer, self._scheduler = model, optimizer, scheduler
        self._first_experts = _first_experts(model)
        names = {parameter: name for name, parameter in model.named_parameters()}
        groups = optimizer.param_groups if optimizer else []
        self._optimized = [parameter for group in groups for parameter in group["params"]]
        if any(parameter not in names for parameter in self._optimized):
            raise CheckpointError("the optimizer has a parameter that is not the model's, and so has no name")
        self._prefixes = [f"optimizer/{self._global(names[parameter])}" for parameter in self._optimized]
        self.model_keys = {f"model/{self._global(name)}": name for name in model.state_dict()}

    def collect(self) -> dict[str, Any]:
        for name, parameter in self._model.named_parameters():
            if is_moe_param(parameter) and not any(name.startswith(f"{prefix}.") for prefix in self._first_experts):
                raise CheckpointError(f"{name} is an expert's, but not in a MoE layer, so only rank 0's would be kept")
        weights = self._model.state_dict()
        entries = {key: weights[name] for key, name in self.model_keys.items()}
        if self._optimizer:
            entries["groups"] = [_settings(group) for group in self._optimizer.param_groups]
            for prefix, parameter in zip(self._prefixes, self._optimized, strict=True):
                entries |= {f"{prefix}/{key}": value for key, value in self._optimizer.state.get(parameter, {}).items()}
        if self._scheduler:
            entries["scheduler"] = self._scheduler.state_dict()
        return {key: value if isinstance(value, torch.Tensor) else (value,) for key, value in entries.items()}

    def blanks(self, saved: Shapes) -> dict[str, Any]:
        """New places for this rank's part of a checkpoint, so that a failed load changes nothing."""
        weights, blanks = self._model.state_dict(), {}
        for key, name in self.model_keys.items():
            if (form := saved.get(key)) and form[0] != weights[name].shape:
                raise CheckpointError(
                    f"{name} has the shape {list(weights[name].shape)}, but was saved as {list(form[0])}"
                )
            if key in saved:
                blanks[key] = _blank(form, weights[name])
        owners = dict(zip(self._prefixes, self._optimized, strict=True))
        for key, form in saved.items():
            if (owner := owners.get(key.rpartition("/")[0])) is not None:
                blanks[key] = _blank(form, owner)
        for key, what, part in [("groups", "optimizer", self._optimizer), ("scheduler", "scheduler", self._scheduler)]:
            if part and key not in saved:
                raise CheckpointError(f"it was saved without the {what}")
            if part:
                blanks[key] = ()
        return blanks

    def apply(self, loaded: Mapping[str, Any]) -> None:
        values = {key: value if isinstance(value, torch.Tensor) else value[0] for key, value in loaded.items()}
        if self._optimizer:
            groups = self._optimizer.state_dict()["param_groups"]
            if len(groups) != len(values["groups"]):
                raise CheckpointError(
                    f"the optimizer has {len(groups)} groups, but was saved with {len(values['groups'])}"
                )
            numbers = dict(zip(self._prefixes, (number for group in groups for number in group["params"]), strict=True))
            state: dict[int, dict[str, Any]] = {}
            for key, value in values.items():
                prefix, _, field = key.rpartition("/")
                if prefix in numbers:
                    state.setdefault(numbers[prefix], {})[field] = value
            groups = [ours | theirs for ours, theirs in zip(groups, values["groups"], strict=True)]
            self._optimizer.load_state_dict({"state": state, "param_groups": groups})
        weights = self._model.state_dict()
        weights.update({name: values[key] for key, name in self.model_keys.items() if key in values})
        self._model.load_state_dict(weights)
        if self._scheduler:
            self._scheduler.load_state_dict(values["scheduler"])

    def _global(self, name: str) -> str:
        for prefix, first in self._first_experts.items():
            if match := re.fullmatch(rf"{re.escape(prefix)}\.(\d+)(\..*)", name):
                return f"{prefix}.{first + int(match[1])}{match[2]}"
        return name


def _first_experts(model: nn.Module) -> dict[str, int]:
    """By every name of a layer's experts: it may be shared, and a wrapper may leave itself out of `state_dict`."""
    layers = {name: layer for name, layer in model.named_modules(remove_duplicate=False) if isinstance(layer, MoE)}
    by_gate = {id(layer.gate.wg.weight): layer for layer in layers.values()}
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) in by_gate and name.endswith("gate.wg.weight"):
            layers[name.removesuffix("gate.wg.weight").removesuffix(".")] = by_gate[id(value)]
    return {f"{name}.experts".lstrip("."): layer.first_expert for name, layer in layers.items()}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _blank(form: tuple[torch.Size, torch.dtype] | None, like: torch.Tensor) -> object:
    if form is None:
        return ()
    shape, dtype = form
    return (
        torch.empty_like(like, dtype=dtype)
        if shape and shape == like.shape
        else torch.empty(shape, dtype=dtype, device="cpu")
    )
