"""Whether the installed release of a framework still has the private members that covey relies on."""

import contextlib
import dataclasses
import inspect
import logging
import operator
import pkgutil
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from packaging.version import Version

from covey.errors import MissingExtraError

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Method:
    """`path` is `module:Class.name`. `parameters` follow `self`, in their order.

    With `by_keyword`, the framework passes them by name, and covey ignores any others. With `is_overridden`, covey
    relies on the class to call the method.
    """

    path: str
    parameters: tuple[str, ...] = ()
    by_keyword: bool = False
    is_overridden: bool = False

    def faults(self, *, is_tested: bool) -> Iterator[str]:
        owner, _, name = self.path.rpartition(".")
        label = self.path.partition(":")[2]
        try:
            found = list(inspect.signature(pkgutil.resolve_name(self.path)).parameters.values())
        except (ImportError, AttributeError, TypeError):
            yield f"it has no method {label}"
            return
        is_wrapper = any(p.kind == p.VAR_POSITIONAL for p in found[:2])  # Another package's, which shows no names.
        if not (is_wrapper or self._fits(found := found[1:])):
            yield f"{label} takes ({', '.join(p.name for p in found)}), and covey needs ({', '.join(self.parameters)})"
        # A wrapper round the caller would hide the call, so a tested release is spared this.
        elif self.is_overridden and not is_tested and name not in _names_used_by(pkgutil.resolve_name(owner)):
            yield f"it no longer calls {label}"

    def _fits(self, found: list[inspect.Parameter]) -> bool:
        names, count = tuple(parameter.name for parameter in found), len(self.parameters)
        if self.by_keyword:
            return set(self.parameters) <= set(names)
        required = [
            p for p in found[count:] if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        return names[:count] == self.parameters and not required


@dataclasses.dataclass(frozen=True)
class Releases:
    """The releases of `package` that covey's class `user` was tested with. Later ones are judged by their members."""

    package: ModuleType
    user: str
    oldest: str
    newest: str

    def check(self, methods: Iterable[Method]) -> None:
        installed, oldest, newest = map(_series, (self.package.__version__, self.oldest, self.newest))
        if installed < oldest:
            self.refuse_for(["it is too old"])
        if installed[0] > newest[0]:
            self.refuse_for(["it is a new major release"])
        self.refuse_for(fault for method in methods for fault in method.faults(is_tested=installed <= newest))
        if installed > newest:
            logger.info("%s was tested up to %s %s", self.user, self.package.__name__, self.newest)

    def check_attributes(self, owner: object, *paths: str) -> None:
        self.refuse_for(f"it has no {type(owner).__name__}.{path}" for path in paths if not _has(owner, path))

    def refuse_for(self, faults: Iterable[str]) -> None:
        """Raise if there are any."""
        if text := "; ".join(faults):
            raise self.refusal(text)

    def refusal(self, fault: str) -> MissingExtraError:
        name = self.package.__name__
        return MissingExtraError(
            f"{self.user} cannot work with {name} {self.package.__version__}: {fault}. "
            f"It was tested with {self.oldest} to {self.newest}. "
            f'Run: pip install "{name}=={self.newest}.*"'
        )


def _series(version: str) -> tuple[int, int]:
    parsed = Version(version)
    return parsed.major, parsed.minor


def _has(owner: object, path: str) -> bool:
    with contextlib.suppress(AttributeError):
        operator.attrgetter(path)(owner)
        return True
    return False


def _names_used_by(kind: type) -> set[str]:
    members = (inspect.unwrap(member) for _, member in inspect.getmembers(kind, inspect.isfunction))
    codes: list[Any] = [member.__code__ for member in members if inspect.isfunction(member)]
    for code in codes:  # Nested functions join the list.
        codes += filter(inspect.iscode, code.co_consts)
    return {name for code in codes for name in code.co_names}
