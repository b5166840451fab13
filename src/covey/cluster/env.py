"""What the launcher says about this process. Without one, it is the only rank."""

import os

import torch.distributed as dist

__all__ = ["get_local_rank", "get_local_size", "get_node_rank", "get_rank", "get_world_size"]

_SWITCHES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else number("RANK", 0)


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else number("WORLD_SIZE", 1, minimum=1)


def get_local_rank() -> int:
    return number("LOCAL_RANK", 0)


def get_local_size() -> int:
    return number("LOCAL_WORLD_SIZE", 1, minimum=1)


def get_node_rank() -> int:
    """An elastic launcher numbers the nodes anew at each restart, so its `GROUP_RANK` comes first."""
    return number("GROUP_RANK" if text("GROUP_RANK") else "NODE_RANK", 0)


def node_of_this_rank(local_size: int | None = None) -> int:
    """A number that the ranks of one node share. If no launcher gave one, equal nodes are filled in turn."""
    if local_size is None and (text("GROUP_RANK") or text("NODE_RANK")):
        return get_node_rank()
    return get_rank() // (local_size or get_local_size())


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
