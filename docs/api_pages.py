"""A Sphinx directive, `.. api:: PACKAGE`, that documents every name in the package's `__all__`."""

import importlib
import inspect

from sphinx.pycode import ModuleAnalyzer
from sphinx.util.docutils import SphinxDirective


def documented_attributes(cls):
    """Only the source shows those that are set on `self`."""
    docstrings = ModuleAnalyzer.for_module(cls.__module__).find_attr_docs()
    return [name for owner, name in docstrings if owner == cls.__qualname__]


def members_of(cls):
    """Public members and fields, also inherited ones. Bases from torch or Lightning have manuals of their own."""
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "covey"]
    names = [
        name for base in ours for name in (*inspect.get_annotations(base), *documented_attributes(base), *vars(base))
    ]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def entry(name, value):
    if inspect.isclass(value):
        kind = "exception" if issubclass(value, BaseException) else "class"
        lines = [f".. auto{kind}:: {name}"]
        if kind == "exception":
            lines.append("   :show-inheritance:")
        if members := members_of(value):
            lines += [f"   :members: {', '.join(members)}", "   :undoc-members:"]
        return "\n".join(lines)
    if inspect.ismodule(value):
        return ""  # Its names are in the package too.
    return f".. autofunction:: {name}" if callable(value) else f".. autodata:: {name}\n   :no-value:"


class Api(SphinxDirective):
    required_arguments = 1

    def run(self):
        package = importlib.import_module(self.arguments[0])
        entries = [entry(name, getattr(package, name)) for name in sorted(package.__all__, key=str.casefold)]
        return self.parse_text_to_nodes("\n\n".join([f".. automodule:: {package.__name__}", *entries]))


def setup(app):
    app.add_directive("api", Api)
