"""How a command ends when it fails."""

import contextlib
import sys
from collections.abc import Iterator

from covey.errors import CoveyError
from covey.utils.text import printable


@contextlib.contextmanager
def exiting_on_error(*others: type[Exception]) -> Iterator[None]:
    """An error of covey's own, or one of `others`, ends the program with one line and status 1."""
    expected: tuple[type[Exception], ...] = (CoveyError, *others)
    try:
        yield
    except expected as error:
        sys.exit(f"error: {printable(str(error))}")
