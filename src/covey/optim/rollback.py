"""A request to restore a checkpoint as a new generation, and the checks of its new hyperparameters."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from covey.optim.schedule import Overrides
from covey.utils.checks import check_amount


class Rollback(NamedTuple):
    hyperparameters: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
    after_generation: int = 0  # The highest that the swarm knows of.

    def changes_for(self, groups: Sequence[Mapping[str, Any]]) -> Overrides:
        given = self.hyperparameters or {}
        changes = [given] * len(groups) if isinstance(given, Mapping) else given
        if not (isinstance(changes, Sequence) and all(isinstance(each, Mapping) for each in changes)):
            raise TypeError(f"hyperparameters must be a dict such as {{'lr': 1e-4}}, or a list of them, not {given!r}")
        if len(changes) != len(groups):
            raise ValueError(f"hyperparameters has {len(changes)} entries, for {len(groups)} parameter groups")
        return [
            {name: _checked(name, value, group) for name, value in new.items()}
            for group, new in zip(groups, changes, strict=True)
        ]


def _checked(name: str, value: object, group: Mapping[str, Any]) -> Any:
    """As Python's own numbers, which can travel. A mistake would reach every peer, and fail in its next step."""
    if name not in group:
        raise ValueError(f"the optimizer has no hyperparameter {name!r}, only {', '.join(group)}")
    given, present = (len(each) if isinstance(each, tuple | list) else None for each in (value, group[name]))
    if given != present and group[name] is not None:
        raise ValueError(f"{name} must be like its present value, {group[name]!r}, not {value!r}")

    def plain(number: object) -> object:
        amount = number if isinstance(number, bool) else check_amount(name, number, allow_zero=name != "lr")
        if name == "betas" and amount >= 1:
            raise ValueError(f"betas must be below 1, not {value!r}")
        return int(number) if isinstance(number, Integral) and not isinstance(number, bool) else amount

    return tuple(map(plain, value)) if isinstance(value, tuple | list) else plain(value)
