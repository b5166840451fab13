"""New values for an optimizer's hyperparameters. A mistake would reach every peer, so they are checked first."""

import inspect
import itertools
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from covey.errors import ChangeError
from covey.optim.training.chain import members_of, places_of
from covey.optim.training.inner_optimizer import LOCAL_OPTIONS, twin_of
from covey.tensors.nested import map_tensors
from covey.utils.checks import check_amount, check_count
from covey.utils.text import describe, printable

GivenOverrides = Mapping[str, Any] | Sequence[Mapping[str, Any]]  # For all groups, or for each.
Overrides = list[dict[str, Any]]

_OF_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"}


def base_rate(group: Mapping[str, Any]) -> Any:
    """The rate that a scheduler scales."""
    return group.get("max_lr", group.get("initial_lr", group.get("lr")))


def arguments_of(groups: Sequence[Mapping[str, Any]]) -> Overrides:
    """The numbers with which groups were made, if they have taken no step."""
    rates = [float(f"{rate.item():.7g}") if torch.is_tensor(rate) else rate for rate in map(base_rate, groups)]
    rated = [{**group, "lr": rate} for group, rate in zip(groups, rates, strict=True)]
    return [
        {key: value for key, value in group.items() if _is_numeric(value) and key not in _OF_SCHEDULERS}
        for group in rated
    ]


def like(present: Any, value: Any) -> Any:
    """A compiled or captured optimizer holds its rate in a tensor, and needs it to stay one."""
    return torch.full_like(present, float(value)) if torch.is_tensor(present) else value


def merged(older: Overrides, newer: Overrides) -> Overrides:
    return [(old or {}) | (new or {}) for old, new in itertools.zip_longest(older, newer)]


def check_overrides(given: GivenOverrides, groups: Sequence[Mapping[str, Any]]) -> Overrides:
    if isinstance(given, Mapping):
        given = [
            {name: value for name, value in given.items() if name in group or not any(name in g for g in groups)}
            for group in groups
        ]
    if not (isinstance(given, Sequence) and all(isinstance(each, Mapping) for each in given)):
        raise TypeError(f"hyperparameters must be a dict such as {{'lr': 1e-4}}, or a list of them, not {given!r}")
    if len(given) != len(groups):
        raise ChangeError(f"hyperparameters has {len(given)} entries, for {len(groups)} parameter groups")
    return [
        {name: check_value(name, value, group) for name, value in new.items()}
        for group, new in zip(groups, given, strict=True)
    ]


def check_value(name: str, value: Any, group: Mapping[str, Any], *, is_new_group: bool = False) -> Any:
    """Return it as Python's own numbers, which can travel."""
    if name not in group or name in _OF_SCHEDULERS:
        known = ", ".join(key for key in group if key not in _OF_SCHEDULERS)
        raise ChangeError(f"the optimizer has no hyperparameter {printable(name, 80)!r}, only {known}")
    present = group[name]
    lengths = [len(each) if isinstance(each, tuple | list) else None for each in (value, present)]
    is_alike = lengths[0] == lengths[1] and all(isinstance(value, t) == isinstance(present, t) for t in (bool, str))
    if not is_alike and present is not None:
        raise ChangeError(f"{name} must be like its present value, {present!r}, not {printable(repr(value), 80)}")

    def plain(number: Any) -> object:
        if isinstance(number, bool | str) and lengths[0] is None:
            return number
        amount = check_amount(name, number, allow_zero=name != "lr" or is_new_group)
        if name in ("betas", "momentum") and amount >= 1:
            raise ValueError(f"{name} must be below 1, not {value!r}")
        return check_count(name, number, 0) if isinstance(number, Integral) else amount

    try:
        return tuple(map(plain, value)) if isinstance(value, tuple | list) else plain(value)
    except ValueError as error:
        raise ChangeError(printable(str(error), 300)) from None


def try_overrides(optimizer: torch.optim.Optimizer, changes: Overrides) -> None:
    """Let each optimizer's class judge the new values, on a parameter of its own."""
    for member in members_of(optimizer):
        for place in places_of(member, optimizer):
            if changes[place]:
                try_values(member, optimizer.param_groups[place], changes[place])


def try_values(
    member: torch.optim.Optimizer, old: Mapping[str, Any], new: Mapping[str, Any], dims: Collection[int] = (2,)
) -> None:
    """For parameters of these many dimensions. Its class judges them, and then a twin takes a step with the old values
    and one with the new, since it may lack a statistic that only the new ones need.
    """
    kind = type(member)
    known = inspect.signature(kind).parameters.keys() - LOCAL_OPTIONS

    def construct(weight: torch.Tensor, values: Mapping[str, Any]) -> None:
        kind([weight], **{name: value for name, value in {**old, **values}.items() if name in known})

    def step(weight: torch.Tensor, values: Mapping[str, Any]) -> None:
        twin, group = twin_of(member), {key: value for key, value in old.items() if key != "params"}
        group = map_tensors(lambda tensor: tensor.to("cpu", copy=True), group)
        group |= {key: False for key in ("fused", "capturable") if key in group}
        group |= {"params": [weight]} | ({"train_mode": True} if "train_mode" in group else {})
        twin.param_groups = [group]
        for own in ({}, values):
            weight.grad = torch.ones_like(weight)
            weight.grad = weight.grad.to_sparse() if isinstance(member, torch.optim.SparseAdam) else weight.grad
            group.update({name: like(group.get(name), value) for name, value in own.items()})
            twin.step()

    for trial in (construct, step):
        try:
            trial(_weight(2), {})
        except Exception:  # It needs more than its groups show, so it cannot be asked in this way.
            continue
        try:
            for dim in dims:
                trial(_weight(dim), new)
        except Exception as error:
            values = ", ".join(f"{name}={value!r}" for name, value in new.items()) or "these parameters"
            message = f"{kind.__name__} cannot go on with {values}: {describe(error)}"
            raise ChangeError(printable(message, 400)) from None


def _weight(dim: int) -> torch.Tensor:
    return torch.nn.Parameter(torch.ones([2] * dim, device="cpu"))


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple) else isinstance(value, int | float)
