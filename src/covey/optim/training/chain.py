"""Several optimizers, each with parameters of its own, as one."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch


def members_of(optimizer: torch.optim.Optimizer) -> Sequence[torch.optim.Optimizer]:
    return optimizer.optimizers if isinstance(optimizer, OptimizerChain) else [optimizer]


def note_groups(optimizer: torch.optim.Optimizer) -> None:
    """Call when a member has gained or lost its last group."""
    if isinstance(optimizer, OptimizerChain):
        optimizer.note_groups()


def places_of(member: torch.optim.Optimizer, optimizer: torch.optim.Optimizer) -> list[int]:
    """Where a member's groups stand among all of them."""
    places = {id(group): place for place, group in enumerate(optimizer.param_groups)}
    return [places[id(group)] for group in member.param_groups]


class OptimizerChain(torch.optim.Optimizer):
    """It steps its `optimizers` in turn. Its groups and its state are theirs, not copies."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.optimizers = tuple(optimizers)
        self._places: list[tuple[torch.optim.Optimizer, int]] = []
        self.__setstate__({"defaults": {}})  # Sets up the hooks, without `__init__`'s own groups and state.
        owners: dict[int, int] = {}
        for number, member in enumerate(self.optimizers):
            for parameter in _parameters_of(member):
                if (first := owners.setdefault(id(parameter), number)) != number:
                    raise ValueError(
                        f"optimizers {first} and {number} share a parameter of shape {list(parameter.shape)}, which "
                        "would be stepped twice; give each parameter to one of them"
                    )
        self.note_groups()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [member.param_groups[index] for member, index in self._places]

    @property
    def state(self) -> MutableMapping[torch.Tensor, Any]:  # type: ignore[override]
        return _JointState(self.optimizers)

    def note_groups(self) -> None:
        """New ones come last, so that no other changes its place."""
        present = [(member, index) for member in self.optimizers for index in range(len(member.param_groups))]
        self._places = [place for place in dict.fromkeys(self._places + present) if place in present]

    def step(self) -> None:  # type: ignore[override]
        for member in self.optimizers:
            member.step()

    def state_dict(self) -> dict[str, Any]:
        state: dict[int | str, Any] = {}
        groups = {}
        for number, member, indices in self._numbered():
            own = member.state_dict()
            state |= {indices.get(key, f"{number}/{key}"): value for key, value in own["state"].items()}
            for place, group in zip(places_of(member, self), own["param_groups"], strict=True):
                groups[place] = group | {"params": [indices[index] for index in group["params"]]}
        return {"state": state, "param_groups": [groups[place] for place in sorted(groups)]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(groups := state_dict["param_groups"]) != len(self._places):
            raise ValueError(f"the state has {len(groups)} parameter groups, and the optimizers {len(self._places)}")
        for number, member in enumerate(self.optimizers):
            own = [groups[place] for place in places_of(member, self)]
            keys = {index: index for group in own for index in group["params"]}
            keys |= {key: key.partition("/")[2] for key in state_dict["state"] if str(key).startswith(f"{number}/")}
            state = {keys[key]: value for key, value in state_dict["state"].items() if key in keys}
            member.load_state_dict({"state": state, "param_groups": own})

    def __repr__(self) -> str:
        return repr(list(self.optimizers))

    def _numbered(self) -> Iterator[tuple[int, torch.optim.Optimizer, dict[int, int]]]:
        """Each member, with the index among all parameters that each of its own has."""
        indices = {id(parameter): index for index, parameter in enumerate(_parameters_of(self))}
        for number, member in enumerate(self.optimizers):
            yield number, member, {own: indices[id(weight)] for own, weight in enumerate(_parameters_of(member))}


class _JointState(MutableMapping[torch.Tensor, Any]):
    """Like an optimizer's own, it makes a parameter's entry when that is first indexed."""

    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        self._members = members

    def __contains__(self, key: object) -> bool:
        return any(key in member.state for member in self._members)

    def get(self, key: torch.Tensor, default: Any = None) -> Any:
        return next((member.state[key] for member in self._members if key in member.state), default)

    def __getitem__(self, key: torch.Tensor) -> Any:
        return self._owner(key).state[key]

    def __setitem__(self, key: torch.Tensor, value: Any) -> None:
        self._owner(key).state[key] = value

    def __delitem__(self, key: torch.Tensor) -> None:
        del self._owner(key).state[key]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter([key for member in self._members for key in list(member.state)])

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)

    def clear(self) -> None:
        for member in self._members:
            member.state.clear()

    def _owner(self, key: torch.Tensor) -> torch.optim.Optimizer:
        for member in self._members:
            if key in member.state:
                return member
        for member in self._members:
            if any(key is parameter for parameter in _parameters_of(member)):
                return member
        raise KeyError(key)


def _parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
