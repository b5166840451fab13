"""A sharded model, as the leader's peer sees it: with whole parameters on the CPU."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn


class StandIn(nn.Module):
    """It offers what a `TrainingState` reads. Buffers and modules are the model's own. `wholes` go by `id`."""

    def __init__(self, model: nn.Module, wholes: Mapping[int, nn.Parameter]) -> None:
        super().__init__()
        self._wholes = {name: wholes[id(parameter)] for name, parameter in model.named_parameters()}
        self._model = model
        self.config, self.peft_config = getattr(model, "config", None), getattr(model, "peft_config", None)

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self._wholes.items())

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return self._model.named_buffers(*args, **kwargs)

    def get_buffer(self, target: str) -> torch.Tensor:
        return self._model.get_buffer(target)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)
