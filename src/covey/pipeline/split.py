"""How a model is divided."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from covey.averaging.membership.terms import Terms
from covey.errors import LimitError
from covey.run.progress import MAX_STAGES

Factory = Callable[[], torch.nn.Module]
Tie = Mapping[int, str]


@dataclasses.dataclass(frozen=True)
class Split:
    """A model's stages, with what else a `Pipeline` must know about them. Pass it as `stages`."""

    factories: Sequence[Factory]
    """Each builds one stage, which is called with the output of the one before."""
    tied: Sequence[Tie] = ()
    """Parameters that several stages share, each as a dict from those stages' numbers to its names in them."""
    description: str = ""
    """Peers compare it, so put in whatever decides where the model is cut."""
    keeps_names: bool = False
    """The stages' tensors have their names in the whole model. Otherwise an export puts the stage's number first."""

    def __post_init__(self) -> None:
        factories = tuple(self.factories) if isinstance(self.factories, Sequence) else ()
        if not factories or not all(callable(each) and not isinstance(each, torch.nn.Module) for each in factories):
            raise TypeError(
                "stages must be a list of functions that each build a module, as in [lambda: Front(), Back]"
            )
        if len(factories) > MAX_STAGES:
            raise LimitError(f"a pipeline has at most {MAX_STAGES} stages, not {len(factories)}")
        object.__setattr__(self, "factories", factories)
        object.__setattr__(self, "tied", tuple(map(self._checked_tie, self.tied)))

    def __len__(self) -> int:
        return len(self.factories)

    def index_of(self, stage: object) -> int:
        """A negative one counts from the end."""
        if type(stage) is not int or not -len(self) <= stage < len(self):
            raise ValueError(f"there is no stage {stage!r}: the {len(self)} stages are numbered 0 to {len(self) - 1}")
        return stage % len(self)

    def terms(self) -> Terms:
        return [("the number of stages", str(len(self))), ("the split", self.description), ("tied", repr(self.tied))]

    def _checked_tie(self, tie: Any) -> dict[int, str]:
        is_named = isinstance(tie, Mapping) and all(isinstance(name, str) for name in tie.values())
        if not is_named or len(names := {self.index_of(stage): name for stage, name in tie.items()}) < 2:
            raise ValueError(f"an entry of tied must name a parameter in each of two or more stages, unlike {tie!r}")
        return dict(sorted(names.items()))
