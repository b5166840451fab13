"""The demo's own failure."""

from covey.errors import CoveyError


class DemoError(CoveyError):
    """The demo cannot start, or cannot go on."""
