"""Bagua's bucket, whose operations work on the registered tensors themselves, over covey's, which has a buffer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from torch import Tensor

from covey.cluster import Bucket, ProcessGroup
from covey.cluster.comm.copies import LeftOutOfCopies
from covey.cluster.comm.groups import as_group
from covey.compat.bagua.operations import AsyncAverage, DecentralizedAverage, RingExchange
from covey.compat.bagua.tensors import check_contiguous, registration_of


class BaguaBucket(LeftOutOfCopies):
    """With `flatten`, the payloads become views of `backend_tensor`. A `group` of None is the model's."""

    def __init__(self, tensors: Sequence[Tensor], name: str, flatten: bool, alignment: int = 1) -> None:
        self.tensors, self.name, self.flatten = list(tensors), name, flatten
        self._members = [registration_of(tensor) for tensor in tensors]
        self.backend_bucket = Bucket(self._members, name, flatten, alignment)
        self.bagua_module_name = vars(tensors[0])["bagua_module_name"]
        self._buffer = self.backend_bucket.flattened_tensor()
        self.backend_tensor = self._buffer if flatten else None
        self._read_payloads()
        for member in self._members if flatten else ():
            member.move_to(self.backend_bucket.views[member])

    def flattened_tensor(self) -> Tensor:
        """A copy of the payloads as they are now, with the padding."""
        copy = self._buffer.clone()
        for payload, view in self._apart_from_buffer():
            copy.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(payload)
        return copy

    def check_flatten(self) -> bool:
        payloads = [member.payload() for member in self._members]
        return all(payload is not None for payload in payloads) and check_contiguous(payloads)

    def bytes(self) -> int:
        return sum(member.tensor.nbytes for member in self._members)

    def clear_ops(self) -> Self:
        self.backend_bucket.clear_ops()
        return self

    def append_python_op(self, python_function: Callable[[str], object], group: Any = None) -> Self:
        """On an accelerator it runs on covey's side stream, whatever the group."""

        def python(name: str) -> None:
            for payload, view in self._apart_from_buffer():
                payload.copy_(view)
            python_function(name)
            self._read_payloads()

        self.backend_bucket.append_python_op(python)
        return self

    def append_centralized_synchronous_op(
        self,
        hierarchical: bool = False,
        average: bool = True,
        scattergather: bool = False,
        compression: str | None = None,
        group: Any = None,
    ) -> Self:
        chosen = self._group(group)
        self.backend_bucket.append_centralized_synchronous_op(hierarchical, average, scattergather, compression, chosen)
        return self

    def append_decentralized_synchronous_op(
        self, peer_weight: Tensor, hierarchical: bool = True, peer_selection_mode: str = "all", group: Any = None
    ) -> DecentralizedAverage:
        """The mean goes to `peer_weight`, and from there to the tensors at the result's `copy_back_peer_weight`."""
        mean = self._companion("peer_weight", peer_weight)
        operation = DecentralizedAverage(self._buffer, mean, self._group(group), hierarchical, peer_selection_mode)
        self.backend_bucket.append_python_op(operation.average_weights)
        return operation

    def append_low_precision_decentralized_synchronous_op(
        self,
        weight: Tensor,
        left_peer_weight: Tensor,
        right_peer_weight: Tensor,
        hierarchical: bool = True,
        compression: str = "MinMaxUInt8",
        group: Any = None,
    ) -> None:
        if compression != "MinMaxUInt8":
            raise ValueError(f"compression must be 'MinMaxUInt8', not {compression!r}")
        operation = RingExchange(
            self._buffer,
            self._companion("weight", weight),
            self._companion("left_peer_weight", left_peer_weight),
            self._companion("right_peer_weight", right_peer_weight),
            self._group(group),
            hierarchical,
        )
        self.backend_bucket.append_python_op(operation.swap_with_neighbours)

    def append_asynchronous_model_average_op(self, peer_selection_mode: str, group: Any = None) -> AsyncAverage:
        if peer_selection_mode != "all":
            raise ValueError(f"peer_selection_mode must be 'all', not {peer_selection_mode!r}")
        if not self.flatten:
            raise ValueError("an asynchronous average needs flatten=True, or it would undo the steps taken meanwhile")
        operation = AsyncAverage(self._buffer, self._group(group))
        self.backend_bucket.append_python_op(operation.average_snapshots)
        return operation

    def _group(self, group: Any) -> ProcessGroup:
        return as_group(self.backend_bucket.group if group is None else group)

    def _companion(self, name: str, tensor: Tensor) -> Tensor:
        if (tensor.numel(), tensor.dtype) != (len(self._buffer), self._buffer.dtype):
            raise ValueError(
                f"{name} must hold {len(self._buffer)} x {self._buffer.dtype}, as the flattened_tensor() of bucket "
                f"{self.name} does, not {tensor.numel()} x {tensor.dtype}"
            )
        return tensor.detach().view(-1)

    def _read_payloads(self) -> None:
        for payload, view in self._apart_from_buffer():
            view.copy_(payload)

    def _apart_from_buffer(self) -> Iterator[tuple[Tensor, Tensor]]:
        for member, view in self.backend_bucket.views.items():
            if (payload := member.getter()) is not None and payload.data_ptr() != view.data_ptr():
                yield payload.data, view
