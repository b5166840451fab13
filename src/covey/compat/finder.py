"""Answers `import hivemind` and `import bagua` from tables of covey's names."""

import importlib
import sys
import types
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any

from covey.compat import bagua, hivemind
from covey.compat.hivemind.replacements import advice_for
from covey.errors import CoveyError

_LIBRARIES = {"hivemind": hivemind, "bagua": bagua}

# For each import path: the modules that hold its names, and those names. `Theirs=ours` renames one.
_PATHS: Mapping[str, Mapping[str, str]] = hivemind.PATHS | bagua.PATHS
_PARENTS = {path.rsplit(".", depth)[0] for path in _PATHS for depth in range(1, path.count(".") + 1)}


def install() -> None:
    """Make `import hivemind` and `import bagua` give covey, and add Bagua's methods to torch. Safe to repeat."""
    for name in _LIBRARIES:
        if name in sys.modules and getattr(sys.modules[name], "__loader__", None) is not _finder:
            raise CoveyError(f"the real {name} is already imported; call covey.compat.install() before importing it")
    if _finder not in sys.meta_path:
        for library in _LIBRARIES.values():
            library.prepare()
        sys.meta_path.insert(0, _finder)


def resolve(home: str, name: str) -> Any:
    return getattr(importlib.import_module(home), name)


def _is_command(path: str) -> bool:
    return any(word.startswith("main=") for words in _PATHS.get(path, {}).values() for word in words.split())


def _absence_of(path: str) -> str:
    advice = advice_for(path) if path.startswith("hivemind.") else "See covey's docs/how-to/migrating-bagua.md."
    return f"covey has no counterpart of {path}. {advice}"


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, path: str, _: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if path in _PATHS or path in _PARENTS:
            # `from module import Name` drops an AttributeError's text, but asks a package's finder for a submodule.
            return ModuleSpec(path, self, origin=path, is_package=not _is_command(path))
        if path.partition(".")[0] in _LIBRARIES:
            raise ModuleNotFoundError(_absence_of(path))  # With a `name`, that statement would drop this text too.
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        """Each name loads on first use."""
        path, homes = module.__name__, dict[str, tuple[str, str]]()
        for home, words in _PATHS.get(path, {}).items():
            homes |= {word.partition("=")[0]: (home, word.rpartition("=")[2]) for word in words.split()}

        def find(name: str) -> Any:
            if name in homes:
                return vars(module).setdefault(name, resolve(*homes[name]))
            if f"{path}.{name}" in _PATHS or f"{path}.{name}" in _PARENTS:
                return importlib.import_module(f"{path}.{name}")
            raise AttributeError(_absence_of(f"{path}.{name}"))

        public = [name for name in homes if not name.startswith("_")]
        vars(module).update(__getattr__=find, __dir__=lambda: [*vars(module), *homes], __all__=public)

    def get_code(self, path: str) -> types.CodeType:
        """For `python -m`."""
        return compile(f"if __name__ == '__main__':\n    from {path} import main; main()", path, "exec")


_finder = _Finder()
