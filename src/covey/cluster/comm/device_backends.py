"""An accelerator's own backend: NCCL, which is also torch's name for ROCm's RCCL, or XCCL. All keep to NCCL's rules.

A collective there is a kernel that holds part of the device until all ranks run theirs. So the collectives of
different communicators must run one after another, in the same order on all ranks. The stream here sees to the first.
For the second, only the program's own thread launches any, and `engine/turns.py` orders those of a backward pass.
"""

import collections
import dataclasses
import datetime
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

from covey.tensors.devices import Events, default_device, on_stream

launches: collections.Counter[torch.device] = collections.Counter()


class Member(Protocol):
    members: tuple[int, ...]

    def rank(self) -> int: ...

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]: ...


@dataclasses.dataclass(eq=False)
class Lease:
    """A backend, and a weak reference to the communicator that uses it."""

    backend: Any
    members: tuple[int, ...]
    holder: Callable[[], object] = lambda: None
    is_aborted: bool = False

    @property
    def is_free(self) -> bool:
        return self.holder() is None and not self.is_aborted

    def release(self) -> None:
        self.holder = lambda: None

    def abort(self) -> None:
        self.is_aborted = True
        self.backend.abort()


_leases: weakref.WeakKeyDictionary[Any, list[Lease]] = weakref.WeakKeyDictionary()  # By torch's default group.


def default_config() -> str:
    """gloo for the CPU, and the accelerator's own backend if this torch has one."""
    device = default_device().type
    name = dist.Backend.default_device_backend_map.get(device, "gloo")
    return f"cpu:gloo,{device}:{name}" if name != "gloo" and dist.is_backend_available(name) else "gloo"


def backend_class(group: dist.ProcessGroup) -> Any:
    """That of the accelerator's own backend, if torch's group uses it, and otherwise None."""
    device = default_device().type
    name = dist.Backend.default_device_backend_map.get(device, "gloo")
    is_used = name != "gloo" and f"{device}:{name}" in dist.get_backend_config(group).split(",")
    return getattr(dist, f"ProcessGroup{name.upper()}", None) if is_used else None


def lease(kind: Any, comm: Member, store: Store, timeout: datetime.timedelta) -> Lease:
    """Collective. Take a backend that all members are done with, or else make one.

    Each holds much memory on the device, and ranks must destroy it together, which a garbage collector cannot do.
    """
    if (world := dist.group.WORLD) not in _leases:
        weakref.finalize(world, _shut_down, _leases.setdefault(world, [])).atexit = False
    ours = [old for old in _leases[world] if old.members == comm.members]
    # This also names a rank that does not come, for which NCCL would wait in silence.
    rows = comm.gather_numbers([*(old.is_free for old in ours), True])
    chosen = next((old for number, old in enumerate(ours) if all(row[number] for row in rows)), None)
    if chosen is None:
        chosen = Lease(kind(store, comm.rank(), len(comm.members), kind.Options()), comm.members)
        _leases[world].append(chosen)
    chosen.holder = weakref.ref(comm)
    chosen.backend.set_timeout(timeout)
    return chosen


def launch(call: Callable[[], dist.Work], device: torch.device) -> Events:
    """Run it after the current stream's work and all earlier collectives. Keep its tensors until you have waited."""
    stream = _collective_stream(device)
    stream.wait_stream(torch.accelerator.current_stream(device))
    launches[device] += 1
    with on_stream(stream):
        call().wait()  # Only the stream waits.
        return Events([device])


@functools.cache
def _collective_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def _shut_down(leases: list[Lease]) -> None:
    """With torch's own, in `destroy_process_group`. The order is that of their making, and so the same on all ranks."""
    for old in leases:
        if not old.is_aborted:
            old.backend.shutdown()
