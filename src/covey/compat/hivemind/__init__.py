"""Hivemind's import paths and commands. This module loads without torch."""

PATHS: dict[str, dict[str, str]] = {"hivemind": {"covey": "__version__"}}

COMMANDS: dict[str, tuple[str, str]] = {}


def prepare() -> None:
    """What `install` does beside the imports."""
