"""The classes of experts that a server can make by name. Their weights have Hivemind's names, and do the same."""

import functools
import importlib.util
import sys
import time
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=Callable[[int], nn.Module])
SampleInput = Callable[[int, int], Any]

_HEADS = 16
_SEQUENCE_LENGTH = 128
_DELAY_SECONDS = 0.5


class ExpertClass(NamedTuple):
    make: Callable[[int], nn.Module]
    sample_input: SampleInput


_classes: dict[str, ExpertClass] = {}


def register_expert_class(name: str, sample_input: SampleInput) -> Callable[[M], M]:
    """Decorates a class that is made from `hidden_dim`. `sample_input(batch_size, hidden_dim)` gives its arguments."""

    def register(make: M) -> M:
        if name in _classes:
            raise RuntimeError(f"an expert class named {name!r} is already registered")
        _classes[name] = ExpertClass(make, sample_input)
        return make

    return register


def expert_class_names() -> list[str]:
    return list(_classes)


def find_expert_class(name: str) -> ExpertClass:
    if name not in _classes:
        raise ValueError(f"there is no expert class {name!r}; choose from {', '.join(_classes)}, or register your own")
    return _classes[name]


@functools.cache
def run_custom_module(path: Path) -> None:
    """Once, since it registers classes."""
    if not path.is_file():
        raise FileNotFoundError(f"custom_module_path names no file: {path}")
    loader = SourceFileLoader(f"covey_experts_{len(sys.modules)}", str(path))
    module = sys.modules[loader.name] = importlib.util.module_from_spec(
        ModuleSpec(loader.name, loader, origin=str(path))
    )
    module.__file__ = str(path)
    loader.exec_module(module)


def _gelu(x: torch.Tensor) -> torch.Tensor:
    return nn.functional.gelu(x, approximate="tanh")


def _rows(batch_size: int, hidden_dim: int) -> torch.Tensor:
    return torch.empty(batch_size, hidden_dim)


@register_expert_class("ffn", _rows)
class FeedForward(nn.Module):
    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.ffn, self.ffn_output = nn.Linear(hidden_dim, 4 * hidden_dim), nn.Linear(4 * hidden_dim, hidden_dim)
        self.layer_norm = nn.LayerNorm(hidden_dim, eps=1e-12)

    def forward(self, x: torch.Tensor) -> Any:
        return self.layer_norm(x + self.ffn_output(_gelu(self.ffn(x))))


def _sequences(batch_size: int, hidden_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty(batch_size, _SEQUENCE_LENGTH, hidden_dim), torch.empty(batch_size, _SEQUENCE_LENGTH).bool()


@register_expert_class("transformer", _sequences)
class Transformer(nn.TransformerEncoderLayer):
    """It has no dropout, so that requests can share a batch."""

    def __init__(self, hidden_dim: int) -> None:
        if hidden_dim % _HEADS:
            raise ValueError(f"a transformer expert has {_HEADS} heads, so hidden_dim must be a multiple of that")
        super().__init__(hidden_dim, _HEADS, 4 * hidden_dim, 0.0, _gelu, batch_first=True)

    def forward(self, x: torch.Tensor, is_padding: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(x, src_key_padding_mask=is_padding)


@register_expert_class("det_dropout", lambda *sizes: (_rows(*sizes), torch.empty(sizes, dtype=torch.long)))
class MaskedDropout(nn.Module):
    """The caller draws the mask of whole numbers, at a rate of 0.2, so that both passes use the same one."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.linear_in, self.linear_out = nn.Linear(hidden_dim, 2 * hidden_dim), nn.Linear(2 * hidden_dim, hidden_dim)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> Any:
        return self.linear_out(self.linear_in(x * mask / 0.8).relu())


@register_expert_class("nop", _rows)
class Nothing(nn.Module):
    def __init__(self, hidden_dim: int) -> None:
        super().__init__()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x


@register_expert_class("nop_delay", _rows)
class Delay(Nothing):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(_DELAY_SECONDS)
        return x
