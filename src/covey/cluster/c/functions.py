"""The header's functions. Each checks its arguments before it changes anything."""

from typing import TypeVar

import torch

from covey.cluster.c.backend import Backend
from covey.cluster.c.communicator import Communicator
from covey.cluster.c.declarations import Pointer, address_of, ffi, lib
from covey.cluster.c.handles import R, Resource, handles
from covey.cluster.c.memory import Bucket, Tensor
from covey.utils.checks import check_amount, check_count

T = TypeVar("T")

_DTYPES = {
    number: getattr(torch, name.removeprefix("COVEY_").lower())
    for number, name in ffi.typeof("covey_dtype").elements.items()
}
_COMPRESSIONS = {lib.COVEY_UNCOMPRESSED: None, lib.COVEY_MIN_MAX_UINT8: "MinMaxUInt8"}
_MOST_HANDLES = 1 << 24  # More is a negative or uninitialised count.


def covey_communicator_create(rank: int, nranks: int, host: Pointer, port: int, timeout: float, out: Pointer) -> None:
    _check_not_null(communicator=out)
    if rank != lib.COVEY_FROM_LAUNCHER:
        check_count("rank", rank, minimum=0)
    if nranks != lib.COVEY_FROM_LAUNCHER:
        check_count("nranks", nranks)
    address = (_text(host), port) if host else None
    if address and not (address[0] and 0 < port < 1 << 16):
        raise ValueError(f"expected a host and a port from 1 to 65535, not {address[0]!r} and {port}")
    _hand_out(Communicator(rank, nranks, address, check_amount("timeout_seconds", timeout) or None), out)


def covey_communicator_rank(communicator: Pointer, out: Pointer) -> None:
    _check_not_null(rank=out)
    out[0] = _get(communicator, Communicator).rank


def covey_communicator_nranks(communicator: Pointer, out: Pointer) -> None:
    _check_not_null(nranks=out)
    out[0] = _get(communicator, Communicator).nranks


def covey_communicator_destroy(communicator: Pointer) -> None:
    _destroy(communicator, Communicator)


def covey_tensor_create(name: Pointer, data: Pointer, count: int, dtype: int, device: int, out: Pointer) -> None:
    _check_not_null(name=name, data=data, tensor=out)
    _hand_out(Tensor(_text(name), address_of(data), count, _choice("dtype", dtype, _DTYPES), _device(device)), out)


def covey_tensor_destroy(tensor: Pointer) -> None:
    _destroy(tensor, Tensor)


def covey_bucket_create(name: Pointer, tensors: Pointer, count: int, out: Pointer) -> None:
    _check_not_null(name=name, bucket=out)
    _hand_out(Bucket(_text(name), _get_all(tensors, count, Tensor)), out)


def covey_bucket_append_centralized_synchronous_op(
    bucket: Pointer, hierarchical: bool, average: bool, compression: int
) -> None:
    codec = _choice("compression", compression, _COMPRESSIONS)
    _get(bucket, Bucket).append_operation(hierarchical=hierarchical, average=average, compression=codec)


def covey_bucket_destroy(bucket: Pointer) -> None:
    _destroy(bucket, Bucket)


def covey_backend_create(communicator: Pointer, out: Pointer) -> None:
    _check_not_null(backend=out)
    _hand_out(Backend(_get(communicator, Communicator)), out)


def covey_backend_register_ordered_buckets(backend: Pointer, buckets: Pointer, count: int) -> None:
    _get(backend, Backend).register(_get_all(buckets, count, Bucket))


def covey_backend_mark_communication_ready(backend: Pointer, tensor: Pointer) -> None:
    _get(backend, Backend).mark_ready(_get(tensor, Tensor))


def covey_backend_wait_pending_comm_ops(backend: Pointer) -> None:
    _get(backend, Backend).wait()


def covey_backend_destroy(backend: Pointer) -> None:
    _destroy(backend, Backend)


def _check_not_null(**pointers: Pointer) -> None:
    for name, pointer in pointers.items():
        if not pointer:
            raise ValueError(f"the pointer `{name}` is null")


def _text(string: Pointer) -> str:
    return str(ffi.string(string), errors="backslashreplace")


def _choice(name: str, number: int, choices: dict[int, T]) -> T:
    if number not in choices:
        raise ValueError(f"{number} is no covey_{name}")
    return choices[number]


def _device(number: int) -> torch.device:
    if number == lib.COVEY_CPU:
        return torch.device("cpu")
    if not 0 <= number < (count := torch.cuda.device_count()):
        raise ValueError(f"device {number} is neither COVEY_CPU nor one of the {count} CUDA devices")
    return torch.device("cuda", number)


def _hand_out(resource: Resource, out: Pointer) -> None:
    out[0] = ffi.cast("void *", handles.add(resource))


def _get(handle: Pointer, kind: type[R]) -> R:
    return handles.get(address_of(handle), kind)


def _get_all(array: Pointer, count: int, kind: type[R]) -> list[R]:
    plural = f"{kind.__name__.lower()}s"
    if count > _MOST_HANDLES:
        raise ValueError(f"there cannot be {count} {plural}")
    if count:
        _check_not_null(**{plural: array})
    resources: dict[R, None] = {}
    for place in range(count):
        if (resource := _get(array[place], kind)) in resources:
            raise ValueError(f"{resource} is listed twice")
        resources[resource] = None
    return list(resources)


def _destroy(handle: Pointer, kind: type[Resource]) -> None:
    _check_not_null(**{kind.__name__.lower(): handle})
    handles.destroy(address_of(handle[0]), kind)
    handle[0] = ffi.NULL
