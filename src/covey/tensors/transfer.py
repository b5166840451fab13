"""Copies between a device and the host, through flat buckets of pinned memory.

A plain copy makes the host wait for all of the device's kernels. Here a copy to the device waits for nothing, and
copies from it wait once for each bucket. None takes memory on the device, unless a tensor is not contiguous.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from covey.tensors.devices import Events, accelerators_of, is_accelerator, unless_out_of_memory

T = TypeVar("T")
_Pair = tuple[torch.Tensor, torch.Tensor]

BUCKET_BYTES = 32 << 20  # A power of two, since torch rounds pinned memory up to one.

_ALIGNMENT = 16


def in_buckets(items: Iterable[T], nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of items that fit a bucket together. A larger item stands alone."""
    bucket: list[T] = []
    room = BUCKET_BYTES
    for item in items:
        if (size := _aligned(nbytes(item))) > room and bucket:
            yield bucket
            bucket, room = [], BUCKET_BYTES
        bucket.append(item)
        room -= size
    if bucket:
        yield bucket


def can_pin(device: torch.device) -> bool:
    """Only copies with pinned memory are safe to leave running. MPS has none, and shares the host's memory anyway."""
    return is_accelerator(device) and device.type != "mps"


def host_buffers(sizes: Sequence[int], device: torch.device) -> list[torch.Tensor]:
    """Bytes for copies to or from the device. torch keeps them from being reused until such copies have run."""
    spans = list(map(_aligned, sizes))
    flat = torch.empty(sum(spans), dtype=torch.uint8, device="cpu", pin_memory=can_pin(device))
    return [span[:size] for span, size in zip(torch.split(flat, spans), sizes, strict=True)]


def start_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Between a device and `host_buffers`. It runs on the current stream."""
    target.copy_(source.detach(), non_blocking=can_pin(source.device if target.is_cpu else target.device))


class Mirror:
    """Contiguous copies on the host, which a device fills while the host goes on."""

    def __init__(self, like: Sequence[torch.Tensor]) -> None:
        self._copies = [copy for bucket in in_buckets(like, _staged_bytes) for copy in _host_twins(bucket)]
        self._events = Events()

    @property
    def is_ready(self) -> bool:
        return self._events.are_reached

    def start(self, sources: Sequence[torch.Tensor]) -> None:
        """Copy the values that they have once the current stream's work so far has run."""
        self._events.wait()
        for copy, source in zip(self._copies, sources, strict=True):
            start_copy(copy, source)
        self._events = Events(accelerators_of(sources))

    def get(self) -> list[torch.Tensor]:
        self._events.synchronize()
        return self._copies


class Readback:
    """Tensors on their way to the host. Those that are there already are not copied.

    Start several before you ask for any, and ask for the last one first: then only that one waits.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._local = [tensor if tensor.is_cpu else None for tensor in tensors]
        remote = [tensor for tensor in tensors if not tensor.is_cpu]
        self._mirror = Mirror(remote)
        self._mirror.start(remote)

    @property
    def is_ready(self) -> bool:
        return self._mirror.is_ready

    def get(self) -> list[torch.Tensor]:
        copies = iter(self._mirror.get())
        return [next(copies) if tensor is None else tensor for tensor in self._local]


def fetch(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yield each one on the host. The next bucket travels while the caller works on this one."""
    arriving: Readback | None = None
    for bucket in in_buckets(tensors, lambda tensor: tensor.nbytes):
        arrived, arriving = arriving, Readback(bucket)
        yield from arrived.get() if arrived else ()
    yield from arriving.get() if arriving else ()


def copy_all(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    """Like `copy_` for each pair, without autograd. The host may change its tensors as soon as this returns."""
    downloads: list[_Pair] = []
    uploads: list[_Pair] = []
    for target, source in zip(targets, sources, strict=True):
        if target.is_cpu == source.is_cpu:
            target.detach().copy_(source.detach())
        else:
            (downloads if target.is_cpu else uploads).append((target.detach(), source.detach()))
    for (target, _), values in zip(downloads, fetch(source for _, source in downloads), strict=True):
        target.copy_(values)
    for bucket in in_buckets(uploads, lambda pair: pair[0].nbytes):
        for (target, source), twin in zip(bucket, _host_twins([target for target, _ in bucket]), strict=True):
            if not target.is_contiguous():  # With its strides, the device has nothing to rearrange.
                twin = twin.as_strided(target.shape, torch.empty_like(target, device="meta").stride())
            start_copy(target, twin.copy_(source))


def to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Like `to`, but a copy to an accelerator waits for nothing."""
    if values.device == device:
        return values
    copy_all([moved := torch.empty(values.shape, dtype=values.dtype, device=device)], [values])
    return moved


def scale_and_add(target: torch.Tensor, factor: float, offset: torch.Tensor) -> None:
    """Make `target` into `factor * target + offset`, in the dtype of `offset`, which is on the host and is spent."""
    target = target.detach()
    if target.is_cpu or not target.is_contiguous():
        _scale_and_add(target, factor, offset)
        return
    length = BUCKET_BYTES // offset.itemsize
    for part, own_offset in zip(*(torch.split(t.reshape(-1), length) for t in (target, offset)), strict=True):
        _scale_and_add(part, factor, own_offset)


def _scale_and_add(target: torch.Tensor, factor: float, offset: torch.Tensor) -> None:
    with unless_out_of_memory():
        target.copy_(to_device(offset, target.device).add_(target, alpha=factor))
        return
    copy_all([target], [offset.add_(target.cpu(), alpha=factor)])


def places_in(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Views of `flat` with these tensors' shapes, end to end."""
    parts = torch.split(flat, [tensor.numel() for tensor in tensors]) if tensors else ()
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def scatter(flat: torch.Tensor, targets: Sequence[torch.Tensor]) -> None:
    """Undo `torch.cat`, in one kernel where that can be done."""
    if not flat.is_cpu and len(targets) > 1 and all(t.device == flat.device and t.dim() == 1 for t in targets):
        torch.split_with_sizes_copy(flat, [len(target) for target in targets], out=list(targets))
    else:
        copy_all(targets, places_in(flat, targets))


def _host_twins(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    remote = [tensor for tensor in tensors if not tensor.is_cpu]
    buffers = iter(host_buffers([tensor.nbytes for tensor in remote], remote[0].device) if remote else ())
    return [t.new_empty(t.shape) if t.is_cpu else next(buffers).view(t.dtype).view(t.shape) for t in tensors]


def _staged_bytes(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_cpu else tensor.nbytes


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
