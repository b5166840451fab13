"""Tensors that travel together, and the operations that run on them once all are ready."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from covey.cluster.buckets.flat import Flat
from covey.cluster.comm.copies import LeftOutOfCopies
from covey.cluster.comm.groups import ProcessGroup
from covey.cluster.comm.reductions import reduction
from covey.compression import DeviceCodec, MinMax8BitQuantization
from covey.errors import ClusterError
from covey.utils.checks import check_count


class Operation(NamedTuple):
    label: str
    run: Callable[[], Iterator[None]]
    overlaps: bool


class BucketTensor:
    """A named tensor that an algorithm exchanges.

    If it may be replaced, as a gradient is, `getter` finds the present one and `setter` puts another in its place.
    `tensor` then only gives the shape, dtype and device, and None counts as zeros.
    """

    def __init__(
        self,
        name: str,
        tensor: torch.Tensor,
        getter: Callable[[], torch.Tensor | None] | None = None,
        setter: Callable[[torch.Tensor], None] | None = None,
    ) -> None:
        self.name, self.tensor, self.getter, self.setter = name, tensor, getter or (lambda: tensor), setter
        self.bucket: Bucket | None = None

    @classmethod
    def gradient_of(cls, name: str, parameter: torch.Tensor) -> "BucketTensor":
        return cls(name, parameter, lambda: parameter.grad, lambda gradient: setattr(parameter, "grad", gradient))

    def mark_ready(self) -> None:
        """Hand its values to its bucket. Leave it alone until the engine's `wait` has returned."""
        if self.bucket is None:
            raise ClusterError(f"tensor {self.name} is in no bucket")
        self.bucket.take(self)


class Bucket(LeftOutOfCopies):
    """Tensors of one dtype and device that travel together, and the operations that run once all of them are ready.

    Full buckets start in the order of their list: on a background thread for the CPU, and on a side stream for an
    accelerator. With `flatten`, tensors that have a setter become views of the bucket's buffer, and the rest are copied
    in and out. The buffer is padded with zeros to a multiple of `alignment` values.
    """

    def __init__(self, tensors: Sequence[BucketTensor], name: str, flatten: bool = True, alignment: int = 1) -> None:
        if len({(member.tensor.dtype, member.tensor.device) for member in tensors}) != 1:
            raise ValueError(f"bucket {name} needs tensors, all of one dtype and device")
        self.name, self.tensors, self.flatten = name, list(tensors), flatten
        self._flat = Flat([member.tensor for member in tensors], check_count("alignment", alignment))
        self.views = dict(zip(self.tensors, self._flat.views, strict=True))
        self.operations: list[Operation] = []
        self._factor = 1.0
        self.awaited = set(self.tensors)
        self.group: ProcessGroup | None = None  # The engine sets these two.
        self.on_ready: Callable[[BucketTensor], None] = lambda _: None
        for member in tensors:
            member.bucket = self

    def flattened_tensor(self) -> torch.Tensor:
        """The buffer itself, with its padding."""
        return self._flat.buffer

    def bytes(self) -> int:
        return self._flat.buffer.nbytes

    def append_python_op(self, python_function: Callable[[str], object]) -> "Bucket":
        """Append a function that gets the bucket's name and works on `flattened_tensor()`.

        It runs after all earlier operations. For the CPU, a background thread calls it. On an accelerator, the thread
        that has filled the bucket does, on a side stream, so it should launch its work and not wait for it.
        """

        def run() -> Iterator[None]:
            python_function(self.name)
            yield

        self.operations.append(Operation(getattr(python_function, "__name__", "python"), run, overlaps=False))
        return self

    def append_overlapping_op(self, label: str, generator_function: Callable[[], Iterator[None]]) -> "Bucket":
        """Append a generator that yields once its transfers have begun, so that the next bucket's can begin too."""
        self.operations.append(Operation(label, generator_function, overlaps=True))
        return self

    def append_centralized_synchronous_op(
        self,
        hierarchical: bool = False,
        average: bool = True,
        scattergather: bool = False,
        compression: DeviceCodec | str | None = None,
        group: ProcessGroup | None = None,
    ) -> "Bucket":
        """Append an all-reduce, which gives all ranks the mean or the sum. `scattergather` has no effect."""
        codec: Any = MinMax8BitQuantization() if compression == "MinMaxUInt8" else compression
        if not isinstance(codec, DeviceCodec | None):
            raise ValueError(f"compression must be a DeviceCodec or 'MinMaxUInt8', not {compression!r}")
        if codec and not self._flat.buffer.is_floating_point():
            raise ValueError(f"{codec!r} cannot compress {self.tensors[0].name}, a {self._flat.buffer.dtype} tensor")
        if (chosen := group or self.group) is None:
            raise ValueError("a bucket outside an engine needs a group")
        if average and not codec and not self.operations:  # Dividing while copying in spares a pass over the memory.
            self._factor, average = 1 / len(chosen.ranks), False
        return self.append_overlapping_op(
            f"allreduce in {codec!r}" if codec else "allreduce",
            lambda: reduction(chosen, self._flat.buffer, average=average, hierarchical=hierarchical, codec=codec),
        )

    def clear_ops(self) -> "Bucket":
        self.operations.clear()
        self._factor = 1.0
        return self

    def take(self, member: BucketTensor) -> None:
        if member not in self.awaited:
            raise ClusterError(f"tensor {member.name} was marked ready twice, with no wait between")
        value, view = member.getter(), self.views[member]
        if value is None:
            view.zero_()
        elif self._factor != 1:
            torch.mul(value.detach(), self._factor, out=view)
        elif value is not view:
            view.copy_(value.detach())
        if member.setter and self.flatten:
            member.setter(view)
        self.awaited.remove(member)
        self.on_ready(member)

    def give_back(self) -> None:
        """Give the tensors the result, and wait for them anew."""
        self.awaited = set(self.tensors)
        if self._flat.padding.numel():  # A codec spreads an overflow over its chunk, and nobody else overwrites this.
            self._flat.padding.zero_()
        for member, view in self.views.items():
            value = member.getter()
            if value is None and member.setter:
                member.setter(view.clone())
            elif value is not None and value is not view:
                value.data.copy_(view)
