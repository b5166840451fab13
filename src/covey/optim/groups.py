"""The groups of an optimizer that steps on copies of the parameters, as the training loop should see them."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, cast

import torch

from covey.optim.training_state import TrainingState


def model_groups(state: TrainingState, parameters: Mapping[str, torch.Tensor]) -> list[dict[str, Any]]:
    """`zero_grad` and loss scalers look for gradients in the groups, so those must list the model's `parameters`."""
    groups = state.optimizer.param_groups
    originals = {id(copy): parameters[name] for name, copy in state.trained.items() if copy is not parameters[name]}
    if not originals:
        return groups
    views = [_GroupView(group, [originals.get(id(copy), copy) for copy in group["params"]]) for group in groups]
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
