"""Reading environment variables."""

import os

_SWITCHES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def number(name: str, default: int, minimum: int = 0) -> int:
    value = text(name)
    if value and not (value.isdecimal() and int(value) >= minimum):
        raise ValueError(f"the variable {name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value) if value else default


def switch(name: str) -> bool:
    value = text(name).lower() or "0"
    if value not in _SWITCHES:
        raise ValueError(f"the variable {name} must be one of {', '.join(_SWITCHES)}, not {value!r}")
    return _SWITCHES[value]


def get_node_rank() -> int:
    """Return the number of this process's node: `GROUP_RANK`, or else `NODE_RANK`, or 0."""
    return number("GROUP_RANK" if text("GROUP_RANK") else "NODE_RANK", 0)
