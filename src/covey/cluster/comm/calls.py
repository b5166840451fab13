"""What every public collective does before it moves data: see that the call is sound, and the same on all ranks.

A backend that meets unequal sizes may hang, return garbage, or end the process.
"""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from covey.cluster.comm.communicator import Communicator
from covey.cluster.comm.groups import as_group
from covey.errors import RankMismatchError

_WHOLE = (torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool)
_REAL = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class ReduceOp(enum.IntEnum):
    """How values are combined. torch's `ReduceOp` is accepted too.

    `AVG` rounds integers towards zero. `BOR`, `BAND` and `BXOR` work only on the CPU.
    """

    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3
    BOR = 7
    BAND = 8
    BXOR = 9
    AVG = 10


def communicator_of(comm: Any) -> Communicator:
    return comm if isinstance(comm, Communicator) else as_group(comm).get_global_communicator()


def reduce_op(op: Any) -> ReduceOp:
    """Take one of ours, its number, or one of torch's."""
    for ours in ReduceOp:
        if op == (ours if isinstance(op, int) else getattr(dist.ReduceOp, ours.name)):
            return ours
    raise ValueError(f"op must be one of ReduceOp's {', '.join(ReduceOp.__members__)}, not {op!r}")


def describe_values(tensor: torch.Tensor, count: int | None = None) -> str:
    return f"{tensor.numel() if count is None else count} x {tensor.dtype} on {tensor.device.type}"


class Call:
    """Inside its block, `require` and the like take note. At the end, every rank raises what any has found."""

    def __init__(self, name: str, comm: Communicator) -> None:
        self._comm, self._terms, self._fault = comm, [name], ""

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            return
        name, first = self._terms[0], self._comm.members[0]
        if difference := self._comm.first_difference([self._fault, ", ".join(self._terms)]):
            (first_fault, first_call), other, (other_fault, other_call) = difference
            if first_fault or other_fault:
                raise RankMismatchError(
                    f"{name} on rank {first if first_fault else other}: {first_fault or other_fault}"
                )
            raise RankMismatchError(f"rank {first} called {first_call}; but rank {other} called {other_call}")
        if self._fault:
            raise ValueError(f"{name}: {self._fault}")

    def require(self, condition: bool, fault: str) -> None:
        if not condition and not self._fault:
            self._fault = fault

    def moves(self, tensor: torch.Tensor, count: int | None = None) -> None:
        self._terms.append(describe_values(tensor, count))
        self.require(tensor.layout is torch.strided, "the tensor must be dense")

    def moves_parts_of(self, tensor: torch.Tensor) -> None:
        self.moves(tensor)
        ranks = self._comm.nranks()
        self.require(tensor.numel() % ranks == 0, f"{tensor.numel()} values do not divide among {ranks} ranks")

    def fits(self, name: str, tensor: torch.Tensor, like: torch.Tensor, count: int) -> None:
        found, wanted = describe_values(tensor), describe_values(like, count)
        self.require(found == wanted, f"{name} must hold {wanted}, not {found}")

    def has_root(self, root: int) -> None:
        self._terms.append(f"root {root}")
        self.require(root in range(self._comm.nranks()), f"there is no rank {root!r} among {self._comm.nranks()}")

    def reduces(self, tensor: torch.Tensor, op: ReduceOp) -> None:
        self._terms.append(op.name)
        is_bitwise = op in (ReduceOp.BOR, ReduceOp.BAND, ReduceOp.BXOR)
        is_possible = tensor.dtype in _WHOLE or (tensor.dtype in _REAL and not is_bitwise)
        is_possible &= not (op is ReduceOp.AVG and tensor.dtype is torch.bool)
        self.require(is_possible, f"{op.name} does not apply to {tensor.dtype}")
        self.require(tensor.is_cpu or not is_bitwise, f"{op.name} needs a tensor on the CPU")


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1)


@contextlib.contextmanager
def filling(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a flat tensor whose values end up in `tensor`."""
    values = flat(tensor)
    yield values
    if not tensor.is_contiguous():
        tensor.detach().copy_(values.view(tensor.shape))


def apart_from(output: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` flat, and copied if writing to `output` could change it."""
    is_shared = tensor.untyped_storage().data_ptr() == output.untyped_storage().data_ptr()
    return flat(tensor).clone() if is_shared else flat(tensor)
