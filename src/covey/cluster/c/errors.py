"""What only the C interface raises."""

from covey.errors import CoveyError


class BuildError(CoveyError):
    """This machine cannot build the C library."""


class HandleError(CoveyError):
    """A handle is null, destroyed, or of another kind."""


class InUseError(CoveyError):
    """Another object, another thread or an exchange still needs an object."""
