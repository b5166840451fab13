"""The torch optimizer that takes the steps, on the model's parameters or on fp32 copies of them."""

import collections
import contextlib
import copy
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, cast

import torch

from covey.averaging.membership.terms import Terms
from covey.optim.training.chain import OptimizerChain, members_of
from covey.tensors.copies import wide_copy
from covey.tensors.nested import map_tensors
from covey.tensors.transfer import fetch

Params = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]
OptimizerSpec = Optimizers | Callable[..., Optimizers]

# These choose a kernel, name things or note an evaluation, and change no result beyond rounding. Each peer has its own.
LOCAL_OPTIONS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable", "train_mode"})


def has_instances(spec: OptimizerSpec) -> bool:
    return isinstance(spec, torch.optim.Optimizer | list | tuple)


def build_optimizer(spec: OptimizerSpec, params: Params | None, model: torch.nn.Module | None) -> torch.optim.Optimizer:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if has_instances(spec):
        if params is not None:
            raise ValueError("params goes with an optimizer factory; an optimizer instance has its parameters already")
        return _as_one(spec, "optimizer is")
    if not callable(spec):
        raise TypeError(
            f"optimizer must be a torch optimizer, a list of them or a function that makes one, not {spec!r}"
        )
    if params is None and model is None:
        raise ValueError("an optimizer factory needs params= or model=")
    if params is None and model is not None:
        params = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return _as_one(spec(params), "the optimizer factory returned")


def _as_one(given: Any, origin: str) -> torch.optim.Optimizer:
    is_several = isinstance(given, list | tuple)
    if not (members := given if is_several else [given]):
        raise ValueError(f"{origin} an empty list")
    for member in members:
        if not isinstance(member, torch.optim.Optimizer):
            hint = "; for several, write one function that returns a list" if is_several and callable(member) else ""
            raise TypeError(
                f"{origin} a {'list with a ' * is_several}{type(member).__name__}, not a torch optimizer{hint}"
            )
        if isinstance(member, torch.optim.LBFGS):
            raise ValueError(
                "LBFGS cannot be used: it evaluates the loss again within a step, as for its line search, while a "
                "swarm has one averaged gradient for each step"
            )
    return OptimizerChain(members) if len(members) > 1 else cast("torch.optim.Optimizer", members[0])


def twin_of(optimizer: torch.optim.Optimizer) -> Any:
    """One like it that shares nothing, and has no parameters, hooks or scheduler."""
    twin = object.__new__(type(optimizer))
    empty = {"defaults": dict(optimizer.defaults), "state": collections.defaultdict(dict), "param_groups": []}
    torch.optim.Optimizer.__setstate__(twin, empty)
    own = {name: value for name, value in vars(optimizer).items() if name not in vars(twin) and name != "step"}
    vars(twin).update(copy.deepcopy(own))
    return twin


def step_twin(twin: Any, group: Mapping[str, Any], states: Mapping[torch.Tensor, dict[str, Any]]) -> None:
    """Step these weights, each with its statistics, as if they were the whole of that group."""
    twin.param_groups = [map_tensors(torch.clone, {**group, "params": None}) | {"params": list(states)}]
    twin.state = collections.defaultdict(dict, states)
    twin.step()


def sparse_parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Those whose optimizer leaves alone the rows that a batch did not use."""
    members = [member for member in members_of(optimizer) if isinstance(member, torch.optim.SparseAdam)]
    return [parameter for member in members for group in member.param_groups for parameter in group["params"]]


def clip_gradients(weights: Sequence[torch.Tensor], max_norm: float) -> torch.Tensor:
    """As `clip_grad_norm_`, which fails on sparse gradients."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norm = torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
    torch.nn.utils.clip_grads_with_norm_(weights, max_norm, norm)
    return norm


@contextlib.contextmanager
def leaving_out(optimizer: torch.optim.Optimizer, parameters: Collection[torch.Tensor]) -> Iterator[None]:
    """During the block, its groups lack these."""
    absent = set(map(id, parameters))
    whole = [(group, group["params"]) for group in optimizer.param_groups] if absent else []
    try:
        for group, listed in whole:
            group["params"] = [parameter for parameter in listed if id(parameter) not in absent]
        yield
    finally:
        for group, listed in whole:
            group["params"] = listed


def listed(params: Any) -> Any:
    """Generators can be read only once, and parameters are looked at before the optimizer gets them."""
    if isinstance(params, dict) and "params" in params:
        params["params"] = listed(params["params"])
    if isinstance(params, torch.Tensor | set | dict | str) or not isinstance(params, Iterable):
        return params
    return (tuple if isinstance(params, tuple) else list)(map(listed, params))


def offload_to_cpu(optimizer: torch.optim.Optimizer, parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Point an optimizer at copies on the CPU, and return those."""
    pairs = zip(parameters.values(), fetch(parameters.values()), strict=True)
    copies = {id(parameter): wide_copy(values).requires_grad_() for parameter, values in pairs}
    state_dict = optimizer.state_dict() if optimizer.state else None
    for group in optimizer.param_groups:
        group["params"] = [copies.get(id(parameter), parameter) for parameter in group["params"]]
    if state_dict:  # Adagrad makes its state at once. Loading moves and casts it.
        optimizer.load_state_dict(state_dict)
    return {name: copies[id(parameter)] for name, parameter in parameters.items()}


def optimizer_terms(optimizer: torch.optim.Optimizer) -> Terms:
    """Peers compare these, lest a mistyped learning rate pass for rounding drift."""
    groups = optimizer.param_groups
    terms = [("the optimizer class", class_names(optimizer)), ("the number of parameter groups", str(len(groups)))]
    for index, group in enumerate(groups):
        where = f" of parameter group {index}" if len(groups) > 1 else ""
        values = dict(group)
        values["lr"] = values.pop("initial_lr", values.get("lr"))
        terms += [(f"{key}{where}", show(values[key])) for key in sorted(values) if key not in LOCAL_OPTIONS]
    return terms


def class_names(optimizer: torch.optim.Optimizer) -> str:
    return ", ".join(type(member).__name__ for member in members_of(optimizer))


def show(value: Any) -> str:
    """Spell equal values alike, and leave out whatever differs between processes, such as addresses."""
    if value is None or isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return show(value.tolist())
    if isinstance(value, numbers.Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, list | tuple):
        return f"({', '.join(map(show, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{show(key)}: {show(item)}" for key, item in value.items())) + "}"
    return type(value).__name__


def model_groups(
    groups: list[dict[str, Any]], trained: Mapping[str, torch.Tensor], parameters: Mapping[str, torch.Tensor]
) -> list[dict[str, Any]]:
    """`zero_grad` and loss scalers look for gradients in the groups, so those must list `parameters`, not copies."""
    originals = {id(own): parameters[name] for name, own in trained.items() if own is not parameters[name]}
    if not originals:
        return groups
    views = [_GroupView(group, [originals.get(id(own), own) for own in group["params"]]) for group in groups]
    return cast("list[dict[str, Any]]", views)


class _GroupView(MutableMapping[str, Any]):
    """Reads and writes an inner group's hyperparameters."""

    def __init__(self, group: dict[str, Any], parameters: list[torch.Tensor]) -> None:
        self._group, self._parameters = group, parameters

    def __getitem__(self, key: str) -> Any:
        return self._parameters if key == "params" else self._group[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._group[key] = value

    def __delitem__(self, key: str) -> None:
        del self._group[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)

    def __repr__(self) -> str:
        return repr(dict(self))
