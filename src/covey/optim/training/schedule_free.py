"""Schedule-free optimizers (Defazio et al., 2024), which train on one set of weights and evaluate on another.

Their `eval()` and `train()` turn one set into the other in place, with the help of a third, `z`, in their state.
A run's weights are always the training ones.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from covey.optim.training.chain import members_of
from covey.optim.training.inner_optimizer import twin_of
from covey.tensors.transfer import copy_all

OFFSET = "offset of z/"  # Begins their names within the shared state.

Tensors = Mapping[str, torch.Tensor]


def members_in(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [member for member in members_of(optimizer) if "train_mode" in member.defaults and hasattr(member, "eval")]


def train(optimizer: torch.optim.Optimizer) -> None:
    for member in members_in(optimizer):
        member.train()


def evaluating(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [member for member in members_in(optimizer) if not member.param_groups[0]["train_mode"]]


@contextlib.contextmanager
def training(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """For the block, undo any `eval()` that the program has called on the optimizer itself."""
    members = evaluating(optimizer)
    try:
        for member in members:
            member.train()
        yield
    finally:
        for member in members:
            member.eval()


@torch.no_grad()
def evaluation_weights(
    optimizer: torch.optim.Optimizer, trained: Tensors, weights: Tensors, offsets: Tensors | None = None
) -> Tensors:
    """What `eval()` would make of `weights`, if they stood in place of the `trained` ones. It changes neither.

    With `offsets`, each `z` is taken to lie that far from its weight.
    """
    result = dict(weights)
    for name, member, group, own in _entries(optimizer, trained):
        twin, values = twin_of(member), weights[name].detach().to("cpu", copy=True)
        twin.param_groups = [group | {"params": [values], "train_mode": True}]
        twin.state = {values: own | ({"z": values + offsets[name]} if offsets else {})}
        twin.eval()
        result[name] = values
    return result


def iterates(optimizer: torch.optim.Optimizer, trained: Tensors) -> dict[str, torch.Tensor]:
    """Each `z`, by its weight's name."""
    return {name: own["z"] for name, _, _, own in _entries(optimizer, trained)}


def _entries(optimizer: torch.optim.Optimizer, trained: Tensors) -> Iterator[tuple[str, Any, dict[str, Any], Any]]:
    names = {id(weight): name for name, weight in trained.items()}
    for member in members_in(optimizer):
        for group in member.param_groups:
            for weight in group["params"]:
                if "z" in (own := member.state.get(weight, {})):
                    yield names[id(weight)], member, group, own


class SharedIterates:
    """With local steps, the rounds average `z` too. Otherwise each peer's would wander off, and pull its weights along.

    `offsets` say how far the mean `z` lies from the shared weights. The shared state holds them as `tensors`.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, trained: Tensors, shared: Tensors) -> None:
        groups = [group for member in members_in(optimizer) for group in member.param_groups]
        own = {id(weight) for group in groups for weight in group["params"]}
        self._optimizer, self._trained, self._shared = optimizer, trained, shared
        self.offsets = {name: torch.zeros_like(shared[name]) for name, weight in trained.items() if id(weight) in own}
        self.exchanged = {name: torch.zeros_like(offset) for name, offset in self.offsets.items()}
        self.tensors = {OFFSET + name: offset for name, offset in self.offsets.items()}

    def begin(self) -> None:
        """In a run whose peers have stepped alike until now."""
        self.read()
        copy_all(self.offsets.values(), self.exchanged.values())

    def read(self) -> None:
        """What travels is the distance from the shared weights, which suits a lossy codec."""
        own = iterates(self._optimizer, self._trained)
        copy_all(self.exchanged.values(), [own.get(name, self._trained[name]) for name in self.exchanged])
        for name, values in self.exchanged.items():
            values.sub_(self._shared[name])

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Around the update of the shared weights that follows the round."""
        for name, offset in self.offsets.items():
            torch.add(self.exchanged[name], self._shared[name], out=offset)
        yield
        for name, offset in self.offsets.items():
            offset.sub_(self._shared[name])
        self.restore()

    def restore(self) -> None:
        for name, own in iterates(self._optimizer, self._trained).items():
            copy_all([own], [self._shared[name] + self.offsets[name]])
