"""The methods that Bagua adds to torch's classes. Each loads its code when it is first called."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_TENSOR_METHODS = """
    is_bagua_tensor ensure_bagua_tensor to_bagua_tensor bagua_getter_closure bagua_setter_closure bagua_backend_tensor
    bagua_ensure_grad bagua_set_storage bagua_mark_communication_ready
    bagua_mark_communication_ready_without_synchronization
"""
_GROUP_METHODS = """
    bagua_patch bagua_get_global_communicator bagua_get_inter_node_communicator bagua_get_intra_node_communicator
"""


def add_methods() -> None:
    _add(torch.Tensor, "tensors", _TENSOR_METHODS)
    _add(torch.nn.Module, "wrapping", "with_bagua")
    if dist.is_available():
        _add(dist.ProcessGroup, "communication", _GROUP_METHODS)
        _add(dist.ProcessGroup, "communication", "bagua_pg", property)


def _add(owner: type, home: str, names: str, kind: Callable[[Any], object] = lambda method: method) -> None:
    for name in names.split():
        setattr(owner, name, kind(_deferred(f"{__package__}.{home}", name)))


def _deferred(home: str, name: str) -> Callable[..., Any]:
    load = functools.cache(lambda: getattr(importlib.import_module(home), name))

    def method(*args: Any, **kwargs: Any) -> Any:
        return load()(*args, **kwargs)

    method.__name__ = method.__qualname__ = name
    return method
