"""The registered classes of experts, as Hivemind's two tables."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from covey.moe.server.layers import expert_class_names, find_expert_class, run_custom_module


class _Column(Mapping[str, Any]):
    def __init__(self, field: str) -> None:
        self._field = field

    def __getitem__(self, name: str) -> Any:
        if name not in expert_class_names():
            raise KeyError(name)
        return getattr(find_expert_class(name), self._field)

    def __iter__(self) -> Iterator[str]:
        return iter(expert_class_names())

    def __len__(self) -> int:
        return len(expert_class_names())


name_to_block, name_to_input = _Column("make"), _Column("sample_input")


def add_custom_models_from_file(path: str | os.PathLike[str]) -> None:
    run_custom_module(Path(path).expanduser().resolve())
