"""Options that mean nothing to covey, or that it cannot honour."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger(__name__)


@functools.cache
def notice(text: str) -> None:
    """Once in a process."""
    logger.warning("%s", text)


def without(options: Mapping[str, Any], needless: Mapping[str, str]) -> dict[str, Any]:
    """Drop the options that `needless` lists under a reason, with a notice for each that is set."""
    reasons = {name: reason for reason, names in needless.items() for name in names.split()}
    for name in options:
        if name in reasons and options[name] is not None:
            notice(f"{name} has no effect in covey: {reasons[name]}")
    return {name: value for name, value in options.items() if name not in reasons}


def renamed(options: Mapping[str, Any], **new_names: str) -> dict[str, Any]:
    for old, new in new_names.items():
        if old in options and new in options:
            raise TypeError(f"{old} is the old name of {new}; pass only one of them")
    return {new_names.get(name, name): value for name, value in options.items()}
