"""How a command prints, and how it ends when it fails."""

import contextlib
import io
import sys
from collections.abc import Iterator

from covey.errors import CoveyError
from covey.utils.text import printable


def escape_unencodable_output() -> None:
    """Windows writes to a pipe or a file in its code page, which may lack a letter of a run's name or of a path."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def exiting_on_error(*others: type[Exception]) -> Iterator[None]:
    """An error of covey's own, or one of `others`, ends the program with one line and status 1."""
    expected: tuple[type[Exception], ...] = (CoveyError, *others)
    try:
        yield
    except expected as error:
        sys.exit(f"error: {printable(str(error))}")
