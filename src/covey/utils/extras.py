"""Packages that only some features need."""

import importlib
from types import ModuleType

from covey.errors import MissingExtraError


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(f"{extra} needs {module}. In covey's folder, run: pip install '.[{extra}]'") from error
