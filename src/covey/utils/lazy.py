"""Package attributes that import their module on first use."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def lazy_exports(package: str, exports: dict[str, list[str]]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Build a package's `__getattr__` and `__dir__` from a table of submodules and their names."""
    homes = {name: module for module, names in exports.items() for name in names}

    def find(name: str) -> Any:
        if name in exports:
            return importlib.import_module(f"{package}.{name}")
        if name in homes:
            return getattr(find(homes[name]), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find, lambda: sorted({*vars(sys.modules[package]), *exports, *homes})
