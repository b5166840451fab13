"""A C program's tensors, and the buckets that it describes. The engine's own are made when those are registered."""

import sys
import types
from collections.abc import Sequence
from typing import Any

import torch

from covey import cluster
from covey.cluster.c.declarations import ffi
from covey.cluster.c.handles import Resource


class Tensor(Resource):
    def __init__(self, name: str, address: int, count: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(name)
        nbytes = count * dtype.itemsize
        if not count or address + nbytes > sys.maxsize:
            raise ValueError(f"{self} cannot have {count} values")
        if address % dtype.itemsize:
            raise ValueError(f"{self} needs an address that is a multiple of {dtype.itemsize}, not {address:#x}")
        self.values = _bytes_at(address, nbytes, device).view(dtype)


class Bucket(Resource):
    def __init__(self, name: str, tensors: Sequence[Tensor]) -> None:
        super().__init__(name)
        if len({(tensor.values.dtype, tensor.values.device) for tensor in tensors}) != 1:
            raise ValueError(f"{self} needs tensors, all of one dtype and device")
        for tensor in tensors:
            tensor.check_unused()
        self.tensors, self.dtype, self.device = list(tensors), tensors[0].values.dtype, tensors[0].values.device
        self.operations: list[dict[str, Any]] = []
        for tensor in tensors:
            tensor.users.append(self)

    def append_operation(self, *, hierarchical: bool, average: bool, compression: str | None) -> None:
        self.check_unused()
        if (average or compression) and not self.dtype.is_floating_point:
            raise ValueError(f"{self} holds {self.dtype}, which can be summed, but not averaged or compressed")
        self.operations.append({"hierarchical": hierarchical, "average": average, "compression": compression})

    def describe(self) -> str:
        """What all ranks must agree on."""
        tensors = ", ".join(f"{tensor.name}[{len(tensor.values)}]" for tensor in self.tensors)
        return f"{self} ({tensors}; {self.dtype} on {self.device.type}; {self.operations})"

    def for_engine(self, members: Sequence[cluster.BucketTensor], group: cluster.ProcessGroup) -> cluster.Bucket:
        if not self.operations:
            raise ValueError(f"{self} has no operation; append one before registering it")
        bucket = cluster.Bucket(members, self.name)
        for options in self.operations:
            bucket.append_centralized_synchronous_op(**options, group=group)
        return bucket

    def close(self) -> None:
        for tensor in self.tensors:
            tensor.users.remove(self)


def _bytes_at(address: int, nbytes: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.frombuffer(ffi.buffer(ffi.cast("void *", address), nbytes), dtype=torch.uint8)
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    tensor = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=device)
    if tensor.data_ptr() != address:  # torch has copied it.
        raise ValueError(f"the memory at {address:#x} is not on {device}")
    return tensor
