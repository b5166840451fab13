"""What the launcher says about this process. Without one, it is the only rank."""

import torch
import torch.distributed as dist

from covey.tensors.devices import default_device
from covey.utils.environment import get_node_rank, number, text

__all__ = ["get_local_rank", "get_local_size", "get_node_rank", "get_rank", "get_world_size", "set_local_device"]


def get_rank() -> int:
    """Return this process's rank in torch's default group, or else `RANK`, or 0."""
    return dist.get_rank() if dist.is_initialized() else number("RANK", 0)


def get_world_size() -> int:
    """Return the size of torch's default group, or else `WORLD_SIZE`, or 1."""
    return dist.get_world_size() if dist.is_initialized() else number("WORLD_SIZE", 1, minimum=1)


def get_local_rank() -> int:
    """Return this process's rank on its node: `LOCAL_RANK`, or 0."""
    return number("LOCAL_RANK", 0)


def get_local_size() -> int:
    """Return the number of ranks on this node: `LOCAL_WORLD_SIZE`, or 1."""
    return number("LOCAL_WORLD_SIZE", 1, minimum=1)


def set_local_device() -> torch.device:
    """Make the accelerator of this local rank the current one, and return it. Without any, return the CPU."""
    if (device := default_device()).type == "cpu":
        return device
    torch.accelerator.set_device_index(index := get_local_rank() % torch.accelerator.device_count())
    return torch.device(device.type, index)


def node_of_this_rank(local_size: int | None = None) -> int:
    """A number that the ranks of one node share. If no launcher gave one, equal nodes are filled in turn."""
    if local_size is None and (text("GROUP_RANK") or text("NODE_RANK")):
        return get_node_rank()
    return get_rank() // (local_size or get_local_size())
