"""Streams and events of whichever accelerator torch was built for. On a CPU, all of this does nothing."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch

CPU = torch.device("cpu")


def default_device() -> torch.device:
    """The accelerator if there is one, and otherwise the CPU."""
    return (torch.accelerator.is_available() and torch.accelerator.current_accelerator()) or CPU


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu" and device.type == _accelerator_type()


def accelerators_of(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    return set(filter(is_accelerator, {tensor.device for tensor in tensors}))


def is_out_of_memory(error: BaseException | None) -> bool:
    """MPS raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or (type(error) is RuntimeError and "out of memory" in str(error))


@contextlib.contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """For a quick way that needs memory on a device. It returns from its block, and a slower way follows."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise


class Events:
    """The point that this thread's stream on each device has been given work up to."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._events = {device: torch.accelerator.current_stream(device).record_event() for device in devices}

    @property
    def are_reached(self) -> bool:
        return all(event.query() for event in self._events.values())

    def synchronize(self) -> None:
        """Make this thread wait."""
        for event in self._events.values():
            if not event.query():
                event.synchronize()

    def wait(self) -> None:
        """Make this thread's streams wait, while the thread goes on."""
        for device, event in self._events.items():
            torch.accelerator.current_stream(device).wait_event(event)


@functools.cache  # One for each device, since torch caches freed memory for each stream apart.
def side_stream(device: torch.device) -> torch.Stream:
    """Where covey's copies and codecs run, beside the training."""
    return torch.Stream(device)


def fork_side_streams(devices: Iterable[torch.device]) -> None:
    """Put the side streams' later work after what this thread has launched."""
    for device in devices:
        side_stream(device).wait_stream(torch.accelerator.current_stream(device))


def join_side_streams(devices: Iterable[torch.device]) -> None:
    """Put this thread's later kernels after what the side streams have been given."""
    for device in devices:
        torch.accelerator.current_stream(device).wait_stream(side_stream(device))


@contextlib.contextmanager
def on_stream(stream: torch.Stream, *, restores_device: bool = True) -> Iterator[None]:
    """covey's own threads need not restore their device. That is device 0, on which CUDA would then take memory."""
    before = torch.accelerator.current_stream(stream.device)
    outer = torch.accelerator.current_stream() if restores_device else before
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)
        torch.accelerator.set_stream(outer)  # It also sets the device.


@contextlib.contextmanager
def on_side_streams(devices: Iterable[torch.device], *, restores_device: bool = True) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.enter_context(on_stream(side_stream(device), restores_device=restores_device))
        yield


@functools.cache
def _accelerator_type() -> str:
    return default_device().type
