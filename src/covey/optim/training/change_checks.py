"""Turns what a user asks for into a change to the run, or refuses it."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import torch

from covey.errors import ChangeError
from covey.optim.config import SETTINGS
from covey.optim.training.chain import members_of
from covey.optim.training.hyperparameters import Overrides, arguments_of, check_value, try_overrides, try_values
from covey.optim.training.inner_optimizer import LOCAL_OPTIONS, listed, show
from covey.optim.training.state import TrainingState
from covey.run.changes import RUN_SETTINGS, Change, Setting, Unfreezing
from covey.utils.checks import check_count
from covey.utils.text import printable


def settings_from(values: Mapping[str, Any]) -> tuple[Setting, ...]:
    """A dict gives a value for each of some groups."""
    by_group = {name: value if isinstance(value, Mapping) else {None: value} for name, value in values.items()}
    return tuple(Setting(name, value, group) for name, own in by_group.items() for group, value in own.items())


def check_change(state: TrainingState, change: Change) -> Change:
    """Return it with its settings alone, as Python's own numbers."""
    if not change.settings:
        raise ChangeError("name at least one setting to change, such as lr")
    groups, in_force = state.hyperparameters(), state.arguments_in_force()
    settings = tuple(_check_setting(state, setting, change.epoch, groups) for setting in change.settings)
    for name, value, _ in (msgspec.structs.astuple(each) for each in settings if each.group is None):
        present = {place: own[name] for place, own in enumerate(in_force) if name in own}
        if len(set(map(show, present.values()))) > 1:  # Such as Muon's rate and AdamW's.
            raise ChangeError(
                f"the parameter groups differ in {name}, which is {present}. Say which are to change, as in "
                f"{name}={{0: {value!r}}}, or on the command line {name}.0={value!r}"
            )
    try_overrides(state.optimizer, overrides_from(settings, groups))
    return Change(settings, epoch=change.epoch, id=change.id)


def _check_setting(state: TrainingState, setting: Setting, at_epoch: int, groups: Overrides) -> Setting:
    name, value, group = msgspec.structs.astuple(setting)
    if name in RUN_SETTINGS and group is None:
        return Setting(name, _check_run_setting(state, name, value, at_epoch))
    if name in SETTINGS:
        raise ChangeError(f"{name} cannot be changed like that; {' and '.join(RUN_SETTINGS)} can, and hyperparameters")
    if group is not None and (type(group) is not int or not 0 <= group < len(groups)):
        raise ChangeError(f"the parameter groups are numbered from 0 to {len(groups) - 1}, so there is no {group!r}")
    having = [own for own in groups if name in own] if group is None else [groups[group]]
    if name in ("momentum", "betas") and any("max_momentum" in own for own in having):
        raise ChangeError(f"{name} cannot change, since the scheduler sets it at every step")
    for own in having or groups:
        value = check_value(name, value, own)
    return Setting(name, value, group)


def _check_run_setting(state: TrainingState, name: str, value: Any, at_epoch: int) -> int | None:
    if name == "target_batch_size" and state.inner_steps:
        raise ChangeError("this run has no target_batch_size, since its epochs end after inner_steps")
    least = max(state.epoch + 1, at_epoch) if name == "max_epochs" else 1
    count = None if value is None and name == "max_epochs" else check_number_of(name, value, least)
    last = state.schedule.last_position if state.schedule and name == "max_epochs" else None
    if last is not None and (count is None or count * (state.inner_steps or 1) > last):
        raise ChangeError(f"the scheduler ends after {last} steps; restart with a longer one, and a larger max_epochs")
    return count


def check_number_of(name: str, value: Any, least: int) -> int:
    """Of epochs or samples."""
    try:
        count = check_count(name, value, least)
    except ValueError as error:
        raise ChangeError(printable(str(error), 200)) from None
    if count >= 1 << 62:
        raise ChangeError(f"{name} must be below 2**62")
    return count


def overrides_from(settings: Iterable[Setting], groups: Overrides) -> Overrides:
    return [
        {each.name: each.value for each in settings if each.name in own and each.group in (None, place)}
        for place, own in enumerate(groups)
    ]


def unfreezing_for(state: TrainingState, group: Any, optimizer: int | None) -> Unfreezing | None:
    """The request that `add_param_group` stands for, or None if all its parameters train already."""
    if not isinstance(group, dict) or "params" not in group:
        raise TypeError(f"param_group must be a dict with 'params', not {group!r}")
    members = members_of(state.optimizer)
    if optimizer is None and len(members) > 1:
        raise ChangeError(f"say which of the {len(members)} optimizers gets the group, as in optimizer=0")
    if (number := check_count("optimizer", optimizer or 0, 0)) >= len(members):
        raise ChangeError(f"the optimizers are numbered from 0 to {len(members) - 1}, so there is no {number}")
    if isinstance(params := listed(group["params"]), set):
        raise TypeError("params must be a list, since a set has another order on each peer")
    given = [params] if isinstance(params, torch.Tensor) else [p[1] if isinstance(p, tuple) else p for p in params]
    places = {id(parameter): place for place, parameter in enumerate(state.first_frozen.values())}
    trained, grouped = set(map(id, state.parameters.values())), set(map(id, state.frozen_in_optimizer.values()))
    added = {id(parameter): parameter for parameter in given if id(parameter) not in trained}
    for key, parameter in added.items():
        if key not in places or not parameter.is_floating_point():
            raise ChangeError(
                "only floating-point parameters that were in model= when the Optimizer was made can be added, since "
                "the other peers must hold the same values. Build all layers at the start, and freeze those that wait"
            )
        if key in grouped:
            raise ChangeError("one of these parameters is in a group already; requires_grad_() is enough to train it")
    member = members[number]
    options = {
        name: check_value(name, value, member.defaults, is_new_group=True)
        for name, value in group.items()
        if name in member.defaults and name not in LOCAL_OPTIONS
    }
    defaults = {name: value for name, value in arguments_of([member.defaults])[0].items() if name not in LOCAL_OPTIONS}
    options = defaults | options  # A program that restarts may have others.
    try_values(member, member.defaults, options, {parameter.dim() for parameter in added.values()})
    labels = {name: value for name, value in group.items() if name not in {*member.defaults, *LOCAL_OPTIONS}}
    try:
        settings = msgspec.convert([list(item) for item in (options | labels).items()], tuple[Setting, ...])
    except msgspec.ValidationError:
        raise ChangeError(f"a group's own entries must be numbers or text, unlike these: {labels!r}") from None
    return Unfreezing(tuple(places[key] for key in added), number, settings) if added else None
